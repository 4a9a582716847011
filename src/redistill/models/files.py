"""State dicts from the files that training scripts write. Nothing in a file is ever executed."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from redistill.errors import RedistillError, listed
from redistill.runtime.console import warn

State = dict[str, torch.Tensor]

_NESTS = ("state_dict", "model", "net", "model_state_dict", "model_state")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
_SAVE_PLAIN = "Save plain tensors instead: torch.save(model.state_dict(), path)"


def load_plain(path: Path) -> Any:
    """`torch.load` for tensors, with the NumPy arrays and argparse flags that scripts save beside them."""
    scalar = np.float64(0).__reduce__()[0]
    reconstruct = np.zeros(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.ndarray]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # as NumPy 1 and NumPy 2 name them
        allowed += [(scalar, f"{module}.scalar"), (reconstruct, f"{module}._reconstruct")]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise RedistillError(f"{path} {_why_refused(error)}") from error


def _why_refused(error: Exception) -> str:
    text = str(error)
    if "TorchScript" in text:
        return f"is a TorchScript program, and loading that could run any code. {_SAVE_PLAIN}"
    if not isinstance(error, pickle.UnpicklingError):
        return f"is damaged, or was not written by torch.save: {text:.120}"
    if culprit := re.search(r"GLOBAL (\S+)", text) or re.search(r"but got <class '(\S+)'>", text):
        return f"holds a pickled {culprit[1]}, and loading that could run any code. {_SAVE_PLAIN}"
    if f"Unsupported operand {pickle.FRAME[0]}" in text:
        return (
            "was saved with pickle_protocol 4 or 5, which torch cannot load with weights_only=True. "
            "Save it again without that argument: torch.save(model.state_dict(), path)"
        )
    return "is damaged, or was not written by torch.save"


def read_state(path: Path, part: str | None = None) -> State:
    """The network in a file. `part` chooses among several: a key of the checkpoint, or a prefix of tensors' names."""
    contents = _read(path)
    if not isinstance(contents, Mapping):
        contents = {}
    state = _part_of(contents, part, path) if part else _main_network(contents, path)
    if not state:
        raise RedistillError(f"{path} holds no state dict, at its top or under {', '.join(_NESTS)}")
    return {_WRAPPERS.sub("", key).replace("._orig_mod.", "."): value for key, value in state.items()}


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        return safetensors.torch.load_file(path) if is_safetensors else load_plain(path)
    except safetensors.SafetensorError as error:
        raise RedistillError(f"{path} is damaged: {error}") from error


def _tensors(contents: Mapping[Any, Any]) -> State:
    return {str(key): value for key, value in contents.items() if torch.is_tensor(value)}


def _groups(contents: Mapping[Any, Any], prefix: str = "", depth: int = 6) -> dict[str, State]:
    """Each dictionary of tensors under its dotted place, such as `ema.module.`. The top's place is empty."""
    groups = {prefix: _tensors(contents)}
    for key, value in contents.items():
        if isinstance(value, Mapping) and depth > 0:
            groups |= _groups(value, f"{prefix}{key}.", depth - 1)
    return {place: tensors for place, tensors in groups.items() if tensors}


def _main_network(contents: Mapping[Any, Any], path: Path) -> State:
    """The tensors under the usual key, or else the largest group. Says so if the file has others like them."""
    groups = _groups(contents)
    if not groups:
        return {}
    place = _usual_place(contents)
    if place not in groups or (place == "" and len(groups[place]) == 1):
        place = max(groups, key=lambda name: len(groups[name]))
    taken = groups[place]
    others = [name for name, tensors in groups.items() if name not in (place, "") and _alike(tensors, taken)]
    if others:
        note_choice(str(path), place, others)
    return taken


def _usual_place(contents: Mapping[Any, Any], depth: int = 6) -> str:
    for nest in _NESTS:
        if isinstance(contents.get(nest), Mapping) and depth > 0:
            return f"{nest}.{_usual_place(contents[nest], depth - 1)}"
    return ""


def _alike(one: State, other: State) -> bool:
    """Whether two groups could be the same network, unlike a network and its optimiser's state."""
    shapes = {tensor.shape for tensor in other.values() if tensor.ndim}
    same_shapes = shapes <= {tensor.shape for tensor in one.values()}
    return same_shapes and 2 * len(one) >= len(other)


def note_choice(origin: str, taken: str, others: list[str]) -> None:
    names = [name.removesuffix(".") for name in others]
    warn(
        f"{origin} holds several networks. Taking {taken.removesuffix('.') or 'the one at its top'}, and not "
        f"{listed(names)}. For another, give the weights as {origin.partition('#')[0]}#{names[0]}"
    )


def _part_of(contents: Mapping[Any, Any], part: str, path: Path) -> State:
    groups = _groups(contents)
    flat = {place + key: value for place, tensors in groups.items() for key, value in tensors.items()}
    for prefix in (f"{part}.", f"{_usual_place(contents)}{part}."):
        if chosen := {key.removeprefix(prefix): value for key, value in flat.items() if key.startswith(prefix)}:
            return chosen
    tops = list(dict.fromkeys(key.split(".")[0] for key in flat))
    raise RedistillError(f"{path} has no tensors under {part}. It has {listed(tops, 8)}.")
