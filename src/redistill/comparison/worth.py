"""What a distilled set is worth for a job, measured against students that were trained in full on the real images.

Two jobs: ranking a student's settings cheaply (`agreement`), and finding how few images are enough (`target`).
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from redistill.comparison.figures import Row, grouped, title_of

IPC = "recover.ipc"
_PROXIES = {"distilled": "the distilled set", "random": "random real images", "full": "all real images at equal views"}


def spearman(ones: Sequence[float], others: Sequence[float]) -> float | None:
    """The correlation of the ranks, where equal scores share their mean rank. None if one side's are all equal."""

    def ranks(scores: Sequence[float]) -> list[float]:
        return [sum(other < score for other in scores) + (scores.count(score) + 1) / 2 for score in scores]

    if len(set(ones)) < 2 or len(set(others)) < 2:
        return None
    return statistics.correlation(ranks(ones), ranks(others))


def regret(proxy: Sequence[float], truth: Sequence[float]) -> float:
    """What the setting that `proxy` scores highest loses against the truly best one. Tied choices are averaged."""
    return max(truth) - statistics.fmean(true for score, true in zip(proxy, truth, strict=True) if score == max(proxy))


def break_even(set_seconds: float, trial_seconds: float, converged_seconds: float) -> int | None:
    """The fewest trials that cost no more on the set, with its making, than in full. None if a trial saves nothing."""
    saving = converged_seconds - trial_seconds
    return max(1, math.ceil(set_seconds / saving)) if saving > 0 else None


def agreement(rows: list[Row]) -> dict[str, Row]:
    """How well each cheap proxy ranks the varied `train` settings. Empty if there is nothing to rank.

    If other keys vary too, each of their sets ranks the settings by itself, and a proxy's figures are their means.
    """
    found: dict[str, Row] = {}
    other_keys = [key for key in rows[0]["settings"] if not key.startswith("train.")]
    for proxy in _PROXIES:
        usable = [row for row in _with_converged(rows) if proxy == "distilled" or proxy in row["baselines"]]
        sets: list[Row] = [
            _ranking(own, proxy) | {"settings": of} for of, own in grouped(usable, other_keys) if len(own) > 1
        ]
        if len(sets) == 1:
            found[proxy] = sets[0]
        elif sets:
            known = {name: [s[name] for s in sets if s[name] is not None] for name in ("spearman", "regret", "seconds")}
            found[proxy] = {name: statistics.fmean(values) if values else None for name, values in known.items()}
            found[proxy]["sets"] = sets
    return found


def _with_converged(rows: list[Row]) -> list[Row]:
    return [row for row in rows if "converged" in row.get("baselines", {})]


def _ranking(rows: list[Row], proxy: str) -> Row:
    """The cost is that of one seed of each setting, and of making their images and labels once."""
    students = [row if proxy == "distilled" else row["baselines"][proxy] for row in rows]
    converged = [row["baselines"]["converged"] for row in rows]
    made = {}
    for student in students:
        uses_teacher = proxy == "distilled" or student["labels"] != "hard"
        for stage, seconds in student["stage_seconds"].items():
            if stage != "train" and (stage != "squeeze" or uses_teacher):
                made[student["stage_dirs"][stage]] = seconds
    once = sum(made.values())
    trial, in_full = (statistics.fmean(one["stage_seconds"]["train"] for one in side) for side in (students, converged))
    scores, truth = ([one["mean"] for one in side] for side in (students, converged))
    return {
        "spearman": spearman(scores, truth),
        "regret": regret(scores, truth),
        "seconds": once + trial * len(rows),
        "set_seconds": once,
        "converged_seconds": in_full * len(rows),
        "break_even": break_even(once, trial, in_full),
    }


def agreement_table(found: dict[str, Row]) -> list[list[str]]:
    """The heading, then a line for each proxy and set."""
    table = [["settings ranked by", "Spearman", "regret", "time", "of that, once", "in full", "pays for itself"]]
    for proxy, member in found.items():
        for one in member.get("sets", [member]):
            name = ", ".join(filter(None, [_PROXIES[proxy], title_of(one["settings"])]))
            correlation = "all tied" if one["spearman"] is None else f"{one['spearman']:.2f}"
            times = [f"{one[key]:.0f} s" for key in ("seconds", "set_seconds", "converged_seconds")]
            trials = one["break_even"]
            pays = "never" if trials is None else f"after {trials:,} {'trial' if trials == 1 else 'trials'}"
            table.append([name, correlation, f"{one['regret']:.1f}", *times, pays])
    return table


def agreement_notes(rows: list[Row], found: dict[str, Row]) -> list[str]:
    notes = [
        "Each ranking is compared with that of training in full on all real images. Regret is the top-1 that is lost "
        "by choosing the setting that ranks first. Time is one seed of every setting, and making the images and "
        "labels once, with any teacher. A trial is one setting with one seed."
    ]
    best = max(_with_converged(rows), key=lambda row: row["baselines"]["converged"]["mean"])
    notes.append(f"Trained in full, the best is {title_of(best['settings'])}.")
    ceilings = [row["baselines"]["converged"] for row in _with_converged(rows)]
    means, spread = [one["mean"] for one in ceilings], statistics.fmean(one["std"] or 0 for one in ceilings)
    if max(means) - min(means) < 2 * spread:
        notes[-1] += " But the settings lie within two standard deviations there, so these rankings may be noise."
    for proxy in ("random", "full"):
        ours, theirs = found.get("distilled"), found.get(proxy)
        if not ours or not theirs or theirs["spearman"] is None:
            continue
        ranks_as_well = ours["spearman"] is None or theirs["spearman"] >= ours["spearman"]
        if ranks_as_well and theirs["regret"] <= ours["regret"] and theirs["seconds"] < ours["seconds"]:
            notes.append(f"Distilling did not help here: ranking by {_PROXIES[proxy]} was as good, and took less time.")
    return notes


def curves(rows: list[Row]) -> list[tuple[dict[str, Any], list[Row]]]:
    """For each combination of the other varied keys: its rows that have a ceiling, by rising images per class."""
    ordered = sorted(_with_converged(rows), key=lambda row: row["settings"][IPC])
    return grouped(ordered, [key for key in rows[0]["settings"] if key != IPC])


def target(rows: list[Row], share: float) -> Row:
    """The fewest images per class that keep `share` of the converged top-1: on each curve, and on any."""
    found: list[Row] = []
    for settings, curve in curves(rows):
        enough = (row for row in curve if row["mean"] >= share * row["baselines"]["converged"]["mean"] - 1e-9)
        found.append({"settings": settings, "ipc": next((row["settings"][IPC] for row in enough), None)})
    return {"ipc": min((one["ipc"] for one in found if one["ipc"]), default=None), "share": share, "curves": found}


def target_notes(rows: list[Row], found: Row) -> list[str]:
    notes = []
    for (settings, curve), one in zip(curves(rows), found["curves"], strict=True):
        answer = " ".join(_answer(curve, one["ipc"], found["share"]))
        notes.append(f"With {title_of(settings)}: {answer}" if settings else answer)
    return notes


def _answer(curve: list[Row], ipc: int | None, share: float) -> Iterator[str]:
    best = max(curve, key=lambda row: row["mean"])
    row = next((row for row in curve if row["settings"][IPC] == ipc), best)
    ceiling, random = row["baselines"]["converged"]["mean"], row["baselines"].get("random")
    goal, scores = (
        f"keeps {100 * share:g} % of the top-1 of all real images",
        f"{row['mean']:.1f} against {ceiling:.1f}",
    )
    if ipc is None:
        yield f"No {IPC} that was tried {goal}. The best, {row['settings'][IPC]}, scores {scores}."
        return
    yield f"{IPC}={ipc} is the smallest tried that {goal}: {scores}."
    if random and random["mean"] >= share * ceiling:
        yield f"As many random real images are enough too, with {random['mean']:.1f}."
    if row["labels"] != "hard":
        yield "Soft labels carry what a teacher learnt from all the images, so collecting only so few would not do."
    if best["mean"] > ceiling:
        yield "A set beats all the real images here, so their student may be short of training: raise --full-epochs."
