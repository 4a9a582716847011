"""The state of an unfinished loop, in one safetensors file."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from redistill.errors import RedistillError
from redistill.store.files import in_background, load_checked, pack_checked, write_whole
from redistill.store.manifest import VERSION

_EXTRA_STATE = "_extra_state"  # How torch ends the key of what a module's `get_extra_state` gives.
_FORMAT_2_NAMES = {"recover": "canvas.module", "loss": "objective.modules_with_state"}


class Checkpoint(NamedTuple):
    step: int
    """The number of steps done."""
    tensors: dict[str, torch.Tensor]
    scaler: dict[str, Any]
    """The loss scaler's state in formats 1 and 2."""

    def restore(self, state: Mapping[str, Any], device: torch.device) -> None:
        tensors = _of_format_2(self.tensors, state["algorithm"]) if "algorithm" in state else self.tensors
        for name, part in state.items():
            saved = {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")}
            if isinstance(part, nn.Module):
                _load_module(part, saved, device)
            elif _EXTRA_STATE in saved:
                part.load_state_dict(_unpickled(saved[_EXTRA_STATE], "cpu"))
            elif isinstance(part, torch.optim.Optimizer):
                _load_optimizer_of_format_2(part, saved)
            elif self.scaler:
                part.load_state_dict(self.scaler)
            if isinstance(part, torch.optim.Optimizer):
                _lay_out_as_parameters(part)


def _lay_out_as_parameters(optimizer: torch.optim.Optimizer) -> None:
    """A fused optimiser walks memory in order, so its state needs the layout of its parameter."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.ndim > 1 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _of_format_2(tensors: dict[str, torch.Tensor], algorithm: nn.Module) -> dict[str, torch.Tensor]:
    """Recover's tensors under today's names. A loss that was made for each teacher may now be made only once."""
    modules, found = dict(algorithm.named_modules()), {}
    for key, value in tensors.items():
        old, _, rest = key.partition("/")
        if old not in _FORMAT_2_NAMES:
            found[key] = value
        elif (name := f"{_FORMAT_2_NAMES[old]}.{rest}").rpartition(".")[0] in modules:
            found[f"algorithm/{name}"] = value
    return found


def _load_optimizer_of_format_2(optimizer: torch.optim.Optimizer, saved: dict[str, torch.Tensor]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in saved.items():
        number, name = key.split("/")
        if int(number) < len(parameters):  # Any others are the labels of a loss that is now made only once.
            state.setdefault(int(number), {})[name] = value
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _unpickled(data: torch.Tensor, device: torch.device | str) -> Any:
    return torch.load(io.BytesIO(data.numpy().tobytes()), device, weights_only=True)


def _load_module(module: nn.Module, saved: dict[str, torch.Tensor], device: torch.device) -> None:
    state = module.state_dict()  # It carries the layers' versions, which MNASNet needs.
    for key, value in saved.items():
        if key.endswith(_EXTRA_STATE):
            state[key] = _unpickled(value, device)
            continue
        if key not in state or state[key].shape != value.shape:  # A buffer that began as None, or that grows.
            owner, _, name = key.rpartition(".")
            setattr(module.get_submodule(owner), name, value.to(device, copy=True))
        state[key] = value
    module.load_state_dict(state)


def _as_tensor(key: str, value: Any) -> torch.Tensor:
    if key.endswith(_EXTRA_STATE):
        torch.save(value, data := io.BytesIO())
        return torch.from_numpy(np.frombuffer(data.getvalue(), np.uint8).copy())
    return value.detach().to("cpu", copy=True).contiguous()


def save_checkpoint(path: Path, step: int, state: Mapping[str, Any]) -> None:
    """`state` holds modules, optimisers and the like. Only the copy to the host is made at once."""
    tensors: dict[str, torch.Tensor] = {}
    for name, part in state.items():
        members = part.state_dict() if isinstance(part, nn.Module) else {_EXTRA_STATE: part.state_dict()}
        tensors |= {f"{name}/{key}": _as_tensor(key, value) for key, value in members.items() if value is not None}
    in_background(lambda: write_checkpoint(path, Checkpoint(step, tensors, {})))


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    notes = {"version": VERSION, "step": checkpoint.step, "scaler": checkpoint.scaler}
    write_whole(path, pack_checked(checkpoint.tensors, notes))


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    if (found := load_checked(path.read_bytes())) is None:
        raise RedistillError(f"the checkpoint {path} is damaged. Delete it, and the work that it held is done again.")
    tensors, notes = found
    return Checkpoint(notes["step"], tensors, notes["scaler"])
