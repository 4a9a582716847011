"""The distilled images, as later stages know them: those that recover will make, or those in a folder."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from redistill.batches.cache import decoded_bytes
from redistill.errors import RedistillError, listed
from redistill.jobs.origins import Origin, origins_of
from redistill.jobs.teachers import TeacherInfo
from redistill.labels.store import LabelStore, Layout, read_catalog
from redistill.models.classes import Classes
from redistill.models.info import ModelInfo
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import warn
from redistill.sources.class_list import made_for, open_set, read_class_list, with_class_names
from redistill.sources.folder import FolderSource
from redistill.sources.listing import LAYOUT, has_images
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.store.files import digest_of_json
from redistill.store.manifest import MANIFEST, Manifest, Spec, manifest_of, read_manifest
from redistill.store.output import is_inside, is_output, is_same


def are_given(folder: Path) -> bool:
    """Whether it is an image folder of the user's, which is only read."""
    return not is_output(folder) and has_images(folder)


class ImagesInfo(ABC):
    folder: Path
    spec: Spec | None
    """None for the user's own images."""
    identity: str
    count: int
    skipped: Sequence[str] = ()
    """The files in the folder that are not used."""
    chosen_classes: bool
    """Whether `recover.classes` picked the classes."""
    made_with_labels = False
    """Whether recover has saved, or may save, a soft label for each image."""
    model_info: ModelInfo | None = None
    """The classes and preprocessing that the images were made for, if recover recorded them."""

    @property
    def classes(self) -> Classes:
        """The classes in the set's own order, whatever the teacher's."""
        assert self.model_info is not None
        return self.model_info.classes

    @abstractmethod
    def classes_for(self, model_info: ModelInfo) -> tuple[Classes, list[int]]:
        """A network's classes, named by this set if they had no names, and the indices of those that have images."""

    @abstractmethod
    def extremes(self, image_size: int, exact: bool) -> tuple[int, int]:
        """The longest side of any image, and the bytes of all their names. Unless `exact`, the side is a guess."""

    @abstractmethod
    def decoded_bytes(self, model_info: ModelInfo) -> int: ...

    @abstractmethod
    def open(self) -> FolderSource: ...

    @property
    def mosaic(self) -> int:
        """The tiles along each side, if recover made mosaics, and else 1."""
        return int(self.spec.settings.get("recover.mosaic", 1)) if self.spec else 1

    @property
    def keeps_values(self) -> bool:
        """Whether recover saves `original.safetensors` beside the image files."""
        settings = self.spec.settings if self.spec else {}
        return settings.get("recover.format") == "float" or "data.whiten" in settings

    def saved_size(self, teacher_size: int) -> int:
        """The side in pixels at which recover saves the images. For the user's own images it is a guess."""
        return int(self.spec.settings["recover.image_size"] or teacher_size) if self.spec else teacher_size

    def origins(self) -> list[Origin]:
        return [] if self.spec is None else origins_of(self.spec, self.folder)

    def given(self, without: Sequence[str] | None = None) -> list[Source]:
        """The images, if they are the user's own, which may be real ones. `without` takes the place of `skipped`."""
        return []

    def changes_since(self, labels: Path, manifest: Manifest) -> list[str]:
        """How the image files differ from the files that a label store was made for."""
        return []

    def require_labelled_by(self, store: LabelStore) -> None:
        """Refuse image files that differ from the files that `store` was made for."""
        return None


@dataclass(eq=False)
class PlannedImages(ImagesInfo):
    folder: Path
    spec: Spec
    _classes: list[int]
    count: int
    _names: Callable[[], list[str]]
    model_info: ModelInfo | None
    made_with_labels: bool

    def __post_init__(self) -> None:
        self.identity = self.spec.identity
        self.chosen_classes = self.spec.settings["recover.classes"] is not None

    def classes_for(self, model_info: ModelInfo) -> tuple[Classes, list[int]]:
        return model_info.classes, self._classes

    def extremes(self, image_size: int, exact: bool) -> tuple[int, int]:
        name_bytes = sum(len(os.fsencode(name)) + 1 for name in self._names()) if exact else 30 * self.count
        return self.saved_size(image_size), name_bytes

    def decoded_bytes(self, model_info: ModelInfo) -> int:
        preprocessing = model_info.preprocessing
        return self.count * preprocessing.channels * self.saved_size(preprocessing.image_size) ** 2

    def open(self) -> FolderSource:
        images = open_set(self.folder)
        if set(images.names) != set(self._names()):
            raise RedistillError(f"the images in {self.folder} changed while this command ran. Run it again.")
        return images


class FolderImages(ImagesInfo):
    """The folder is listed, and its images are read, only when a stage asks."""

    def __init__(self, recipe: Recipe, split: Split, teacher: TeacherInfo | None) -> None:
        self.folder = recipe.folder("recover")
        self._manifest = read_manifest(self.folder / MANIFEST)
        self.spec = self._manifest.spec if self._manifest else None
        self.model_info = made_for(self._manifest)
        self._class_list = read_class_list(self.folder)
        self.made_with_labels = self._manifest is not None and IMAGE_LABELS in self._manifest.files
        self._recipe = recipe
        self._split = split
        self._teacher = teacher
        chosen = self.spec.settings.get("recover.classes") if self.spec else recipe.recover.classes
        self.chosen_classes = chosen is not None

    @cached_property
    def listed(self) -> FolderSource:
        """All the folder's files. The classes are the subfolders' names, which enter the fingerprint."""
        if not self.folder.is_dir():
            raise RedistillError(f"recover.dir is {self.folder}, which is not a folder. {LAYOUT.format(self.folder)}")
        return FolderSource(self.folder).decoded_as(self._recipe.data.decoding)

    @cached_property
    def _named(self) -> FolderSource:
        return with_class_names(self.listed, self._class_list)

    @property
    def classes(self) -> Classes:
        """The stored list, and then any class folders that it lacks."""
        if self._class_list is None:
            return Classes(names=tuple(self.listed.classes))
        stored = self._class_list.classes
        return stored.model_copy(update={"names": tuple(dict.fromkeys([*stored.names, *self._named.classes]))})

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        """Recover's identity while its folder is as it left it; otherwise the folder's contents."""
        manifest, images = self._manifest, self.listed
        as_left = manifest and manifest.spec.extent and set(images.names) == {n for n in manifest.files if "/" in n}
        if manifest and as_left and not manifest.problems(self.folder, deep=images.is_small):
            return manifest.spec.identity
        identity = images.fingerprint()
        if self.model_info is None and self._named.classes != images.classes:
            identity += f" named {digest_of_json([self._named.classes, self._named.targets.tolist()])}"
        if self._left_out_classes:
            identity += f" of classes {sorted(self._recipe.recover.classes or ())}"
        if self._holds_out:
            identity += (
                f" less {self._split.settings.holdout} with seed {self._split.seed}{self._split.groups.identity}"
            )
        return identity

    @cached_property
    def _left_out_classes(self) -> set[int]:
        """The positions in `_named.classes` of those that `recover.classes` leaves out of the user's own images."""
        chosen, names = self._recipe.recover.classes, self._named.classes
        if self.spec or chosen is None:
            return set()
        indices = (self._teacher.model_info.classes if self._teacher else self.classes).indices(names, self.folder)
        if absent := sorted(set(chosen) - set(indices)):
            problem = f"{self.folder} has no images of these of recover.classes: {listed(list(map(str, absent)))}"
            if len(absent) == len(chosen):
                raise RedistillError(f"{problem}. Choose classes that it has, or set recover.classes=null.")
            warn(problem)
        return {position for position, index in enumerate(indices) if index not in set(chosen)}

    @cached_property
    def _holds_out(self) -> bool:
        """Whether these are the real training images, of which the validation images must be left out."""
        train = self._recipe.data.train
        if self.spec or train is None or not is_inside(self.folder, train) or not self._split.holds_out:
            return False
        if not is_same(getattr(self._split.listed_train, "root", train), self.folder):
            return False
        # Labels or a student that were made from the whole folder stay usable, and their overlap is counted.
        made = [manifest_of(self._recipe, stage) for stage in ("relabel", "train")]
        return self.listed.fingerprint() not in [manifest.spec.inputs.get("images") for manifest in made if manifest]

    @cached_property
    def _used(self) -> FolderSource:
        images = self._named.readable(self._recipe.data.skip_unreadable)
        unused = np.isin(images.targets, list(self._left_out_classes))
        if self._holds_out and (held_out := self._split.held_out):
            unused |= np.isin(images.positions, held_out.positions)
        return images.subset(np.flatnonzero(~unused))

    def open(self) -> FolderSource:
        return self._used

    def given(self, without: Sequence[str] | None = None) -> list[Source]:
        if self.spec:
            return []
        if without is None:
            return [self._used]
        unwanted = set(without)
        return [self._named.subset(np.flatnonzero([name not in unwanted for name in self.listed.names]))]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self._used)

    @property
    def skipped(self) -> Sequence[str]:  # type: ignore[override]
        return self._used.left_out()

    def classes_for(self, model_info: ModelInfo) -> tuple[Classes, list[int]]:
        classes, names = model_info.classes, self._named.classes
        if not classes.named and self._class_list and len(self._class_list.classes.names) == len(classes.names):
            classes = self._class_list.classes
        indices = classes.indices(names, self.listed.where)
        present = [index for position, index in enumerate(indices) if position not in self._left_out_classes]
        return classes.adopt(names), present

    def extremes(self, image_size: int, exact: bool) -> tuple[int, int]:
        longest = int(self._used.shapes(np.arange(self.count)).max()) if exact else self.saved_size(image_size)
        return longest, len(self.listed.names.text)

    def decoded_bytes(self, model_info: ModelInfo) -> int:
        return decoded_bytes(self.listed, model_info.preprocessing.channels)

    def changes_since(self, labels: Path, manifest: Manifest) -> list[str]:
        with suppress(RedistillError):  # A damaged catalog is no change in the images: relabel writes it again.
            skipped = manifest.details_as(Layout, labels).skipped
            changes = self.listed.changes(read_catalog(labels, manifest), skipped, deep=self.listed.is_small)
            return [f"in {self.folder}, {change}" for change in changes]
        return []

    def require_labelled_by(self, store: LabelStore) -> None:
        self.listed.as_labelled(store.catalog(), store.layout.skipped, store.folder, deep=self.listed.is_small)
