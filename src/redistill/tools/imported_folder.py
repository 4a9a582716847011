"""The image folder that `import` writes. It appears whole or not at all, and replaces only an earlier import."""

import json
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from redistill.errors import RedistillError, listed
from redistill.labels.image_labels import read_image_labels
from redistill.models.classes import Classes
from redistill.recipe.schema import Recipe
from redistill.recipe.stored import IMAGE_LABELS
from redistill.runtime.console import notice, say
from redistill.sources.class_list import CLASS_LIST, open_set, read_class_list
from redistill.sources.source import Source
from redistill.sources.split import members_by_class
from redistill.store.files import digest, digest_of_file
from redistill.store.manifest import FileEntry, Manifest, Spec
from redistill.tools.likeness import Likeness, real_images, require_agreement
from redistill.tools.pictures import first_classes, save

RECORD = "import.json"
PREVIEW = "preview.png"

_CHECKED_IMAGES = 5000


def write_folder(out: Path, contents: Iterable[tuple[str, bytes]], origin: dict[str, Any], overwrite: bool) -> None:
    """`contents`: each file's path in the folder, and its bytes. `origin` says, in the record, what they came from."""
    earlier = earlier_import(out)
    place = out.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{place.name}.", suffix=".partial", dir=place.parent) as scratch:
        new = Path(scratch, "new")
        files = {}
        for name, data in contents:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data)
            files[name] = digest(data)
        if not overwrite and any(files.get(name) != known for name, known in earlier.items() if name != PREVIEW):
            raise RedistillError(f"{out} holds another import. Choose another folder, or pass --overwrite.")
        class_of_each = [name.partition("/")[0] for name in files if "/" in name]
        save(first_classes(open_set(new)), new / PREVIEW)
        files[PREVIEW] = digest_of_file(new / PREVIEW)
        (new / RECORD).write_text(json.dumps({"imported_from": origin, "files": files}, indent=1) + "\n")
        if place.exists():
            earlier_import(out)  # The user may have put something there meanwhile.
            place.rename(Path(scratch, "old"))
        new.rename(place)
    say(f"images: {len(class_of_each):,} of {len(set(class_of_each)):,} classes, in {out}")
    say(f"picture: {out / PREVIEW}")
    say(f"to use them: redistill run --config RECIPE --set {shlex.quote(f'recover.dir={out}')}")


def read_record(folder: Path) -> Manifest | None:
    """An import's record, as a manifest. The folder has no `manifest.json`, so that no stage takes it for its own."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        sizes = {name: (folder / name).stat().st_size for name in record["files"] if (folder / name).is_file()}
        files = {name: FileEntry(sizes.get(name, 0), known) for name, known in record["files"].items()}
        return Manifest(spec=Spec(kind="images", settings=record["imported_from"], inputs={}), files=files)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def earlier_import(out: Path) -> dict[str, str]:
    """The digest of each file in `out`. It is refused unless `import` wrote them all, as they now are."""
    if not out.exists():
        return {}
    if not out.is_dir() or out.resolve() == Path.cwd():
        raise RedistillError(f"--out {out} is a file, or the working folder. Name a new folder.")
    present = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_symlink() or not path.is_dir()}
    record = read_record(out)
    recorded = {name: entry.digest for name, entry in record.files.items()} if record else {}
    if recorded:
        present.remove(RECORD)
    theirs = [name for name in sorted(present) if name not in recorded or digest_of_file(out / name) != recorded[name]]
    if theirs:
        raise RedistillError(
            f"{out} holds files that `redistill import` did not write: {listed(theirs)}. Choose a new or empty folder."
        )
    return {name: recorded[name] for name in present}


def copy_images(folder: Path, source: Path, out: Path, ipc: int | None, recipe: Recipe, overwrite: bool) -> None:
    """Copy the class folders that `source` unpacked to: all their images, or the first `ipc` of each."""
    earlier_import(out)
    images = open_set(folder)
    members = members_by_class(images)
    if few := [name for name, own in zip(images.classes, members, strict=True) if len(own) < (ipc or 0)]:
        notice(f"--ipc is {ipc}, but {source} has fewer images of {listed(few)}")
    indices = np.concatenate([own[:ipc] for own in members])
    chosen = [images.names[index] for index in indices]
    _require_agreement(images.subset(indices), recipe, source)

    def files() -> Iterator[tuple[str, bytes]]:
        yield from ((name, (folder / name).read_bytes()) for name in chosen)
        if class_list := read_class_list(folder):
            yield CLASS_LIST, class_list.pack()
        if labels := read_image_labels(folder):
            yield IMAGE_LABELS, labels.of_files({name: name for name in chosen}).pack()

    write_folder(out, files(), {"file": source.name, "ipc": ipc}, overwrite)


def _require_agreement(images: Source, recipe: Recipe, source: Path) -> None:
    try:
        if (real := real_images(recipe)) is None:
            return
        in_real = np.array(Classes(names=tuple(real.classes)).indices(images.classes, source))
    except RedistillError:  # The real images are not at hand, or have other classes, which a teacher may know.
        return
    sample = images.subset(images.spread(_CHECKED_IMAGES))
    likeness = Likeness(sample.read(np.arange(len(sample)), 3), in_real[sample.targets.numpy()].tolist(), real, 3)
    require_agreement(likeness, real, source, "Rename its folders after the classes that they show.")
