"""A comparison as JSON, Markdown, CSV, and LaTeX. Whatever a name holds, it stays text in each."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from redistill.comparison import figures, plots, worth
from redistill.comparison.figures import Row, text_of
from redistill.errors import RedistillError
from redistill.runtime.console import size_text
from redistill.store.output import require_separate
from redistill.store.report import coverage_text
from redistill.tools import pictures
from redistill.tools.outputs import replacing, require_replaceable

Table = list[list[str]]
"""The heading, then each line, as plain text."""

_FILES = [f"results.{extension}" for extension in ("json", "md", "csv", "tex", "png")]
_DIFFERENCES = {
    "improvement_over_random": "over random",
    "improvement_over_coreset": "over coreset",
    "hard_label_recovery": "hard-label recovery",
}
_TEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
}
# Inside a document this is only the table. On its own, it makes a document around itself.
_TEX_OPENING = r"""% Compile this file, or \input it.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\redistillbegin{}\def\redistillend{}
\else
  \def\redistillbegin{\documentclass{article}\setlength{\paperwidth}{40cm}\setlength{\textwidth}{32cm}%
    \ifdefined\pdfpagewidth\pdfpagewidth=40cm\fi\begin{document}}
  \def\redistillend{\end{document}}
\fi
\redistillbegin
"""


class _Best(str):
    """A cell that is set in bold."""


def require_free(out: Path) -> None:
    """Refuse a folder in which the table would replace something that is not a table of ours."""
    if out.exists() and not out.is_dir():
        raise RedistillError(f"--out {out} is a file, where a folder is needed")
    require_separate(out, [])
    for name in _FILES:
        require_replaceable(out / name)


def write_all(results: dict[str, Any], out: Path, columns: str | None = None) -> None:
    """`columns`: the key whose values become the columns of the Markdown and the LaTeX."""
    rows = results["rows"]
    texts = {"json": as_json(results), "md": as_markdown(results, columns), "csv": as_csv(rows)}
    with replacing(out / "results.png") as new:
        pictures.save(plots.curve(rows, results["target"]["share"]) if "target" in results else plots.bars(rows), new)
        for extension, text in (texts | {"tex": as_latex(rows, columns)}).items():
            new.with_suffix(f".{extension}").write_bytes(text.encode(errors="backslashreplace"))


def as_json(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=1) + "\n"


def _score_text(row: Row | None) -> str:
    """One seed has no spread."""
    if row is None or not row["top1"]:
        return "failed" if row else ""
    spread = "" if row["std"] is None else f" ± {row['std']:.1f}"
    scored = f" ({len(row['scored_classes'])} of {row['classes']} classes)" if row["scored_classes"] else ""
    return f"{row['mean']:.1f}{spread}{scored}" + " (overlap)" * row["scored_on_overlap"]


def _difference_text(difference: Row | None) -> str:
    if difference is None:
        return ""
    mean = f"{difference['mean']:+.1f}"
    return mean if difference["interval"] is None else "{} ({:+.1f} to {:+.1f})".format(mean, *difference["interval"])


def _by_rows(rows: list[Row]) -> Table:
    """A line for each row. A column that no row has a figure for is left out."""
    scored = [row if row["top1"] else {} for row in rows]
    found = {"top-1": [_score_text(row) for row in rows], "seeds": [str(len(row["top1"]) or "") for row in rows]}
    baselines = [row.get("baselines", {}) for row in rows]
    epochs = next((own["converged"]["epochs"] for own in baselines if "converged" in own), 0)
    for name in ("full", "converged"):
        found[real_data_title(name, epochs)] = [_score_text(own.get(name)) for own in baselines]
    for name, title in _DIFFERENCES.items():
        found[title] = [_difference_text(row.get(name)) for row in rows]
    found["views"] = [f"{row['views']:,}" if row else "" for row in scored]
    found["bytes"] = [size_text(row["bytes"]["total"]) if row else "" for row in scored]
    return _table([(row["settings"], [row]) for row in rows], found)


def real_data_title(baseline: str, epochs: int) -> str:
    return "all real, equal views" if baseline == "full" else f"all real, {epochs} epochs"


def _by_columns(rows: list[Row], key: str) -> Table:
    """A column of scores for each value of `key`, and a line for each combination of the other settings."""
    lines = figures.grouped(rows, [other for other in rows[0]["settings"] if other != key])
    found = {}
    for value, of_value in figures.grouped(rows, [key]):
        column = [next((row for row in line if row in of_value), None) for _, line in lines]
        best = max((round(row["mean"], 1) for row in of_value if row["top1"]), default=None)
        found[figures.title_of(value)] = [
            (_Best if row and row["top1"] and round(row["mean"], 1) == best else str)(_score_text(row))
            for row in column
        ]
    return _table(lines, found)


def _table(lines: list[tuple[dict[str, Any], list[Row]]], figures_by_title: dict[str, list[str]]) -> Table:
    """Each line's settings, then these columns, then its time."""
    columns = {key: [text_of(settings[key]) for settings, _ in lines] for key in lines[0][0]}
    own, shared = zip(*figures.times([rows for _, rows in lines]), strict=True)
    times = {"time": own, "shared time": shared}
    found = figures_by_title | {name: [f"{s:.0f} s" if s else "" for s in spent] for name, spent in times.items()}
    columns |= {title: cells for title, cells in found.items() if any(cells)}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def as_markdown(results: dict[str, Any], columns: str | None = None) -> str:
    def escaped(text: str) -> str:
        safe = re.sub(r"([\\`*\[\]<>|&$~]|(?<!\w)_+|_+(?!\w))", lambda m: "".join(f"\\{c}" for c in m[0]), text)
        return f"**{safe}**" if isinstance(text, _Best) else safe

    def drawn(table: Table) -> str:
        heading, *body = ("| " + " | ".join(map(escaped, cells)) + " |" for cells in table)
        return "\n".join([heading, "|---" * len(table[0]) + "|", *body])

    rows = results["rows"]
    parts = [drawn(_by_columns(rows, columns))] if columns else []
    parts += [drawn(_by_rows(rows)), *map(escaped, _notes(rows))]
    if agreement := results.get("agreement"):
        parts += [drawn(worth.agreement_table(agreement)), *map(escaped, worth.agreement_notes(rows, agreement))]
    if target := results.get("target"):
        parts += map(escaped, worth.target_notes(rows, target))
    return "\n\n".join(parts) + "\n"


def _notes(rows: list[Row]) -> list[str]:
    notes = [
        "Top-1 is at the last epoch, as mean ± standard deviation over seeds. A range is a 95 % confidence interval. "
        "Bytes are the images and labels. Time is for one seed, without the teacher. A stage that several lines use is "
        "counted once, as the shared time of the first."
    ]
    for row in rows:
        if row.get("hard_label_recovery"):
            notes.append("Hard-label recovery is what the set loses against all real images, so lower is better.")
        if row.get("scored_on_overlap"):
            notes.append("(overlap): some validation images were trained on, so the score is too high.")
        if scored := row.get("scored_classes"):
            notes.append(f"The score is on validation images{coverage_text(scored, row['classes']).lstrip(',')}.")
        if "error" in row:
            notes.append(f"Failed, {', '.join(map(text_of, row['settings'].values()))}: {text_of(row['error'])}")
    return list(dict.fromkeys(notes))


def as_csv(rows: list[Row]) -> str:
    def guarded(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula."""
        if isinstance(value, int | float | None) and not isinstance(value, bool):
            return value
        text = text_of(value)
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    records = []
    for row, (own, shared) in zip(rows, figures.times([[row] for row in rows]), strict=True):
        record = dict(row["settings"]) | {"top1_mean": row.get("mean"), "top1_std": row.get("std")}
        record["seeds"] = len(row["top1"])
        for name in ("improvement_over_random", "hard_label_recovery"):
            low, high = row.get(name, {}).get("interval") or (None, None)
            record |= {name: row.get(name, {}).get("mean"), f"{name}_low": low, f"{name}_high": high}
        record |= {"views": row.get("views"), "bytes": row.get("bytes", {}).get("total")}
        record["seconds"] = round(own, 3) if row["top1"] else None
        record |= {name: row.get(name) for name in ("val_overlap", "error", "scored_classes")}
        record |= {f"{name}_mean": row.get("baselines", {}).get(name, {}).get("mean") for name in ("full", "converged")}
        records.append(record | {"shared_seconds": round(shared, 3)})
    file = io.StringIO()
    csv.writer(file).writerows([map(guarded, records[0]), *(map(guarded, record.values()) for record in records)])
    return file.getvalue()


def as_latex(rows: list[Row], columns: str | None = None) -> str:
    def escaped(character: str) -> str:
        if character in _TEX:
            return _TEX[character]
        # Without further packages, pdfLaTeX sets ASCII and the common accented letters, and stops at anything else.
        is_settable = character.isascii() or (0xC0 <= ord(character) <= 0xFF and character not in "ÐÞðþ")
        return character if is_settable and character.isprintable() else f"(U+{ord(character):04X})"

    def cell(text: str) -> str:
        safe = "".join(map(escaped, text))
        return rf"\textbf{{{safe}}}" if isinstance(text, _Best) else safe

    table = _by_columns(rows, columns) if columns else _by_rows(rows)
    heading, *body = (" & ".join(map(cell, cells)) + r" \\" for cells in table)
    alignment = "".join("l" if title in rows[0]["settings"] else "r" for title in table[0])
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return _TEX_OPENING + "\n".join(lines) + "\n\\redistillend\n"
