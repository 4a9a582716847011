"""A comparison as a picture: a bar for each row, or accuracy against images per class."""

from matplotlib.figure import Figure

from redistill.comparison import worth
from redistill.comparison.figures import Row, text_of, title_of


def bars(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(8, 1.4 + 0.32 * min(len(rows), 200)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        if not row["top1"]:
            axes.text(0, place, " failed", va="center")
            continue
        axes.barh(place, row["mean"], color="C0", alpha=0.5, label="mean")
        axes.plot(row["top1"], [place] * len(row["top1"]), ".", color="C0", label="each seed")
        for name, style, label in (("random", "k|", "random real images"), ("converged", "C3|", "all real images")):
            if name in row["baselines"]:
                axes.plot(row["baselines"][name]["mean"], place, style, markersize=14, label=label)
    titles = [_label(", ".join(map(text_of, row["settings"].values()))) for row in rows]
    axes.set_yticks(range(len(rows)), titles, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("top-1 (%)")
    axes.set_title(", ".join(rows[0]["settings"]), loc="left", fontsize=9, parse_math=False)
    return _with_legend(figure)


def curve(rows: list[Row], share: float) -> Figure:
    """Accuracy against IPC. `share`: the target, as a share of the top-1 of training in full on the real images."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for number, (settings, own) in enumerate(worth.curves(rows)):
        colour, counts = f"C{number % 10}", [row["settings"][worth.IPC] for row in own]
        name = _label(title_of(settings)) or "the distilled set"
        means, spreads = [row["mean"] for row in own], [row["std"] or 0 for row in own]
        axes.errorbar(counts, means, spreads, fmt="o-", color=colour, capsize=3, label=name)
        if all("random" in row["baselines"] for row in own):
            random = [row["baselines"]["random"]["mean"] for row in own]
            axes.plot(counts, random, "x:", color=colour, alpha=0.6, label="random real images")
        ceiling = own[0]["baselines"]["converged"]["mean"]
        axes.axhline(ceiling, color=colour, linewidth=1, label="all real images")
        axes.axhline(share * ceiling, color=colour, linewidth=1, linestyle="--", label=f"{100 * share:g} % of all")
    counts = sorted({row["settings"][worth.IPC] for row in rows})
    axes.set(xscale="log", xlabel="images per class", ylabel="top-1 (%)")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    return _with_legend(figure)


def _label(text: str) -> str:
    return text[:60].encode(errors="replace").decode()


def _with_legend(figure: Figure) -> Figure:
    handles = dict(zip(*reversed(figure.axes[0].get_legend_handles_labels()), strict=True))
    for text in figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=2).get_texts():
        text.set_parse_math(False)
    return figure
