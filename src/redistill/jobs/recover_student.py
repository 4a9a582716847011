"""The student that recover makes its images for, and the settings that follow from it."""

from typing import Any

from redistill.errors import RedistillError
from redistill.jobs.images import are_given
from redistill.methods.registry import chosen_parts, declared_needs
from redistill.models.info import ModelInfo
from redistill.models.registry import build_model, input_channels, try_model
from redistill.recipe.loading import changed
from redistill.recipe.schema import Recipe, Recover
from redistill.store.manifest import MANIFEST, read_manifest
from redistill.training.augmentations import AUGMENTATIONS
from redistill.training.learner import has_batchnorm


def is_for_a_student(settings: Recover) -> bool:
    return declared_needs(settings)[-1].student or any(part.code for part in chosen_parts(settings))


def settle(recipe: Recipe, base: Recipe) -> Recipe:
    """Decides what depends on the student: by what the stored images were made for, or else from `base.train`.

    That is each auto of `recover.student`, and an algorithm's tiles. A teacher misreads enlarged tiles, so images that
    it will label stay whole, as whitened ones must.
    """
    settings, folder = recipe.recover, recipe.folder("recover")
    try:
        if are_given(folder) or not is_for_a_student(settings):
            return recipe
        student = recipe.model_copy(update={"train": base.train}).student.model_dump(mode="json")
        of_augmentation = AUGMENTATIONS[student["augmentation"]].options_type.model_fields
    except RedistillError:  # A command that does not run recover may lack the plug-ins.
        return recipe
    student["options"] = {key: value for key, value in student["options"].items() if key in of_augmentation}
    record = read_manifest(folder / MANIFEST) or read_manifest(folder / ".progress.json")
    recorded = record.spec.settings if record else {}
    if "recover.student" in recorded:
        stated = {} if settings.student == "auto" else settings.student.model_dump(exclude_defaults=True)
        student = recorded["recover.student"] | stated
    elif record and settings.student == "auto" and not declared_needs(settings)[-1].student:
        return recipe  # The images were begun by a plug-in that knew of no student.
    changes: dict[str, Any] = {"recover.student": student}
    if settings.mosaic == "auto" and declared_needs(settings)[-1].student:
        is_settled = settings.model_dump(mode="json")["student"] == student
        is_whole = not is_settled and base.train.labels in ("stored", "online")
        if recorded.get("recover.algorithm") == settings.algorithm:
            is_whole = recorded["recover.mosaic"] == 1
        changes["recover.mosaic"] = 1 if is_whole or recipe.data.whiten != "none" else "auto"
    return changed(recipe, changes)


def student_flops(recipe: Recipe, model_info: ModelInfo, passes: float) -> tuple[float, float]:
    """Of so many forward passes of `recover.student`, and those of them that a CPU does faster uncompiled."""
    if not passes:
        return 0, 0
    student, (classes, channels, image_size) = recipe.student, model_info.shape
    shape = classes, input_channels(student.model, channels), student.size_for(image_size)
    model = build_model(student.model, *shape)
    flops = passes * try_model(student.model, model, *shape)
    return flops, flops * has_batchnorm(model)
