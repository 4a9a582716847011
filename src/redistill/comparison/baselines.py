"""The recipes of a trial's other seeds, and of its baselines: the same student, labels and number of views."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from redistill.errors import RedistillError
from redistill.jobs.images import ImagesInfo
from redistill.jobs.label_sources import LABEL_SOURCES
from redistill.jobs.originals import imported_file
from redistill.labels.store import Layout
from redistill.methods import schedules
from redistill.methods.grouping import class_folders
from redistill.models.classes import Classes
from redistill.planning.planner import RunPlan
from redistill.recipe.loading import changed
from redistill.recipe.schema import NO_TEACHER, Recipe, Recover
from redistill.runtime.console import notice
from redistill.sources.class_list import CLASS_LIST, ClassList
from redistill.sources.decode import encode
from redistill.sources.folder import FolderSource
from redistill.sources.source import Source
from redistill.store.files import locked
from redistill.store.output import is_inside
from redistill.training.augmentations import AUGMENTATIONS

SHARED_KEYS = ("seed", "classes", "image_size", "format", "quality")
"""The `recover` keys that a baseline shares with its distilled set."""
_USUAL_RATES = {"sgd": 0.01, "adamw": 0.001, "muon": 0.012}
_STUDENT_RECIPES: dict[str, dict[str, Any]] = {
    "hard": {"train.labels": "hard", "train.loss": "kl"},  # Cross-entropy takes the place of a loss on logits.
    "image": {"train.labels": "image", "train.loss": "kl_t2", "train.temperature": 4, "train.hard_weight": 0.1},
    "view": {"train.labels": "stored", "train.loss": "kl_t2", "train.temperature": 4, "train.hard_weight": 0},
}


def reseeded(recipe: Recipe, number: int, stages: Sequence[str]) -> Recipe:
    """The recipe with the `number`-th seed, from 0, in each of these stages."""
    if number == 0:
        return recipe
    return changed(recipe, {f"{stage}.seed": recipe.seed_of(stage) + number for stage in stages} | {"train.dir": None})


def real_images(trial: RunPlan, base: Recover, method: str) -> Recipe:
    """`random` or `coreset`, with all that the trial has but its choice of pixels: classes, count, tiles, size, format.

    The recover settings that the method ignores are reset to `base`'s, so that cells share one baseline.
    """
    recipe, products = trial.recipe, trial.products
    labels = LABEL_SOURCES[recipe.train.labels](recipe, products)
    layout, epochs = labels.layout, labels.epochs
    products.split.require_train(f"the {method} baseline")
    if products.teacher is None and recipe.train.labels != "hard":
        raise RedistillError(f"the {method} baseline needs the teacher that made these labels. Set teacher.weights.")
    images = products.require_images(recipe)
    classes = sorted(set(images.classes_for(layout.model_info)[1]))
    ipc = max(1, round(layout.images / len(classes)))
    longer = layout.images / (ipc * len(classes))  # Other than 1 only for a folder of unequal classes.

    changes: dict[str, Any] = {f"recover.{key}": getattr(recipe.recover, key) for key in SHARED_KEYS}
    changes |= {"recover.method": method, "recover.ipc": ipc, "recover.ipc_start": None}
    changes |= _same_tiles(recipe, images, layout.model_info.preprocessing.image_size)
    changes |= {"recover.dir": None, "relabel.dir": None, "train.dir": None}
    changes |= {"relabel.epochs": max(1, round(layout.epochs * longer))}
    if images.spec is None:
        changes["recover.classes"] = classes
    if method == "coreset":
        changes["recover.candidates"] = max(base.candidates, 2 * ipc * changes["recover.mosaic"] ** 2)
    if original := imported_file(recipe, images):  # The baseline shares an imported set's whitening.
        changes["train.original"] = original
    changes |= _usual_rate(recipe)
    if products.teacher is None:
        changes |= _settings_without_teacher(layout, products.split.train)
    if len(layout.columns) > len(classes) and products.teacher:
        changes["relabel.all_logits"] = True
    if recipe.train.epochs:
        changes["train.epochs"] = max(1, round(epochs * longer))
    return changed(recipe.model_copy(update={"recover": base}), changes)


def _usual_rate(recipe: Recipe) -> dict[str, Any]:
    """Replaces `train.lr: own`, since real images come with no learnt rate."""
    if recipe.train.lr != "own":
        return {}
    rate = _USUAL_RATES[recipe.train.optimizer]
    notice(f"train.lr is own, and real images have no learnt rate, so the baselines take {rate}")
    return {"train.lr": rate}


def _settings_without_teacher(layout: Layout, real: Source) -> dict[str, Any]:
    """With no teacher to take them from, a baseline states the set's classes, size and normalisation."""
    classes = sorted(Classes(names=tuple(real.classes)).indices(layout.class_names, "the set"))
    return layout.model_info.preprocessing.as_settings() | {"teacher.model": NO_TEACHER, "recover.classes": classes}


def _same_tiles(recipe: Recipe, images: ImagesInfo, teacher_size: int) -> dict[str, Any]:
    """The settings that give each saved image as many pixels and tiles as `images` have, cropped in the same way."""
    size, views = images.saved_size(teacher_size), recipe.relabel
    if images.spec is None:  # The user's own. Beyond four times the teacher's size, hardly a crop gains any detail.
        source = images.open()
        size = min(int(np.median(source.shapes(source.spread(100)).min(axis=1))), 4 * teacher_size)
        tiles = max(views.within_tiles, views.shuffle_tiles)
    elif images.mosaic == 1 and recipe.recover.start == "patches":
        tiles = schedules.tiles(recipe.recover, size)
    else:
        return {"recover.mosaic": images.mosaic}
    size += -size % tiles
    changes: dict[str, Any] = {"recover.mosaic": tiles, "recover.image_size": None if size == teacher_size else size}
    if tiles > 1 and views.within_tiles == 1:  # Relabel does not know of these tiles, and crops across them.
        changes["relabel.within_tiles_share"] = 0.0
    return changes


def kind_of(recipe: Recipe) -> str:
    return recipe.train.labels if recipe.train.labels in ("hard", "image") else "view"


def under_labels(recipe: Recipe, kind: str) -> Recipe:
    """The same images, views and optimiser. Another kind of label than the recipe's gets a loss that suits it."""
    if kind == kind_of(recipe):
        return recipe
    given = recipe.train.options
    of_augmentation = AUGMENTATIONS[recipe.train.augmentation].options_type.model_fields
    changes = _STUDENT_RECIPES[kind] | {"train.dir": None}
    changes["train.options"] = {key: value for key, value in given.items() if key in of_augmentation}
    if kind == "view" and recipe.train.augmentation != "none":
        changes["train.labels"] = "online"
    elif kind == "view":
        epochs = recipe.train.epochs or recipe.relabel.epochs
        changes |= {
            "relabel.dir": None,
            "relabel.epochs": recipe.relabel.epochs if recipe.train.reuse_epochs else epochs,
        }
    return changed(recipe, changes)


def all_real_images(trial: RunPlan, epochs: int | None, copies: Path, write: bool) -> Recipe:
    """All the training images with hard labels. With no `epochs`: the trial's views, to the nearest epoch.

    A data set that cannot serve as `recover.dir` is first copied into one under `copies`, if `write`.
    """
    products, labels = trial.products, LABEL_SOURCES[trial.recipe.train.labels](trial.recipe, trial.products)
    layout = labels.layout
    train, named = products.split.train, trial.recipe.data.train
    # Held-out images are left out of `recover.dir` only if it lies in `data.train`, as an unpacked archive does not.
    if isinstance(train, FolderSource) and (not products.split.holds_out or (named and is_inside(train.root, named))):
        folder = train.root
    else:
        folder = copies / ("real-" + products.split.train_identity("the full-data baseline", -1).replace(" ", "-"))
    if write and not folder.exists():
        _copy(train, folder)
    present = products.require_images(trial.recipe).classes_for(layout.model_info)[1]
    used = np.isin(np.array(layout.model_info.classes.indices(train.classes, train.where))[train.targets], present)
    changes = {
        "train.original": imported_file(trial.recipe, products.require_images(trial.recipe)),
        **_usual_rate(trial.recipe),
        "recover.dir": folder,
        "recover.classes": sorted(present),
        "relabel.dir": None,
        "relabel.within_tiles": 1,  # Photos are no mosaics.
        "relabel.shuffle_tiles": 1,
        "train.epochs": epochs or max(1, round(labels.epochs * layout.images / used.sum())),
        "train.dir": None,
    }
    return changed(under_labels(trial.recipe, "hard"), changes)


def _copy(source: Source, folder: Path) -> None:
    with locked(folder.parent, ".lock-copy", wait_seconds=86_400):  # Every rank comes here.
        if folder.exists():
            return
        unfinished = folder.with_name(f".{folder.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        classes = Classes(names=tuple(source.classes))
        names = class_folders(Recover(), classes)
        for number, image in enumerate(source.read(np.arange(len(source)), 3)):
            file = unfinished / names[source.targets[number]] / f"{number:08d}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(encode(image, "png", 100))
        class_list = ClassList(classes=classes, folders={name: index for index, name in enumerate(names)})
        (unfinished / CLASS_LIST).write_bytes(class_list.pack())
        unfinished.rename(folder)
