"""The experts, as recover knows them: a file for each snapshot of each run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from redistill.models.info import State
from redistill.store.manifest import Spec, require_manifest


class _Lazy(Sequence[Any]):
    def __init__(self, length: int, item: Callable[[int], Any]) -> None:
        self._numbers, self._item = range(length), item

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        return [*map(self._item, chosen)] if isinstance(chosen, range) else self._item(chosen)


@dataclass(frozen=True)
class Snapshots:
    folder: Path
    spec: Spec

    @staticmethod
    def name(run: int, snapshot: int) -> str:
        return f"run{run:03d}/snapshot{snapshot:03d}.safetensors"

    @property
    def counts(self) -> tuple[int, int]:
        return self.spec.settings["experts.runs"], self.spec.settings["experts.snapshots"]

    def names(self) -> list[str]:
        return [self.name(run, snapshot) for run in range(self.counts[0]) for snapshot in range(self.counts[1])]

    def load(self, device: torch.device) -> Sequence[Sequence[State]]:
        """`[run][snapshot]`. Each is read when it is asked for, so memory does not grow with their number."""
        manifest = require_manifest(self.folder, "experts", "recover")

        def state(run: int, snapshot: int) -> State:
            tensors = safetensors.torch.load(manifest.read_file(self.folder, self.name(run, snapshot)))
            return {key: tensors[key].to(device) for key in sorted(tensors)}  # Each load has another order.

        return _Lazy(self.counts[0], lambda run: _Lazy(self.counts[1], lambda snapshot: state(run, snapshot)))
