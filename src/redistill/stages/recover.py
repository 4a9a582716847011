"""Recover: make a few images a class, by optimising them against the teacher or by selecting real ones."""

import math
from functools import cached_property

import numpy as np
import torch

from redistill.errors import RedistillError, Stopped, listed
from redistill.methods import schedules
from redistill.methods.groups import Group, class_folders, file_names, make_groups
from redistill.methods.method import Method, needs_batchnorm, needs_real_images
from redistill.methods.starts import RealImages
from redistill.models.folding import find_norms
from redistill.models.frozen import example_for, frozen
from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.sources.decode import encode
from redistill.stages.inputs import ExpectedImages
from redistill.stages.stage import Needs, Stage
from redistill.stages.teacher_check import check_teacher
from redistill.store.checkpoints import checkpoint_step
from redistill.store.files import digest_of_json, locked
from redistill.store.manifest import FileEntry, Spec
from redistill.store.output import Output


class Recover(Stage):
    name = "recover"

    def unneeded(self) -> str | None:
        return f"{self.folder} holds your own images, which are only read" if self.inputs.images_are_given else None

    @cached_property
    def classes(self) -> list[int]:
        """The teacher's indices: those chosen, or those of the real data, or all."""
        known, chosen = self.inputs.teachers.card.classes, self.recipe.recover.classes
        if chosen is not None:
            if max(chosen) >= len(known.names):
                raise RedistillError(
                    f"recover.classes has {max(chosen)}, but the teacher's are 0 to {len(known.names) - 1}"
                )
            return sorted(chosen)
        if self.inputs.teachers.given and (train := self.inputs.data.listed_train):
            return sorted(set(known.indices(train.classes, train.where)))
        return list(range(len(known.names)))

    def spec(self) -> Spec:
        settings = self.recipe.recover
        inputs = {"teacher": self.inputs.teachers.identity, "classes": digest_of_json(self.classes)}
        shaping = ["recover", "seed"]
        if needs_real_images(settings):
            inputs["real images"] = self.inputs.data.train_identity(f"recover.method {settings.method}")
            shaping.append("data.skip_unreadable")
        return Spec(
            kind="images",
            settings=self.recipe.settings(*shaping, without=("recover.ipc", "recover.ipc_start")),
            inputs=inputs,
            extent={"recover.ipc": settings.ipc} if settings.ipc_start is None else {},
        )

    @cached_property
    def output(self) -> Output:
        settings = self.recipe.recover
        return Output(
            self.folder, self.spec(), "" if settings.ipc_start is None else f"-{settings.ipc_start}-{settings.ipc}"
        )

    @cached_property
    def groups(self) -> dict[Group, list[str]]:
        """Each group, with its files."""
        settings = self.recipe.recover
        folders = class_folders(settings, self.inputs.teachers.card.classes)
        return {
            group: file_names(settings, folders, group) for group in make_groups(settings, self.classes, settings.ipc)
        }

    def _files(self) -> list[str]:
        return [name for names in self.groups.values() for name in names]

    def differences(self) -> list[str]:
        settings, found = self.recipe.recover, super().differences()
        record = self.output.claim() or self.output.manifest()
        earlier = record.spec.extent.get("recover.ipc") if record and self.output.spec.extent else None
        if (
            earlier
            and not found
            and settings.optimise
            and set(make_groups(settings, self.classes, earlier)) - set(self.groups)
        ):
            return [f"recover.ipc was {earlier}, and at {settings.ipc} those images would be made in other batches"]
        return found

    def is_done(self, thorough: bool) -> bool:
        manifest = self.output.manifest()
        return manifest is not None and manifest.files.keys() >= set(self._files())

    def prepare(self) -> Needs:
        settings, card = self.recipe.recover, self.inputs.teachers.card
        size, (models, flops) = card.preprocessing.image_size, self.inputs.teachers.try_out()
        if needs_batchnorm(settings) and not all(
            find_norms(frozen(m), example_for(card.preprocessing)) for m in models
        ):
            raise RedistillError(
                f"recover.method {settings.method} matches BatchNorm statistics, but the teacher ({card.model}) has no "
                "BatchNorm. The methods best, rded and random need none."
            )
        if needs_real_images(settings):
            self._check_real_images()
        count, steps = len(self._files()), settings.iterations * settings.optimise
        self.inputs.expected_images = ExpectedImages(self.output.spec, self.classes, count)
        return Needs(
            work=f"make {count:,} images of {size} px with {settings.method}"
            + f", in {len(self.groups):,} batches of {steps:,} steps" * settings.optimise,
            files=self._files(),
            disk_bytes=count * card.preprocessing.channels * size**2,
            cache_bytes=0,
            flops=2 * float(np.mean(flops)) * count * steps,
            steps=len(self.groups) * steps,
        )

    def _real_indices(self) -> list[int]:
        train = self.inputs.data.train
        return self.inputs.teachers.card.classes.indices(train.classes, train.where)

    def _check_real_images(self) -> None:
        settings, card, train = self.recipe.recover, self.inputs.teachers.card, self.inputs.data.train
        counts = dict(zip(self._real_indices(), np.bincount(train.targets, minlength=len(train.classes)), strict=True))
        if absent := [card.classes.names[index] for index in self.classes if not counts.get(index)]:
            raise RedistillError(f"{train.where} has no images of {listed(absent)}. Add some, or set recover.classes.")
        needed, most = settings.ipc * (settings.start != "noise"), math.inf
        if settings.start == "patches":
            needed, most = needed * schedules.tiles(settings, card.preprocessing.image_size) ** 2, settings.candidates
        elif settings.start == "spanning":
            most = settings.candidates
        if few := [card.classes.names[index] for index in self.classes if min(counts[index], most) < needed]:
            self.inputs.warn_once(
                f"{settings.method} needs {needed} real images a class, so it repeats those of {listed(few)}"
            )

    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        recipe, settings, preprocessing = self.recipe, self.recipe.recover, self.inputs.teachers.card.preprocessing
        check_teacher(self.inputs, runtime)
        real = None
        if needs_real_images(settings):
            real = RealImages(self.inputs.data.train, self._real_indices(), preprocessing, recipe.seed, runtime.device)
        rows = max(map(len, self.groups.values()))
        method = Method(settings, self.inputs.teachers.load, real, preprocessing, recipe.seed, rows, runtime)
        missing = runtime.ranks.from_first(
            lambda: [
                group for group, names in self.groups.items() if not all((self.folder / n).exists() for n in names)
            ]
        )
        mine, steps = runtime.ranks.share(missing), settings.iterations if settings.optimise else 1
        total = max(len(mine), len(runtime.ranks.share(list(self.groups)))) * steps
        resumed = checkpoint_step(self.output.checkpoint(mine[0].name)) if mine else 0
        monitor.start(total, total - len(mine) * steps + resumed)
        method.survey(sorted({index for group in missing for index in group.classes}))
        with runtime.ranks.apart():
            for group in mine:
                runtime.watch.stop_if_asked()
                if settings.optimise:
                    images = self._optimise(method, group, runtime, monitor)
                else:
                    images = method.start(group)
                    monitor.advance(len(images))
                    monitor.numbers()
                    monitor.picture("images", preprocessing.to_pixels(images))
                self._save(group, preprocessing.to_pixels(images))
        if runtime.ranks.first:
            self._finish()

    def _optimise(self, method: Method, group: Group, runtime: Runtime, monitor: Monitor) -> torch.Tensor:
        settings, checkpoint, synthesis = (
            self.recipe.recover,
            self.output.checkpoint(group.name),
            method.synthesis(group),
        )
        many = len(self.groups) > 10
        log_steps, picture_steps = (max(1, settings.iterations // n) for n in ((10, 2) if many else (50, 10)))
        for step in range(synthesis.resume(checkpoint), settings.iterations):
            losses, done = synthesis.step(step), step + 1
            monitor.advance(len(synthesis.images))
            save, signal = runtime.watch.poll()
            if (
                save or done % log_steps == 0 or done == settings.iterations
            ):  # Only here does the host wait for the device.
                if not (losses.isfinite().all() and synthesis.images.isfinite().all()):
                    raise RedistillError(
                        f"recover: the loss became NaN or infinite by step {done}. The last good checkpoint is kept. "
                        "Lower recover.lr or recover.r_bn, or set runtime.precision=fp32."
                    )
                monitor.numbers(
                    **dict(zip(method.loss_names, losses.tolist(), strict=True)),
                    lr=schedules.learning_rate(settings, step),
                )
            if done % picture_steps == 0:
                monitor.picture("images", self.inputs.teachers.card.preprocessing.to_pixels(synthesis.result()))
            if save and done < settings.iterations:
                monitor.flush()
                synthesis.save(checkpoint, done)
                if signal:
                    raise Stopped(signal)
        return synthesis.result()

    def _save(self, group: Group, images: torch.Tensor) -> None:
        """`images`: from 0 to 1."""
        settings = self.recipe.recover
        pixels = (images * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
        for name, image in zip(self.groups[group], pixels, strict=True):
            if not (self.folder / name).exists():
                self.output.write(name, encode(image, settings.format, settings.jpeg_quality))
        self.output.checkpoint(group.name).unlink(missing_ok=True)

    def _finish(self) -> None:
        files = {name: FileEntry.of((self.folder / name).read_bytes()) for name in self._files()}
        with locked(self.folder, ".lock-manifest", wait_seconds=600):  # Other jobs may be finishing too.
            earlier = self.output.manifest()
            self.output.finish(files | (earlier.files if earlier else {}), {"teacher": self.inputs.teachers.card.model})
