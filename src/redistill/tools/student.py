"""`load_student`: a finished student or teacher, with all that it takes to prepare an image for it."""

import os
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageFile, ImageOps
from torch import nn

from redistill.batches.planner import centre_crops
from redistill.batches.render import crop_alone
from redistill.errors import RedistillError
from redistill.jobs.teachers import MODEL
from redistill.labels.store import LabelStore
from redistill.models.info import ModelInfo
from redistill.models.registry import logits_of, sample_answers
from redistill.models.weights import restore, stored_model_info
from redistill.models.whitening import Whitening
from redistill.sources.decode import decode, fitted, from_pillow
from redistill.store.report import REPORT, Report
from redistill.tools.run_folder import RunFolder
from redistill.training.validation import centre_share

_REREAD = ("JPEG", "MPO", "PNG", "TIFF")  # Pillow alone gives other pixels for a large JPEG, or for 16-bit colours.


class Student(nn.Module):
    """Takes a stack of what `preprocess` returns, and gives float32 logits [n, classes]."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, model: nn.Module, model_info: ModelInfo, val_crop: float, grey: bool, whitening: Whitening | None
    ) -> None:
        """`grey`: whether it was trained on grey images, whatever the number of channels that the model takes."""
        super().__init__()
        self.whitening = whitening or nn.Identity()
        self.model = model
        self.model_info = model_info
        self.classes = list(model_info.classes.names)
        self.image_size = model_info.preprocessing.image_size
        self.fit, self.range, self.draft_size = model_info.preprocessing.decoding
        self.val_crop = val_crop
        self.grey = grey
        for name, values in zip(("mean", "std"), model_info.preprocessing.tensors(torch.device("cpu")), strict=True):
            self.register_buffer(name, values, persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return logits_of(self.model(self.whitening(images)))

    def preprocess(self, image: Image.Image) -> torch.Tensor:
        """The validation view: float32 [channels, image_size, image_size], normalised, on the student's device.

        A file that is opened and not yet loaded is decoded exactly as validation decodes it.
        """
        may_differ = image.format in _REREAD and image.tell() == 0  # Only the first frame is ever decoded.
        if may_differ and isinstance(image, ImageFile.ImageFile) and image.tile and image.fp:
            image.fp.seek(0)
            return self.normalised(self.view_of_file(image.fp.read(), str(image.filename or "the image")))
        pixels = from_pillow(ImageOps.exif_transpose(image), 1 if self.grey else 3, self.range)
        return self.normalised(self._view(pixels))

    def view_of_file(self, data: bytes, name: str) -> torch.Tensor:
        """uint8 [image_size, image_size, channels] on the CPU, with one channel if the student is `grey`."""
        return self._view(decode(data, name, 1 if self.grey else 3, self.model_info.preprocessing.decoding))

    def _view(self, pixels: np.ndarray) -> torch.Tensor:
        pixels = fitted(pixels, self.fit)
        return crop_alone(pixels, centre_crops(np.array([pixels.shape[:2]]), self.val_crop)[0], self.image_size)

    def normalised(self, views: torch.Tensor) -> torch.Tensor:
        """From uint8 [..., image_size, image_size, channels] to what the student takes."""
        return (views.to(self.mean.device).movedim(-1, -3) / 255 - self.mean) / self.std


def load_student(run: str | os.PathLike[str]) -> Student:
    """The student of a run folder, or the network in a student's or a teacher's own folder, in eval mode on the CPU.

    A model that was registered with `register_model` must be registered again first, and compute the same.
    """
    outputs = RunFolder(Path(run).expanduser())
    kind = "teacher" if "teacher" in outputs.finished and not outputs.is_run else "student"
    if kind not in outputs.finished:
        advice = "Run `redistill train` first, or `redistill run`."
        if "teacher" in outputs.finished:
            advice += f" To use its teacher, name {outputs.finished['teacher'][0]}."
        raise RedistillError(f"{run} holds no finished student. {advice}")
    folder, manifest = outputs.finished[kind]
    state = safetensors.torch.load(manifest.read_file(folder, MODEL))
    model_info = stored_model_info(str(folder / MODEL))
    assert model_info is not None
    preprocessing, whitening = model_info.preprocessing, Whitening.taken_from(state)
    with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not move the caller's seed.
        model = restore(model_info.model, state, *model_info.shape, str(folder / MODEL))
        if answers := manifest.details.get("sample answers"):
            drift = np.abs(np.subtract(sample_answers(model, *model_info.shape[1:]), answers)).max()
            if not drift <= 1e-3 * (1 + np.abs(answers).max()):
                raise RedistillError(
                    f"the code of the model {model_info.model} has changed since {folder} was trained, and gives "
                    "other answers. Restore the plug-in, or train again with --overwrite."
                )
    if kind == "teacher":
        val_crop = centre_share(outputs.recipe.data.val_crop if outputs.recipe else "auto", preprocessing)
        return Student(model, model_info, val_crop, preprocessing.channels == 1, whitening).eval()
    report = Report.model_validate_json(manifest.read_file(folder, REPORT))
    return Student(model, model_info, report.val_crop, _is_grey(report, outputs), whitening).eval()


def _is_grey(report: Report, outputs: RunFolder) -> bool:
    if len(report.mean) == 1 or report.grey:
        return True
    if "grey" in report.model_fields_set or "labels" not in outputs.finished:
        return False
    # The first release's reports do not say, but their labels do.
    return LabelStore(outputs.finished["labels"][0]).preprocessing.channels == 1
