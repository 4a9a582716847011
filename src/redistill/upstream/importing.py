"""Converting an upstream label folder into a label store, for `import` and `train`. The source is only read."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from redistill.batches.cache import ImageCache
from redistill.batches.checking import TOLERANCE, logit_mismatch, sampled
from redistill.errors import RedistillError, listed
from redistill.jobs.order import read_products
from redistill.labels.codecs import CODECS
from redistill.labels.codecs.base import Fitted
from redistill.labels.plan import Plan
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
from redistill.store.output import Output
from redistill.upstream.label_folders import DEFAULT_IMAGE_SIZE, DEFAULT_SEED, UpstreamLabels, is_upstream_folder

# What Pillow finds in the header of an image that both read alike. Any other image is decoded both ways.
_PLAIN_HEADER = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression"}
# A check without a teacher needs this much to tell a mistake from chance.
_ENOUGH_BATCHES, _ENOUGH_VIEWS = 100, 1000

_UPSTREAM_EPOCHS = 300


class Checker(NamedTuple):
    """The teacher that recomputes some of the logits."""

    model_info: ModelInfo
    teacher: Labeller
    device: torch.device


def import_labels(
    source: Path,
    images: Path,
    out: Path,
    image_size: int,
    seed: int,
    checker: Checker | None = None,
    overwrite: bool = False,
) -> None:
    """Convert `source`, whose labels were made from `images`, into `out`. `seed` is relabel's `--fkd-seed`."""
    for read in (source, images):
        if out.resolve().is_relative_to(read.resolve()):
            raise RedistillError(f"{out} is inside {read}, which is never changed. Choose another folder.")
    upstream = UpstreamLabels(source)
    folder = FolderSource(images)
    if upstream.images != len(folder):
        raise RedistillError(
            f"{source} labels {upstream.images} images, but {images} has {len(folder)}. "
            "Name the folder that was relabelled."
        )
    shapes = folder.shapes(np.arange(len(folder)))
    _require_same_pixels(folder)
    model_info = _model_info(upstream, folder, image_size, checker)
    spec = Spec(
        kind="labels",
        settings={"--fkd-seed": seed, "--image-size": image_size},
        inputs={"images": folder.fingerprint(), "upstream labels": upstream.fingerprint},
    )
    output = Output(out, spec)
    if checker is not None:
        _check_logits(upstream, folder, shapes, seed, model_info.preprocessing, checker)
    elif output.is_finished():
        return
    else:
        _check_without_teacher(upstream, folder, shapes, seed, image_size)
        say(f"no teacher is named, so the labels are read as of {image_size} px crops, with ImageNet's mean and std")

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
    batches = _batches(upstream, shapes, seed, image_size)
    write_store(output, layout, folder.catalog(targets), codec, batches, overwrite)


def _batches(
    upstream: UpstreamLabels, shapes: np.ndarray, seed: int, image_size: int
) -> Iterator[tuple[Plan, np.ndarray]]:
    for epoch, order in enumerate(upstream.orders(seed)):
        for batch in range(upstream.batches):
            plan, logits = upstream.read(epoch, batch, order, shapes)
            if plan.mix_box and max(plan.mix_box) > image_size:
                raise RedistillError(
                    f"{upstream.path(epoch, batch)} has a CutMix box that reaches {max(plan.mix_box)} px, "
                    f"so the crops were not {image_size} px. Set --image-size."
                )
            yield plan, logits


def _check_logits(
    upstream: UpstreamLabels,
    folder: FolderSource,
    shapes: np.ndarray,
    seed: int,
    preprocessing: Preprocessing,
    checker: Checker,
) -> None:
    """Recompute a few batches' logits, which catches a wrong seed, crop size or image folder."""
    sample = []
    for number in sampled(upstream.epochs * upstream.batches):
        epoch, batch = divmod(number, upstream.batches)
        order = next(islice(upstream.orders(seed), epoch, None))
        sample.append(upstream.read(epoch, batch, order, shapes))
    cache = ImageCache(folder, preprocessing.channels, 0)
    mismatch = logit_mismatch(sample, cache, preprocessing, checker.teacher, checker.device)
    if mismatch > TOLERANCE:
        raise RedistillError(
            f"the teacher's logits are {mismatch:.0%} away from those in {upstream.folder}. "
            f"Check --fkd-seed ({seed}), --image-size ({preprocessing.image_size}), --images ({folder.where}) "
            f"and the teacher ({checker.model_info.model})."
        )
    say(f"checked {len(sample)} batches against the teacher: the logits agree within {mismatch:.1%}")


def _check_without_teacher(
    upstream: UpstreamLabels, folder: FolderSource, shapes: np.ndarray, seed: int, image_size: int
) -> None:
    """CutMix's boxes often reach the crop's edge. And under a wrong seed, a view's logits say nothing of its class."""
    count = max(_ENOUGH_BATCHES, 2 * _ENOUGH_VIEWS // upstream.batch_size)
    sample = [(plan, logits.argmax(1)) for plan, logits in islice(_batches(upstream, shapes, seed, image_size), count)]
    edges = [max(plan.mix_box) for plan, _ in sample if plan.mix_box]
    if len(edges) >= _ENOUGH_BATCHES and max(edges) < image_size:
        raise RedistillError(
            f"the CutMix boxes in {upstream.folder} end at {max(edges)} px, so the crops were not {image_size} px. "
            f"Set --image-size {max(edges)}."
        )
    classes = folder.targets.numpy()[np.concatenate([plan.indices for plan, _ in sample])]
    predictions = np.concatenate([predicted for _, predicted in sample])

    def agreement(classes: np.ndarray) -> int:
        """The pairs of views that have the same class and the same prediction."""
        return (np.unique(classes * upstream.classes + predictions, return_counts=True)[1] ** 2).sum()

    random = np.random.default_rng(0)
    by_chance = [agreement(random.permutation(classes)) for _ in range(50)]
    if len(classes) >= _ENOUGH_VIEWS and agreement(classes) < np.mean(by_chance) + 4 * np.std(by_chance):
        raise RedistillError(
            f"with --fkd-seed {seed}, the labels in {upstream.folder} fit the classes of {folder.where} no better than "
            "chance. Give relabel's own --fkd-seed and images. For an exact check, pass `redistill import` a --config "
            "that names the teacher."
        )


def _model_info(upstream: UpstreamLabels, folder: FolderSource, image_size: int, checker: Checker | None) -> ModelInfo:
    if checker is None:
        preprocessing = Preprocessing(image_size=image_size, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        return ModelInfo(
            model="unknown",
            classes=Classes.numbered(upstream.classes).adopt(folder.classes),
            preprocessing=preprocessing,
        )
    if (count := len(checker.model_info.classes.names)) != upstream.classes:
        raise RedistillError(
            f"{upstream.folder} has {upstream.classes} logits a view, but the teacher has {count} classes"
        )
    preprocessing = checker.model_info.preprocessing.model_copy(update={"image_size": image_size})
    return checker.model_info.model_copy(update={"preprocessing": preprocessing})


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


def checker_of(recipe: Recipe, image_size: int) -> Checker:
    recipe = changed(recipe, {"data.image_size": image_size, "runtime.precision": "fp32"})
    teacher = read_products(recipe, "recover").require_teacher(recipe)
    runtime = Runtime.start(recipe.runtime)
    train_mode = recipe.relabel.teacher_mode == "train"
    labeller = Labeller(teacher.load(), teacher.model_info.preprocessing, runtime, train_mode=train_mode)
    return Checker(teacher.model_info, labeller, runtime.device)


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

        def convert() -> None:
            checker = checker_of(recipe, size) if named else None
            import_labels(folder, recipe.folder("recover"), converted, size, seed, checker, options.overwrite)

        Runtime.start(recipe.runtime).ranks.from_first(convert)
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
