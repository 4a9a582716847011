"""`redistill inspect` and `verify`: what a folder holds, how it was made, and whether it is intact."""

from pathlib import Path
from typing import Any

from redistill.batches.checking import TOLERANCE, logit_mismatch, sampled
from redistill.batches.views import labelled_images
from redistill.errors import RedistillError, listed
from redistill.jobs.batching import labeller_for
from redistill.jobs.order import read_products
from redistill.jobs.originals import ORIGINAL
from redistill.jobs.teachers import TeacherDetails
from redistill.labels.codecs import unpack_codec
from redistill.labels.image_labels import read_image_labels
from redistill.labels.store import CATALOG, CODEC, LabelStore, Layout, read_catalog
from redistill.recipe.loading import changed
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import say, size_text
from redistill.runtime.context import Runtime
from redistill.sources.class_list import made_for, open_set, read_class_list
from redistill.sources.folder import FolderSource
from redistill.store.manifest import Manifest
from redistill.store.report import REPORT, Report
from redistill.tools import pictures
from redistill.tools.outputs import replacing
from redistill.tools.run_folder import RunFolder


def describe(outputs: RunFolder) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for kind, (folder, manifest) in outputs.finished.items():
        spec = manifest.spec
        found[kind] = {
            "dir": str(folder),
            "identity": spec.identity,
            "bytes": manifest.bytes,
            **_contents(folder, manifest),
            "settings": spec.settings | spec.extent,
            "inputs": spec.inputs,
            "runtime": manifest.runtime,
        }
    if (outputs.is_run or "images" in found) and (labels := read_image_labels(outputs.images)):
        file = outputs.images / IMAGE_LABELS
        found["image_labels"] = {
            "dir": str(outputs.images),
            "bytes": file.stat().st_size,
            "labels": sum(map(len, labels.logits.values())),
            "classes": labels.classes,
        }
    return found | ({"unfinished": [str(folder) for folder in outputs.unfinished]} if outputs.unfinished else {})


def _contents(folder: Path, manifest: Manifest) -> dict[str, Any]:
    match manifest.spec.kind:
        case "teacher":
            details = manifest.details_as(TeacherDetails, folder)
            model_info = details.model_info
            return {
                "model": model_info.model,
                "classes": model_info.classes.names,
                **model_info.preprocessing.model_dump(),
                **details.model_dump(exclude={"model_info"}),
            }
        case "images":
            folders = [name.split("/")[0] for name in manifest.files if "/" in name]
            class_list = read_class_list(folder)
            classes = class_list.names_of(set(folders)) if class_list else sorted(set(folders))
            card = made_for(manifest) if "teacher" in manifest.spec.inputs else None
            return {
                "images": len(folders),
                "classes": classes,
                "teacher": card.model if card else manifest.details.get("teacher"),
                "values": ORIGINAL if ORIGINAL in manifest.files else None,
                "stored_bytes": manifest.details.get("stored_bytes"),
                "student_lr": manifest.details.get("student_lr"),
            }
        case "experts":
            return {"snapshots": len(manifest.files)}
        case "labels":
            layout, fitted = manifest.details_as(Layout, folder), unpack_codec(manifest.read_file(folder, CODEC))
            growing = sum(entry.bytes for name, entry in manifest.files.items() if name not in (CATALOG, CODEC))
            return {
                "teacher": layout.model_info.model,
                "classes": layout.class_names,
                **layout.model_info.preprocessing.model_dump(),
                **layout.model_dump(exclude={"model_info", "columns", "chosen_classes", "skipped", "shard_batches"}),
                "codec": fitted and fitted.codec.name,
                "signal_lost": fitted and fitted.signal_lost,
                "bytes_per_view": round(growing / (layout.views * layout.epochs), 1),
            }
        case _:
            report = Report.model_validate_json(manifest.read_file(folder, REPORT))
            return report.model_dump() | ({"score": f"top-1{report.coverage}"} if report.coverage else {})


def as_text(found: dict[str, Any]) -> str:
    lines = []
    for kind, facts in found.items():
        if kind == "unfinished":
            lines += [f"unfinished: {folder}" for folder in facts]
            continue
        lines.append(f"{kind}: {facts['dir']} ({size_text(facts['bytes'])})")
        for name, value in facts.items():
            if name == "classes":
                value = f"{len(value)}: {listed(list(value), 10)}"
            elif isinstance(value, dict):
                value = "".join(f"\n    {key}: {member}" for key, member in value.items()) or None
            if name not in ("dir", "bytes") and value is not None:
                lines.append(f"  {name}: {value}".replace(": \n", ":\n"))
    return "\n".join(lines)


def draw(outputs: RunFolder, file: Path) -> None:
    """A label store is drawn as its first batch; a run or an image set as its images."""
    with replacing(file) as new:
        if "images" in outputs.finished or (outputs.is_run and outputs.images.is_dir()):
            pictures.save(pictures.first_classes(open_set(outputs.images)), new)
        elif "labels" in outputs.finished:
            pictures.save(pictures.first_batch(LabelStore(outputs.finished["labels"][0]), outputs.images), new)
        else:
            raise RedistillError("--picture draws a run, its images or its labels, and this folder is none of those")


def verify_files(outputs: RunFolder) -> None:
    problems = [f"{folder} is unfinished" for folder in outputs.unfinished]
    for kind, (folder, manifest) in outputs.finished.items():
        damaged = manifest.problems(folder, deep=True)
        found = [f"{folder / name} {problem}" for name, problem in damaged.items()]
        if kind == "images" and not damaged:
            found += [f"{folder / name} is new" for name in FolderSource(folder).names if name not in manifest.files]
        if kind == "labels" and CATALOG not in damaged and outputs.images.is_dir():
            skipped = manifest.details_as(Layout, folder).skipped
            changes = FolderSource(outputs.images).changes(read_catalog(folder, manifest), skipped, deep=True)
            found += [f"since {folder} was made, {outputs.images}/{change}" for change in changes]
        elif kind == "labels" and not outputs.images.is_dir():
            if outputs.is_run:
                found.append(f"the images of {folder} are not in {outputs.images}. If they moved, give --images.")
            else:
                say("images: not checked. Name them with --images.")
        if not found:
            say(f"{kind}: {len(manifest.files):,} files in {folder} match their digests")
        problems += found
    if problems:
        shown = "\n  ".join(problems[:20] + [f"and {len(problems) - 20} more"] * (len(problems) > 20))
        raise RedistillError(
            f"verification failed:\n  {shown}\nRestore the files. Or `redistill relabel` rebuilds a label shard, "
            "and `redistill run --overwrite` redoes a damaged stage."
        )


def verify_logits(outputs: RunFolder, recipe: Recipe) -> None:
    if "labels" not in outputs.finished:
        raise RedistillError("--teacher checks stored labels, and this folder has none")
    store = LabelStore(outputs.finished["labels"][0])
    layout, preprocessing = store.layout, store.layout.model_info.preprocessing
    recipe = changed(recipe, {"data.image_size": preprocessing.image_size, "runtime.precision": "fp32"})
    teacher = read_products(recipe, "recover").require_teacher(recipe)
    runtime = Runtime.start(recipe.runtime)
    if len(teacher.model_info.classes.names) != len(layout.model_info.classes.names):
        raise RedistillError(f"the recipe's teacher has other classes than the one that made {store.folder}")
    images = labelled_images(store, outputs.images)
    batches = [store.read(*divmod(number, layout.batches)) for number in sampled(layout.epochs * layout.batches, 8)]
    mismatch = logit_mismatch(batches, images, labeller_for(recipe, layout, teacher, runtime), store.codec)
    if mismatch > TOLERANCE:
        raise RedistillError(
            f"the teacher's logits are {mismatch:.0%} away from those in {store.folder}. They were made by another "
            f"teacher ({layout.model_info.model} is recorded), or from other views."
        )
    say(f"teacher: the logits of {len(batches)} sampled batches agree within {max(mismatch, 0):.2%}")
