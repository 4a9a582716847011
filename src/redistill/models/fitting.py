"""Finding a model's tensors in a state dict that another library named, and saying what does not fit."""

import re
from collections.abc import Collection

from redistill.errors import listed
from redistill.models.files import State, note_choice
from redistill.runtime.console import warn

_OLD_SPELLINGS = {
    r"(denselayer\d+\.(?:norm|conv))\.(\d)": r"\1\2",  # torchvision's DenseNet files
    r"\.mlp\.linear_1\.": ".mlp.0.",  # torchvision's ViT files
    r"\.mlp\.linear_2\.": ".mlp.3.",
    r"(layer\d\.\d+)\.shortcut\.": r"\1.downsample.",  # the common CIFAR ResNets
}
_COUNTERS = ("num_batches_tracked", "n_averaged")
_RESNET_DEPTHS = {(2, 2, 2, 2): 18, (3, 4, 6, 3): 34, (3, 4, 23, 3): 101, (3, 8, 36, 3): 152}


def renamed(state: State, wanted: State, origin: str | None) -> State:
    """`state` under the names of `wanted`, as far as they match. With an `origin`, choices are reported."""
    if state.keys() == wanted.keys():
        return state
    if not wanted.keys() <= state.keys():
        state = {key if key in wanted else _respelled(key): value for key, value in state.items()}
    prefixes = _prefixes(state, wanted)
    if len(prefixes) > 1 and origin:
        note_choice(origin, prefixes[0], prefixes[1:])
    prefix = prefixes[0] if prefixes else ""
    inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    outside = {
        key: value
        for key, value in state.items()
        if not key.startswith((prefix, *prefixes)) and not key.endswith(_COUNTERS)
    }
    if _missing(inside, wanted):
        return _with_head_moved(outside | inside, wanted)
    if outside and origin:
        warn(f"{origin}: the model is under `{prefix}`, and {listed(list(outside), 3)} outside it will not be used")
    return inside


def _respelled(key: str) -> str:
    for old, new in _OLD_SPELLINGS.items():
        key = re.sub(old, new, key)
    return key


def _prefixes(state: State, wanted: State) -> list[str]:
    """Each prefix, such as Lightning's `model.`, under which most of the wanted names appear."""
    first = next(iter(wanted), "")
    candidates = [key.removesuffix(first) for key in state if key == first or key.endswith(f".{first}")]
    needed = [key for key in wanted if not key.endswith(_COUNTERS)]
    found = {prefix: sum(prefix + key in state for key in needed) for prefix in candidates}
    most = max(found.values(), default=0)
    if found.get("") == most:
        return [""]
    return [prefix for prefix, count in found.items() if count == most and 2 * count >= len(needed)]


def _missing(state: State, wanted: Collection[str]) -> list[str]:
    return [key for key in wanted if key not in state and not key.endswith(_COUNTERS)]


def _unused(state: State, wanted: Collection[str]) -> list[str]:
    return [key for key in state if key not in wanted and not key.endswith(_COUNTERS)]


def _with_head_moved(state: State, wanted: State) -> State:
    """If one linear layer is all that is missing, and one like it all that is left over, they are the same layer."""
    missing = sorted(_missing(state, wanted))
    unused = sorted(_unused(state, wanted))
    if len(missing) != len(unused) or len({_layer(key) for key in missing}) != 1:
        return state
    moves = dict(zip(unused, missing, strict=True))
    for old, new in moves.items():
        same_role = old.rpartition(".")[2] == new.rpartition(".")[2]
        if not same_role or state[old].ndim > 2 or state[old].shape[1:] != wanted[new].shape[1:]:
            return state
    return {moves.get(key, key): value for key, value in state.items()}


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def misfit(state: State, wanted: State, fresh: Collection[str] = ()) -> str | None:
    """The first way in which `state` does not fit. The layers of the `fresh` tensors may be anything, or absent."""
    needed = {key: value for key, value in wanted.items() if key not in fresh}
    for key, value in needed.items():
        if key in state and state[key].shape != value.shape:
            return f"{key} is {list(state[key].shape)} there, but {list(value.shape)} in the model"
    if missing := _missing(state, needed):
        return f"it lacks {listed(missing, 3)}"
    fresh_layers = tuple(f"{_layer(key)}." for key in fresh)
    if unused := [key for key in _unused(state, wanted) if not key.startswith(fresh_layers)]:
        return f"the model has no {listed(unused, 3)}"
    return None


def remedy(name: str, state: State) -> str:
    """What to try when `state` does not fit the model `name`."""
    likely = _likely_resnet(state)
    if likely is not None and likely != name:
        return f"It looks like {likely}: set the model to that."
    return "Check the model's name, data.channels and data.image_size. For a network of your own, see register_model."


def _likely_resnet(state: State) -> str | None:
    if "conv1.weight" not in state or "layer1.0.conv2.weight" not in state:
        return None
    blocks = tuple(len({key.split(".")[1] for key in state if key.startswith(f"layer{n}.")}) for n in (1, 2, 3, 4))
    if blocks not in _RESNET_DEPTHS or state["layer1.0.conv2.weight"].shape[:2] != (64, 64):
        return None
    depth = _RESNET_DEPTHS[blocks]
    if depth == 34 and "layer1.0.conv3.weight" in state:
        depth = 50
    has_small_stem = state["conv1.weight"].shape[-1:] == (3,)
    return f"resnet{depth}_small" if has_small_stem else f"resnet{depth}"
