"""The flags of SRe2L's own scripts, as recipe keys. With no recipe, `configs/upstream.yaml` gives their defaults."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError

# Each flag with its recipe key. Flags with None are combined or checked by the code below.
_VALUES: dict[str, dict[str, str | None]] = {
    "recover": {
        "--arch-name": "teacher.model",
        "--exp-name": None,
        "--syn-data-path": None,
        "--batch-size": "recover.batch_size",
        "--iteration": "recover.iterations",
        "--lr": "recover.lr",
        "--jitter": None,
        "--r-bn": "recover.r_bn",
        "--first-bn-multiplier": "recover.first_bn_multiplier",
        "--tv-l2": "recover.tv_l2",
        "--l2-scale": "recover.l2_scale",
        "--ipc-start": "recover.ipc_start",
        "--ipc-end": "recover.ipc",
    },
    "relabel": {
        "--data": "recover.dir",
        "-a --arch": "teacher.model",
        "-b --batch-size": "relabel.batch_size",
        "-j --workers": "runtime.workers",
        "--epochs": "relabel.epochs",
        "--fkd-seed": "seed",
        "--input-size": "data.image_size",
        "--min-scale-crops": None,
        "--max-scale-crops": None,
        "--fkd-path": "relabel.dir",
        "--mode": None,
        "--mix-type": "relabel.mix",
        "--mixup": None,
        "--cutmix": None,
    },
    "train": {
        "--train-dir": "recover.dir",
        "--val-dir": "data.val",
        "--output-dir": "train.dir",
        "--fkd-path": "relabel.dir",
        "--model": "train.model",
        "--batch-size": None,
        "--gradient-accumulation-steps": "train.accumulation",
        "--epochs": "train.epochs",
        "-j --workers": "runtime.workers",
        "-lr --learning-rate": None,
        "--momentum": "train.momentum",
        "--weight-decay": None,
        "--adamw-lr": None,
        "--adamw-weight-decay": None,
        "-T --temperature": "train.temperature",
        "--mix-type": None,
        "--fkd_seed --fkd-seed": None,
    },
}
_SWITCHES: dict[str, dict[str, dict[str, str]]] = {
    "relabel": {"--use-fp16": {"relabel.codec": "fp16"}},
    "train": {"--cos": {"train.schedule": "cosine"}, "--sgd": {"train.optimizer": "sgd"}},
}
_TORCHRUN = "torchrun starts the ranks"
_IGNORED: dict[str, dict[str, str]] = {
    "recover": {
        "--verifier": "there is no verifier",
        "--verifier-arch": "there is no verifier",
        "--store-best-images": "the images are always saved",
    },
    "relabel": {
        "--seed": "--fkd-seed decides every view",
        "--gpu": "CUDA_VISIBLE_DEVICES chooses the GPUs",
        **dict.fromkeys(
            ["--world-size", "--rank", "--dist-url", "--dist-backend", "--multiprocessing-distributed"], _TORCHRUN
        ),
    },
    "train": {
        "--start-epoch": "the same command resumes by itself",
        "--keep-topk": "it did nothing upstream either",
        **dict.fromkeys(["--wandb-project", "--wandb-api-key"], "logs go to TensorBoard"),
    },
}
_IGNORED_SWITCHES = ("--verifier", "--store-best-images", "--multiprocessing-distributed")


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return number


def _name(spellings: str) -> str:
    return next(flag for flag in spellings.split() if flag.startswith("--"))


def add_flags(parser: argparse.ArgumentParser, stage: str) -> None:
    if stage not in _VALUES:
        return
    group = parser.add_argument_group("upstream's flags", "With no --config, a flag left out has upstream's default.")
    for flags, key in _VALUES[stage].items():
        checked = flags.startswith(("--batch-size", "--fkd_seed")) and stage == "train"
        kind = whole_number(0, 2**63 - 1) if checked else str
        group.add_argument(
            *flags.split(), dest=_name(flags), metavar="X", type=kind, help=key, default=argparse.SUPPRESS
        )
    for flag in _SWITCHES.get(stage, {}):
        group.add_argument(flag, dest=flag, action="store_true", default=argparse.SUPPRESS)
    for flag, reason in _IGNORED[stage].items():
        form: dict[str, Any] = {"action": "store_true"} if flag in _IGNORED_SWITCHES else {"metavar": "X"}
        group.add_argument(flag, dest=flag, help=f"ignored: {reason}", default=argparse.SUPPRESS, **form)


def given_flags(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name.startswith("--")}


def notices(stage: str, flags: dict[str, Any]) -> list[str]:
    return [f"{flag} is ignored: {reason}" for flag, reason in _IGNORED.get(stage, {}).items() if flag in flags]


def as_settings(stage: str, flags: dict[str, Any], under: dict[str, Any], alone: bool) -> list[tuple[str, str, Any]]:
    """Each flag with a key and value that it sets, over the recipe values `under`. `alone`: there is no recipe."""
    keys = {_name(spellings): key for spellings, key in _VALUES[stage].items()}
    found = [(flag, key, value) for flag, value in flags.items() if (key := keys.get(flag))]
    for flag, settings in _SWITCHES.get(stage, {}).items():
        found += [(flag, key, value) for key, value in settings.items() if flag in flags]
    if "--exp-name" in flags or "--syn-data-path" in flags:
        found.append(
            (
                "--syn-data-path",
                "recover.dir",
                Path(flags.get("--syn-data-path", "syn_data"), flags.get("--exp-name", "test")),
            )
        )
    if "--jitter" in flags:
        found.append(("--jitter", "recover.jitter", [0, flags["--jitter"]]))
    if "--min-scale-crops" in flags or "--max-scale-crops" in flags:
        least, most = under["relabel.crop_scale"]
        scale = [flags.get("--min-scale-crops", least), flags.get("--max-scale-crops", most)]
        found.append(("--min-scale-crops, --max-scale-crops", "relabel.crop_scale", scale))
    if (alpha := f"--{str(flags.get('--mix-type', under['relabel.mix'])).lower()}") in flags:
        found.append((alpha, "relabel.mix_alpha", flags[alpha]))
    if flags.get("--mode", "fkd_save") != "fkd_save":
        raise RedistillError(
            f"--mode is {flags['--mode']}, but relabel only saves (fkd_save). "
            "`redistill verify --teacher` checks labels."
        )
    if stage == "train":
        found += _optimiser(flags, "--sgd" in flags or under["train.optimizer"] == "sgd", alone)
    return found


def _optimiser(flags: dict[str, Any], sgd: bool, alone: bool) -> list[tuple[str, str, Any]]:
    """Upstream has a rate and a decay for each optimiser, and uses one pair."""
    pair = (
        {"--learning-rate": 1.024, "--weight-decay": 3e-5}
        if sgd
        else {"--adamw-lr": 0.001, "--adamw-weight-decay": 0.01}
    )
    keyed = zip(pair.items(), ("train.lr", "train.weight_decay"), strict=True)
    return [(flag, key, flags.get(flag, default)) for (flag, default), key in keyed if alone or flag in flags]
