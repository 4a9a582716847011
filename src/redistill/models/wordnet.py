"""ImageNet's classes, from the lists that timm ships."""

import re
from functools import cache

_ID = re.compile(r"n\d{8}", re.ASCII)


def is_id(name: str) -> bool:
    return _ID.fullmatch(name) is not None


@cache
def ids(count: int) -> tuple[str, ...]:
    """The WordNet ids of the ImageNet release that has `count` classes, in order. Empty if there is none."""
    if count < 1000:
        return ()
    from timm.data import ImageNetInfo, infer_imagenet_subset

    release = infer_imagenet_subset({"num_classes": count})
    return tuple(ImageNetInfo(release).label_names()) if release else ()


@cache
def _synonyms() -> dict[str, str]:
    from timm.data import ImageNetInfo

    releases = map(ImageNetInfo, ("imagenet-21k-goog", "imagenet-1k"))  # The larger lacks a class of the smaller.
    return {key: value for info in releases for key, value in info.label_descriptions(as_dict=True).items()}


def labels(wordnet_id: str) -> list[str]:
    """What a class with this id may be called: `crane (n02012849)`, then `crane`."""
    synonyms = _synonyms().get(wordnet_id)
    return [f"{synonyms} ({wordnet_id})", synonyms] if synonyms else []


def recognise(names: list[str]) -> tuple[str, ...]:
    """The id of each name, if these are an ImageNet release's classes in words. Otherwise empty."""
    candidates = ids(len(names))
    if not candidates:
        return ()
    agreeing = sum(name in labels(wordnet_id) for name, wordnet_id in zip(names, candidates, strict=True))
    return candidates if agreeing > 0.9 * len(names) else ()
