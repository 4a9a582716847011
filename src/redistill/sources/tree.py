"""Folders of images, on disk or inside an archive, less their junk and redistill's own outputs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from redistill.sources.decode import EXTENSIONS

_JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


class Entries(NamedTuple):
    """What one folder holds. The images and folders are sorted."""

    images: list[str]
    folders: list[str]
    markers: list[str]
    """Files whose names suggest that redistill wrote here."""


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in _JUNK_FOLDERS


def is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def is_marker(name: str) -> bool:
    is_claim = name.startswith(".progress") and name.endswith(".json")
    return is_claim or name in ("manifest.json", "recipe.yaml", ".redistill-run")


class Tree(ABC):
    """Its paths are text, with `/`."""

    @abstractmethod
    def scan(self, folder: str) -> Iterable[tuple[str, bool]]:
        """Each name in `folder`, and whether it is a folder's."""

    @abstractmethod
    def read(self, path: str, most: int = -1) -> bytes | None:
        """The first bytes of a file, or None if there is no such file."""

    def real(self, folder: str) -> str:
        """The path with its links followed."""
        return folder

    def shown(self, path: str) -> str:
        """The path as a message gives it."""
        return path

    def entries(self, folder: str) -> Entries:
        found = Entries([], [], [])
        for name, is_folder in self.scan(folder):
            if is_folder:
                if not is_junk(name):
                    found.folders.append(name)
            elif is_image(name):
                if name[0] != ".":
                    found.images.append(name)
            elif is_marker(name):
                found.markers.append(name)
        found.images.sort()
        found.folders.sort()
        return found

    def walk(self, root: str, below: str = "") -> Iterator[tuple[str, list[str]]]:
        """Each folder from `root/below` down that has images: its path below `root`, and their names.

        Our outputs are never data, so they are left out, unless `root` itself is one.
        """
        return self._walk(root, below, (self.real(root),) if below else ())

    def has_images(self, root: str, below: str = "") -> bool:
        return next(self.walk(root, below), None) is not None

    def image_folders(self, root: str) -> Iterator[str]:
        """The folders in `root` that have images at any depth."""
        return (folder for folder in self.entries(root).folders if self.has_images(root, folder))

    def _walk(self, root: str, below: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
        real = self.real(f"{root}/{below}" if below else root)
        if real in ancestors:  # A link back up would never end.
            return
        entries = self.entries(real)
        if below and (self._is_output(real, entries) or self._is_run(real, entries)):
            return
        if entries.images:
            yield below, entries.images
        for folder in entries.folders:
            yield from self._walk(root, f"{below}/{folder}" if below else folder, (*ancestors, real))

    def _is_output(self, folder: str, entries: Entries) -> bool:
        if any(name.startswith(".") for name in entries.markers):
            return True
        return "manifest.json" in entries.markers and b'"format": "redistill"' in self._head(folder, "manifest.json")

    def _is_run(self, folder: str, entries: Entries) -> bool:
        """A saved recipe alone is not enough: someone may have copied it in among their images."""
        if "recipe.yaml" not in entries.markers:
            return False
        if not self._head(folder, "recipe.yaml").startswith(b"# Saved by redistill."):
            return False
        inner = (f"{folder}/{name}" for name in entries.folders)
        return any(self._is_output(path, self.entries(path)) for path in inner)

    def _head(self, folder: str, name: str) -> bytes:
        return self.read(f"{folder}/{name}", 64) or b""


class DiskTree(Tree):
    def scan(self, folder: str) -> Iterable[tuple[str, bool]]:
        with os.scandir(folder) as entries:
            return [(entry.name, entry.is_dir()) for entry in entries]

    def read(self, path: str, most: int = -1) -> bytes | None:
        with suppress(FileNotFoundError, IsADirectoryError), open(path, "rb") as file:
            return file.read(most)
        return None

    def real(self, folder: str) -> str:
        return os.path.realpath(folder)


DISK = DiskTree()
