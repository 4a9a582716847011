"""Using a finished student: `load_student`, `redistill predict` and `redistill export`."""

import csv
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import nn

from redistill.batches.planner import centre_crops
from redistill.batches.render import crop_batch, crop_one
from redistill.errors import RedistillError, require_extra
from redistill.jobs.originals import Whitening
from redistill.labels.plan import Plan
from redistill.labels.store import LabelStore
from redistill.models.classes import Classes
from redistill.models.registry import logits_of, sample_answers
from redistill.models.weights import restore
from redistill.runtime.console import notice
from redistill.sources.decode import Unreadable, decode, from_pillow
from redistill.sources.listing import image_files
from redistill.store.report import REPORT, Report
from redistill.tools.outputs import replacing, require_replaceable
from redistill.tools.run_folder import RunFolder

_WEIGHTS = "model.safetensors"
_SMALL_IMAGE_SIZE = 64  # Up to here, validation resamples with `crop_batch`.

_PIXELS_A_BATCH = 16 * 224 * 224
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")

_LARGEST_FILE = 2**31 - 2**24  # Protocol buffers end at 2 GiB, and the graph needs room too.


class Student(nn.Module):
    """Takes a stack of what `preprocess` returns, and gives float32 logits [n, classes]."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: nn.Module, report: Report, grey: bool, whitening: Whitening | None = None) -> None:
        super().__init__()
        self.whitening = whitening or nn.Identity()
        self.model = model
        self.classes = list(report.classes)
        self.image_size = report.image_size
        self.val_crop = report.val_crop
        self.grey = grey
        """Whether it was trained on grey images, whatever the number of channels that the model takes."""
        self.register_buffer("mean", torch.tensor(report.mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(report.std)[:, None, None], persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return logits_of(self.model(self.whitening(images)))

    def preprocess(self, image: Image.Image) -> torch.Tensor:
        """The validation view: float32 [channels, image_size, image_size], normalised, on the student's device."""
        return self.preprocess_pixels(from_pillow(ImageOps.exif_transpose(image), 1 if self.grey else 3))

    def preprocess_pixels(self, pixels: np.ndarray) -> torch.Tensor:
        """`preprocess` for uint8 [height, width, channels], with one channel if the student is `grey`."""
        boxes = centre_crops(np.array([pixels.shape[:2]]), self.val_crop)
        if max(*pixels.shape[:2], self.image_size) <= _SMALL_IMAGE_SIZE:
            plan = Plan(np.zeros(1, np.int64), boxes, np.zeros(1, bool))
            view = crop_batch(torch.from_numpy(pixels)[None], plan, self.image_size)[0]
        else:
            view = crop_one(pixels, boxes[0], self.image_size)
        return (view.to(self.mean.device).permute(2, 0, 1) / 255 - self.mean) / self.std


def load_student(run: str | os.PathLike[str]) -> Student:
    """The student of a run folder, or of a student's own folder, in eval mode on the CPU.

    A model that was registered with `register_model` must be registered again first, and compute the same.
    """
    outputs = RunFolder(Path(run).expanduser())
    if "student" not in outputs.finished:
        raise RedistillError(f"{run} holds no finished student. Run `redistill train` first, or `redistill run`.")
    folder, manifest = outputs.finished["student"]
    report = Report.model_validate_json(manifest.read_file(folder, REPORT))
    state = safetensors.torch.load(manifest.read_file(folder, _WEIGHTS))
    whitening = Whitening.taken_from(state)
    shape = (len(report.classes), len(report.mean), report.image_size)
    with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not move the caller's seed.
        model = restore(report.model, state, *shape, str(folder / _WEIGHTS))
        if answers := manifest.details.get("sample answers"):
            drift = np.abs(np.subtract(sample_answers(model, *shape[1:]), answers)).max()
            if not drift <= 1e-3 * (1 + np.abs(answers).max()):
                raise RedistillError(
                    f"the code of the model {report.model} has changed since {folder} was trained, and gives other "
                    "answers. Restore the plug-in, or train again with --overwrite."
                )
    return Student(model, report, _is_grey(report, outputs), whitening).eval()


def _is_grey(report: Report, outputs: RunFolder) -> bool:
    if len(report.mean) == 1 or report.grey:
        return True
    if "grey" in report.model_fields_set or "labels" not in outputs.finished:
        return False
    # The first release's reports do not say, but their labels do.
    return LabelStore(outputs.finished["labels"][0]).layout.model_info.preprocessing.channels == 1


def predict_files(student: Student, paths: Sequence[Path], table: Path | None) -> None:
    """Prints the class of each file, and of each image anywhere below a folder. `table` is a CSV file to write."""
    if table:
        require_replaceable(table)
    files = [file for path in paths for file in _images_in(path)]
    batch_size = min(256, max(1, _PIXELS_A_BATCH // student.image_size**2))
    for start in range(0, len(files), batch_size):
        batch = files[start : start + batch_size]
        _classify(student, batch)
        for file in batch:
            if file.problem:
                print(f"{file.path}\t\t\tunreadable: it {file.problem}")
            else:
                print(f"{file.path}\t{file.name}\t{file.probability:.4f}")
    readable = [file for file in files if not file.problem]
    if not readable:
        raise RedistillError(f"no image could be read: {files[0].path} {files[0].problem}")
    if table:
        _write_csv(table, files)
    if len(readable) < len(files):
        notice(f"{len(files) - len(readable)} of {len(files)} files could not be read")
    _print_accuracy(student, readable)


@dataclass
class _Prediction:
    path: Path
    folder: str = ""
    """The subfolder of a given folder that the file is in, which may name its class."""
    name: str = ""
    probability: float = 0.0
    problem: str = ""
    """Why there is no class, if the file is unreadable."""


def _images_in(path: Path) -> list[_Prediction]:
    if not path.is_dir():
        return [_Prediction(path)]
    below = [Path(name) for name in image_files(path)]
    if not below:
        raise RedistillError(f"{path} has no images")
    return [_Prediction(path / name, name.parts[0] if len(name.parts) > 1 else "") for name in below]


@torch.no_grad()
def _classify(student: Student, batch: list[_Prediction]) -> None:
    """Fills in each file's class and probability, or its problem."""
    images = []
    for file in batch:
        try:
            pixels = decode(file.path.read_bytes(), str(file.path), 1 if student.grey else 3)
            images.append(student.preprocess_pixels(pixels))
        except Unreadable as error:
            file.problem = str(error).removeprefix(f"{file.path} ")
        except OSError as error:
            file.problem = f"cannot be read: {error.strerror}"
    if images:
        best = student(torch.stack(images)).softmax(1).max(1)
        readable = [file for file in batch if not file.problem]
        for file, probability, index in zip(readable, best.values.tolist(), best.indices.tolist(), strict=True):
            file.name, file.probability = student.classes[index], probability


def _print_accuracy(student: Student, files: list[_Prediction]) -> None:
    """Only if every image is in a folder that names one of the student's classes."""
    folders = sorted({file.folder for file in files})
    if all(folders) and (indices := Classes(names=tuple(student.classes)).named_by(folders)) is not None:
        truth = {folder: student.classes[index] for folder, index in zip(folders, indices, strict=True)}
        top1 = 100 * sum(truth[file.folder] == file.name for file in files) / len(files)
        print(f"top-1 {top1:.2f} % on {len(files):,} images, by their folders", file=sys.stderr)


def _write_csv(path: Path, files: list[_Prediction]) -> None:
    """An unreadable file's row has no class and no probability."""
    with replacing(path) as new, new.open("w", encoding="utf-8", errors="surrogateescape", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["path", "class", "probability"])
        for file in files:
            # A spreadsheet would run a cell that starts like a formula.
            shown_path = f"./{file.path}" if _FORMULA.match(str(file.path)) else str(file.path)
            shown_name = f"'{file.name}" if _FORMULA.match(file.name) else file.name
            writer.writerow([shown_path, shown_name, "" if file.problem else f"{file.probability:.6f}"])


class _FromPixels(nn.Module):
    """float32 RGB [n, 3, image_size, image_size] from 0 to 1 in, logits out."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.student = student

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.student.grey:
            images = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]  # As Pillow does.
        logits: torch.Tensor = self.student((images - self.student.mean) / self.student.std)
        return logits


def export_onnx(student: Student, path: Path) -> None:
    """The file has the student's normalisation and class names inside."""
    require_replaceable(path)
    require_extra("onnx", "onnx", "export")
    require_extra("onnxscript", "onnx", "export")
    size = student.image_size
    example = torch.zeros(2, 3, size, size)
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                _FromPixels(student).eval(),
                (example,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "n"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RedistillError(
            f"torch cannot export this student to ONNX: {reason:.200}. Use redistill.load_student, or another model."
        ) from error
    if isinstance(program.model.graph.inputs[0].shape[0], int):
        raise RedistillError("this student's code fixes the batch size, so it cannot be exported. Use another model.")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    notes = {"classes": student.classes, "image_size": student.image_size, "val_crop": student.val_crop}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in notes.items()})
    with replacing(path) as new:
        program.save(new, external_data=sum(tensor.nbytes for tensor in student.state_dict().values()) > _LARGEST_FILE)
    print(f"{path}: float32 RGB [n, 3, {size}, {size}] from 0 to 1 in, logits [n, {len(student.classes)}] out")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, about which a user can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
