"""Image files that lie inside a few large files: WebDataset shards, Parquet, or a folder from `save_to_disk`.

Each is indexed once. A plain tar is then read where it lies, and the rest from a copy in the cache.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import torch

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.runtime.console import say
from redistill.sources.archives import check_unpacked_size
from redistill.sources.cache import made_once, state_of
from redistill.sources.labels import reading_settings
from redistill.sources.listing import Listing
from redistill.sources.source import EncodedSource
from redistill.store.files import load_checked, pack_checked

Place = tuple[int, int, int, bool]
"""An image's shard, offset and size, and whether that offset is in the copy."""
Copy = Callable[[int, Iterable[bytes]], Place]
"""Appends an image of a shard to the copy."""
Reader = Callable[[Sequence[Path], str, Data, Copy], tuple[Listing, list[Place]]]
"""Lists the images of some files, and says where each lies."""


class PackedSource(EncodedSource):
    def __init__(self, files: Sequence[Path], where: str, data: Data, read: Reader) -> None:
        """`read` is called only if the cache has no index of `files` as they are now."""

        def make(folder: Path) -> None:
            say(f"indexing {where}, once, into {folder}")
            with open(folder / "images.bin", "wb") as copied:

                def copy(shard: int, chunks: Iterable[bytes]) -> Place:
                    offset = copied.tell()
                    for chunk in chunks:
                        check_unpacked_size(where, copied.tell() + len(chunk), data.max_unpack_gb)
                        copied.write(chunk)
                    return shard, offset, copied.tell() - offset, True

                listing, places = read(files, where, data, copy)
            index, notes = listing.facts()
            (folder / "index.safetensors").write_bytes(pack_checked(index | {"places": torch.tensor(places)}, notes))

        self._folder = made_once("indexes", files, reading_settings(data), make)
        loaded = load_checked((self._folder / "index.safetensors").read_bytes())
        if loaded is None:
            raise RedistillError(f"the cache's index of {where} is damaged. Delete {self._folder}.")
        super().__init__(where, Listing.from_facts(loaded))
        self._files = list(files)
        self._places = loaded[0]["places"]

    def path(self, position: int) -> str:
        return f"{self._files[self._places.numpy()[position, 0]]}/{self.names[position]}"

    @cached_property
    def sizes(self) -> torch.Tensor:
        return self._places[:, 2].contiguous()

    def _state(self) -> tuple[Path, str]:
        return self._folder, state_of(self._files)

    def _bytes(self, position: int) -> bytes:
        """No file stays open, so a source can be forked or pickled, and many shards need no more handles than one."""
        shard, offset, size, is_copied = self._places.numpy()[position].tolist()
        with open(self._folder / "images.bin" if is_copied else self._files[shard], "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(size)
