"""Settling `data.mirror`, `data.fit`, `data.range` and `data.draft_size`, once, before any stage is planned.

A key at auto takes the value that the run's stages were made with. In a new run, `image_rules` chooses it from the
training images. The saved recipe holds the values, and lists their keys in `data.decided`.
"""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.jobs.images import are_given
from redistill.jobs.networks import initial_weights
from redistill.jobs.order import ORDER
from redistill.jobs.origins import origins_of
from redistill.models import weights
from redistill.planning import image_rules
from redistill.planning.image_rules import Choice
from redistill.recipe.loading import changed
from redistill.recipe.schema import MIRRORING_STAGES, PLAIN_IMAGES, Data, Recipe
from redistill.runtime.console import first_time, notice, say
from redistill.sources.cache import Facts, remembered
from redistill.sources.source import Source
from redistill.sources.split import Split
from redistill.store.output import other_owner, records_in

_LEAST_DRAFT_SIZE = 360  # About the short side of ImageNet's photos, and an eighth of a phone's.


class Splits:
    """Opens real images once for all the recipes that differ only in the keys that are settled here."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Data, int], Split] = {}

    def __call__(self, data: Data, seed: int) -> Split:
        key = data.model_copy(update=PLAIN_IMAGES | {"decided": ()}), seed
        split = self._latest.get(key) or Split(data, seed)
        self._latest[key] = split if split.decoding == data.decoding else split.decoded_as(data.decoding)
        return self._latest[key]


def with_image_choices(recipe: Recipe, splits: Splits, is_asked: Mapping[str, bool], overwrite: bool) -> Recipe:
    """No `flip` is left at auto either. `is_asked`: for each stage, false if its folder is used as it is."""
    data = recipe.data
    if names := [name for name in PLAIN_IMAGES if getattr(data, name) == "auto" or name in data.decided]:
        choices = _stored(recipe, names, splits(data, recipe.split_seed), is_asked, overwrite)
        if unstored := [name for name in names if name not in choices]:
            choices |= _chosen(_with(recipe, choices), unstored, splits)
        _announce({name: choices[name] for name in names})
        recipe = _with(recipe, choices, {"data.decided": names})
    flips = [f"{stage}.flip" for stage in MIRRORING_STAGES if getattr(recipe, stage).flip == "auto"]
    return changed(recipe, dict.fromkeys(flips, recipe.data.mirror)) if flips else recipe


def _with(recipe: Recipe, choices: Mapping[str, Choice], others: Mapping[str, Any] = {}) -> Recipe:
    return changed(recipe, {**{f"data.{name}": choice.value for name, choice in choices.items()}, **others})


def _announce(choices: Mapping[str, Choice]) -> None:
    for reason in dict.fromkeys(choice.reason for choice in choices.values()):
        values = [f"{name} {json.dumps(value)}" for name, (value, why) in choices.items() if why == reason]
        if first_time(line := ", ".join(values).replace('"', "")):
            say(f"{'data':8} {line}: {reason}")


def _stored(
    recipe: Recipe, names: list[str], split: Split, is_asked: Mapping[str, bool], overwrite: bool
) -> dict[str, Choice]:
    """The values of the first stage that has begun, unless that stage is to be made again from other images."""
    for stage, asked in is_asked.items():
        folder = recipe.folder(stage)
        if not (records := records_in(folder)) or (stage == "squeeze" and not ORDER[stage].is_read(recipe)):
            continue
        spec = records[0].spec
        fingerprints = [origin.fingerprint for origin in origins_of(spec, folder)]
        if asked and fingerprints and not (_has_real_images(split) and fingerprints == [split.fingerprint]):
            break
        if asked and overwrite and not other_owner(folder, recipe.run_dir):
            names = [name for name in names if name in recipe.data.decided and fingerprints]
        reason = f"as {folder} was made"
        return {name: Choice(spec.settings.get(f"data.{name}", PLAIN_IMAGES[name]), reason) for name in names}
    return {}


def _has_real_images(split: Split) -> bool:
    with suppress(RedistillError):  # A stage that needs the real images will say what is wrong with them.
        return split.listed_train is not None
    return False


def _chosen(recipe: Recipe, names: list[str], splits: Splits) -> dict[str, Choice]:
    """What a teacher's own file says, then what the training images show, and else the value that is there."""
    choices = {"draft_size": _draft_size(recipe)} if "draft_size" in names else {}
    if recipe.teacher.weights and (own := weights.stored_model_info(recipe.teacher.weights)):
        known = own.preprocessing.model_dump(mode="json") | {"fit": own.preprocessing.fit}
        choices |= {name: Choice(known[name], "as the teacher was trained") for name in names if name in known}
    if unknown := [name for name in names if name not in choices]:
        recipe = _with(recipe, choices)
        for name in unknown:
            value = recipe.flat()[f"data.{name}"]
            choices[name] = Choice(
                PLAIN_IMAGES[name] if value == "auto" else value, "there are no real images to go by"
            )
        if _has_real_images(splits(recipe.data, recipe.split_seed)):
            choices |= _measured(recipe, unknown, splits)
        elif are_given(folder := recipe.folder("recover")):
            choices |= _measured(changed(recipe, {"data.train": folder, "data.holdout": 0}), unknown, splits)
    return choices


def _draft_size(recipe: Recipe) -> Choice:
    side = 0 if recipe.data.image_size == "auto" else recipe.data.image_size
    if not side and (file := recipe.teacher.weights or initial_weights(recipe.squeeze)):
        with suppress(RedistillError):  # Planning the teacher will say what is wrong with its weights.
            known = weights.known_of(recipe.teacher.model, file)[0]
            side = known.image_size if known else 0
    size = max(_LEAST_DRAFT_SIZE, math.ceil(1.5 * side))
    return Choice(size, f"JPEG files of {2 * size} px or more are decoded faster, at a smaller size")


def _measured(recipe: Recipe, names: list[str], splits: Splits) -> dict[str, Choice]:
    """The result is cached, so that a second planning reads no image for it."""
    data = recipe.data.model_copy(update=dict.fromkeys(names, "auto"))
    split = splits(data, recipe.split_seed)
    listed = split.require_train("choosing")
    # `Split.train` reads every file first, which a run that trains nothing on them need not wait for.
    scans = data.skip_unreadable or (recipe.teacher.weights is None and not are_given(recipe.folder("recover")))

    def images(choices: Mapping[str, Choice]) -> Source:
        settled = _with(recipe.model_copy(update={"data": data}), choices).data
        return (
            splits(settled, split.seed).train if scans else listed.decoded_as(settled.decoding._replace(draft_size=64))
        )

    def measure() -> Facts:
        rules = {"fit": image_rules.choose_fit, "range": image_rules.choose_range}
        choices = {name: rule(images({})) for name, rule in rules.items() if name in names}
        if "mirror" in names:
            choices["mirror"] = image_rules.choose_mirror(images(choices))
        return {}, {"choices": choices}

    settings = [image_rules.VERSION, names, data.model_dump(mode="json"), split.seed, scans]
    notes = remembered("choices", Path(listed.where), settings, listed.stamp(), measure)[1]
    if data.decoding.range and not image_rules.has_deep_images(images({})):
        notice("no effect, as the images have 8 bits: data.range")
    return {name: Choice(*choice) for name, choice in notes["choices"].items()}


def for_added_images(recipe: Recipe, overrides: Collection[str]) -> Recipe:
    """`recipe` adds the images in `data.train` to a run, whose settings it states. The user set the `overrides`.

    Refuses images that the run's range would spoil. Turns mirroring off if a new class mirrors another.
    """
    data = recipe.data
    photos = Split(data.model_copy(update={"memory": None}), recipe.split_seed).train
    if "data.range" not in overrides and (window := image_rules.choose_range(photos).value):
        black, white = data.decoding.range or (0, 65535)
        shared = min(white, window[1]) - max(black, window[0])
        if shared < (window[1] - window[0]) / 2 or shared < (white - black) / 8:
            raise RedistillError(
                f"the images of {photos.where} have values from {window[0]:g} to {window[1]:g}, but the run's black "
                f"and white are {black:g} and {white:g}. Pass --set data.range=[BLACK,WHITE] for the new images."
            )
    if data.mirror and "data.mirror" not in overrides:  # noqa: SIM102 (the second test is costly)
        if swap := image_rules.swapped_classes(Split(data, recipe.split_seed).train):
            _announce({"mirror": swap})
            flips = {f"{stage}.flip": "auto" for stage in MIRRORING_STAGES if f"{stage}.flip" not in overrides}
            return _with(recipe, {"mirror": swap}, flips)
    return recipe
