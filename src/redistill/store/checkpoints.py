"""The state of an unfinished loop, in one safetensors file."""

from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import xxhash

from redistill.errors import RedistillError
from redistill.store.files import digest_of_json, pack_tensors, read_notes, write_whole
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
    moments = {f"optimizer/{number}": state for number, state in optimizer.state_dict()["state"].items()}
    tensors = {
        f"{prefix}/{name}": value.detach().to("cpu", copy=True).contiguous()
        for prefix, group in (groups | moments).items()
        for name, value in group.items()
        if value is not None
    }
    checkpoint = Checkpoint(step, tensors, scaler.state_dict())
    notes = {"version": VERSION, "step": step, "scaler": checkpoint.scaler, "digest": _digest(checkpoint)}
    write_whole(path, pack_tensors(tensors, notes))


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    notes = read_notes(path)
    if isinstance(notes, dict) and {"step", "scaler", "digest"} <= set(notes):
        checkpoint = Checkpoint(notes["step"], safetensors.torch.load(path.read_bytes()), notes["scaler"])
        if _digest(checkpoint) == notes["digest"]:
            return checkpoint
    raise RedistillError(f"the checkpoint {path} is damaged. Delete it, and the work that it held is done again.")


def checkpoint_step(path: Path) -> int:
    checkpoint = load_checkpoint(path)
    return 0 if checkpoint is None else checkpoint.step


def _digest(checkpoint: Checkpoint) -> str:
    state = xxhash.xxh3_64(digest_of_json([checkpoint.step, checkpoint.scaler]).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        state.update(name.encode())
        state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
