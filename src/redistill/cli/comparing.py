"""`evaluate`."""

import argparse
import json

from redistill.cli.flags import AddCommand, path, run_flags
from redistill.cli.settings import recipe_of
from redistill.upstream import flags as upstream


def add_commands(command: AddCommand) -> None:
    sub = command("evaluate", "compare the distilled set with its baselines, over several seeds", _evaluate)
    run_flags(sub)
    sub.add_argument(
        "--seeds", type=upstream.whole_number(1, 1000), default=3, help="students of each kind (default: 3)"
    )
    sub.add_argument("--students", metavar="A,B", default="", help="their models (default: train.model)")
    sub.add_argument("--json", type=path, metavar="FILE", help="also write the results here")


def _evaluate(options: argparse.Namespace) -> None:
    recipe = recipe_of(options)
    from redistill.runtime.console import is_speaker
    from redistill.store.files import write_whole
    from redistill.tools import evaluation, pictures

    students = list(dict.fromkeys(options.students.replace(",", " ").split())) or [recipe.train.model]
    results = evaluation.evaluate(recipe, options.seeds, students, options.overwrite, options.dry_run)
    if results is not None and is_speaker():
        folder = recipe.run_dir / "evaluate"
        for file in {folder / "results.json", options.json or folder / "results.json"}:
            write_whole(file, (json.dumps(results, indent=1) + "\n").encode())
        pictures.save(evaluation.plot(results), folder / "results.png")
        print(f"\n{evaluation.as_text(results)}\nplot: {folder / 'results.png'}")
