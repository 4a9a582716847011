"""A look at the teacher's accuracy before it is trusted with hours of work."""

from contextlib import suppress

from redistill.errors import RedistillError
from redistill.models.frozen import Labeller
from redistill.runtime.console import say, warn
from redistill.runtime.context import Runtime
from redistill.sources.source import Source
from redistill.stages.inputs import Inputs, in_columns
from redistill.training.validation import Validation

_IMAGES = 256


def warn_if_near_chance(top1: float, classes: int) -> None:
    chance = 100 / classes
    if classes > 1 and top1 < chance + min(2 * chance + 1, 0.2 * (100 - chance)):
        warn(
            f"the teacher scores {top1:.1f} % where chance is {chance:.1f} %. Most likely the class order or the "
            "normalisation (data.mean, data.std) is wrong, or it has not been trained enough."
        )


def check_teacher(inputs: Inputs, runtime: Runtime) -> None:
    """For a teacher that squeeze did not train, on whichever real images there are."""
    if inputs.teachers.given is None or not inputs.first_time("teacher check"):
        return
    card = inputs.teachers.card
    for source in _real_images(inputs):
        with suppress(RedistillError):  # A stage that needs these images will say what is wrong with them.
            columns = tuple(sorted(set(card.classes.indices(source.classes, source.where))))
            if len(columns) == 1:
                columns = tuple(range(len(card.classes.names)))
            sample = in_columns(source.subset(source.spread(_IMAGES)), card.classes, columns)
            teacher = Labeller(inputs.teachers.load(), card.preprocessing, runtime, columns)
            top1, _, count = Validation(sample, card.preprocessing, inputs.recipe.data.val_crop, 0, runtime)(teacher)
            assert top1 is not None
            warn_if_near_chance(top1, len(columns))
            say(f"teacher check: {top1:.1f} % top-1 among {len(columns)} classes, on {count} images of {source.where}")
            return


def _real_images(inputs: Inputs) -> list[Source]:
    found = []
    for find in (
        lambda: inputs.data.listed_val,
        lambda: inputs.data.listed_train,
        lambda: inputs.listed_images if inputs.images_are_given else None,
    ):
        with suppress(RedistillError):
            found.append(find())
    return [source for source in found if source is not None]
