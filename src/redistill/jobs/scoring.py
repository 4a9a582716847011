"""Which images a network is scored on, and the check of a teacher before hours of work trust it."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from redistill.errors import RedistillError, listed
from redistill.jobs.batching import in_columns
from redistill.jobs.job import Products
from redistill.jobs.origins import Origin, overlap
from redistill.jobs.teachers import TeacherInfo
from redistill.models.classes import Classes
from redistill.models.frozen import Labeller
from redistill.models.weights import validation_transform
from redistill.recipe.schema import Recipe
from redistill.runtime.console import first_time, notice, say, warn
from redistill.runtime.context import Runtime
from redistill.sources.source import Source
from redistill.sources.split import Split, members_by_class
from redistill.training.validation import Scores, Transformed, Validation, centre_share

CHECKED_IMAGES = 256
_CHECKED_IMAGES_A_CLASS = 16
_MOST_CHECKED_IMAGES = 2048


def validation_images(split: Split, classes: Classes, columns: tuple[int, ...], chosen: bool = False) -> Source | None:
    """The validation images, with logit columns as targets. Other classes are refused, unless some were `chosen`."""
    if (source := split.val) is None:
        return None
    try:
        indices = classes.indices(source.classes, source.where)
    except RedistillError as error:
        raise RedistillError(f"validation: {error} To validate on other images, set data.val.") from None
    known = set(columns)
    extra = [name for name, index in zip(source.classes, indices, strict=True) if index not in known]
    if extra and (not chosen or len(extra) == len(indices)):
        raise RedistillError(
            f"the validation images in {source.where} have classes that training lacks: {listed(extra)}. "
            "Remove those folders, or set data.val to others."
        )
    source = in_columns(source, classes, columns)
    absent = sorted(set(range(len(columns))) - set(source.targets.tolist()))
    if absent and not split.memory:  # The report of a run that was added to names them.
        warn(f"validation has no images of {listed([source.classes[column] for column in absent])}")
    return source if len(source) else None


def without_overlap(
    val: Source | None, origins: Iterable[Origin], others: Sequence[Source], split: Split, run_dir: Path
) -> tuple[Source | None, int]:
    """The validation images that nothing was trained on, and the number of those left out."""
    if val is None:
        return None, 0
    seen = overlap(val, origins, others, split, run_dir)
    if seen.all():
        raise RedistillError(
            f"all {len(val):,} validation images in {val.where} are also training images, so a score would mean "
            "nothing. Set data.val to other images, or to null to hold some out."
        )
    if count := int(seen.sum()):
        notice(f"{count:,} of the {len(val):,} validation images are also training images, and are left out")
    return val.subset(np.flatnonzero(~seen)), count


def require_above_chance(top1: float, classes: int, val_images: int) -> None:
    """Refuse a teacher whose score, in percent, is near chance on enough images to show it.

    The weakest useful teacher scores `margin` above chance. A score must lie below that by half the margin and by two
    standard errors. A score under chance counts as chance, so that a handful of images never refuses a teacher.
    """
    chance = 100 / classes
    margin = min(2 * chance + 1, 0.2 * (100 - chance))
    useful = chance + margin
    standard_error = math.sqrt(useful * (100 - useful) / val_images)
    if max(top1, chance) + max(margin / 2, 2 * standard_error) < useful:
        raise RedistillError(
            f"the teacher scores {top1:.1f} % on {val_images:,} real images, where chance is {chance:.1f} %, so it "
            "has nothing to teach. If it has weights, check its class order (teacher.classes) and normalisation "
            "(data.mean, data.std). If squeeze trains it, check the labels, raise squeeze.epochs or change squeeze.lr."
        )


def check_teacher(recipe: Recipe, inputs: Products, runtime: Runtime) -> None:
    """Refuse a teacher that is at chance, or whose classes are in another order than those of the user's images.

    A given teacher is scored on the real images, and any teacher on the user's own `recover.dir`.
    """
    teacher, split, images = inputs.require_teacher(recipe), inputs.split, inputs.images
    own = images.given() if images else []
    if not (teacher.given or own) or not first_time(f"teacher check of {teacher.identity}, {[s.where for s in own]}"):
        return
    top1 = teacher.top1()
    for name in ("listed_val", "listed_train") if teacher.given else ():
        scores = None
        with suppress(RedistillError):  # A stage that needs these images will say what is wrong with them.
            if source := getattr(split, name):
                scores = _check(teacher, source, recipe, runtime)
        if scores is not None:
            _require_same_order(scores, source, teacher, least_gain=7, may_reorder=True)
            top1 = _require_skill(scores)
    for source in own:
        scores = _check(teacher, source, recipe, runtime)
        if top1 is None:
            _require_same_order(scores, source, teacher, least_gain=7, may_reorder=teacher.given)
            _require_skill(scores)
        elif top1 >= 50:  # A few images suffice against a teacher that knows the real ones. Synthetic ones may fool it.
            _require_same_order(scores, source, teacher, least_gain=2, may_reorder=False)


def _check(teacher: TeacherInfo, source: Source, recipe: Recipe, runtime: Runtime) -> Scores:
    """The teacher's scores among the classes of `source`, on all its images or on as many of each class."""
    classes = teacher.model_info.classes
    columns = tuple(sorted(set(classes.indices(source.classes, source.where))))
    most = min(max(_CHECKED_IMAGES_A_CLASS * len(columns), CHECKED_IMAGES), _MOST_CHECKED_IMAGES)
    if len(source) > most:
        random, each = np.random.RandomState(0), math.ceil(most / len(columns))
        chosen = [random.permutation(members)[:each] for members in members_by_class(source)]
        source = source.subset(np.sort(np.concatenate(chosen)))
    if len(columns) == 1:
        columns = tuple(range(len(classes.names)))
    source = source.readable(recipe.data.skip_unreadable)
    scores = teacher_scores(teacher, source, columns, recipe.data.val_crop, runtime)
    say(
        f"teacher check: {scores.top1:.1f} % top-1 among {len(columns)} classes, "
        f"on {scores.val_images} images of {source.where}"
    )
    return scores


def _require_skill(scores: Scores) -> float:
    assert scores.top1 is not None
    require_above_chance(scores.top1, len(scores.classes), scores.val_images)
    return scores.top1


def better_order(targets: np.ndarray, predictions: np.ndarray, least_gain: int) -> dict[int, int]:
    """The output of each class that moves, if a permutation of the outputs scores far better. Otherwise empty.

    Only classes with at most a fifth of their images right may move, and they are matched greedily to each other's
    outputs. Any order can be fitted to one image of each class, so that image is not counted. Of the others, the new
    order must get most right, and `least_gain` more than the order in use. It must also serve over two thirds of all
    classes, which the accidents of an untrained network seldom do.
    """
    size = int(max(targets.max(), predictions.max())) + 1
    counts, right = np.bincount(targets, minlength=size), np.bincount(targets, predictions == targets, size)
    suspects = set(np.flatnonzero(5 * right <= counts).tolist())
    pairs = Counter(zip(targets.tolist(), predictions.tolist(), strict=True))
    order: dict[int, int] = {}
    unclaimed = set(suspects)
    for target, output in [*(pair for pair, _ in pairs.most_common()), *((own, own) for own in suspects)]:
        if target in suspects and target not in order and output in unclaimed:
            order[target] = output
            unclaimed.remove(output)
    order |= dict(zip(sorted(suspects - order.keys()), sorted(unclaimed), strict=True))
    moves = {target: output for target, output in sorted(order.items()) if target != output}
    hits = sum(pairs[move] for move in moves.items()) - len(moves)
    images, gain = counts[list(moves)].sum() - len(moves), hits - right[list(moves)].sum()
    never_right = sum(counts[target] > 0 and not pairs[target, output] for target, output in order.items())
    return moves if 2 * hits > images and gain >= least_gain and 3 * never_right < np.count_nonzero(counts) else {}


def _require_same_order(
    scores: Scores, source: Source, teacher: TeacherInfo, least_gain: int, may_reorder: bool
) -> None:
    if not (moves := better_order(scores.targets, scores.predictions, least_gain)):
        return
    classes = teacher.model_info.classes
    folder_of = dict(zip(classes.indices(source.classes, source.where), source.classes, strict=True))
    folders = [folder_of.get(index, name) for index, name in enumerate(classes.names)]
    indices = [classes.names.index(name) for name in scores.classes]
    reordered = list(folders)
    for target, output in moves.items():
        reordered[indices[output]] = folders[indices[target]]
    taken = [f"{folders[indices[target]]} for {folders[indices[output]]}" for target, output in moves.items()]
    top1 = 100 * np.mean([moves.get(target, target) for target in scores.targets.tolist()] == scores.predictions)
    remedy = "Rename those folders after the classes that they show, or import them again with `--classes`."
    if may_reorder:
        setting = shlex.quote(f"teacher.classes={json.dumps(reordered, ensure_ascii=False, separators=(',', ':'))}")
        remedy += f" If they are named rightly, give the order of the teacher's outputs: --set {setting}"
    raise RedistillError(
        f"the teacher has another class order than {source.where}: it takes {listed(taken, 12)}. It scores "
        f"{scores.top1:.1f} %, and would score {top1:.1f} % in that order. {remedy}"
    )


def teacher_scores(
    teacher: TeacherInfo, source: Source, columns: tuple[int, ...], crop: float | str, runtime: Runtime, tiles: int = 1
) -> Scores:
    """The teacher's scores among `columns`. With `tiles`, it is shown one tile of each mosaic.

    A library's weights are scored as that library scores them: under its own transform, and in fp32.
    """
    preprocessing = teacher.model_info.preprocessing
    source = in_columns(source, teacher.model_info.classes, columns).decoded_as(preprocessing.decoding)
    if preprocessing.fit != "crop":  # The library's own crop would cut off what the fit has kept.
        crop = centre_share(crop, preprocessing)
    name, file = teacher.recipe.teacher.model, teacher.recipe.teacher.weights
    if tiles == 1 and file and (transform := validation_transform(name, file, preprocessing, crop)):
        source, crop = Transformed(source, transform, preprocessing.image_size), 1.0
        runtime = replace(runtime, precision="fp32")
    labeller = Labeller(teacher.load(), preprocessing, runtime, columns)
    return Validation(source, preprocessing, crop, 0, runtime, tiles)(labeller)
