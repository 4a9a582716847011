"""The members of a zip or tar, in one shape. Every refusal of a bad archive is made here."""

import lzma
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple, Self

from redistill.errors import RedistillError
from redistill.sources.tree import is_junk

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_OTHER_SUFFIXES = (".7z", ".rar", ".tar.zst")
_TORCH_FILE = re.compile(r"(\bbatch_\d+|\.pth?)\.tar$")  # Upstream's labels, and checkpoints, are tars only in name.
_ENCRYPTED = 0x1  # A bit of a zip member's flags.


class Span(NamedTuple):
    """Where a member's bytes lie in the archive's file."""

    offset: int
    length: int
    deflated: bool = False
    crc: int = -1
    """Of the member's contents, or -1 if the archive has none."""


class Member(NamedTuple):
    name: str
    """A path inside the archive, with `/` and no `..`."""
    size: int
    chunks: Callable[[], Iterator[bytes]]
    """Reads its contents. Call it before taking the next member."""
    span: Span | None = None
    """None if it cannot be read in place."""
    link: str | None = None
    """For a link, the name of the member or folder that it stands for."""


def is_archive(path: Path | str) -> bool:
    """By its name."""
    return str(path).lower().endswith(SUFFIXES)


def members(archive: Path) -> Iterator[Member]:
    """Its files and links, in stored order. Only an iteration to the end shows that the archive is whole."""
    with refusing_damage(archive), open(archive, "rb") as file:
        is_zip = file.read(2) == b"PK" and not tarfile.is_tarfile(archive)
        file.seek(0)
        for member in _zip_members(archive, file) if is_zip else _tar_members(archive, file):
            if _is_nested(member.name):
                raise RedistillError(
                    f"{archive} holds another archive, {member.name}, and nested archives are not read. "
                    "Unpack it yourself, and name the folder."
                )
            yield member


def _is_nested(name: str) -> bool:
    if not name.lower().endswith(SUFFIXES + _OTHER_SUFFIXES) or _TORCH_FILE.search(name):
        return False
    return not any(map(is_junk, name.split("/")))


@contextmanager
def refusing_damage(archive: Path, member: str | None = None) -> Iterator[None]:
    place = f"{archive} (at {member})" if member else archive
    try:
        yield
    except NotImplementedError as error:
        raise RedistillError(f"{place} cannot be read: {error}. Unpack it yourself, and name the folder.") from None
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.filename:
            raise RedistillError(f"cannot read {archive}: {error.strerror}. Check the path.") from None
        raise RedistillError(
            f"{place} is cut short, damaged, or not a zip or tar: {str(error).splitlines()[0].rstrip(':')}. "
            "Copy or download it again."
        ) from None


def _chunks(archive: Path, name: str, opened: Callable[[], Any]) -> Iterator[bytes]:
    with refusing_damage(archive, name), opened() as stream:
        while chunk := stream.read(1 << 20):
            yield chunk


def points_outside(archive: Path, name: str) -> RedistillError:
    return RedistillError(
        f"{archive} has a member that points outside its folder: {name}. Make the archive again, from plain files."
    )


def _inside(archive: Path, name: str, shown: str | None = None) -> str:
    clean = posixpath.normpath(name)
    if clean.startswith("/") or clean.split("/")[0] == ".." or PureWindowsPath(clean).is_absolute():
        raise points_outside(archive, shown or name)
    return clean


def _link_target(archive: Path, name: str, target: str) -> str:
    """A symbolic link's target is relative to the link's own folder."""
    return _inside(archive, posixpath.join(posixpath.dirname(name), target), f"{name} -> {target}")


def _zip_members(archive: Path, file: IO[bytes]) -> Iterator[Member]:
    try:
        opened = zipfile.ZipFile(file, metadata_encoding="utf-8")  # macOS writes UTF-8 names without saying so.
    except UnicodeDecodeError:
        opened = zipfile.ZipFile(file)
    for info in opened.infolist():
        written = info.filename.replace("\\", "/")  # As PowerShell writes them.
        name = _inside(archive, written)
        if written.endswith("/"):
            continue
        if info.flag_bits & _ENCRYPTED:
            raise RedistillError(
                f"{archive} is encrypted (at {name}). Unpack it with its password, and name the folder."
            )
        chunks = partial(_chunks, archive, name, partial(opened.open, info))
        if stat.S_ISLNK(info.external_attr >> 16):
            yield Member(name, 0, chunks, link=_link_target(archive, name, next(chunks(), b"").decode()))
        elif info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            with opened.open(info):  # This checks the member's header, and leaves `file` just after it.
                span = Span(file.tell(), info.compress_size, info.compress_type == zipfile.ZIP_DEFLATED, info.CRC)
            yield Member(name, info.file_size, chunks, span)
        else:
            yield Member(name, info.file_size, chunks)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and would silently lose what follows."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from None


def _tar_members(archive: Path, file: IO[bytes]) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode="r:*", tarinfo=_StrictHeader) as opened:
        is_compressed = opened.fileobj is not file
        while (info := opened.next()) is not None:
            opened.members.clear()  # type: ignore[attr-defined]  # Or it would keep a record of every member.
            name = _inside(archive, info.name)
            chunks = partial(_chunks, archive, name, partial(opened.extractfile, info))
            if info.issym():
                yield Member(name, 0, chunks, link=_link_target(archive, name, info.linkname))
            elif info.islnk():
                yield Member(name, 0, chunks, link=_inside(archive, info.linkname, f"{name} -> {info.linkname}"))
            elif info.isfile():
                span = None if is_compressed or info.issparse() else Span(info.offset_data, info.size)
                yield Member(name, info.size, chunks, span)
        while is_compressed and opened.fileobj and opened.fileobj.read(1 << 20):
            pass  # The checksum comes last.
