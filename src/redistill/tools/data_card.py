"""A pack's data card: what the set is, how it was made, what it scores, and how to train on it."""

import io
import json
import re
import shlex
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from redistill import __version__
from redistill.errors import RedistillError, listed
from redistill.models.registry import family
from redistill.recipe.schema import DEFAULTS, Recipe
from redistill.recipe.types import location_text
from redistill.runtime.console import notice, size_text
from redistill.sources.hub import is_hub
from redistill.sources.registry import EMBEDDED, PUBLIC_NAMES
from redistill.sources.split import members_by_class
from redistill.store.manifest import MANIFEST, Manifest, read_manifest
from redistill.tools.distilled_set import DistilledSet
from redistill.tools.pack_format import PICTURE
from redistill.tools.portable import without_paths
from redistill.training.losses import chosen_loss

_HUB_HEADER = (
    "---\ntask_categories: [image-classification]\ntags: [dataset-distillation, redistill]\nviewer: false\n---"
)
_BASELINES = {
    "distilled": "this set",
    "random": "as many random real images",
    "hard": "these images, hard labels",
    "full": "all the real images, hard labels",
}
_PICTURED_CLASSES = 10
_PICTURED_EACH = 5


def card_text(found: DistilledSet, title: str, source: str) -> str:
    """Markdown. `source` is what its reader gives to `redistill pull`."""
    sections = [
        _HUB_HEADER,
        f"# {_plain(title)}",
        _summary(found),
        f"![The first images of the first classes]({PICTURE})",
        "## Train on it",
        *_usage(found, source),
        "## Scores",
        *_scores(found),
        "## How it was made",
        *_making(found),
    ]
    return "\n\n".join(sections) + "\n"


def picture(found: DistilledSet) -> bytes:
    """A PNG with a column for each of the first classes."""
    from redistill.tools.pictures import grid

    images = found.images
    classes = [pair for pair in zip(images.classes, members_by_class(images), strict=True) if len(pair[1])]
    shown = classes[:_PICTURED_CLASSES]
    depth = min(_PICTURED_EACH, max(len(members) for _, members in shown))
    rows = [[(np.full((1, 1, 3), 255, np.uint8), "")] * len(shown) for _ in range(depth)]
    for column, (name, members) in enumerate(shown):
        for row, image in enumerate(images.read(members[:depth], 3)):
            rows[row][column] = (image, "" if row else name[:14])
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The default font has no CJK; boxes stand in.
        grid(rows).savefig(file, format="png", dpi=100)
    return file.getvalue()


def also_needed(recipe: Recipe) -> list[str]:
    """What the student needs and no pack holds, as flags of `redistill train`."""
    flags = []
    if _needs_plugin(recipe):
        flags.append("--plugin THE_AUTHORS_PLUGIN.py")
    model = without_paths(recipe.train.model)
    if model.startswith("hf/") and model.count("/") == 1:
        flags.append("--set train.model=hf/THE_MODELS_FOLDER")
    if recipe.train.init and not re.fullmatch(r"(?i:pretrained)|IMAGENET1K_\w+", recipe.train.init):
        flags.append("--set train.init=THE_FIRST_WEIGHTS")
    return flags


def _needs_plugin(recipe: Recipe) -> bool:
    try:
        family(recipe.train.model)
        loss = chosen_loss(recipe.train)
    except RedistillError:  # Nothing is registered under that name.
        return True
    return loss is not None and bool(loss.code)


def _plain(text: object) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", " ".join(str(text).split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _image_bytes(found: DistilledSet) -> int:
    return int(found.images.sizes[found.images.positions].sum())


def _summary(found: DistilledSet) -> str:
    layout = found.layout
    text = (
        f"A distilled image set: {len(found.images):,} images ({size_text(_image_bytes(found))}), seen at "
        f"{layout.card.preprocessing.image_size} px, of {len(layout.columns):,} classes: "
        f"{_plain(listed(layout.class_names, 20))}."
    )
    if found.labels is not None:
        text += (
            f" It comes with a teacher's soft labels for {layout.epochs * layout.views:,} crops and mixes of them "
            f"({layout.epochs:,} epochs, {size_text(found.labels.bytes)})."
        )
    if real := found.real_content():
        text += f"\n\n**{real.capitalize()}.** The original data's licence and privacy terms apply to them."
    return text


def _usage(found: DistilledSet, source: str) -> list[str]:
    recipe = found.recipe
    train = " ".join(["redistill train --run-dir distilled", *also_needed(recipe)])
    commands = f"```\nredistill pull {shlex.quote(source)} --out distilled\n{train}\n```"
    text = (
        f"This trains the author's student, {_plain(without_paths(recipe.train.model))}, with the settings in "
        "`recipe.yaml`. It needs neither the teacher nor the real training images."
    )
    if also_needed(recipe):
        text += " The pack does not hold what is in capitals."
    if recipe.data.name == EMBEDDED:
        return [commands, text]
    return [commands, f"{text} To score it, add `--set {_validation_setting(recipe)}`."]


def _validation_setting(recipe: Recipe) -> str:
    data = recipe.data
    if data.val is None and data.name in PUBLIC_NAMES:
        return f"data.name={data.name} data.download=true"
    place = data.val or data.train
    if place is not None and is_hub(place):
        return shlex.quote(f"data.val={location_text(place)}")
    return "data.val=YOUR_VALIDATION_IMAGES"


def _scores(found: DistilledSet) -> list[str]:
    report = found.report
    if report is None or report.top1 is None:
        paragraphs = ["The author's run has no scored student."]
    else:
        assert found.student is not None
        is_held_out = found.student.details.get("validation", "").startswith("held out")
        kind = "images that were held out of the training set" if is_held_out else "validation images"
        text = f"The author's student scored **{report.top1:.1f} %** top-1 on {report.val_images:,} {kind}"
        text += f", after {report.epochs:,} epochs with one seed."
        if report.val_overlap:
            text += f" **{report.val_overlap:,} of those images were also trained on, so the score is too high.**"
        if hardware := found.student.runtime.get("hardware"):
            text += f" It was trained on {_plain(hardware)}, in {found.student.runtime.get('precision')}."
        paragraphs = [text]
    return [*paragraphs, _baselines(found) or "No baselines were measured."]


def _baselines(found: DistilledSet) -> str | None:
    """From `redistill evaluate`."""
    path = found.recipe.run_dir / "evaluate" / "results.json"
    if not path.is_file():
        notice(f"the card has no baselines. `redistill evaluate --run-dir {found.recipe.run_dir}` measures them.")
        return None
    try:
        results = json.loads(path.read_bytes())
        if _is_stale(results, found):
            notice(f"{path} is older than this run, so the card leaves it out. Run `redistill evaluate` again.")
            return None
        rows = [
            [_plain(without_paths(model)), meaning, _mean_text(scores[name]), str(len(scores[name]["top1"]))]
            for model, scores in results["students"].items()
            for name, meaning in _BASELINES.items()
            if scores.get(name)
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RedistillError(f"{path} is damaged. Delete it, or run `redistill evaluate` again.") from None
    return _table(["student", "trained on", "top-1, %", "seeds"], rows)


def _is_stale(results: dict[str, Any], found: DistilledSet) -> bool:
    """Whether a stage has been redone since. Evaluate records sizes, and takes the run's student as its first seed."""
    if found.images_manifest is not None and results["bytes"]["images"] != _image_bytes(found):
        return True
    if found.labels is not None and results["bytes"]["labels"] != found.labels.bytes:
        return True
    own = results["students"].get(found.recipe.train.model)
    report = found.report
    return own is not None and report is not None and own["distilled"]["top1"][0] != report.top1


def _mean_text(scores: dict[str, Any]) -> str:
    if len(scores["top1"]) < 2 or scores["std"] is None:
        return f"{scores['mean']:.1f}"
    return f"{scores['mean']:.1f} ± {scores['std']:.1f}"


def _making(found: DistilledSet) -> list[str]:
    recipe = found.recipe
    teacher = _plain(without_paths(found.layout.card.model))
    squeezed = None if recipe.teacher.weights else read_manifest(recipe.folder("squeeze") / MANIFEST)
    if squeezed is not None and squeezed.details.get("top1") is not None:
        teacher += f", which scored {squeezed.details['top1']:.1f} %"
    for network in recipe.teacher.ensemble:
        teacher += f"; with {_plain(without_paths(network.model))}"
    rows = [["teacher", teacher]]
    if recipe.data.name is not None:
        rows.insert(0, ["real images", _plain(recipe.data.name)])
    rows.append(["images", _settings(found.images_manifest, "recover.method", "recover.ipc") or "given as a folder"])
    rows.append(["labels", _settings(found.labels, "relabel.epochs") or "each image's own class"])
    rows.append(["student", _settings(found.student, "train.model") or "see `recipe.yaml`"])
    text = f"Packed by redistill {__version__}. Settings that are not shown have their defaults."
    return [text, _table(["part", "settings"], rows)]


def _settings(manifest: Manifest | None, *always: str) -> str | None:
    if manifest is None:
        return None
    settings = without_paths(manifest.spec.settings | manifest.spec.extent)
    keys = [key for key in always if key in settings]
    keys += [key for key, value in settings.items() if value != DEFAULTS.get(key) and key not in always]
    pairs = (f"{key}={json.dumps(settings[key], ensure_ascii=False)}".replace('"', "") for key in keys)
    return _plain(", ".join(pairs)) or "imported"
