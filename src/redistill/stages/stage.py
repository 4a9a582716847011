"""What the pipeline needs from each stage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from redistill.runtime.context import Runtime
from redistill.runtime.metrics import Monitor
from redistill.stages.inputs import Inputs
from redistill.store.manifest import Spec
from redistill.store.output import Output

_DEEP_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Needs:
    work: str
    files: list[str]
    disk_bytes: int
    cache_bytes: int
    """Of decoded images, were they all cached."""
    flops: float
    steps: int
    less_disk: str = "Free some space, or choose another run folder."


class Stage(ABC):
    name: ClassVar[str]

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.recipe = inputs, inputs.recipe
        self.folder = inputs.recipe.folder(self.name)

    def unneeded(self) -> str | None:
        """Why this recipe has no use for the stage."""
        return None

    @abstractmethod
    def spec(self) -> Spec: ...

    @cached_property
    def output(self) -> Output:
        return Output(self.folder, self.spec())

    def differences(self) -> list[str]:
        """Why what is in the folder cannot be kept."""
        manifest = self.output.manifest()
        problems = manifest.problems(self.folder, deep=manifest.bytes <= _DEEP_BYTES) if manifest else {}
        if self.output.claim():  # A stage that was stopped while it rewrote a file will write it again.
            problems = {}
        return self.output.differences() + [f"{self.folder / name} {problem}" for name, problem in problems.items()]

    def is_done(self, thorough: bool) -> bool:
        return self.output.is_finished()

    @abstractmethod
    def prepare(self) -> Needs:
        """Check all that can be checked, before any stage has run. Writes nothing."""

    @abstractmethod
    def run(self, runtime: Runtime, monitor: Monitor) -> None:
        """Every rank calls this, after `prepare`, once the folder is claimed."""
