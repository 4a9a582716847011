"""One folder for TensorBoard, in which each stage of a grid is named by its settings.

A stage's run folder is named by its identity, and serves any number of grids. So the names are links to its events.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from redistill.comparison.figures import logs_of
from redistill.planning.planner import Task
from redistill.runtime.metrics import events_folder

_LONGEST_NAME_BYTES = 240


def link_curves(folder: Path, titles: Mapping[Task, str]) -> None:
    """Makes `folder/STAGE/TITLE` for each task, in place of an earlier grid's links."""
    for link in folder.glob("*/*"):
        if link.is_symlink() and link.readlink().parent.name == folder.name:
            link.unlink()
    taken: Counter[Path] = Counter()
    for task, title in titles.items():
        events = events_folder(*logs_of(task.recipe, task.stage.name))
        name = re.sub(r"[/\\]", "_", title).encode(errors="replace")[:_LONGEST_NAME_BYTES].decode(errors="ignore")
        link = folder / task.stage.name / name
        taken[link] += 1
        if taken[link] > 1:
            link = link.with_name(f"{name} ({taken[link]})")
        if task.job or events.exists():
            with suppress(OSError):  # Where there are no links, each run folder still has its own curves.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(events.resolve(), link.parent.resolve()), target_is_directory=True)
