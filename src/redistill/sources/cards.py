"""The splits that a Hugging Face data set's card states, under `configs` in the header of its README.md."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from fsspec.utils import glob_translate

from redistill.errors import RedistillError, listed
from redistill.sources import shards

CARD = "README.md"

Config = dict[str, Any]


def read_configs(card: Path, where: str) -> dict[str, Config]:
    """The card's configurations by name. Empty if the card states none."""
    text = card.read_text("utf-8-sig", errors="replace")
    if not (text.lstrip().startswith("---") and re.search(r"^configs:", text, re.MULTILINE)):
        return {}
    from huggingface_hub import DatasetCard

    try:
        return {str(config["config_name"]): config for config in DatasetCard(text).data.get("configs") or []}
    except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:
        raise RedistillError(
            f"{where} has a {CARD} whose `configs` cannot be read: {' '.join(str(error).split()):.120}. "
            "Mend it, or match the files with `*`."
        ) from None


def default_config(configs: dict[str, Config], where: str) -> Config:
    chosen = [config for config in configs.values() if config.get("default") or len(configs) == 1]
    if not chosen and "default" not in configs:
        raise RedistillError(f"{where} holds several data sets: {listed(list(configs), 10)}. Add one to the path.")
    return chosen[0] if chosen else configs["default"]


def files_by_split(config: Config, names: Sequence[str], where: str) -> dict[str, list[str]]:
    """Each split's files among `names`, the repository's. Empty if the card leaves the splits to folder names."""
    folder, stated = str(config.get("data_dir") or ""), config.get("data_files")
    if not stated:
        inside = shards.data_files(name for name in names if name.startswith(posixpath.join(folder, "")))
        return shards.by_split(inside, None, where)
    found = {}
    for split, patterns in _patterns_by_split(stated, where).items():
        try:
            globs = (glob_translate(posixpath.normpath(posixpath.join(folder, pattern))) for pattern in patterns)
            found[split] = sorted(filter(re.compile("|".join(globs)).match, names))
        except (ValueError, TypeError) as error:
            raise RedistillError(f"{where} has a {CARD} with a bad pattern, in {patterns}: {error}. Mend it.") from None
    return found


def _patterns_by_split(stated: Any, where: str) -> dict[str, list[str]]:
    """`data_files` is one or more patterns, all for training, or one or more for each `split`."""

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    if not any(isinstance(entry, dict) for entry in as_list(stated)):
        return {"train": as_list(stated)}
    if not all(isinstance(entry, dict) and {"split", "path"} <= entry.keys() for entry in as_list(stated)):
        raise RedistillError(f"{where} has a {CARD} whose `data_files` lack a `split` or a `path`. Mend it.")
    return {str(entry["split"]): as_list(entry["path"]) for entry in as_list(stated)}
