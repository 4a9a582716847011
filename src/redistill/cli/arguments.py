"""Every command and its flags."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from redistill import __version__
from redistill.api import FULL_EPOCHS
from redistill.cli import commands
from redistill.errors import RedistillError
from redistill.upstream import flags as upstream
from redistill.upstream.flags import whole_number

_STAGE_COMMANDS = {
    "run": "run every unfinished stage",
    "squeeze": "train the teacher",
    "recover": "make the distilled images",
    "relabel": "store the teacher's labels of every batch",
    "train": "train a student",
}
_RUN_HELP = "a run folder, or a student's"
_IMAGES_HELP = "a label store's images, if they are not beside it"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RedistillError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="redistill", description="Dataset distillation: squeeze, recover, relabel, train.")
    parser.add_argument("--version", action="version", version=f"redistill {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, handler: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(handler=handler, plugin=[])
        return sub

    for name, summary in _STAGE_COMMANDS.items():
        sub = command(name, summary, commands.run_stages)
        _run_flags(sub)
        upstream.add_flags(sub, name)

    sub = command("compare", "make a table over any recipe keys and seeds, or of finished runs", commands.compare)
    sub.add_argument("runs", nargs="*", type=_path, metavar="RUN", help="finished runs, in place of a recipe")
    _assignments(sub, "--vary", "KEY=A,B", "run every combination of these")
    sub.add_argument("--out", type=_path, metavar="DIR", required=True, help="for the table, and the runs behind it")
    sub.add_argument("--no-random", action="store_true", help="leave out the baseline of random real images")
    sub.add_argument("--columns", metavar="KEY", help="one column for each value of this key, with the best in bold")
    sub.add_argument("--target", type=float, metavar="SHARE", help="the smallest IPC that keeps this share of top-1")
    _comparison_flags(sub)

    sub = command("evaluate", "score a set, random images and a coreset, under each kind of label", commands.evaluate)
    sub.add_argument("--students", metavar="A,B", default="", help="their models (default: train.model)")
    sub.add_argument("--labels", metavar="A,B", default="", help="any of hard, image and view (default: all three)")
    sub.add_argument("--redraw", action="store_true", help="let a seed redraw the set and its views too")
    sub.add_argument("--json", type=_path, metavar="FILE", help="also write the results here")
    _comparison_flags(sub)

    sub = command("add", "distil more classes beside a run's images, and train a student on all", commands.add)
    sub.add_argument("run", type=_path, metavar="RUN", help="a run folder or a pack, which is only read")
    sub.add_argument("data", type=_path, metavar="DATA", help="the new photos, in any form that data.train takes")
    sub.add_argument("--val", type=_path, metavar="DATA", help="validation images, of old and new classes")
    sub.add_argument("--out", type=_path, metavar="NEW_RUN", required=True)
    sub.add_argument("--dry-run", action="store_true", help="check everything; print the work, time, memory and disk")
    _plugin_flag(sub)
    _assignments(sub, "--set", "KEY=VALUE", "override keys of the old run's recipe")

    sub = command("predict", "classify image files and folders with a run's student", commands.predict)
    sub.add_argument("run", type=_path, metavar="RUN", help=f"{_RUN_HELP} or a teacher's")
    sub.add_argument("paths", type=_path, metavar="PATH", nargs="+", help="an image, or a folder to search for images")
    sub.add_argument("--csv", type=_path, metavar="FILE", help="also write the columns path, class and probability")
    sub.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU if there is one")
    _plugin_flag(sub)

    sub = command("export", "write a run's student as an ONNX file", commands.export)
    sub.add_argument("run", type=_path, metavar="RUN", help=f"{_RUN_HELP} or a teacher's")
    sub.add_argument("--onnx", type=_path, metavar="FILE", required=True, help="the file to write")
    sub.add_argument("--opset", type=int, default=18, metavar="N", help="default: 18, the oldest, for onnxruntime 1.14")
    _plugin_flag(sub)

    sub = command("inspect", "say what a run or output folder holds", commands.inspect)
    sub.add_argument("dir", type=_path, metavar="DIR")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--picture", type=_path, metavar="FILE", help="draw the images, or a batch with its labels")
    sub.add_argument("--images", type=_path, metavar="DIR", help=_IMAGES_HELP)

    sub = command("verify", "check every digest of a run or output folder", commands.verify)
    sub.add_argument("dir", type=_path, metavar="DIR")
    sub.add_argument("--teacher", action="store_true", help="also recompute sampled batches' logits")
    sub.add_argument("--images", type=_path, metavar="DIR", help=_IMAGES_HELP)
    _recipe_flags(sub, "the recipe that names the teacher (default: the run's)")

    sub = command("import", "convert upstream's labels, or a distilled set that a paper released", commands.import_set)
    _import_flags(sub)

    sub = command("compress", "re-encode a label store without the teacher", commands.compress)
    sub.add_argument("source", type=_path, metavar="SRC")
    sub.add_argument("--out", type=_path, metavar="DIR", required=True)
    sub.add_argument("--overwrite", action="store_true", help="replace a store that was compressed otherwise")
    _assignments(sub, "--set", "KEY=VALUE", "override recipe keys")

    sub = command("pack", "write a run's images, labels, recipe and data card as one zip", commands.pack)
    sub.add_argument("run", type=_path, metavar="RUN", help=_RUN_HELP)
    sub.add_argument("--out", type=_path, metavar="FILE.zip", required=True)
    sub.add_argument("--overwrite", action="store_true", help="replace a pack that was not written here")

    sub = command("push", "publish a run's pack as a data set on the Hugging Face Hub", commands.push)
    sub.add_argument("run", type=_path, metavar="RUN", help=_RUN_HELP)
    sub.add_argument("repository", metavar="REPO", help="OWNER/NAME")
    sub.add_argument("--public", action="store_true", help="let anyone see it (default: private)")
    sub.add_argument("--overwrite", action="store_true", help="replace a README.md that is not a pack's")

    sub = command("pull", "fetch and verify a pack, as a run folder that is ready for `train`", commands.pull)
    sub.add_argument("source", metavar="FILE_OR_REPO", help="a pack's zip, or OWNER/NAME[@REVISION] on the Hub")
    sub.add_argument("--out", type=_path, metavar="DIR", required=True)
    sub.add_argument("--max-gb", type=float, default=500, metavar="GB", help="the most to unpack (default: 500)")

    sub = command("recipes", "list the shipped recipes, or print one", commands.recipes)
    sub.add_argument("name", nargs="?", metavar="NAME")
    sub.add_argument("--resolved", action="store_true", help="print every key, with bases and defaults filled in")
    sub.add_argument("--explain", metavar="KEY", help="say what a key, or each key of a section, means")
    sub.add_argument("--reference", action="store_true", help="print the manual's page of all keys")
    return parser.parse_args(arguments)


def _assignments(sub: argparse.ArgumentParser, flag: str, form: str, meaning: str) -> None:
    sub.add_argument(flag, metavar=form, nargs="+", action="extend", default=[], help=meaning)


def _plugin_flag(sub: argparse.ArgumentParser) -> None:
    meaning = "a module or .py file that registers methods, losses, data sets or models"
    sub.add_argument("--plugin", metavar="MODULE", action="append", help=meaning)


def _recipe_flags(sub: argparse.ArgumentParser, config_help: str) -> None:
    sub.add_argument("--config", metavar="FILE_OR_NAME", help=config_help)
    _plugin_flag(sub)
    _assignments(sub, "--set", "KEY=VALUE", "override recipe keys")


def _run_flags(sub: argparse.ArgumentParser) -> None:
    _recipe_flags(sub, "the recipe (default: the one saved in --run-dir, or else quickstart)")
    sub.add_argument("--run-dir", metavar="DIR", help="the run folder (default: runs/RECIPE)")
    sub.add_argument("--overwrite", action="store_true", help="redo stages made with other settings or inputs")
    sub.add_argument("--dry-run", action="store_true", help="check everything; print the work, time, memory and disk")


def _comparison_flags(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--seeds", type=whole_number(1, 1000), default=3, help="students of each kind (default: 3)")
    sub.add_argument("--full-data", action="store_true", help="also train on all real images: briefly, and in full")
    meaning = f"the epochs of training in full (default: {FULL_EPOCHS})"
    sub.add_argument("--full-epochs", type=whole_number(1, 10**6), default=FULL_EPOCHS, metavar="N", help=meaning)
    _run_flags(sub)


def _import_flags(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("source", type=_path, metavar="SRC", help="a folder, an archive or a tensor file")
    sub.add_argument("--out", type=_path, metavar="DIR", required=True)
    sub.add_argument("--overwrite", action="store_true", help="replace what was imported there otherwise")
    _recipe_flags(sub, "a recipe: its teacher checks labels, and its data.train names classes and undoes ZCA")

    group = sub.add_argument_group("for upstream's labels")
    group.add_argument("--images", type=_path, metavar="DIR", help="the folder or archive that was relabelled")
    group.add_argument("--image-size", type=whole_number(1, 4096), help="the crops' size (default: 224)")
    group.add_argument("--fkd-seed", type=whole_number(0), help="relabel's (default: 42)")

    group = sub.add_argument_group("for a set of image files")
    group.add_argument("--ipc", type=whole_number(1, 10**9), metavar="N", help="only each class's first N images")

    group = sub.add_argument_group("for a tensor file of DC, DSA, DM, MTT, DATM, IDC or NCFM")
    for flag in ("--mean", "--std"):
        group.add_argument(flag, type=_numbers, nargs="+", metavar="X", help="what the images were normalised with")
    group.add_argument("--zca", action="store_true", default=None, help="the images were whitened on data.train")
    group.add_argument("--tiles", type=whole_number(1, 64), metavar="F", help="each image holds F x F smaller ones")
    group.add_argument("--labels", type=_path, metavar="FILE", help="the labels, if they are in a file of their own")
    group.add_argument("--classes", nargs="+", metavar="NAME", help="each label's class, or a subset such as imagewoof")
    group.add_argument("--run", type=whole_number(0, 10**9), metavar="N", help="which of the file's runs (default: 0)")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _numbers(text: str) -> list[float]:
    """One number, or a list as it is copied from a script."""
    try:
        numbers = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or a list such as 0.49,0.48,0.45")
    return numbers
