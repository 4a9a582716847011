"""Converting an upstream label folder into a label store, for `import` and `train`. The source is only read."""

import argparse
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from redistill.batches.checking import TOLERANCE, logit_mismatch, sampled
from redistill.errors import RedistillError, listed
from redistill.jobs.order import read_products
from redistill.labels.codecs import CODECS
from redistill.labels.codecs.base import Fitted
from redistill.labels.store import LabelStore, Layout
from redistill.labels.writing import write_store
from redistill.models.classes import Classes
from redistill.models.frozen import Labeller
from redistill.models.info import IMAGENET_MEAN, IMAGENET_STD, ModelInfo, Preprocessing
from redistill.models.weights import weights_file
from redistill.recipe.loading import changed
from redistill.recipe.schema import DEFAULTS, Recipe
from redistill.runtime.console import say
from redistill.runtime.context import Runtime
from redistill.sources.folder import FolderSource
from redistill.store.manifest import Spec
from redistill.store.output import Output, is_inside
from redistill.upstream.label_folders import (
    DEFAULT_IMAGE_SIZE,
    DEFAULT_SEED,
    UpstreamLabels,
    UpstreamViews,
    is_upstream_folder,
)

# What Pillow finds in the header of an image that both read alike. Any other image is decoded both ways.
_PLAIN_HEADER = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression"}
# A check without a teacher needs this much to tell a mistake from chance.
_ENOUGH_BATCHES, _ENOUGH_VIEWS = 100, 1000

_UPSTREAM_EPOCHS = 300


def import_labels(
    source: Path,
    images: Path,
    out: Path,
    image_size: int,
    seed: int,
    checking: Recipe | None = None,
    overwrite: bool = False,
) -> None:
    """Convert `source`, whose labels were made from `images`, into `out`. `seed` is relabel's `--fkd-seed`.

    The teacher of the recipe `checking` computes some of the logits again.
    """
    for read in (source, images):
        if is_inside(out, read):
            raise RedistillError(f"{out} is inside {read}, which is never changed. Choose another folder.")
    upstream, folder = UpstreamLabels(source), FolderSource(images)
    views = UpstreamViews(upstream, folder, seed, image_size)
    _require_same_pixels(folder)
    spec = Spec(
        kind="labels",
        settings={"--fkd-seed": seed, "--image-size": image_size},
        inputs={"images": folder.fingerprint(), "upstream labels": upstream.fingerprint},
    )
    output = Output(out, spec)
    if checking is not None:
        model_info = _check_with_teacher(views, checking)
    elif output.is_finished():
        return
    else:
        _check_without_teacher(views)
        say(f"no teacher is named, so the labels are read as of {image_size} px crops, with ImageNet's mean and std")
        preprocessing = Preprocessing(image_size=image_size, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        classes = Classes.numbered(upstream.classes).adopt(folder.classes)
        model_info = ModelInfo(model="unknown", classes=classes, preprocessing=preprocessing)

    layout = Layout(
        teacher=model_info,
        columns=tuple(range(upstream.classes)),
        images=len(folder),
        epochs=upstream.epochs,
        batches=upstream.batches,
        views=len(folder),
        batch_size=upstream.batch_size,
        shard_batches=max(1, DEFAULTS["relabel.shard_views"] // upstream.batch_size),
        mix=upstream.mix,
        planner="upstream",
    )
    targets = folder.targets  # Upstream's own, if the folders' names do not say which classes they are.
    with suppress(RedistillError):
        targets = torch.tensor(model_info.classes.indices(folder.classes, images))[folder.targets]
    codec = Fitted(CODECS[upstream.codec](upstream.classes))
    write_store(output, layout, folder.catalog(targets), codec, views.read(), overwrite)


def _check_with_teacher(views: UpstreamViews, recipe: Recipe) -> ModelInfo:
    """Computing a few batches' logits again shows a wrong seed, crop size or image folder."""
    upstream = views.labels
    recipe = changed(recipe, {"data.image_size": views.image_size, "runtime.precision": "fp32"})
    teacher = read_products(recipe, "recover").require_teacher(recipe)
    if (count := len(teacher.model_info.classes.names)) != upstream.classes:
        raise RedistillError(
            f"{upstream.folder} has {upstream.classes} logits a view, but the teacher has {count} classes"
        )
    runtime = Runtime.start(recipe.runtime)
    preprocessing = teacher.model_info.preprocessing.model_copy(update={"image_size": views.image_size})
    labeller = Labeller(teacher.load(), preprocessing, runtime, train_mode=recipe.relabel.teacher_mode == "train")
    sample = list(views.read(only=sampled(upstream.epochs * upstream.batches)))
    if (mismatch := logit_mismatch(sample, views.images, labeller)) > TOLERANCE:
        raise RedistillError(
            f"the teacher's logits are {mismatch:.0%} away from those in {upstream.folder}. "
            f"Check --fkd-seed ({views.seed}), --image-size ({views.image_size}), --images ({views.images.where}) "
            f"and the teacher ({teacher.model_info.model})."
        )
    say(f"checked {len(sample)} batches against the teacher: the logits agree within {mismatch:.1%}")
    return teacher.model_info.model_copy(update={"preprocessing": preprocessing})


def _check_without_teacher(views: UpstreamViews) -> None:
    """CutMix's boxes often reach the crop's edge. And under a wrong seed, a view's logits say nothing of its class."""
    upstream = views.labels
    count = max(_ENOUGH_BATCHES, 2 * _ENOUGH_VIEWS // upstream.batch_size)
    sample = [(plan, logits.argmax(1)) for plan, logits in islice(views.read(), count)]
    edges = [max(plan.mix_box) for plan, _ in sample if plan.mix_box]
    if len(edges) >= _ENOUGH_BATCHES and max(edges) < views.image_size:
        raise RedistillError(
            f"the CutMix boxes in {upstream.folder} end at {max(edges)} px, so the crops were not "
            f"{views.image_size} px. Set --image-size {max(edges)}."
        )
    classes = views.images.targets.numpy()[np.concatenate([plan.indices for plan, _ in sample])]
    predictions = np.concatenate([predicted for _, predicted in sample])

    def agreement(classes: np.ndarray) -> int:
        """The pairs of views that have the same class and the same prediction."""
        return (np.unique(classes * upstream.classes + predictions, return_counts=True)[1] ** 2).sum()

    random = np.random.default_rng(0)
    by_chance = [agreement(random.permutation(classes)) for _ in range(50)]
    if len(classes) >= _ENOUGH_VIEWS and agreement(classes) < np.mean(by_chance) + 4 * np.std(by_chance):
        raise RedistillError(
            f"with --fkd-seed {views.seed}, the labels in {upstream.folder} fit the classes of {views.images.where} no "
            "better than chance. Give relabel's own --fkd-seed and images. For an exact check, pass `redistill import` "
            "a --config that names the teacher."
        )


def _require_same_pixels(folder: FolderSource) -> None:
    """Upstream reads a file's stored colours, and we read what a viewer shows. Its labels hold where the two agree."""
    if differing := [folder.names[index] for index in range(len(folder)) if not _read_alike(folder, index)]:
        raise RedistillError(
            f"in {folder.where}, upstream's teacher saw other pixels than a student would see here: "
            f"{listed(differing)}. Upstream ignores EXIF rotation and transparency, and clips 16-bit values. "
            "Import a copy of the folder without those tags (exiftool -Orientation= -r COPY), or with those files "
            'saved losslessly from Image.open(file).convert("RGB"). Or make new labels, with `redistill relabel`.'
        )


def _read_alike(folder: FolderSource, index: int) -> bool:
    try:
        with Image.open(folder.path(index)) as image:
            if image.mode in ("RGB", "L") and image.info.keys() <= _PLAIN_HEADER:
                return True
            theirs = np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError):
        theirs = None  # Our own reader says what is wrong with the file.
    (ours,) = folder.read(np.array([index]), 3)
    return theirs is not None and np.array_equal(ours, theirs)


def with_converted_labels(recipe: Recipe, flags: dict[str, Any], options: argparse.Namespace) -> Recipe | None:
    """For `train`: the recipe, pointed at a converted copy of upstream's labels. None if a dry run must stop here."""
    folder = recipe.folder("relabel")
    if is_upstream_folder(folder):
        labels = UpstreamLabels(folder)
        _refuse_contradictions(flags, folder, labels.images, labels.batch_size, labels.mix, None)
        converted = recipe.folder("train") / "imported-labels"
        if options.dry_run:
            say(f"will convert upstream's labels in {folder} into {converted}, and train on them")
            return None
        size = DEFAULT_IMAGE_SIZE if recipe.data.image_size == "auto" else recipe.data.image_size
        seed, weights = flags.get("--fkd_seed", DEFAULT_SEED), recipe.teacher.weights
        # Upstream's train command does not say which teacher made the labels, so the default one is not assumed.
        named = weights is not None and (options.config or weights_file(weights) or recipe.teacher.model != "resnet18")
        convert = partial(import_labels, folder, recipe.folder("recover"), converted, size, seed)
        Runtime.start(recipe.runtime).ranks.from_first(partial(convert, recipe if named else None, options.overwrite))
        recipe = changed(recipe, {"relabel.dir": converted})
    if flags:
        store = LabelStore(recipe.folder("relabel"))
        layout, settings = store.layout, store.manifest.spec.settings
        seed = settings.get("--fkd-seed", settings.get("seed"))
        _refuse_contradictions(flags, folder, layout.views, layout.batch_size, layout.mix, seed)
        if recipe.train.epochs is None and options.config is None and layout.epochs > _UPSTREAM_EPOCHS:
            recipe = changed(recipe, {"train.epochs": _UPSTREAM_EPOCHS})
    return recipe


def _refuse_contradictions(
    flags: dict[str, Any], folder: object, views: int, batch_size: int, mix: str, seed: int | None
) -> None:
    stated = {
        "--batch-size": (min(flags.get("--batch-size", batch_size), views), batch_size),
        "--mix-type": (flags.get("--mix-type", mix).lower(), mix),
        "--fkd_seed": (flags.get("--fkd_seed", seed), seed),
    }
    for flag, (given, stored) in stated.items():
        if stored is not None and given != stored:
            raise RedistillError(
                f"{flag} is {flags[flag]}, but the labels in {folder} were made with {stored}. Leave the flag out."
            )
