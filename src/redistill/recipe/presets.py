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
_PROBE_OPTIONS = {"students", "student_size", "instance_norm", "rivals", "learn_labels"}


def as_probe(settings: Recover, is_earlier_run: bool) -> dict[str, Any]:
    """The keys that turn `best` into `probe`: beside an option that only `probe` has, or in a run begun before 0.3."""
    if settings.algorithm == "best" and (is_earlier_run or _PROBE_OPTIONS & settings.options.keys()):
        return {f"recover.{key}": METHODS["probe"][key] for key in ("algorithm", "mosaic")}
    return {}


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
_OF_BEST = {"runs": 1, "optimizer": "muon", "lr": 0.006, "momentum": 0.85, "weight_decay": 0.1, "schedule": "linear"}
# Their augmentation crops. It also blurs a little, so that they learn no texture that is too fine for a tile to hold.
_OF_BEST |= {"snapshots": 7, "warmup_epochs": 0, "crop": "none", "flip": False, "augmentation": "auto"}
_PLAIN_SGD = {"optimizer": "sgd", "lr": 0.01, "warmup_epochs": 0, "crop": "none", "flip": False, "balance": False}
# The paper's experts train for 50 epochs at a constant rate, but no step looks past the 21st.
_OF_MTT = _PLAIN_SGD | {"runs": 100, "epochs": 21, "snapshots": 22, "batch_size": 256, "augmentation": "dsa"}
_OF_MTT |= {"momentum": 0, "weight_decay": 0, "schedule": "constant"}
_OF_DANCE = _PLAIN_SGD | {"runs": 5, "epochs": 60, "snapshots": 2, "augmentation": "idc", "mix": "cutmix"}
_OF_DANCE |= {"mix_share": 0.5, "weight_decay": 0.0005, "decay_norms": True, "schedule": "multistep"}

register_method("sre2l")
register_method("cda", curriculum="cosine")
register_method("rded", start="patches", optimise=False)
register_method("lpld", statistics="class")
register_method("fadrm", start="patches", rounds="auto")
register_method("probe", start="coreset", canvas="smooth", loss="pool_probe", views="own", lr_scale=0.1)
register_method("mosaic", **METHODS["probe"] | {"mosaic": "auto"})
register_method("best", **METHODS["mosaic"] | {"algorithm": "best"}, experts=_OF_BEST)
register_method("regression", start="spanning", loss="regression", views="own", lr_scale=0.08)
register_method("centroid", start="nearest", loss="centroid", views="own", lr_scale=0.18, canvas="levels", levels=5)
register_method("dm", algorithm="dm", start="real", format="float")
register_method("dsa", algorithm="dsa", start="real", format="float")
register_method("mtt", algorithm="mtt", start="real", format="float", experts=_OF_MTT)
register_method("dance", algorithm="dance", start="real", mosaic=2, experts=_OF_DANCE)
register_method("random", start="real", optimise=False)
register_method("coreset", start="coreset", optimise=False)
register_method("herding", start="herding", optimise=False)
register_method("k-center", start="k-center", optimise=False)
_BUILT_IN.update(METHODS)
