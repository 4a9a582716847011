"""The state of an unfinished loop, in one safetensors file."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from redistill.errors import RedistillError
from redistill.store.background import in_background
from redistill.store.files import load_checked, pack_checked, write_whole
from redistill.store.manifest import VERSION

Tensors = dict[str, torch.Tensor]


class Checkpoint(NamedTuple):
    step: int
    tensors: Tensors
    scaler: dict[str, Any]

    def group(self, prefix: str) -> Tensors:
        return {key.removeprefix(f"{prefix}/"): v for key, v in self.tensors.items() if key.startswith(f"{prefix}/")}

    def restore(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, Tensors] = {}
        for key, value in self.group("optimizer").items():
            number, name = key.split("/")
            parameter = parameters[int(number)]
            # A fused optimiser walks memory in order, so its state needs the layout of its parameter.
            laid_out = torch.empty_like(parameter).copy_(value) if name != "step" else value
            state.setdefault(int(number), {})[name] = laid_out
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
        if self.scaler:
            scaler.load_state_dict(self.scaler)


def save_checkpoint(
    path: Path, step: int, groups: dict[str, Tensors], optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
) -> None:
    """Only the copy to the host is made at once."""
    moments = {f"optimizer/{number}": state for number, state in optimizer.state_dict()["state"].items()}
    tensors = {
        f"{prefix}/{name}": value.detach().to("cpu", copy=True).contiguous()
        for prefix, group in (groups | moments).items()
        for name, value in group.items()
        if value is not None
    }
    notes = {"version": VERSION, "step": step, "scaler": scaler.state_dict()}
    in_background(lambda: write_whole(path, pack_checked(tensors, notes)))


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    if (found := load_checked(path.read_bytes())) is None:
        raise RedistillError(f"the checkpoint {path} is damaged. Delete it, and the work that it held is done again.")
    tensors, notes = found
    return Checkpoint(notes["step"], tensors, notes["scaler"])


def checkpoint_step(path: Path) -> int:
    checkpoint = load_checkpoint(path)
    return 0 if checkpoint is None else checkpoint.step
