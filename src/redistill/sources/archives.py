"""Zip and tar files, which hold class folders or WebDataset samples."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from redistill.errors import RedistillError
from redistill.recipe.schema import Data
from redistill.sources import webdataset
from redistill.sources.index import Builder, indexed, parts_of
from redistill.sources.listing import list_tree, require_labels, split_folders
from redistill.sources.members import members
from redistill.sources.source import Parts
from redistill.sources.tree import Tree, is_image, is_junk, is_marker

_LABEL_FILES = (".cls", ".json", "val_annotations.txt", "loc_val_solution.csv")


def archive_parts(files: Sequence[Path], where: str, data: Data) -> Parts:
    return parts_of(indexed(files, where, data, partial(_build, files, where, data)), where)


def _build(files: Sequence[Path], where: str, data: Data, builder: Builder) -> None:
    archives = {path: _places(builder, number, path) for number, path in enumerate(files)}
    if webdataset.is_webdataset(builder, archives, data):
        webdataset.add_samples(builder, archives, where, data)
        return
    tree = _ArchiveTree(builder, archives, where)
    root = _unwrapped(tree)
    for split in split_folders(tree, root) or [""]:
        folder = posixpath.join(root, split).rstrip("/")
        try:
            if split:
                require_labels(tree, root, split)
            listing = list_tree(tree, folder or "/")
        except RedistillError as error:
            if not split:
                raise
            builder.add_problem(split, error)
        else:
            builder.add_part(split, listing, [tree.places[f"{folder}/{name}"] for name in listing.names], folder)


def _is_wanted(name: str) -> bool:
    *folders, file = name.split("/")
    if any(map(is_junk, folders)):
        return False
    return is_marker(file) or (not is_junk(file) and (is_image(file) or file.lower().endswith(_LABEL_FILES)))


def _places(builder: Builder, number: int, archive: Path) -> dict[str, int]:
    """The place of each image and label file of one archive, by its name."""
    places = {}
    links = {}
    for member in members(archive):
        if member.link is not None:
            links[member.name] = member.link
        elif _is_wanted(member.name) and member.span is not None:
            places[member.name] = builder.in_place(number, member.span, member.size)
        elif _is_wanted(member.name):
            places[member.name] = builder.copied(number, member.chunks())
    _follow(links, places, archive)
    return places


def _follow(links: dict[str, str], places: dict[str, int], archive: Path) -> None:
    """Gives each link, to a file or a folder, the places of what it stands for. Modifies `places` in place."""
    folder_links = {}
    for name, given in links.items():
        target = links.get(given, given)
        if target in places:
            places[name] = places[target]
        elif _is_wanted(name):
            raise RedistillError(f"{archive}: {name} is a link to {target}, which is no image in it. Make it again.")
        elif not f"{name}/".startswith(f"{target}/"):  # A link back up would never end.
            folder_links[name] = target
    files = list(places.items())
    for name, target in folder_links.items():
        inside = ((path, place) for path, place in files if path.startswith(f"{target}/"))
        places.update({name + path.removeprefix(target): place for path, place in inside})


class _ArchiveTree(Tree):
    """The members of some archives as one folder, `/`."""

    def __init__(self, builder: Builder, archives: dict[Path, dict[str, int]], where: str) -> None:
        self._builder = builder
        self._where = where
        self.places: dict[str, int] = {}
        self._folders: dict[str, dict[str, bool]] = defaultdict(dict)
        for archive, places in archives.items():
            for name, place in places.items():
                if f"/{name}" in self.places and is_image(name):
                    raise RedistillError(f"{archive} and another of {where} both hold {name}. Name only one of them.")
                self.places[f"/{name}"] = place
                self._enter(f"/{name}")

    def _enter(self, path: str) -> None:
        is_folder = False
        while path:
            path, _, name = path.rpartition("/")
            if name in self._folders[path or "/"]:
                return
            self._folders[path or "/"][name] = is_folder
            is_folder = True

    def real(self, folder: str) -> str:
        return "/" + folder.lstrip("/")

    def shown(self, path: str) -> str:
        return self._where + self.real(path).rstrip("/")

    def scan(self, folder: str) -> Iterable[tuple[str, bool]]:
        return self._folders[self.real(folder)].items()

    def read(self, path: str, most: int = -1) -> bytes | None:
        place = self.places.get(self.real(path))
        if place is None:
            return None
        data = self._builder.read(place, self.shown(path))
        return data if most < 0 else data[:most]


def _unwrapped(tree: Tree) -> str:
    """The folder of the classes or splits, below any folders that only wrap it."""
    root = "/"
    while True:
        folders = list(islice(tree.image_folders(root), 2))
        if not folders:  # An archive of a stage's output, which `image_folders` leaves out.
            folders = tree.entries(root).folders
        if len(folders) != 1 or not tree.entries(posixpath.join(root, folders[0])).folders:
            return root
        root = posixpath.join(root, folders[0])
