"""Whether a set's images show real ones. Whoever shares the set must be told."""

from typing import NamedTuple

from redistill.recipe.schema import Recipe
from redistill.sources.memory import MAY_BE_REAL, Memory
from redistill.store.manifest import REAL_IMAGES, Manifest

EARLIER_IMAGES = "earlier images"
"""The input of a stage that `add` ran. In the details of a pack's images, it holds `RealContent.earlier`."""


class RealContent(NamedTuple):
    """Each is the end of a sentence, or None for images that were made from noise."""

    made: str | None
    """Describes the images that this run's recover made."""
    earlier: str | None
    """Describes the images that `add` kept from an earlier run."""

    @staticmethod
    def of(recipe: Recipe, manifest: Manifest | None) -> "RealContent":
        """`manifest`: the images' manifest, or None if they are not as recover left them."""
        if manifest is None:
            return RealContent(f"{MAY_BE_REAL}, as recover did not make them", None)
        spec, memory = manifest.spec, recipe.data.memory
        earlier = manifest.details.get(EARLIER_IMAGES, MAY_BE_REAL if memory or EARLIER_IMAGES in spec.inputs else None)
        if memory and memory.is_dir():
            earlier = Memory(memory).record.real_content
        if REAL_IMAGES not in spec.inputs or spec.settings.get("recover.start") == "noise":
            return RealContent(None, earlier)
        if spec.settings.get("recover.optimise"):
            return RealContent("started as real training images, and may still show them", earlier)
        return RealContent("are real training images, or parts of them", earlier)

    def __str__(self) -> str:
        """A sentence without its full stop, or nothing if no image shows real ones."""
        clauses = [f"these images {self.made}"] if self.made else []
        if self.earlier not in (None, self.made):
            clauses.append(f"the images that were kept from an earlier run {self.earlier}")
        return "; ".join(clauses)
