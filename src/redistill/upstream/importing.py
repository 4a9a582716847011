"""Converting an upstream label folder into a label store. The source is only read."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from redistill.batches.cache import ImageCache
from redistill.batches.checking import TOLERANCE, logit_mismatch, sampled
from redistill.errors import RedistillError
from redistill.labels.codecs.choosing import CODECS, Fitted
from redistill.labels.plan import Plan
from redistill.labels.store import Layout
from redistill.labels.writing import write_store
from redistill.models.card import Card, Classes, Preprocessing
from redistill.models.frozen import Labeller
from redistill.models.weights import IMAGENET_MEAN, IMAGENET_STD
from redistill.recipe.schema import DEFAULTS
from redistill.runtime.console import say, warn
from redistill.sources.folder import FolderSource
from redistill.store.manifest import Spec
from redistill.store.output import Output
from redistill.upstream.decoding import require_same_pixels
from redistill.upstream.label_folders import UpstreamLabels, is_upstream_folder

__all__ = ["Checker", "import_labels", "is_upstream_folder"]


class Checker(NamedTuple):
    card: Card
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
    require_same_pixels(folder)
    card = _card(upstream, folder, image_size, checker)
    spec = Spec(
        kind="labels",
        settings={"--fkd-seed": seed, "--image-size": image_size},
        inputs={"images": folder.fingerprint(), "upstream labels": upstream.fingerprint},
    )
    output = Output(out, spec)
    if checker is not None:
        _check_logits(upstream, folder, shapes, seed, card.preprocessing, checker)
    elif output.is_finished():
        return
    else:
        warn(
            f"without a teacher, it goes unchecked that these labels were made from {images}, with --fkd-seed {seed} "
            f"and {image_size} px crops. To check, pass `redistill import` a --config that names the teacher."
        )

    layout = Layout(
        teacher=card,
        columns=tuple(range(upstream.columns)),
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
        targets = torch.tensor(card.classes.indices(folder.classes, images))[folder.targets]
    codec = Fitted(CODECS[upstream.codec](upstream.columns))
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
            f"and the teacher ({checker.card.model})."
        )
    say(f"checked {len(sample)} batches against the teacher: the logits agree within {mismatch:.1%}")


def _card(upstream: UpstreamLabels, folder: FolderSource, image_size: int, checker: Checker | None) -> Card:
    if checker is None:
        preprocessing = Preprocessing(image_size=image_size, mean=IMAGENET_MEAN, std=IMAGENET_STD)
        return Card(
            model="unknown",
            classes=Classes.numbered(upstream.columns).adopt(folder.classes),
            preprocessing=preprocessing,
        )
    if (count := len(checker.card.classes.names)) != upstream.columns:
        raise RedistillError(
            f"{upstream.folder} has {upstream.columns} logits a view, but the teacher has {count} classes"
        )
    preprocessing = checker.card.preprocessing.model_copy(update={"image_size": image_size})
    return checker.card.model_copy(update={"preprocessing": preprocessing})
