"""What each command does. Each imports torch late, so that `--help` and a refused recipe are answered at once."""

import io
import json
import shlex
import sys
from argparse import Namespace
from itertools import takewhile

from redistill import api
from redistill.cli.settings import overrides_of, recipe_of, varied_keys
from redistill.errors import RedistillError, listed
from redistill.recipe.loading import load_recipe, resolve, shipped_recipes, to_yaml
from redistill.recipe.reference import explain, reference_page
from redistill.recipe.schema import ENCODING_KEYS, STAGES
from redistill.recipe.text import read_assignment
from redistill.runtime import quick_imports
from redistill.runtime.console import is_speaker, notice, say
from redistill.store.report import Report
from redistill.upstream.flags import given_flags

_MOST_CLASSES = 20
_COMPARISON_FLAGS = ("seeds", "full_data", "full_epochs", "overwrite", "dry_run")


def run_stages(options: Namespace) -> None:
    """`run`, or one stage alone."""
    recipe, stated = recipe_of(options)
    with quick_imports():
        from redistill.pipeline import execute
        from redistill.tools.pictures import write_contact_sheet
        from redistill.upstream.importing import with_converted_labels

    if options.command == "train" and recipe.train.labels == "stored":
        converted = with_converted_labels(recipe, given_flags(options), options)
        if converted is None:
            return
        recipe = converted
    names = list(STAGES) if options.command == "run" else [options.command]
    plan = execute(recipe, names, options.overwrite, options.dry_run, stated=stated)
    if options.dry_run:
        return
    say("")
    if "train" in names:
        _print_scores(Report.read(recipe.folder("train")))
    for name in names:
        if recipe.folder(name).is_dir():
            say(f"{STAGES[name] + ':':9}{recipe.folder(name)}")
    has_new_student = options.command == "run" and plan.stages[-1].job and recipe.train.dir is None
    if has_new_student and is_speaker() and (sheet := write_contact_sheet(plan.recipe)):
        say(f"{'picture:':9}{sheet}")
    say(f"{'curves:':9}tensorboard --logdir {shlex.quote(str(recipe.run_dir / 'tensorboard'))}")


def _print_scores(report: Report) -> None:
    for age, group in report.growth or ():
        score = "no score" if group.top1 is None else f"top-1 {group.top1:.2f} % on {group.val_images:,} images"
        if group.unchecked and group.top1 is not None:
            score += " (unchecked: the photos that the old images were made from are unknown, and may be among these)"
        if group.without_val_images:
            score += f"; no validation images of {listed(group.without_val_images)}"
        if group.classes:
            say(f"{len(group.classes)} {age} classes: {score}")
    if not report.val_images:
        return
    accuracy = f"top-1 {report.top1:.2f} %"
    if len(report.classes) > 5:  # With fewer, top-5 is always 100.
        accuracy += f", top-5 {report.top5:.2f} %"
    say(f"student accuracy: {accuracy}, on {report.val_images:,} validation images{report.coverage}")
    if report.val_overlap and report.overlap_left_out:
        say(f"{report.val_overlap:,} more were also training images, and are left out of the score")
    elif report.val_overlap:  # A report of format 1.
        notice(
            f"{report.val_overlap:,} of those were trained on, so the score is too high. A new student's omits them."
        )
    if report.per_class:
        shown = list(report.per_class.items())
        title = "by class"
        if len(shown) > _MOST_CLASSES:
            shown = sorted(shown, key=lambda pair: pair[1])[:5]
            title = "weakest classes"
        scores = listed([f"{name} {score:.0f}" for name, score in shown], _MOST_CLASSES)
        say(f"balanced accuracy: {report.balanced_top1:.2f} %; {title}: {scores}")


def compare(options: Namespace) -> None:
    flags = {name: getattr(options, name) for name in (*_COMPARISON_FLAGS, "out", "runs", "target", "columns")}
    flags |= {"run_dir": options.run_dir, "overrides": dict(map(read_assignment, options.set))}
    results = api.compare(options.config, varied_keys(options.vary), random=not options.no_random, **flags)
    if results is None:
        return
    from redistill.comparison.tables import as_markdown

    say(f"\n{as_markdown(results, options.columns)}")
    say(f"table: {options.out / 'results'}.md, .csv, .tex, .json and .png")
    if not options.runs:
        say(f"curves: tensorboard --logdir {shlex.quote(str(options.out / 'tensorboard'))}")
    if failed := sum("error" in row for row in results["rows"]):
        raise RedistillError(f"{failed} of {len(results['rows'])} cells failed. The same command tries them again.")


def evaluate(options: Namespace) -> None:
    recipe_of(options)  # A mistake in it is answered before torch is imported.
    with quick_imports():
        from redistill.comparison.tables import as_json
        from redistill.tools.outputs import replacing, require_replaceable

    if options.json:
        require_replaceable(options.json)
    flags = {name: getattr(options, name) for name in (*_COMPARISON_FLAGS, "students", "labels", "redraw")}
    results = api.evaluate(options.config, options.run_dir, overrides_of(options), **flags)
    if results is not None and options.json and is_speaker():
        with replacing(options.json) as new:
            new.write_bytes(as_json(results).encode())


def add(options: Namespace) -> None:
    overrides = dict(map(read_assignment, options.set))
    with quick_imports():
        from redistill.tools import adding

    recipe = adding.add(options.run, options.data, options.val, options.out, overrides, options.dry_run)
    if not options.dry_run:
        say("")
        _print_scores(Report.read(recipe.folder("train")))
        say(f"run:     {recipe.run_dir}")


def predict(options: Namespace) -> None:
    with quick_imports():
        from redistill.runtime.hardware import choose_device
        from redistill.tools.predicting import predict_files
        from redistill.tools.student import load_student

        student = load_student(options.run)  # It imports the model's library.

    predict_files(student, options.paths, options.csv, choose_device(options.device))


def export(options: Namespace) -> None:
    from redistill.tools.exporting import export_onnx
    from redistill.tools.student import load_student

    export_onnx(load_student(options.run), options.onnx, options.opset)


def inspect(options: Namespace) -> None:
    with quick_imports():
        from redistill.tools import inspection
        from redistill.tools.run_folder import RunFolder

    outputs = RunFolder(options.dir, options.images)
    found = inspection.describe(outputs)
    if options.picture:
        inspection.draw(outputs, options.picture)
    print(json.dumps(found, indent=1) if options.json else inspection.as_text(found))


def verify(options: Namespace) -> None:
    with quick_imports():
        from redistill.tools import inspection
        from redistill.tools.run_folder import RunFolder

    outputs = RunFolder(options.dir, options.images)
    inspection.verify_files(outputs)
    if options.teacher:
        if options.config is None and outputs.recipe is None:
            raise RedistillError(f"{options.dir} has no saved recipe. Name the teacher with --config.")
        run_dir = None if options.config else outputs.run_dir
        inspection.verify_logits(outputs, load_recipe(options.config, run_dir, overrides_of(options)))


def import_set(options: Namespace) -> None:
    recipe = load_recipe(options.config or "upstream", None, overrides_of(options))
    with quick_imports():
        from redistill.cli.importing import import_source

    import_source(options, recipe)


def compress(options: Namespace) -> None:
    (given,) = overrides_of(options)
    recipe = resolve([given])
    if not given or given.keys() - ENCODING_KEYS:
        raise RedistillError(
            f"compress changes only how logits are stored. --set one or more of {', '.join(ENCODING_KEYS)}."
        )
    with quick_imports():
        from redistill.tools import compression

    compression.compress(options.source, options.out, recipe, options.overwrite)


def pack(options: Namespace) -> None:
    with quick_imports():
        from redistill.tools import packing

    packing.pack(options.run, options.out, options.overwrite)


def push(options: Namespace) -> None:
    with quick_imports():
        from redistill.tools import packing

    def confirm(question: str) -> bool:
        """Away from a terminal, `--public` is the answer."""
        if sys.stdin is None or not sys.stdin.isatty():
            return True
        print(f"{question} [y/N] ", end="", flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    packing.push(options.run, options.repository, options.public, options.overwrite, confirm)


def pull(options: Namespace) -> None:
    with quick_imports():
        from redistill.tools import pulling

    pulling.pull(options.source, options.out, options.max_gb)


def recipes(options: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # People redirect this into a recipe, which is read as UTF-8.
        sys.stdout.reconfigure(encoding="utf-8")
    shipped = shipped_recipes()
    if options.explain:
        print(explain(options.explain))
    elif options.reference:
        print(reference_page(), end="")
    elif options.name is None:
        for name, file in shipped.items():
            # A recipe's opening comment says what it is, then its data, its paper and the figures to expect.
            comment = takewhile(lambda line: line.startswith("#"), file.read_text("utf-8").splitlines())
            print(f"{name:26}" + f"\n{'':28}".join(line.removeprefix("#").strip() for line in comment))
    elif options.resolved or options.name not in shipped:
        print(to_yaml(load_recipe(options.name), "# Every key, with bases and defaults filled in.\n"), end="")
    else:
        print(shipped[options.name].read_text("utf-8"), end="")
