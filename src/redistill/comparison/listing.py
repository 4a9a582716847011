"""A study's `--dry-run`."""

from tqdm import tqdm

from redistill.comparison.study import Study
from redistill.pipeline import estimated_seconds
from redistill.runtime.console import say, size_text
from redistill.runtime.context import Runtime
from redistill.stages.order import ORDER


def list_work(study: Study, runtime: Runtime) -> None:
    pending = study.pending
    timed: dict[tuple[str, str], float] = {}
    total = disk = 0.0
    for task in pending:
        assert task.job is not None
        work = task.job.work
        like = task.stage, work.summary  # Seeds and learning rates do not change the time.
        if like not in timed:
            timed[like] = estimated_seconds(ORDER[task.stage], task.job, runtime)
        total += timed[like]
        disk += work.disk_bytes
        say(f"{task.stage:8} will run: {work.summary}, in about {tqdm.format_interval(timed[like])}, for {task.title}")
    say(
        f"{len(pending)} stages will run, and {len(study.tasks) - len(pending)} are done. They take about "
        f"{tqdm.format_interval(total)} on one rank, and {size_text(disk)} of disk."
    )
