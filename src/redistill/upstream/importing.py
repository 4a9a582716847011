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
    if out.resolve().is_relative_to(source.resolve()):
        raise RedistillError(f"{out} is inside {source}, which is never changed. Choose another folder.")
    upstream, folder = UpstreamLabels(source), FolderSource(images)
    if upstream.images != len(folder):
        raise RedistillError(
            f"{source} labels {upstream.images} images, but {images} has {len(folder)}. "
            "Name the folder that was relabelled."
        )
    card = _card(upstream, folder, image_size, checker)
    spec = Spec(
        kind="labels",
        settings={"--fkd-seed": seed, "--image-size": image_size},
        inputs={"images": folder.fingerprint(), "upstream labels": upstream.fingerprint},
    )
    output = Output(out, spec)
    if output.is_finished() and not checker:
        return
    shapes = folder.shapes(np.arange(len(folder)))

    def batches() -> Iterator[tuple[Plan, np.ndarray]]:
        for epoch, order in enumerate(upstream.orders(seed)):
            for batch in range(upstream.batches):
                plan, logits = upstream.read(epoch, batch, order, shapes)
                if plan.mix_box and max(plan.mix_box) > image_size:
                    raise RedistillError(
                        f"{upstream.path(epoch, batch)} has a CutMix box that reaches {max(plan.mix_box)} px, "
                        f"so the crops were not {image_size} px. Set --image-size."
                    )
                yield plan, logits

    if checker is None:
        warn(
            f"without a teacher, it goes unchecked that these labels were made from {images}, with --fkd-seed {seed} "
            f"and {image_size} px crops. To check, pass `redistill import` a --config that names the teacher."
        )
    else:
        places = [divmod(number, upstream.batches) for number in sampled(upstream.epochs * upstream.batches)]
        sample = (upstream.read(e, b, next(islice(upstream.orders(seed), e, None)), shapes) for e, b in places)
        cache = ImageCache(folder, card.preprocessing.channels, 0)
        if (mismatch := logit_mismatch(sample, cache, card.preprocessing, checker.teacher, checker.device)) > TOLERANCE:
            raise RedistillError(
                f"the teacher's logits are {mismatch:.0%} away from those in {source}. Check --fkd-seed ({seed}), "
                f"--image-size ({image_size}), --images ({images}) and the teacher ({checker.card.model})."
            )
        say(f"checked {len(places)} batches against the teacher: the logits agree within {mismatch:.1%}")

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
    write_store(output, layout, folder.catalog(targets), codec, batches(), overwrite)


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
