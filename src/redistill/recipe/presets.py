"""Methods: named settings of recover's parts."""

from typing import Any

from redistill.errors import RedistillError, nearest
from redistill.recipe.schema import Experts, Recover
from redistill.runtime.console import notice

_PARTS = "start optimise algorithm loss options views lr_scale statistics curriculum rounds canvas levels mosaic"

METHODS: dict[str, dict[str, Any]] = {}
"""The `recover` keys that each `recover.method` sets. Each states every part, so that choosing one undoes any other."""
EXPERTS: dict[str, dict[str, Any]] = {}
"""The `experts` keys that it sets."""


def register_method(name: str, **recover_keys: Any) -> None:
    """Let `recover.method` name these settings of the `recover` section. The parts that it leaves out are SRe2L's.

    `experts` is a dict of the `experts` section's keys.
    """
    name, experts = name.strip().lower(), recover_keys.pop("experts", None)
    if name in _BUILT_IN:
        notice(f"your method {name} takes the place of the built-in one")
    for section, kind, keys in (("recover", Recover, recover_keys), ("experts", Experts, experts or {})):
        allowed = [key for key in kind.model_fields if key not in ("dir", "method")]
        for key in (key for key in keys if key not in allowed):
            raise RedistillError(
                f"register_method({name!r}): {section} has no key {key!r}. The nearest is {nearest(key, allowed)}."
            )
    if recover_keys.get("levels", 1) != 1:
        recover_keys.setdefault("canvas", "levels")
    METHODS[name] = {part: Recover.model_fields[part].default for part in _PARTS.split()} | recover_keys
    EXPERTS[name] = Experts().model_dump(exclude={"dir", "seed"}) | dict(experts) if experts else {}


_BUILT_IN: set[str] = set()
register_method("sre2l")
register_method("cda", curriculum="cosine")
register_method("rded", start="patches", optimise=False)
register_method("lpld", statistics="class")
register_method("fadrm", start="patches", rounds="auto")
register_method("best", start="coreset", canvas="smooth", loss="pool_probe", views="own", lr_scale=0.1)
register_method("mosaic", **METHODS["best"] | {"mosaic": "auto"})
register_method("regression", start="spanning", loss="regression", views="own", lr_scale=0.08)
register_method("centroid", start="nearest", loss="centroid", views="own", lr_scale=0.18, canvas="levels", levels=5)
register_method("random", start="real", optimise=False)
register_method("coreset", start="coreset", optimise=False)
register_method("herding", start="herding", optimise=False)
register_method("k-center", start="k-center", optimise=False)
_BUILT_IN.update(METHODS)
