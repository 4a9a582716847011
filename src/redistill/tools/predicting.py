"""`redistill predict`: the class of each image file."""

import csv
import re
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from redistill.errors import RedistillError
from redistill.models.folding import fold_norms
from redistill.models.frozen import example_for, frozen, images_a_call, place
from redistill.runtime.console import notice
from redistill.runtime.hardware import cores
from redistill.sources.decode import Unreadable
from redistill.sources.listing import image_files
from redistill.tools.outputs import replacing, require_replaceable
from redistill.tools.student import Student

_MOST_THREADS = 16
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")


def predict_files(student: Student, paths: Sequence[Path], table: Path | None, device: torch.device) -> None:
    """Prints the class of each file, and of each image anywhere below a folder. `table` is a CSV file to write.

    `student` is changed in place, to run faster.
    """
    if table:
        require_replaceable(table)
    files = [file for path in paths for file in _images_in(path)]
    fold_norms(frozen(student.model), example_for(student.model_info.preprocessing))
    place(student, device)
    batch_size = images_a_call(student.image_size, device)
    with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as threads:
        for start in range(0, len(files), batch_size):
            batch = files[start : start + batch_size]
            _classify(student, batch, threads)
            print("\n".join(file.line() for file in batch))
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

    def line(self) -> str:
        if self.problem:
            return f"{self.path}\t\t\tunreadable: it {self.problem}"
        return f"{self.path}\t{self.name}\t{self.probability:.4f}"


def _images_in(path: Path) -> list[_Prediction]:
    if not path.is_dir():
        return [_Prediction(path)]
    below = [Path(name) for name in image_files(path)]
    if not below:
        raise RedistillError(f"{path} has no images")
    return [_Prediction(path / name, name.parts[0] if len(name.parts) > 1 else "") for name in below]


def _view(student: Student, file: _Prediction) -> torch.Tensor | None:
    """None for an unreadable file, whose problem is filled in."""
    try:
        return student.view_of_file(file.path.read_bytes(), str(file.path))
    except Unreadable as error:
        file.problem = str(error).removeprefix(f"{file.path} ")
    except OSError as error:
        file.problem = f"cannot be read: {error.strerror}"
    return None


@torch.inference_mode()
def _classify(student: Student, batch: list[_Prediction], threads: Executor) -> None:
    """Fills in each file's class and probability, or its problem."""
    if views := [view for view in threads.map(partial(_view, student), batch) if view is not None]:
        best = student(student.normalised(torch.stack(views))).softmax(1).max(1)
        readable = [file for file in batch if not file.problem]
        for file, probability, index in zip(readable, best.values.tolist(), best.indices.tolist(), strict=True):
            file.name, file.probability = student.classes[index], probability


def _print_accuracy(student: Student, files: list[_Prediction]) -> None:
    """Only if every image is in a folder that names one of the student's classes."""
    folders = sorted({file.folder for file in files})
    if all(folders) and (indices := student.model_info.classes.named_by(folders)) is not None:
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
