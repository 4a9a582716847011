"""A comparison as JSON, Markdown, CSV, LaTeX and a plot. Whatever a name holds, it stays text in each."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from redistill.errors import RedistillError
from redistill.runtime.console import size_text
from redistill.store.output import require_separate
from redistill.tools import pictures
from redistill.tools.outputs import replacing, require_replaceable

Row = dict[str, Any]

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


def require_free(out: Path) -> None:
    """Refuse a folder in which the table would replace something that is not a table of ours."""
    if out.exists() and not out.is_dir():
        raise RedistillError(f"--out {out} is a file, where a folder is needed")
    require_separate(out, [])
    for name in _FILES:
        require_replaceable(out / name)


def write_all(results: dict[str, Any], out: Path) -> None:
    rows = results["rows"]
    texts = {"json": as_json(results), "md": as_markdown(rows), "csv": as_csv(rows), "tex": as_latex(rows)}
    with replacing(out / "results.png") as new:
        pictures.save(plot(rows), new)
        for extension, text in texts.items():
            new.with_suffix(f".{extension}").write_bytes(text.encode(errors="backslashreplace"))


def as_json(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=1) + "\n"


def _text(value: Any) -> str:
    return " ".join((value if isinstance(value, str) else json.dumps(value)).split())


def _seconds(row: Row) -> float:
    """The teacher's time is left out: it is shared, or was spent elsewhere."""
    return sum(seconds for stage, seconds in row["stage_seconds"].items() if stage != "squeeze")


def _score_text(row: Row) -> str:
    """One seed has no spread."""
    spread = "" if row["std"] is None else f" ± {row['std']:.1f}"
    return f"{row['mean']:.1f}{spread}" + " (overlap)" * row["scored_on_overlap"]


def _difference_text(difference: Row) -> str:
    mean = f"{difference['mean']:+.1f}"
    if difference["interval"] is None:
        return mean
    return "{} ({:+.1f} to {:+.1f})".format(mean, *difference["interval"])


def _cells(rows: list[Row]) -> list[list[str]]:
    """The heading, then each row, as plain text."""
    keys = list(rows[0]["settings"])
    differences = [name for name in _DIFFERENCES if any(name in row for row in rows)]
    table = [[*keys, "top-1", "seeds", *(_DIFFERENCES[name] for name in differences), "views", "bytes", "time"]]
    for row in rows:
        cells = [_text(row["settings"][key]) for key in keys]
        if row["top1"]:
            cells += [_score_text(row), str(len(row["top1"]))]
            cells += [_difference_text(row[name]) if name in row else "" for name in differences]
            cells += [f"{row['views']:,}", size_text(row["bytes"]["total"]), f"{_seconds(row):.0f} s"]
        else:
            cells += ["failed", *[""] * (len(differences) + 4)]
        table.append(cells)
    return table


def as_markdown(rows: list[Row]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&$~]|(?<!\w)_+|_+(?!\w))", lambda m: "".join(f"\\{c}" for c in m[0]), text)

    table = _cells(rows)
    heading, *body = ("| " + " | ".join(map(escaped, cells)) + " |" for cells in table)
    lines = [heading, "|---" * len(table[0]) + "|", *body, ""]
    lines.append(
        "Top-1 is at the last epoch, as mean ± standard deviation over seeds. A range is a 95 % confidence interval. "
        "Bytes are the images and labels. Time is recover, relabel and train, for one seed."
    )
    if any(row.get("scored_on_overlap") for row in rows):
        lines.append("\n(overlap): some validation images were trained on, so the score is too high.")
    for row in (row for row in rows if "error" in row):
        title = ", ".join(map(_text, row["settings"].values()))
        lines.append(f"\nFailed, {escaped(title)}: {escaped(_text(row['error']))}")
    return "\n".join(lines) + "\n"


def as_csv(rows: list[Row]) -> str:
    def guarded(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula."""
        if isinstance(value, int | float | None) and not isinstance(value, bool):
            return value
        text = _text(value)
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    records = []
    for row in rows:
        record = dict(row["settings"]) | {"top1_mean": row.get("mean"), "top1_std": row.get("std")}
        record["seeds"] = len(row["top1"])
        for name in ("improvement_over_random", "hard_label_recovery"):
            low, high = row.get(name, {}).get("interval") or (None, None)
            record |= {name: row.get(name, {}).get("mean"), f"{name}_low": low, f"{name}_high": high}
        record |= {"views": row.get("views"), "bytes": row.get("bytes", {}).get("total")}
        record |= {"seconds": round(_seconds(row), 1) if row["top1"] else None}
        records.append(record | {"val_overlap": row.get("val_overlap"), "error": row.get("error")})
    file = io.StringIO()
    csv.writer(file).writerows([map(guarded, records[0]), *(map(guarded, record.values()) for record in records)])
    return file.getvalue()


def as_latex(rows: list[Row]) -> str:
    def escaped(character: str) -> str:
        if character in _TEX:
            return _TEX[character]
        # Without further packages, pdfLaTeX sets ASCII and the common accented letters, and stops at anything else.
        is_settable = character.isascii() or (0xC0 <= ord(character) <= 0xFF and character not in "ÐÞðþ")
        return character if is_settable and character.isprintable() else f"(U+{ord(character):04X})"

    table = _cells(rows)
    heading, *body = (" & ".join("".join(map(escaped, cell)) for cell in cells) + r" \\" for cells in table)
    keys = len(rows[0]["settings"])
    columns = "l" * keys + "r" * (len(table[0]) - keys)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return _TEX_OPENING + "\n".join(lines) + "\n\\redistillend\n"


def plot(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(8, 1.4 + 0.32 * min(len(rows), 200)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        if not row["top1"]:
            axes.text(0, place, " failed", va="center")
            continue
        axes.barh(place, row["mean"], color="C0", alpha=0.5, label="mean")
        axes.plot(row["top1"], [place] * len(row["top1"]), ".", color="C0", label="each seed")
        if "random" in row["baselines"]:
            axes.plot(row["baselines"]["random"]["mean"], place, "k|", markersize=14, label="random real images")
    titles = [", ".join(map(_text, row["settings"].values()))[:60].encode(errors="replace").decode() for row in rows]
    axes.set_yticks(range(len(rows)), titles, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("top-1 (%)")
    axes.set_title(", ".join(rows[0]["settings"]), loc="left", fontsize=9, parse_math=False)
    legend = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)
    return figure
