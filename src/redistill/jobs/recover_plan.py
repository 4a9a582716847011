"""Planning recover: what it will make, whether it can, its identity, and how much of it is there already."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from redistill.errors import RedistillError, listed
from redistill.jobs.images import FolderImages, PlannedImages, are_given
from redistill.jobs.job import Asked, Products, Stage, Status, Work, needs_no_teacher, status_of_files
from redistill.jobs.networks import initial_weights, model_info_of_data
from redistill.jobs.originals import ORIGINAL, require_whitenable
from redistill.jobs.recover import RecoverJob
from redistill.jobs.recover_student import is_for_a_student, settle, student_flops
from redistill.jobs.results import Results
from redistill.jobs.teachers import TeacherInfo
from redistill.methods import schedules
from redistill.methods.grouping import GroupKey, class_folders, file_names, make_groups, slots_of
from redistill.methods.mosaics import Mosaic
from redistill.methods.registry import Needs, chosen_parts, needs_of, needs_teacher
from redistill.models.folding import find_norms
from redistill.models.frozen import example_for, frozen
from redistill.models.info import ModelInfo, Preprocessing
from redistill.models.registry import model_code, takes_size
from redistill.recipe.parts import checked_options
from redistill.recipe.schema import NO_TEACHER, Recipe, Recover
from redistill.recipe.stored import CHOSEN, IMAGE_LABELS, STORED
from redistill.runtime.console import notice
from redistill.sources.decode import require_encoder
from redistill.sources.folder import FolderSource
from redistill.sources.listing import has_images
from redistill.sources.memory import WithMemory
from redistill.store.files import digest_of_json
from redistill.store.manifest import Spec
from redistill.store.output import Output, is_claimed
from redistill.training.augmentations import AUGMENTATIONS

_MOST_IMAGES = 2_000_000


def teacher_and_model_info(recipe: Recipe, inputs: Products) -> tuple[TeacherInfo | None, ModelInfo]:
    """With no teacher, the images take the size and normalisation that the student would find in the real ones."""
    needy = [part for part in chosen_parts(recipe.recover) if part.needs(recipe.recover, 224).teacher]
    if needy and recipe.teacher.model == NO_TEACHER:
        advice = " If yours does not, register it with teacher=False." if needy[0].code else ""
        raise RedistillError(
            f"teacher.model is {NO_TEACHER}, but recover's part {needy[0].name} needs a teacher. Name one, or choose "
            f"a method that needs none, such as best.{advice}"
        )
    if needs_teacher(recipe):
        teacher = inputs.require_teacher(recipe)
        return teacher, teacher.model_info
    if inputs.teacher:
        return None, inputs.teacher.model_info
    return None, model_info_of_data(recipe, inputs.split, recipe.train.model, initial_weights(recipe.train))


def plan(recipe: Recipe, inputs: Products, output: Output) -> RecoverJob:
    settings = recipe.recover
    teacher, model_info = teacher_and_model_info(recipe, inputs)
    image_size = model_info.preprocessing.image_size
    classes = _classes(recipe, inputs, model_info)
    kept = _kept_classes(inputs, model_info)
    made = [index for index in classes if index not in kept]
    groups = make_groups(settings, made, settings.ipc, image_size)
    needs = needs_of(settings, image_size)
    mosaic = Mosaic.of(settings, image_size)
    folders = class_folders(settings, model_info.classes)
    require_encoder(settings.file_format)
    if settings.ipc_start is not None and (recipe.keeps_values or needs[-1].student):
        raise RedistillError(
            f"recover.ipc_start is set, but with these settings {settings.method} makes a class's images together"
        )
    scale = settings.own_crop_scale if settings.views == "own" else settings.crop_scale
    has_curriculum = any("milestone" in part.keys for part in needs)
    if has_curriculum and not (scale and scale[0] < scale[1]) and not output.ours():
        raise RedistillError(
            f"recover.method {settings.method} shrinks its crops by a curriculum, but there is no range of crops to "
            "schedule. Set recover.crop_scale, for example to [0.08,1]."
        )

    models, flops = teacher.try_out() if teacher else ([], [0.0])
    example = example_for(model_info.preprocessing)
    if any(part.batchnorm for part in needs) and not all(find_norms(frozen(model), example) for model in models):
        remedy = "The methods best, rded and random need none."
        if inputs.split.listed_train is None:
            remedy = "Choose a teacher that has it, or give real images as data.train and another method."
        raise RedistillError(
            f"recover.method {settings.method} matches BatchNorm statistics, but the teacher ({model_info.model}) "
            f"has no BatchNorm. {remedy}"
        )
    real_passes = (
        _check_real_images(recipe, inputs, model_info, made, needs) if any(n.real_images for n in needs) else 0
    )

    count = sum(key.rows for key in groups)
    steps = settings.iterations if settings.optimise else 0
    summary = f"make {count:,} images of {mosaic.image_size} px with {settings.method}"
    if mosaic.across > 1:
        summary += f", each of {mosaic.across} × {mosaic.across} tiles"
    if real_passes:
        summary += f", from {real_passes:,} passes over real images"
    if steps:
        summary += f", in {len(groups):,} {'batch' if len(groups) == 1 else 'batches'} of {steps:,} steps"
    if "recover.student" in output.spec.settings:
        summary += f", for {recipe.student.model} with the augmentation {recipe.student.augmentation}"
    if needs[-1].whole_set:
        summary += ". They are one problem, so one rank makes them all"

    copies: dict[str, Path] = {}
    if memory := inputs.split.memory:
        across = max(mosaic.across, recipe.relabel.within_tiles, recipe.relabel.shuffle_tiles)
        memory.require_like(settings.ipc, across, recipe.keeps_values)
        for index, name in kept.items():
            new_names = file_names(settings, folders, GroupKey((index,), range(settings.ipc)))
            copies |= dict(zip(new_names, memory.files_of(name), strict=True))
        summary += f", and keep {len(copies):,} earlier ones"

    had_labels = (earlier := output.manifest()) is not None and IMAGE_LABELS in earlier.files
    labeller = teacher if recipe.train.labels == "image" or had_labels else None
    results = Results(recipe, output, model_info, mosaic, folders, classes, copies, labeller)
    is_plug_in = settings.optimise and bool(chosen_parts(settings)[-1].code)
    may_have_labels = labeller is not None or ((needs[-1].learns_labels or is_plug_in) and not copies)
    others = [IMAGE_LABELS] * may_have_labels + [ORIGINAL] * recipe.keeps_values + [STORED] * needs[-1].student
    others += [CHOSEN] * (not settings.optimise)

    def names() -> list[str]:
        return [*results.names(groups), *copies]

    area = view_area(settings, models, model_info.preprocessing) if steps else 1.0
    flops_a_view = 2 * float(np.mean(flops)) * area * needs[-1].teacher_share
    of_an_image, of_a_class = needs[-1].student_passes
    student_passes = steps * (of_an_image * count * mosaic.tiles + of_a_class * len(made))
    of_the_student, eager_cpu_flops = student_flops(recipe, model_info, student_passes)
    work = Work(
        summary=summary,
        files=lambda: [*names(), *others],
        disk_bytes=count * model_info.preprocessing.channels * mosaic.image_size**2,
        cache_bytes=0,
        flops=flops_a_view * count * mosaic.tiles * steps + sum(flops) * real_passes + of_the_student,
        steps=len(groups) * steps,
        eager_cpu_flops=eager_cpu_flops,
        downloads=teacher.downloads() if teacher else [],
        uses_teacher=teacher is not None,
    )
    images = PlannedImages(
        output.folder,
        output.spec,
        classes,
        count + len(copies),
        names,
        None if teacher else model_info,
        may_have_labels,
    )
    # Whether a plug-in learns labels shows only once it has run, and `train.labels: own` depends on that.
    # And the folder may hold, or come to hold, images that this job does not make.
    is_undecided = recipe.train.labels == "own" and may_have_labels and is_plug_in
    is_shared = bool(output.job or (has_images(output.folder) and {*FolderSource(output.folder).names} - output.ours()))
    outputs = replace(inputs, images=images, are_certain=not (is_undecided or is_shared))
    return RecoverJob(recipe, inputs, output, work, outputs, teacher, groups, needs, results, real_passes)


def view_area(settings: Recover, teachers: list[nn.Module], preprocessing: Preprocessing) -> float:
    """A smaller round has smaller views, unless a teacher takes only its own size."""
    full, area = preprocessing.image_size, 0.0
    for size, steps in schedules.rounds(settings, full):
        shrinks = size != full and all(takes_size(teacher, preprocessing.channels, size) for teacher in teachers)
        area += len(steps) * ((size / full) ** 2 if shrinks else 1)
    return area / settings.iterations


def _classes(recipe: Recipe, inputs: Products, model_info: ModelInfo) -> list[int]:
    """The teacher's indices: those chosen, or those of the real data, or all."""
    settings, known = recipe.recover, model_info.classes
    if settings.classes is not None:
        classes = sorted(settings.classes)
        if classes[-1] >= len(known.names):
            raise RedistillError(
                f"recover.classes has {classes[-1]}, but the teacher's are 0 to {len(known.names) - 1}"
            )
    elif inputs.teacher and inputs.teacher.given and (train := inputs.split.listed_train):
        train = inputs.split.train if inputs.split.memory else train
        try:
            classes = sorted(set(known.indices(train.classes, train.where)))
        except RedistillError as error:
            raise RedistillError(f"{error} To distil from the teacher alone, set data.name=null.") from None
    else:
        classes = list(range(len(known.names)))
    if (count := len(classes) * (settings.ipc - (settings.ipc_start or 0))) > _MOST_IMAGES:
        raise RedistillError(
            f"recover.ipc is {settings.ipc}, which asks for {count:,} images, and the limit of one job is "
            f"{_MOST_IMAGES:,}. Lower it."
        )
    return classes


def _kept_classes(inputs: Products, model_info: ModelInfo) -> dict[int, str]:
    """The memory's classes that have no new photos, by the teacher's index. Their images are only copied."""
    if inputs.split.memory is None:
        return {}
    train = inputs.split.train
    assert isinstance(train, WithMemory)
    index_of = dict(zip(train.classes, model_info.classes.indices(train.classes, train.where), strict=True))
    return {index_of[name]: name for name in train.untouched}


def _check_real_images(
    recipe: Recipe, inputs: Products, model_info: ModelInfo, classes: list[int], needs: list[Needs]
) -> int:
    """Returns how often the teacher will be shown a real image."""
    known, train = model_info.classes, inputs.split.train
    counts = np.zeros(len(known.names), np.int64)
    counts[known.indices(train.classes, train.where)] = np.bincount(train.targets, minlength=len(train.classes))
    if absent := [known.names[index] for index in classes if not counts[index]]:
        raise RedistillError(f"{train.where} has no images of {listed(absent)}. Add some, or set recover.classes.")
    passes = {}
    for part in needs:
        seen = counts.clip(max=part.candidates or len(train))
        if few := [known.names[index] for index in classes if seen[index] < part.distinct_images]:
            notice(
                f"{recipe.recover.method} needs {part.distinct_images} real images a class, "
                f"so it repeats those of {listed(few)}"
            )
        # Parts that look at the same candidates in the same way share that work.
        passes[part.candidates, part.passes] = part.passes * int(seen[classes].sum())
    return sum(passes.values())


def spec(recipe: Recipe, inputs: Products) -> Spec:
    teacher, model_info = teacher_and_model_info(recipe, inputs)
    settings = recipe.recover
    parts = chosen_parts(settings)
    identities = {"classes": digest_of_json(_classes(recipe, inputs, model_info))}
    if teacher:
        identities["teacher"] = teacher.identity
    else:
        identities["class names and preprocessing"] = digest_of_json(
            [model_info.classes.names, model_info.preprocessing.model_dump()]
        )
    image_size = model_info.preprocessing.image_size
    needs = needs_of(settings, image_size)
    other_keys = []
    require_whitenable(recipe)
    if needs[-1].experts:
        identities["experts"] = inputs.experts.spec.identity if inputs.experts else "none"
    if any(part.real_images for part in needs) or recipe.data.whiten != "none":
        purpose = f"recover.method {settings.method}"
        identities |= inputs.split.train_inputs(purpose, recipe.seed_of("recover"))
        other_keys.append("data.skip_unreadable")
    shaping = recipe.stage_settings("recover", *other_keys, without=("recover.ipc", "recover.ipc_start"))
    shaping["recover.options"] = checked_options(parts, settings.options, "recover")
    shaping["recover.mosaic"] = Mosaic.of(settings, image_size).across
    shaping["recover.quality"] = settings.image_quality
    if settings.student == "auto" or not is_for_a_student(settings):
        del shaping["recover.student"]
    elif needs[-1].student:
        identities |= model_code(recipe.student.model) | AUGMENTATIONS[recipe.student.augmentation].code
    if any(part.divides_classes for part in needs) or recipe.keeps_values:
        shaping["recover.ipc"] = settings.ipc
    for part, its_needs in zip(parts, needs, strict=True):
        identities |= part.inputs(settings.options, "recover") | dict(its_needs.formulas)
    extent = {"recover.ipc": settings.ipc} if settings.ipc_start is None else {}
    return Spec(kind="images", settings=shaping, inputs=identities, extent=extent)


def job_name(recipe: Recipe) -> str:
    return "" if recipe.recover.ipc_start is None else f"-{recipe.recover.ipc_start}-{recipe.recover.ipc}"


def compare(recipe: Recipe, inputs: Products, output: Output, asked: Asked) -> Status:
    settings = recipe.recover
    model_info = teacher_and_model_info(recipe, inputs)[1]
    differences = status_of_files(recipe, inputs, output, asked).differences
    manifest = output.manifest()
    record = output.claim() or manifest
    if record is None:
        return Status(output, differences, done=False)

    classes, image_size = _classes(recipe, inputs, model_info), model_info.preprocessing.image_size
    groups = make_groups(settings, classes, settings.ipc, image_size)
    there = slots_of(list(output.ours()))
    one_of_several_jobs = asked.alone and "recover.ipc_start" in asked.keys and settings.ipc_start is not None
    if there.stop > settings.ipc and one_of_several_jobs:
        notice(f"{output.folder} also holds other jobs' images, up to {there.stop} a class. Later stages use them all.")
    elif there.stop > settings.ipc and not differences:
        differences.append(f"recover.ipc was {there.stop}, and is now {settings.ipc}")
    earlier = record.spec.extent.get("recover.ipc") if output.spec.extent else None
    if earlier and settings.optimise and not differences:  # noqa: SIM102 (the second test is costly)
        if set(make_groups(settings, classes, earlier, image_size)) - set(groups):
            differences.append(
                f"recover.ipc was {earlier}, and at {settings.ipc} those images would be made in other batches"
            )
    folders = class_folders(settings, model_info.classes)
    done = manifest is not None and all(
        name in manifest.files for key in groups for name in file_names(settings, folders, key)
    )
    return Status(output, differences, done)


def unneeded(recipe: Recipe, alone: bool) -> str | None:
    folder = recipe.folder("recover")
    reason = None if alone else needs_no_teacher(recipe)
    if reason is None and are_given(folder):
        reason = f"{folder} holds your own images, which are only read"
        if alone:
            raise RedistillError(f"{reason}, so recover will not write there. Choose another recover.dir.")
    return reason


def read(recipe: Recipe, inputs: Products) -> Products:
    folder = recipe.folder("recover")
    # A folder that the user named is listed even if it seems empty, so that the error shows the layout it needs.
    if is_claimed(folder) or not (has_images(folder) or (recipe.recover.dir and folder.exists())):
        return inputs
    return replace(inputs, images=FolderImages(recipe, inputs.split, inputs.teacher))


STAGE = Stage(
    name="recover",
    spec=spec,
    compare=compare,
    plan=plan,
    unneeded=unneeded,
    is_read=lambda recipe: True,
    read=read,
    settle=settle,
    job_name=job_name,
    reuse="To use those images as they are, run `redistill relabel` and `redistill train` alone.",
)
