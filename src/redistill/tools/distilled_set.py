"""What of a finished run is passed on: its images, its labels and its student's recipe, checked against each other."""

from dataclasses import dataclass
from pathlib import Path

from redistill.errors import RedistillError, listed
from redistill.labels.store import LabelStore, Layout
from redistill.recipe.loading import changed, load_recipe
from redistill.recipe.saved import SAVED_NAME, is_run_folder
from redistill.recipe.schema import DEFAULTS, Recipe
from redistill.runtime.console import notice
from redistill.sources.folder import FolderSource
from redistill.stages.label_sources import LABEL_SOURCES
from redistill.stages.order import read_products
from redistill.stages.origins import REAL_IMAGES
from redistill.store.manifest import MANIFEST, Manifest, read_manifest, require_manifest
from redistill.store.report import REPORT, Report


@dataclass(frozen=True)
class DistilledSet:
    recipe: Recipe
    """The author's, with its paths."""
    images: FolderSource
    """Those that the student sees, without any that were held out or skipped."""
    images_manifest: Manifest | None
    """None unless they are just as recover left them."""
    labels: Manifest | None
    """None for a student of hard labels."""
    layout: Layout
    student: Manifest | None
    """None if no student has been trained on these labels."""

    @property
    def image_names(self) -> list[str]:
        return [self.images.names[position] for position in self.images.positions.tolist()]

    @property
    def report(self) -> Report | None:
        if self.student is None:
            return None
        return Report.model_validate_json(self.student.read_file(self.recipe.folder("train"), REPORT))

    def real_content(self) -> str | None:
        """How the images show real ones, or None if they were made from noise."""
        if self.images_manifest is None:
            return "recover did not make these images, so they may be real ones"
        spec = self.images_manifest.spec
        if REAL_IMAGES not in spec.inputs or spec.settings.get("recover.start") == "noise":
            return None
        if spec.settings.get("recover.optimise"):
            return "these images started as real training images, and may still show them"
        return "these images are real training images, or parts of them"


def read_set(run_dir: Path) -> DistilledSet:
    if not is_run_folder(run_dir) or not (run_dir / SAVED_NAME).is_file():
        raise RedistillError(
            f"{run_dir} is not a run folder with a {SAVED_NAME}. Name the --run-dir of a finished run."
        )
    recipe = load_recipe(run_dir / SAVED_NAME, run_dir)
    student = read_manifest(recipe.folder("train") / MANIFEST)
    if student is not None:
        recipe = changed(recipe, {key: value for key, value in student.spec.settings.items() if key in DEFAULTS})
    if recipe.train.labels == "online":
        raise RedistillError(
            f"the student of {run_dir} asks its teacher for labels as it trains, and a pack holds no teacher. "
            "Store them first: run again with --overwrite --set train.labels=stored."
        )
    if recipe.train.labels == "hard":
        return _with_hard_labels(recipe, student)

    folder = recipe.folder("relabel")
    labels = require_manifest(folder, "labels", "relabel")
    if problems := [f"{folder / name} {problem}" for name, problem in labels.problems(folder, deep=True).items()]:
        raise RedistillError(f"{listed(problems)}. `redistill relabel` rebuilds a damaged shard.")
    store = LabelStore(folder)
    images = FolderSource(recipe.folder("recover")).as_labelled(
        store.catalog(), store.layout.skipped, folder, deep=True
    )
    if student is not None and not student.spec.inputs.get("labels", "").startswith(labels.spec.lineage):
        notice(f"{recipe.folder('train')} was trained on other labels, so the card gives no score for it")
        student = None
    return DistilledSet(recipe, images, _as_recovered(images), labels, store.layout, student)


def _with_hard_labels(recipe: Recipe, student: Manifest | None) -> DistilledSet:
    """With no label store to record the teacher's preprocessing, the recipe must state it."""
    products = read_products(recipe, "train")
    layout = LABEL_SOURCES["hard"](recipe, products).layout
    images = products.require_images(recipe).open()
    indices = layout.card.classes.indices(images.classes, images.where)
    if list(indices) != sorted(indices):
        notice("with hard labels a pack's classes are in their folders' order, so the student's outputs will be too")
    preprocessing = layout.card.preprocessing
    stated = {f"data.{key}": getattr(preprocessing, key) for key in ("image_size", "channels", "mean", "std")}
    return DistilledSet(changed(recipe, stated), images, _as_recovered(images), None, layout, student)


def _as_recovered(images: FolderSource) -> Manifest | None:
    manifest = read_manifest(images.root / MANIFEST)
    if manifest is None or len(images) != len(manifest.files) or set(images.names) != set(manifest.files):
        return None
    return None if manifest.problems(images.root, deep=True) else manifest
