"""Writing a file whose name the user chose. It replaces only what redistill wrote, and only if nobody has edited that.

Neither a suffix nor a header shows whose a file is: predictions that were corrected by hand have both. So a hidden
file beside each output, `.NAME.redistill`, records its digest.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from redistill.errors import RedistillError
from redistill.store.files import digest_of_file, write_whole


def _record_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.redistill")


def is_recorded(file: Path) -> bool:
    return _record_of(file).is_file()


def is_replaceable(file: Path) -> bool:
    if not os.path.lexists(file):
        return True
    if not file.is_file() or not is_recorded(file):
        return False
    return digest_of_file(file).encode() in _record_of(file).read_bytes().split()


def require_replaceable(file: Path) -> None:
    if not is_replaceable(file):
        raise RedistillError(
            f"{file} exists, and redistill did not write it, or it was edited since. Choose another name, or move it."
        )


@contextmanager
def replacing(file: Path, overwrite: bool = False) -> Iterator[Path]:
    """Gives a path to write, in an empty folder. If the block succeeds, that folder's files move beside `file`."""
    if not overwrite:
        require_replaceable(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".", file.parent) as scratch:
        yield Path(scratch, file.name)
        moves = {new: file.with_name(new.name) for new in Path(scratch).iterdir()}
        for old in () if overwrite else moves.values():
            require_replaceable(old)
        for new, old in moves.items():
            # With both digests recorded, the file is known as ours on either side of a kill.
            digests = [digest_of_file(path) for path in (old, new) if path.exists()]
            write_whole(_record_of(old), "\n".join(digests).encode())
            new.replace(old)
