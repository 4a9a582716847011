"""`redistill export`: a student or a teacher as an ONNX file."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from redistill.errors import RedistillError, require_extra
from redistill.tools.outputs import replacing, require_replaceable
from redistill.tools.student import Student

_OLDEST_OPSET = 18  # Of those that torch's exporter writes.
_OLDEST_RUNTIMES = {18: "1.14", 19: "1.15", 20: "1.17", 21: "1.18", 22: "1.21", 23: "1.23"}
_LARGEST_FILE = 2**31 - 2**24  # Protocol buffers end at 2 GiB, and the graph needs room too.
_FITS = {"crop": "crop its centre square", "stretch": "stretch it to a square", "pad": "pad it to a square in black"}
_METADATA = ("classes", "image_size", "val_crop", "fit", "range")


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


def export_onnx(student: Student, path: Path, opset: int) -> None:
    """The file has the student's normalisation inside, and says in its metadata how to prepare an image."""
    require_replaceable(path)
    require_extra("onnx", "onnx", "export")
    require_extra("onnxscript", "onnx", "export")
    import onnx

    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_OPSET <= opset <= newest:
        raise RedistillError(f"--opset is {opset}, but must be from {_OLDEST_OPSET} to {newest}.")
    size = student.image_size
    example = torch.zeros(2, 3, size, size)
    # The exporter warns of its own internals, about which a user can do nothing.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _FromPixels(student).eval(),
                (example,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "n"},),
                opset_version=opset,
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
    if (written := program.model.opset_imports[""]) != opset:
        raise RedistillError(f"torch cannot export this student with --opset {opset}. Pass --opset {written}.")
    # A runtime refuses a newer IR version than its own, whatever the opset.
    program.model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.model.metadata_props.update({key: json.dumps(getattr(student, key)) for key in _METADATA})
    with replacing(path) as new:
        program.save(new, external_data=sum(tensor.nbytes for tensor in student.state_dict().values()) > _LARGEST_FILE)
    print(f"{path}: float32 RGB [n, 3, {size}, {size}] from 0 to 1 in, logits [n, {len(student.classes)}] out")
    print(f"Prepare each image so: {_preparation(student)}.")
    runtime = f", which needs onnxruntime {_OLDEST_RUNTIMES[opset]} or later" if opset in _OLDEST_RUNTIMES else ""
    print(f"It has opset {opset} and IR version {program.model.ir_version}{runtime}.")


def _preparation(student: Student) -> str:
    steps = ["turn it as its EXIF says"]
    if student.range:
        steps.append("if it has more than 8 bits, take {:g} as black and {:g} as white".format(*student.range))
    steps.append(_FITS[student.fit])
    if student.val_crop < 1:
        steps.append(f"keep the middle {student.val_crop:g} of that square's side")
    return "; ".join([*steps, f"resize it to {student.image_size} px, bilinear with antialiasing"])
