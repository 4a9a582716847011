"""Zip and tar files, unpacked once into the cache.

`shutil.unpack_archive` has no limit on size, and accepts a tar that was cut short between two members.
"""

import lzma
import os
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.runtime.console import say, size_text
from redistill.sources.cache import made_once
from redistill.sources.listing import is_image, is_junk

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_GB = Data().max_unpack_gb
_TORCH_FILE = re.compile(r"(\bbatch_\d+|\.pth?)\.tar$")  # Upstream's labels, and checkpoints, are tars only in name.
_ENCRYPTED = 0x1  # A bit of a zip member's flags.


class Member(NamedTuple):
    name: str
    """A path inside the archive, with `/` and no `..`."""
    size: int
    chunks: Callable[[], Iterator[bytes]]
    """Reads the member's contents. Call it before taking the next member."""
    offset: int | None = None
    """Where its bytes lie in a plain tar."""
    link: str | None = None
    """For a link, the name of the member or folder that it stands for."""


def is_archive(path: Path | str) -> bool:
    """Judged by the file's name alone."""
    return str(path).lower().endswith(SUFFIXES)


def unpacked(archives: Path | Sequence[Path], max_gb: float = MAX_GB) -> Path:
    """The cache's folder with the contents of one or more archives. Only read it."""
    files = [archives] if isinstance(archives, Path) else archives
    if not files[0].is_file():
        raise RedistillError(f"{files[0]} is not a file. Check the path.")

    def make(entry: Path) -> None:
        say(f"unpacking {files[0]}{' and the rest' * (len(files) > 1)}, once, into {entry}")
        _extract(files, entry / files[0].name, max_gb)

    # Named as the archive is, so that the path of a bad file in it says where that came from.
    return made_once("unpacked", files, files[0].name, make) / files[0].name


def check_unpacked_size(where: object, size: int, max_gb: float) -> None:
    if size > max_gb * 1e9:
        raise RedistillError(
            f"{where} unpacks to over {size_text(max_gb * 1e9)}. If you trust it, raise data.max_unpack_gb."
        )


def _extract(archives: Sequence[Path], folder: Path, max_gb: float) -> None:
    folder.mkdir()
    links: dict[Path, Path] = {}
    holders: dict[str, Path] = {}
    total = 0
    try:
        for archive in archives:
            for member in members(archive):
                if holders.setdefault(member.name, archive) != archive and is_image(member.name):
                    raise RedistillError(f"{archive} and {holders[member.name]} both hold {member.name}. Name one.")
                path = folder / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                if member.link is not None:
                    links[path] = folder / member.link
                    continue
                total += member.size
                check_unpacked_size(archive, total, max_gb)
                with path.open("wb") as file:
                    file.writelines(member.chunks())
        for path, target in links.items():  # Last, so that nothing is ever written through one.
            path.symlink_to(os.path.relpath(target, path.parent))
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        name = os.path.relpath(error.filename2 or error.filename, folder)
        raise RedistillError(f"{archive} uses the name {name} for two things. Make the archive again.") from None
    # Links to folders of links to folders could make a few files into billions.
    linked = {os.path.realpath(path) for path in links if path.is_dir()}
    for path in links:
        if path.is_dir() and linked.intersection(map(str, path.parent.resolve().joinpath(path.name).parents)):
            path.unlink()


def members(archive: Path) -> Iterator[Member]:
    """The archive's files and links, in stored order. Only an iteration to the end shows that the archive is whole."""
    with _refusing_damage(archive), archive.open("rb") as file:
        is_zip = file.read(2) == b"PK" and not tarfile.is_tarfile(archive)
        file.seek(0)
        for member in _zip_members(archive, file) if is_zip else _tar_members(archive, file):
            name = member.name
            is_nested = name.lower().endswith((*SUFFIXES, ".7z", ".rar", ".tar.zst")) and not _TORCH_FILE.search(name)
            if is_nested and not any(map(is_junk, name.split("/"))):
                raise RedistillError(f"{archive} holds another archive, {name}. Unpack it, and name the folder.")
            yield member


@contextmanager
def _refusing_damage(place: object) -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, PermissionError) as error:
        raise RedistillError(f"{place} cannot be read: {error}. Unpack it yourself, and name the folder.") from None
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError) as error:
        raise RedistillError(
            f"{place} is cut short, damaged, or not a zip or tar: {str(error).splitlines()[0].rstrip(':')}. "
            "Copy or download it again."
        ) from None


def _chunks(archive: Path, name: str, opened: Callable[[], Any]) -> Iterator[bytes]:
    with _refusing_damage(f"{archive} (at {name})"), opened() as stream:
        while chunk := stream.read(1 << 20):
            yield chunk


def _inside(archive: Path, name: str, shown: str | None = None) -> str:
    clean = posixpath.normpath(name)
    if clean.startswith("/") or ".." in PureWindowsPath(clean).parts or PureWindowsPath(clean).is_absolute():
        raise RedistillError(
            f"{archive} has a member that points outside its folder: {shown or name}. Make it again, from plain files."
        )
    return clean


def _link_target(archive: Path, name: str, target: str, is_symbolic: bool = True) -> str:
    """A symbolic link's target is relative to the link's own folder, and a hard link's to the archive."""
    path = posixpath.join(posixpath.dirname(name), target) if is_symbolic else target
    return _inside(archive, path, f"{name} -> {target}")


def _zip_members(archive: Path, file: Any) -> Iterator[Member]:
    try:
        opened = zipfile.ZipFile(file, metadata_encoding="utf-8")  # macOS writes UTF-8 names without saying so.
    except UnicodeDecodeError:
        opened = zipfile.ZipFile(file)
    start = min((info.header_offset for info in opened.infolist()), default=0)
    if start > len(b"PK00"):  # Some programs begin a zip with that mark. Of several zips, zipfile reads only the last.
        raise zipfile.BadZipFile(f"another zip ends at byte {start}, as if two were joined by `cat`")
    for info in opened.infolist():
        name = _inside(archive, info.filename.replace("\\", "/"))  # As PowerShell writes them.
        chunks = partial(_chunks, archive, name, partial(opened.open, info))
        if info.flag_bits & _ENCRYPTED:
            raise RedistillError(f"{archive} is encrypted (at {name}). Unpack it yourself, and name the folder.")
        if stat.S_ISLNK(info.external_attr >> 16):
            yield Member(name, 0, chunks, link=_link_target(archive, name, next(chunks(), b"").decode()))
        elif not info.filename.endswith(("/", "\\")):
            yield Member(name, info.file_size, chunks)


def _tar_members(archive: Path, file: Any) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r:*") as opened:
        is_compressed = opened.fileobj is not file
        while (info := opened.next()) is not None:
            opened.members.clear()  # type: ignore[attr-defined]  # Or it would keep a record of every member.
            name = _inside(archive, info.name)
            chunks = partial(_chunks, archive, name, partial(opened.extractfile, info))
            if info.issym() or info.islnk():
                yield Member(name, 0, chunks, link=_link_target(archive, name, info.linkname, info.issym()))
            elif info.isfile():
                yield Member(name, info.size, chunks, None if is_compressed or info.issparse() else info.offset_data)
        _require_end(opened.fileobj, opened.offset)


def _require_end(stream: Any, offset: int) -> None:
    """tarfile stops in silence at any header that is missing, damaged or zero. Only zeros may follow that."""
    stream.seek(offset)
    while chunk := stream.read(1 << 20):  # A compressed stream's checksum is checked at its end.
        if chunk.strip(b"\0"):
            raise tarfile.ReadError(f"it goes on after a bad header at byte {offset}, as tars joined by `cat` also do")
    if stream.tell() < offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"it stops at byte {offset}")
