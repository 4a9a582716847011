"""The flags of SRe2L's own scripts, as recipe keys. With no recipe, `configs/upstream.yaml` gives their defaults."""

import argparse
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from redistill.errors import RedistillError
from redistill.runtime.console import notice

KEYS: dict[str, dict[str, str]] = {
    "recover": {
        "--arch-name": "teacher.model",
        "--arch-path": "teacher.weights",
        "--batch-size": "recover.batch_size",
        "--iteration": "recover.iterations",
        "--lr": "recover.lr",
        "--r-bn": "recover.r_bn",
        "--first-bn-multiplier": "recover.first_bn_multiplier",
        "--tv-l2": "recover.tv_l2",
        "--l2-scale": "recover.l2_scale",
        "--ipc-start": "recover.ipc_start",
        "--ipc-end --ipc": "recover.ipc",
    },
    "relabel": {
        "--data": "recover.dir",
        "-a --arch": "teacher.model",
        "-b --batch-size": "relabel.batch_size",
        "-j --workers": "runtime.workers",
        "--epochs": "relabel.epochs",
        "--fkd-seed": "seed",
        "--input-size": "data.image_size",
        "--fkd-path": "relabel.dir",
        "--mix-type": "relabel.mix",
    },
    "train": {
        "--train-dir --syn-data-path": "recover.dir",
        "--val-dir": "data.val",
        "--output-dir": "train.dir",
        "--fkd-path": "relabel.dir",
        "--model": "train.model",
        "--teacher-model": "teacher.model",
        "--teacher-path": "teacher.weights",
        "--gradient-accumulation-steps": "train.accumulation",
        "--epochs": "train.epochs",
        "-j --workers": "runtime.workers",
        "--opt": "train.optimizer",
        "--momentum": "train.momentum",
        "--lr-warmup-epochs": "train.warmup_epochs",
        "-T --temperature": "train.temperature",
    },
}
"""For each stage, the flags that set one recipe key. A string lists one flag's spellings."""

COMBINED = {
    "recover": "--exp-name, --syn-data-path, --jitter --image_shifting, --num-classes, --easy2hard-mode, --milestone",
    "relabel": "--min-scale-crops, --max-scale-crops, --mode, --mixup, --cutmix",
    "train": "--IPC --ipc --image-per-class, --batch-size, -lr --learning-rate --lr, --weight-decay, --adamw-lr, "
    "--adamw-weight-decay, --lr-scheduler, --mix-type, --mixup, --cutmix, --fkd_seed --fkd-seed",
}
"""The flags whose values the functions below combine or check."""

_WHOLE_NUMBERS = {
    ("recover", "--num-classes"): (1, 10**6),
    ("train", "--batch-size"): (0,),
    ("train", "--gradient-accumulation-steps"): (1,),
    ("train", "--fkd_seed"): (0,),
    ("train", "--IPC"): (1,),
}
"""The range of each number that is used before the recipe has checked it."""

SWITCHES: dict[str, dict[str, tuple[str, str]]] = {
    "recover": {},
    "relabel": {"--use-fp16": ("relabel.codec", "fp16")},
    "train": {"--cos": ("train.schedule", "cosine"), "--sgd": ("train.optimizer", "sgd")},
}

_TORCHRUN = "torchrun starts the ranks"
_GPUS = "CUDA_VISIBLE_DEVICES chooses the GPUs"
_TENSORBOARD = "logs go to TensorBoard"
IGNORED: dict[str, dict[str, str]] = {
    "recover": {
        "--verifier --verifier-arch --verifier-path --verifier-arch-path": "there is no verifier",
        "--store-best-images --store-last-images": "the images are always saved",
        "--world-size --dist-url --dist-backend": _TORCHRUN,
        "--wandb-key --print_period": _TENSORBOARD,
        "--G": _GPUS,
    },
    "relabel": {
        "--seed": "--fkd-seed decides every view",
        "--gpu": _GPUS,
        "--world-size --rank --dist-url --dist-backend --multiprocessing-distributed": _TORCHRUN,
    },
    "train": {
        "--start-epoch --resume": "the same command resumes by itself",
        "--keep-topk": "it did nothing upstream either",
        "--wandb-project --wandb-api-key": _TENSORBOARD,
        "--lr-warmup-method --lr-warmup-decay": "the warm-up is linear, from 0",
    },
}
"""The flags that have no meaning here, grouped by the reason."""

_NO_VALUE = ("--verifier", "--store-best-images", "--store-last-images", "--multiprocessing-distributed", "--resume")
"""The ignored flags that take no value."""

Flags = dict[str, Any]
"""The flags that were given, each under its first long spelling."""
Setting = tuple[str, str, Any]
"""A flag, a recipe key that it sets, and the value."""

_UPSTREAM_BATCH = 1024


def whole_number(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return number


def _name(spellings: str) -> str:
    return next(flag for flag in spellings.split() if flag.startswith("--"))


def add_flags(parser: argparse.ArgumentParser, stage: str) -> None:
    if stage not in KEYS:
        return
    group = parser.add_argument_group("upstream's flags", "With no --config, a flag left out has upstream's default.")
    for spellings, key in (KEYS[stage] | dict.fromkeys(COMBINED[stage].split(", "))).items():
        name = _name(spellings)
        limits = _WHOLE_NUMBERS.get((stage, name))
        kind = whole_number(*limits) if limits else str
        group.add_argument(*spellings.split(), dest=name, metavar="X", type=kind, help=key, default=argparse.SUPPRESS)
    for flag in SWITCHES[stage]:
        group.add_argument(flag, dest=flag, action="store_true", default=argparse.SUPPRESS)
    for names, reason in IGNORED[stage].items():
        for flag in names.split():
            form: dict[str, Any] = {"action": "store_true"} if flag in _NO_VALUE else {"metavar": "X"}
            group.add_argument(flag, dest=flag, help=f"ignored: {reason}", default=argparse.SUPPRESS, **form)


def given_flags(options: argparse.Namespace) -> Flags:
    return {name: value for name, value in vars(options).items() if name.startswith("--")}


def as_settings(stage: str, flags: Flags, under: dict[str, Any], alone: bool) -> list[Setting]:
    """What the flags set, over the recipe values `under`. A later setting wins. `alone`: there is no recipe."""
    for names, reason in IGNORED[stage].items():
        for flag in sorted(flags.keys() & names.split()):
            notice(f"{flag} is ignored: {reason}")
    keys = {_name(spellings): key for spellings, key in KEYS[stage].items()}
    found = [(flag, key, flags[flag]) for flag, key in keys.items() if flag in flags]
    found += [(flag, key, value) for flag, (key, value) in SWITCHES[stage].items() if flag in flags]
    if "--arch-path" in flags or "--teacher-path" in flags:
        found += _small_image_models(found, under, alone)
    combined = {"recover": _recover, "relabel": _relabel, "train": _train}[stage]
    return [*found, *combined(flags, under, alone)]


def _small_image_models(found: list[Setting], under: dict[str, Any], alone: bool) -> list[Setting]:
    """The scripts that take a teacher's file are for small images, and say `resnet18` for our `resnet18_small`."""
    if alone:
        notice(
            "with no --config, the images are 224 px, with ImageNet's mean, std and model stem. For upstream's "
            "small-image scripts, add --config cifar100-sre2l or --config tiny-imagenet-sre2l."
        )
    return [
        (flag, key, under[key])
        for flag, key, name in found
        if key in ("teacher.model", "train.model") and under[key] == f"{name}_small"
    ]


def _recover(flags: Flags, under: dict[str, Any], alone: bool) -> Iterator[Setting]:
    if "--exp-name" in flags or "--syn-data-path" in flags:
        folder = Path(flags.get("--syn-data-path", "syn_data"), flags.get("--exp-name", "test"))
        yield "--syn-data-path", "recover.dir", folder
    if "--jitter" in flags:
        yield "--jitter", "recover.jitter", [0, flags["--jitter"]]
    if "--num-classes" in flags:
        yield "--num-classes", "recover.classes", list(range(flags["--num-classes"]))
    is_cda = "--easy2hard-mode" in flags or "--milestone" in flags
    if is_cda:
        yield from _curriculum(flags, under)
    if alone and (is_cda or "--arch-path" in flags):  # The scripts with these flags have no image priors.
        yield "--tv-l2", "recover.tv_l2", flags.get("--tv-l2", 0)
        yield "--l2-scale", "recover.l2_scale", flags.get("--l2-scale", 0)


def _curriculum(flags: Flags, under: dict[str, Any]) -> Iterator[Setting]:
    """CDA's curriculum. Upstream turns it off with a milestone of 0."""
    if "--milestone" not in flags:
        notice(f"--milestone is {under['recover.milestone']:g} here unless you give it. Upstream's 0 is no curriculum.")
    elif _is_zero(flags["--milestone"]):
        yield "--milestone", "recover.curriculum", "none"
        return
    else:
        yield "--milestone", "recover.milestone", flags["--milestone"]
    yield "--easy2hard-mode", "recover.curriculum", flags.get("--easy2hard-mode", "cosine")


def _is_zero(text: str) -> bool:
    try:
        return float(text) == 0
    except ValueError:
        return False  # The recipe refuses it.


def _relabel(flags: Flags, under: dict[str, Any], alone: bool) -> Iterator[Setting]:
    if flags.get("--mode", "fkd_save") != "fkd_save":
        raise RedistillError(
            f"--mode is {flags['--mode']}, but relabel only saves (fkd_save). "
            "`redistill verify --teacher` checks labels."
        )
    if "--min-scale-crops" in flags or "--max-scale-crops" in flags:
        least, most = under["relabel.crop_scale"]
        scale = [flags.get("--min-scale-crops", least), flags.get("--max-scale-crops", most)]
        yield "--min-scale-crops, --max-scale-crops", "relabel.crop_scale", scale
    yield from _mix_alpha(flags, under)


def _mix_alpha(flags: Flags, under: dict[str, Any]) -> Iterator[Setting]:
    """`--mixup` and `--cutmix` each give the alpha of their own mix."""
    mix = str(flags.get("--mix-type", under["relabel.mix"])).lower()
    for flag in ("--mixup", "--cutmix"):
        if flag == f"--{mix}" and flag in flags:
            yield flag, "relabel.mix_alpha", flags[flag]
        elif flag in flags:
            notice(f"{flag} is ignored: --mix-type is {mix}")


def _train(flags: Flags, under: dict[str, Any], alone: bool) -> Iterator[Setting]:
    # train_FKD.py reads stored labels. Upstream's other train scripts name a teacher, which labels each batch anew.
    names_a_teacher = "--teacher-model" in flags or "--teacher-path" in flags
    online = names_a_teacher and "--fkd-path" not in flags
    if online:
        yield "--teacher-model", "train.labels", "online"
    if online or under["train.labels"] != "stored":
        if alone or "--batch-size" in flags:
            # train_KD.py joins several batches into one step, where train.accumulation splits one.
            joined = flags.get("--gradient-accumulation-steps", 1) if online else 1
            yield "--batch-size", "relabel.batch_size", joined * flags.get("--batch-size", _UPSTREAM_BATCH)
        for flag, key in (("--mix-type", "relabel.mix"), ("--fkd_seed", "seed")):
            if flag in flags:
                yield flag, key, flags[flag]
        yield from _mix_alpha(flags, under)
    else:
        for flag in sorted(flags.keys() & {"--mixup", "--cutmix"}):
            notice(f"{flag} is ignored: the stored labels hold their mixes")
    if "--lr-scheduler" in flags:
        if flags["--lr-scheduler"].lower() != "cosineannealinglr":
            raise RedistillError(
                f"--lr-scheduler is {flags['--lr-scheduler']}, but only cosineannealinglr runs here. "
                "train.schedule may be cosine, linear or constant."
            )
        yield "--lr-scheduler", "train.schedule", "cosine"
    if "--IPC" in flags:
        _require_ipc(flags.get("--train-dir", under["recover.dir"]), flags["--IPC"])
    yield from _optimiser(flags, under, alone)


def _optimiser(flags: Flags, under: dict[str, Any], alone: bool) -> Iterator[Setting]:
    """Upstream has a rate and a decay for each optimiser, and uses one pair."""
    sgd_pair = {"--learning-rate": 1.024, "--weight-decay": 3e-5}
    adamw_pair = {"--adamw-lr": 0.001, "--adamw-weight-decay": 0.01}
    optimizer = "sgd" if "--sgd" in flags else flags.get("--opt", under["train.optimizer"]).lower()
    # The script with --opt has one pair for every optimiser.
    if optimizer == "sgd" or ("--opt" in flags and not flags.keys() & adamw_pair.keys()):
        used, unused = sgd_pair, adamw_pair
    else:
        used, unused = adamw_pair, sgd_pair
    defaults = sgd_pair if optimizer == "sgd" else adamw_pair
    for flag, key, default in zip(used, ("train.lr", "train.weight_decay"), defaults.values(), strict=True):
        if alone or flag in flags:
            yield flag, key, flags.get(flag, default)
    for flag in sorted(flags.keys() & unused.keys()):
        notice(f"{flag} is ignored, as it is upstream: {optimizer} takes {' and '.join(used)}")


def _require_ipc(images: str | None, ipc: int) -> None:
    """Upstream takes each class's first images. A student here takes its whole folder, so that must hold no more."""
    from redistill.sources.listing import list_folder  # It needs torch, which `--help` should not wait for.

    if images is None:
        raise RedistillError("--IPC counts the images of --train-dir, which is not given. Give it, or leave out --IPC.")
    most = int(list_folder(Path(images).expanduser()).targets.bincount().max())
    if most > ipc:
        raise RedistillError(
            f"--IPC is {ipc}, but {images} has up to {most} images a class, and a student trains on its whole folder. "
            f"Copy the first {ipc} with `redistill import {shlex.quote(images)} --ipc {ipc} --out DIR`, "
            "and train on DIR."
        )
    if most < ipc:
        raise RedistillError(f"--IPC is {ipc}, but {images} has at most {most} images a class. Leave the flag out.")
