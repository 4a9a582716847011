"""The part of a finished run that a pack passes on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError, listed
from redistill.jobs.label_sources import LABEL_SOURCES
from redistill.jobs.order import read_products
from redistill.jobs.originals import ORIGINAL, original_file
from redistill.labels.image_labels import ImageLabels, read_image_labels
from redistill.labels.store import LabelStore, Layout
from redistill.recipe.loading import changed
from redistill.recipe.schema import DEFAULTS, Recipe
from redistill.recipe.stored import STORED
from redistill.runtime.console import notice
from redistill.sources.class_list import open_set
from redistill.sources.folder import FolderSource
from redistill.store.manifest import MANIFEST, Manifest, manifest_of, read_manifest
from redistill.store.output import is_same
from redistill.tools.real_content import RealContent
from redistill.tools.run_folder import RunFolder


@dataclass(frozen=True)
class DistilledSet:
    recipe: Recipe
    """The author's recipe, with its paths."""
    images: FolderSource
    """The images that the student sees, without any that were held out or skipped."""
    images_manifest: Manifest | None
    """None unless the images are just as recover left them."""
    labels: LabelStore | None
    layout: Layout
    student: Manifest | None
    """None if no student has been trained on these images and labels."""
    image_labels: ImageLabels | None
    tensor_files: list[Path]
    """What lies beside the images and belongs to the set: its unclamped or whitened values, and its stored tensors."""
    real_content: RealContent

    @property
    def file_options(self) -> dict[str, Any]:
        """The options that name files or folders of the author's, each under its dotted key."""
        specs = [manifest.spec for manifest in (self.images_manifest, self.student) if manifest]
        found = (re.fullmatch(r"content of (\w+\.options)\.(.+)", name) for spec in specs for name in spec.inputs)
        settings = {key: value for spec in specs for key, value in spec.settings.items()}
        return {f"{match[1]}.{match[2]}": settings[match[1]].get(match[2]) for match in found if match}


def read_set(folder: Path) -> DistilledSet:
    """`folder` is a run's, or a student's. The user is told if its images show real ones."""
    outputs = RunFolder(folder)
    recipe = outputs.recipe
    if recipe is None or not (outputs.is_run or "student" in outputs.finished):
        raise RedistillError(f"{folder} is not a run folder or a student's, with its recipe. Name a finished run.")
    student = manifest_of(recipe, "train")
    if student is not None:
        recipe = changed(recipe, {key: value for key, value in student.spec.settings.items() if key in DEFAULTS})
    if recipe.train.labels == "online":
        raise RedistillError(
            f"the student of {folder} asks its teacher for labels as it trains, and a pack holds no teacher. "
            "Store them first: run again with --overwrite --set train.labels=stored."
        )

    if recipe.train.labels == "stored":
        labels = LabelStore(recipe.folder("relabel"))
        if problems := labels.manifest.problems(labels.folder, deep=True):
            damaged = [f"{labels.folder / name} {problem}" for name, problem in problems.items()]
            raise RedistillError(f"{listed(damaged)}. `redistill relabel` rebuilds a damaged shard.")
        layout = labels.layout
        images = open_set(outputs.images).as_labelled(labels.catalog(), layout.skipped, labels.folder, deep=True)
        images = images.decoded_as(layout.model_info.preprocessing.decoding)
        is_current = student and student.spec.inputs.get("labels", "").startswith(labels.manifest.spec.lineage)
    else:
        products = read_products(recipe, "train")
        labels, layout = None, LABEL_SOURCES[recipe.train.labels](recipe, products).layout
        images = products.require_images(recipe).open()
        is_current = student and student.spec.inputs.get("images") == products.require_images(recipe).identity
    # Whoever pulls the pack has neither the teacher nor the real images that decided the preprocessing.
    recipe = changed(recipe, layout.model_info.preprocessing.as_settings())
    if student and not is_current:
        notice(f"{recipe.folder('train')} was trained on other images or labels, so the card gives no score")

    manifest = _if_untouched(images)
    if manifest is None:
        recipe = _without_manifest(recipe)
    image_labels = read_image_labels(images.root)
    if image_labels is None and recipe.train.labels == "image":
        image_labels = read_image_labels(recipe.folder("train")) if is_current else None
        if image_labels is None:
            raise RedistillError(f"the teacher is yet to label the images of {folder}. Run `redistill train` first.")
    student = student if is_current else None
    tensor_files, real_content = _tensor_files(recipe, manifest), RealContent.of(recipe, manifest)
    if any(real_content):
        notice(f"{real_content}. Share them only if you may share the originals.")
    return DistilledSet(recipe, images, manifest, labels, layout, student, image_labels, tensor_files, real_content)


def _without_manifest(recipe: Recipe) -> Recipe:
    """For images that are packed as pixels alone. Those are only the chosen classes', and bring no learnt rate."""
    changes: dict[str, Any] = {"recover.classes": None}
    stale = manifest_of(recipe, "recover")
    if recipe.train.lr == "own" and stale and "student_lr" in stale.details:
        changes["train.lr"] = stale.details["student_lr"]
    return changed(recipe, changes)


def _tensor_files(recipe: Recipe, manifest: Manifest | None) -> list[Path]:
    folder, used = recipe.folder("recover"), original_file(recipe)
    if used and not is_same(used.parent, folder):
        raise RedistillError(
            f"this student works in the whitening of {used}, which is another set's, and is not packed"
        )
    if manifest:
        return [folder / name for name in (ORIGINAL, STORED) if name in manifest.files]
    if recipe.data.whiten != "none" and not used:
        raise RedistillError(
            f"this student works in the whitening of its real images, which a pack holds only with the images that "
            f"recover made, and those in {folder} are other ones. Train one with data.whiten=none, and pack that."
        )
    return [used] if used else []


def _if_untouched(images: FolderSource) -> Manifest | None:
    """The images' manifest, if they are exactly what recover wrote."""
    manifest = read_manifest(images.root / MANIFEST)
    if manifest is None or len(images) != len(images.names) or manifest.problems(images.root, deep=True):
        return None
    return manifest if set(images.names) == {name for name in manifest.files if "/" in name} else None
