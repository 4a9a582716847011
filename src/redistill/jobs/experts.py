"""The experts' job: copies of `recover.student` that squeeze's step trains on the real images, and their snapshots."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from redistill.batches.cache import capacity_bytes, decoded_bytes
from redistill.batches.planner import RandomPlanner
from redistill.batches.stream import in_order
from redistill.batches.views import Views
from redistill.engine.training import Training
from redistill.jobs import recover_plan
from redistill.jobs.batching import in_columns
from redistill.jobs.job import Job, Products, Stage, Work
from redistill.jobs.originals import whitening_of
from redistill.jobs.scoring import validation_images
from redistill.jobs.snapshots import Snapshots
from redistill.jobs.squeeze import epochs_of
from redistill.methods.registry import declared_needs
from redistill.models import weights
from redistill.models.info import ModelInfo
from redistill.models.registry import build_model, input_channels, model_code, try_model
from redistill.recipe.schema import Recipe
from redistill.runtime.console import say
from redistill.runtime.context import Runtime, random_state
from redistill.runtime.metrics import Monitor
from redistill.runtime.ranks import Ranks
from redistill.sources.source import Source
from redistill.sources.split import members_by_class
from redistill.stages.squeeze import Squeeze
from redistill.store.checkpoints import load_checkpoint
from redistill.store.files import digest_of_json, pack_tensors
from redistill.store.manifest import FileEntry, Spec, manifest_of
from redistill.store.output import Output
from redistill.training.augmentations import AUGMENTATIONS
from redistill.training.changing import Chosen, changed_batches
from redistill.training.learner import Learner, has_batchnorm
from redistill.training.validation import Validation


@dataclass(frozen=True)
class ExpertsJob(Job):
    model_info: ModelInfo
    """The student's name and image size, with the images' classes and normalisation."""
    train: Source
    epochs: int
    shape: tuple[int, int, int]
    """The network's classes, channels and image size."""
    plans: Callable[[int], RandomPlanner]
    """Gives the planner of an expert's batches, from its seed."""

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        """Each expert is trained by one rank, so that it does not depend on their number."""
        settings, folder, ranks = self.recipe.experts, self.output.folder, runtime.ranks
        mine, steps = ranks.share(range(settings.runs)), self.epochs * self.plans(0).batches
        left = [run for run in mine if not (folder / Snapshots.name(run, settings.snapshots - 1)).exists()]
        begun = sum(saved.step for run in left if (saved := load_checkpoint(self.output.checkpoint(run))))
        monitor.start(len(mine) * steps, (len(mine) - len(left)) * steps + begun)
        capacity = capacity_bytes(self.recipe.data.cache_mb)
        views = Views(self.train, self.plans(0), self.model_info.preprocessing, runtime.device, capacity)
        with ranks.apart():
            for run in left:
                runtime.watch.stop_if_asked()
                self._train(run, views, replace(runtime, ranks=Ranks()), monitor)
        if ranks.first:
            self.output.finish({name: FileEntry.of((folder / name).read_bytes()) for name in self.work.files()}, {})

    def _train(self, run: int, views: Views, runtime: Runtime, monitor: Monitor) -> None:
        recipe, settings, info, split = self.recipe, self.recipe.experts, self.model_info, self.inputs.split
        seed = int(random_state(recipe.seed_of("experts"), "expert", run).randint(2**31))
        plans, whiten = self.plans(seed), whitening_of(recipe, split, info.preprocessing, runtime.device)
        views.fetch.plans = plans  # The experts share the decoded images, but each has its own order and crops.
        val = validation_images(split, info.classes, tuple(range(self.shape[0])))
        spare = capacity_bytes(recipe.data.cache_mb) - views.fetch.cache.bytes
        runtime.seed_torch(seed)
        learner = Learner(build_model(info.model, *self.shape), self.shape[1], settings, plans.batch_size, runtime)
        training = Training(
            learner,
            settings,
            seed,
            self.epochs,
            plans.batches,
            lambda steps: changed_batches(
                views, in_order(steps, plans.batches), steps, runtime, whiten, _augmentation(recipe), seed
            ),
            Validation(val, info.preprocessing, recipe.data.val_crop, spare, runtime, whiten=whiten) if val else None,
            self.output.checkpoint(run),
            None,
        )

        def keep(snapshots: list[int]) -> None:
            for snapshot in snapshots:
                self.output.write(Snapshots.name(run, snapshot), pack_tensors(weights.plain_state(learner.result), {}))

        due = defaultdict(list)
        for snapshot in range(settings.snapshots):
            due[round(self.epochs * plans.batches * snapshot / (settings.snapshots - 1))].append(snapshot)
        looks: dict[int, Callable[[], None]] = {step: partial(keep, snapshots) for step, snapshots in due.items()}
        looks[0]()
        training.run(Squeeze, monitor, looks)
        training.validate(monitor)
        if (top1 := training.scores.top1) is not None:
            say(f"expert {run + 1}: top-1 {top1:.2f} % on {training.scores.val_images:,} validation images")


def _augmentation(recipe: Recipe) -> Chosen:
    name, student, mirror = recipe.experts.augmentation, recipe.student, bool(recipe.data.mirror)
    if name not in ("student", "auto"):
        return name, {}, mirror
    if (name, student.augmentation) == ("auto", "none"):
        return "crop", {}, mirror
    return student.augmentation, {} if student.options == "auto" else student.options, mirror


def _model_info(recipe: Recipe, inputs: Products) -> ModelInfo:
    info, student = recover_plan.teacher_and_model_info(recipe, inputs)[1], recipe.student
    sized = info.preprocessing.model_copy(update={"image_size": student.size_for(info.preprocessing.image_size)})
    return ModelInfo(model=student.model, classes=info.classes, preprocessing=sized)


def spec(recipe: Recipe, inputs: Products) -> Spec:
    info = _model_info(recipe, inputs)
    identities = inputs.split.train_inputs("training experts", recipe.seed_of("experts"))
    identities["model of recover.student"] = f"{info.model} at {info.preprocessing.image_size} px"
    identities["class names and preprocessing"] = digest_of_json([info.classes.names, info.preprocessing.model_dump()])
    identities |= model_code(info.model) | AUGMENTATIONS[_augmentation(recipe)[0]].code
    settings = recipe.stage_settings("experts", "data.skip_unreadable", without=("experts.val_every",))
    identities["augmentation"] = digest_of_json(_augmentation(recipe))
    return Spec(kind="experts", settings=settings, inputs=identities)


def plan(recipe: Recipe, inputs: Products, output: Output) -> ExpertsJob:
    settings, info = recipe.experts, _model_info(recipe, inputs)
    train = in_columns(inputs.split.train, info.classes, tuple(range(len(info.classes.names))))
    snapshots, epochs = Snapshots(output.folder, output.spec), epochs_of(settings, len(train))
    classes, channels, image_size = info.shape
    shape = classes, input_channels(info.model, channels), image_size
    balance = members_by_class(train) if settings.balance else None

    def plans_of(seed: int) -> RandomPlanner:
        return RandomPlanner(len(train), settings, image_size, seed, "experts", balance=balance)

    model, plans = build_model(info.model, *shape), plans_of(0)
    flops = 3 * try_model(info.model, model, *shape) * plans.views * epochs * settings.runs
    work = Work(
        summary=f"train {settings.runs} × {info.model} for {epochs} epochs on {len(train):,} images, and keep "
        f"{settings.snapshots} snapshots of each",
        files=snapshots.names,
        disk_bytes=(settings.runs * settings.snapshots + 6) * sum(tensor.nbytes for tensor in model.parameters()),
        cache_bytes=decoded_bytes(train, info.preprocessing.channels),
        flops=flops,
        eager_cpu_flops=flops * has_batchnorm(model),
        steps=plans.batches * epochs * settings.runs,
        less_disk="Free some space, or lower experts.runs or experts.snapshots.",
    )
    outputs = replace(inputs, experts=snapshots)
    return ExpertsJob(recipe, inputs, output, work, outputs, info, train, epochs, shape, plans_of)


def unneeded(recipe: Recipe, alone: bool) -> str | None:
    return "" if recover_plan.unneeded(recipe, alone) or not declared_needs(recipe.recover)[-1].experts else None


def is_read(recipe: Recipe) -> bool:
    manifest = manifest_of(recipe, "recover")
    return manifest is not None and "experts" in manifest.spec.inputs


def read(recipe: Recipe, inputs: Products) -> Products:
    manifest = manifest_of(recipe, "experts")
    return replace(inputs, experts=Snapshots(recipe.folder("experts"), manifest.spec)) if manifest else inputs


STAGE = Stage(
    name="experts",
    spec=spec,
    plan=plan,
    unneeded=unneeded,
    is_read=is_read,
    read=read,
    runs_with="recover",
    reuse="Leave out experts.dir, or give the experts the settings that they were trained with.",
)
