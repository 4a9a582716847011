"""Recover's files: each group's images, and what an algorithm returns beside them."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from redistill.errors import RedistillError
from redistill.jobs.originals import ORIGINAL, pack_original
from redistill.jobs.teacher_labels import teacher_labels
from redistill.jobs.teachers import TeacherInfo
from redistill.labels.image_labels import ImageLabels, read_image_labels
from redistill.methods.grouping import GroupKey, file_names
from redistill.methods.mosaics import Mosaic
from redistill.methods.registry import Distilled
from redistill.models.info import ModelInfo, State
from redistill.models.whitening import Space
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import CHOSEN, IMAGE_LABELS, STORED
from redistill.runtime.context import Runtime
from redistill.sources.decode import encode
from redistill.sources.folder import FolderSource
from redistill.sources.split import Split
from redistill.store.checkpoints import Checkpoint, load_checkpoint, write_checkpoint
from redistill.store.files import in_background, locked
from redistill.store.manifest import FileEntry
from redistill.store.output import Output

# Until the ranks meet, a group's other results wait in a checkpoint. Labels are under their image's name, and no such
# name begins with a dot.
_VALUES, _RATE, _STORED, _CHOSEN = ".values/", ".student_lr", ".stored/", ".chosen/"


@dataclass(frozen=True)
class Results:
    recipe: Recipe
    output: Output
    model_info: ModelInfo
    mosaic: Mosaic
    folders: list[str]
    """The folder of each of the teacher's classes."""
    classes: list[int]
    """Those that the set has."""
    copies: dict[str, Path]
    """The files that `add` keeps, by their new names."""
    labeller: TeacherInfo | None
    """The teacher, if it is to give each image or tile a label where the algorithm has learnt none."""

    def names(self, keys: Sequence[GroupKey]) -> list[str]:
        return [name for key in keys for name in file_names(self.recipe.recover, self.folders, key)]

    def has(self, key: GroupKey) -> bool:
        return all((self.output.folder / name).exists() for name in self.names([key]))

    def _waiting(self, key: GroupKey) -> Path:
        return self.output.checkpoint(f"labels-{key.name}")

    @torch.no_grad()
    def save(self, keys: list[GroupKey], made: Distilled, chosen: list[int], space: Space, checkpoint: Path) -> None:
        """One pass's results. Its `checkpoint` goes once they are on disk."""
        settings, output, names, classes = self.recipe.recover, self.output, self.names(keys), len(keys[0].classes)
        if not all(part is None or part.isfinite().all() for part in (made.images, made.labels)):
            part = f"algorithm {settings.algorithm}" if settings.optimise else f"start {settings.start}"
            raise RedistillError(f"recover.{part} gave images or labels that are NaN or infinite")
        values = self.mosaic.assembled(made.images.float(), classes)
        levels = (space.to_pixels(values) * 255).round().clamp(0, 255)
        pixels = levels.byte().permute(0, 2, 3, 1).cpu().numpy()

        others = {f"{_STORED}{name}": tensor for name, tensor in (made.stored or {}).items()}
        if made.labels is not None:
            others |= dict(zip(names, self.mosaic.labels_by_image(made.labels.float(), classes), strict=True))
        if chosen:
            of_tiles = self.mosaic.labels_by_image(torch.tensor(chosen), classes)
            others |= {f"{_CHOSEN}{name}": indices for name, indices in zip(names, of_tiles, strict=True)}
        if made.student_lr is not None:
            others[_RATE] = torch.as_tensor(made.student_lr, dtype=torch.float64).reshape(())
        if self.recipe.keeps_values:
            kept = values if settings.format == "float" else space.from_pixels(levels / 255)
            others |= {f"{_VALUES}{name}": image for name, image in zip(names, kept, strict=True)}
        if others:
            tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in others.items()}
            write_checkpoint(self._waiting(keys[0]), Checkpoint(0, tensors, {}))

        def write() -> None:
            for name, image in zip(names, pixels, strict=True):
                if not (output.folder / name).exists():
                    output.write(name, encode(image, settings.file_format, settings.image_quality))
            checkpoint.unlink(missing_ok=True)

        in_background(write)

    def finish(self, groups: list[GroupKey], space: Space, split: Split, runtime: Runtime) -> None:
        output, folder, names = self.output, self.output.folder, self.names(groups)
        files = {name: FileEntry.of((folder / name).read_bytes()) for name in names}
        files |= {name: output.write(name, file.read_bytes()) for name, file in self.copies.items()}
        waiting = {key.name: saved.tensors for key in groups if (saved := load_checkpoint(self._waiting(key)))}
        learnt = {name: label for part in waiting.values() for name, label in part.items() if name[0] != "."}
        labels = self._labels(learnt, set(files), runtime)

        details: dict[str, Any] = {"card": self.model_info.model_dump(mode="json")}
        if rates := [part[_RATE].item() for part in waiting.values() if _RATE in part]:
            details["student_lr"] = statistics.fmean(rates)
        if self.recipe.keeps_values:
            values = _with_prefix(_VALUES, waiting)
            files[ORIGINAL] = output.write(ORIGINAL, pack_original(values, space, self._images(names)))
        stored = {
            (f"{group}/" if len(groups) > 1 else "") + name.removeprefix(_STORED): tensor
            for group, part in waiting.items()
            for name, tensor in part.items()
            if name.startswith(_STORED)
        }
        if stored:
            files[STORED] = output.write(STORED, safetensors.torch.save(stored))
            details["stored_bytes"] = sum(tensor.nbytes for tensor in stored.values())

        chosen = {
            name: [split.train.path(position) for position in split.train.positions[indices].tolist()]
            for name, indices in _with_prefix(_CHOSEN, waiting).items()
        }

        with locked(folder, ".lock-manifest", wait_seconds=600):  # Other jobs may be finishing too.
            if earlier := output.manifest():
                files |= earlier.files
            if labels:
                labels.logits.update(older.logits if (older := read_image_labels(folder)) else {})
                files[IMAGE_LABELS] = output.write(IMAGE_LABELS, labels.pack())
            if chosen:
                chosen |= json.loads((folder / CHOSEN).read_bytes()) if CHOSEN in files else {}
                files[CHOSEN] = output.write(CHOSEN, json.dumps(chosen, indent=1, sort_keys=True).encode())
            output.finish(files, details)

    def _images(self, names: Sequence[str]) -> FolderSource:
        images, wanted = FolderSource(self.output.folder), set(names)
        return images.subset(np.flatnonzero([name in wanted for name in images.names]))

    def _labels(self, learnt: State, names: set[str], runtime: Runtime) -> ImageLabels | None:
        classes = self.model_info.classes.names
        if learnt and not self.copies:
            return ImageLabels([*classes], learnt)
        if self.labeller is None:
            return None
        columns = range(len(classes)) if self.recipe.relabel.all_logits else self.classes
        own, named = self._images([*names]), {at: classes[at] for at in columns}
        return teacher_labels(own, self.mosaic.across, self.labeller, named, bool(self.recipe.data.mirror), runtime)


def _with_prefix(prefix: str, waiting: dict[str, State]) -> State:
    """All the groups' tensors whose names begin so, under the rest of their names."""
    tensors = {name: tensor for part in waiting.values() for name, tensor in part.items()}
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
