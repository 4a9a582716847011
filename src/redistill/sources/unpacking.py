"""An archive as a folder of plain files, for what cannot read it in place."""

import os
from pathlib import Path

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.runtime.console import say
from redistill.sources.cache import check_unpacked_size, entry_for, holding, making
from redistill.sources.members import is_archive, members, points_outside
from redistill.sources.tree import is_junk

__all__ = ["extract", "is_archive", "unpacked", "unwrapped"]

MAX_GB = Data().max_unpack_gb


def unpacked(archive: Path, max_gb: float = MAX_GB) -> Path:
    """The cache's folder with the contents of a zip or tar, which is unpacked on first use. Only read it."""
    if not archive.is_file():
        raise RedistillError(f"{archive} is not a file. Check the path.")
    entry = entry_for("unpacked", [archive])
    if not entry.is_dir():
        with holding(entry):
            if not entry.is_dir():
                say(f"unpacking {archive}, once, into {entry}")
                with making(entry) as folder:
                    extract(archive, folder, max_gb)
    return entry


def unwrapped(folder: Path) -> Path:
    """The first folder from `folder` down that holds anything but one folder. Junk does not count."""
    while True:
        inner = [path for path in folder.iterdir() if not is_junk(path.name)]
        if len(inner) != 1 or not inner[0].is_dir() or inner[0].is_symlink():
            return folder
        folder = inner[0]


def extract(archive: Path, folder: Path, max_gb: float = MAX_GB) -> None:
    """Unpacks into `folder`, which must be empty. After a refusal the caller deletes it."""
    links: dict[str, str] = {}
    total = 0
    try:
        for member in members(archive):
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.link is not None:
                links[member.name] = member.link
                continue
            total += member.size
            check_unpacked_size(archive, total, max_gb)
            with path.open("wb") as file:
                file.writelines(member.chunks())
        # Links come last, so that nothing is ever written through one.
        for name, target in links.items():
            (folder / name).symlink_to(os.path.relpath(folder / target, (folder / name).parent))
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        name = os.path.relpath(error.filename2 or error.filename, folder)
        raise RedistillError(f"{archive} uses the name {name} for two things. Make the archive again.") from None
    for name in links:
        if not Path(os.path.realpath(folder / name)).is_relative_to(folder.resolve()):
            raise points_outside(archive, name)
