"""The data card of a pack: what the set is, how to train on it, and what it scored."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from redistill import __version__
from redistill.errors import RedistillError, listed
from redistill.jobs.originals import ORIGINAL
from redistill.models.registry import family, model_code
from redistill.recipe.schema import DEFAULTS, PLAIN_IMAGES, Recipe
from redistill.recipe.stored import IMAGE_LABELS, STORED
from redistill.recipe.types import location_text
from redistill.runtime.console import notice, size_text
from redistill.sources.hub import is_hub
from redistill.sources.registry import EMBEDDED, PUBLIC_NAMES
from redistill.store.manifest import Manifest, manifest_of
from redistill.store.report import REPORT, Report
from redistill.tools.distilled_set import DistilledSet
from redistill.tools.pack_format import PICTURE, WITHHELD, portable_manifest, without_paths
from redistill.training.augmentations import AUGMENTATIONS
from redistill.training.losses import chosen_loss

_CARD = """\
---
task_categories: [image-classification]
tags: [dataset-distillation, redistill]
viewer: false
---

# {title}

{summary}

![The first images of the first classes]({picture})

## Train on it

```
redistill pull {source} --out distilled
{train}
```

This trains the author's student, {student}, with the settings in `recipe.yaml`. It needs neither the teacher nor the
real training images. {remarks}

## Scores

{scores}

## How it was made

Packed by redistill {version}. `recipe.yaml` has every setting.

{making}
"""
TRAINED_ON = {
    "distilled": "this set",
    "random": "as many random real images",
    "coreset": "a coreset of real images",
    "hard": "these images, hard labels",
    "full": "all the real images, hard labels, as many views",
    "converged": "all the real images, hard labels, in full",
}


def card_text(found: DistilledSet, title: str, source: str) -> str:
    """Markdown. `source` is what its reader gives to `redistill pull`."""
    recipe, remarks = found.recipe, []
    flags = _also_needed(found) + [f"--set {key}=THE_FILE" for key in found.file_options if key.startswith("train.")]
    if flags:
        notice(f"to train your student, others will need what no pack holds: {' '.join(flags)}")
        remarks.append("The pack does not hold what is in capitals.")
    if recipe.data.name != EMBEDDED:
        remarks.append(f"To score it, add `--set {_validation_setting(recipe)}`.")
    return _CARD.format(
        title=_plain(title),
        summary=_summary(found),
        picture=PICTURE,
        source=shlex.quote(source),
        train=" ".join(["redistill train --run-dir distilled", *flags]),
        student=_model(recipe.train.model),
        remarks=" ".join(remarks),
        scores=_scores(found),
        version=__version__,
        making=_making(found),
    )


def _plain(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", " ".join(text.split()))


def _model(name: str) -> str:
    return _plain(without_paths(name))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _summary(found: DistilledSet) -> str:
    layout = found.layout
    text = (
        f"A distilled image set: {len(found.images):,} images ({size_text(int(found.images.sizes.sum()))}), seen at "
        f"{layout.model_info.preprocessing.image_size} px, of {len(layout.columns):,} classes: "
        f"{_plain(listed(layout.class_names, 20))}."
    )
    preprocessing = layout.model_info.preprocessing
    if unusual := {key: value for key, value in preprocessing.model_dump(mode="json").items() if key in PLAIN_IMAGES}:
        text += f" Real images are prepared with {_assignments({f'data.{k}': v for k, v in unusual.items()})}."
    if found.labels is not None:
        text += (
            f" It comes with a teacher's soft labels for {layout.epochs * layout.views:,} crops and mixes of them "
            f"({layout.epochs:,} epochs, {size_text(found.labels.manifest.bytes)})."
        )
    text += _more_than_pixels(found)
    if found.image_labels:
        text += f" Each image has a soft label of its own, in `images/{IMAGE_LABELS}`."
    if real := str(found.real_content):
        text += f"\n\n**{real.capitalize()}.** The original data's licence and privacy terms apply to them."
    return text


def _more_than_pixels(found: DistilledSet) -> str:
    """A sentence for each of the set's tiles, own values, stored tensors and learnt rate."""
    manifest, names, text = found.images_manifest, {file.name for file in found.tensor_files}, ""
    details = manifest.details if manifest else {}
    if manifest and (across := manifest.spec.settings.get("recover.mosaic", 1)) > 1:
        text += f" Each image holds {across} × {across} tiles, and each tile is a sample."
    if names - {STORED}:
        text += f" `images/{ORIGINAL}` has the images' unclamped or whitened values."
    if STORED in names:
        text += f" Its size is that of the tensors in `images/{STORED}`: {size_text(details['stored_bytes'])}."
    if "student_lr" in details:
        text += f" Its student's learning rate, {details['student_lr']:.3g}, was learnt with it."
    return text


def _also_needed(found: DistilledSet) -> list[str]:
    """What the student needs and no pack holds, as flags of `redistill train`."""
    recipe, student = found.recipe, found.student
    try:
        # A student records a registered model's code. Asking costs a second, as it imports torchvision.
        if student is None or f"code of the model {recipe.train.model}" in student.spec.inputs:
            family(recipe.train.model)
        parts = chosen_loss(recipe.train), AUGMENTATIONS[recipe.train.augmentation]
        needs_plugin = bool(model_code(recipe.train.model)) or any(part and part.code for part in parts)
    except RedistillError:  # Nothing is registered under that name.
        needs_plugin = True
    flags = ["--plugin THE_AUTHORS_PLUGIN.py"] if needs_plugin else []
    if without_paths(recipe.train.model) == f"hf/{WITHHELD}":
        flags.append("--set train.model=hf/THE_MODELS_FOLDER")
    if recipe.train.init and not re.fullmatch(r"(?i:pretrained)|IMAGENET1K_\w+", recipe.train.init):
        flags.append("--set train.init=THE_FIRST_WEIGHTS")
    return flags


def _validation_setting(recipe: Recipe) -> str:
    data = recipe.data
    if data.val is None and data.name in PUBLIC_NAMES:
        return f"data.name={data.name} data.download=true"
    place = data.val or data.train
    if place is not None and is_hub(place):
        return shlex.quote(f"data.val={location_text(place)}")
    return "data.val=YOUR_VALIDATION_IMAGES"


def _scores(found: DistilledSet) -> str:
    student = found.student
    report = Report.model_validate_json(student.read_file(found.recipe.folder("train"), REPORT)) if student else None
    if student is None or report is None or report.top1 is None:
        return "The author's run has no scored student."
    is_held_out = student.details.get("validation", "").startswith("held out")
    kind = "images that were held out of the training set" if is_held_out else "validation images"
    text = f"The author's student scored **{report.top1:.1f} %** top-1 on {report.val_images:,} {kind}"
    text += f"{_plain(report.coverage)}. It was trained for {report.epochs:,} epochs, with one seed."
    if report.growth and report.growth.old.unchecked and report.growth.old.val_images:
        text += " **The score is unchecked: some earlier classes may have been trained on their validation images.**"
    if report.val_overlap and not report.overlap_left_out:
        text += f" **{report.val_overlap:,} of those images were also trained on, so the score is too high.**"
    if hardware := student.runtime.get("hardware"):
        text += f" It ran on {_plain(hardware)}, in {student.runtime.get('precision')}."
    return f"{text}\n\n{_baselines(found, student, report) or 'No baselines were measured.'}"


def _baselines(found: DistilledSet, student: Manifest, report: Report) -> str | None:
    """The table of `redistill evaluate`, if the packed student is that table's first seed."""
    path = found.recipe.run_dir / "evaluate" / "results.json"
    if not path.is_file():
        notice(f"the card has no baselines. `redistill evaluate --run-dir {found.recipe.run_dir}` measures them.")
        return None
    try:
        results = json.loads(path.read_bytes())
        own = results["students"].get(found.recipe.train.model, {}).get("distilled", {})
        if own.get("identity") != student.spec.identity or own["top1"][0] != report.top1:
            notice(f"{path} is not of this student, so the card leaves it out. Run `redistill evaluate` again.")
            return None
        rows = []
        for model, students in results["students"].items():
            for name, meaning in TRAINED_ON.items():
                if scores := students.get(name):
                    spread = "" if scores["std"] is None else f" ± {scores['std']:.1f}"
                    rows.append([_model(model), meaning, f"{scores['mean']:.1f}{spread}", str(len(scores["top1"]))])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RedistillError(f"{path} is damaged. Delete it, or run `redistill evaluate` again.") from None
    return _table(["student", "trained on", "top-1, %", "seeds"], rows)


def _making(found: DistilledSet) -> str:
    recipe, labels = found.recipe, found.labels.manifest if found.labels else None
    teacher = _model(found.layout.model_info.model)
    squeezed = None if recipe.teacher.weights else manifest_of(recipe, "squeeze")
    if squeezed is not None and squeezed.details.get("top1") is not None:
        teacher += f", which scored {squeezed.details['top1']:.1f} %"
    teacher += "".join(f"; with {_model(network.model)}" for network in recipe.teacher.ensemble)
    rows = [
        ["real images", _plain(recipe.data.name or "the author's")],
        ["teacher", teacher],
        ["images", _settings(found, found.images_manifest, "recover.method", "recover.ipc") or "given as a folder"],
        ["labels", _settings(found, labels, "relabel.epochs") or recipe.train.labels],
        ["student", _settings(found, found.student, "train.model")],
    ]
    return _table(["part", "settings, where they are not the defaults"], rows)


def _settings(found: DistilledSet, manifest: Manifest | None, *always: str) -> str:
    spec = portable_manifest(manifest, found.file_options.values()).spec if manifest else None
    settings = spec.settings | spec.extent if spec else {}
    shown = {key: value for key, value in settings.items() if key in always or value != DEFAULTS.get(key)}
    return _assignments(shown)


def _assignments(settings: dict[str, Any]) -> str:
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}".replace('"', "") for key, value in settings.items())
    return _plain(", ".join(pairs))
