"""`redistill pack`."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from redistill.errors import RedistillError
from redistill.recipe.loading import changed
from redistill.recipe.saved import SAVED_NAME
from redistill.recipe.saving import to_yaml
from redistill.runtime.console import notice, say, size_text, warn
from redistill.store.files import require_space
from redistill.store.manifest import MANIFEST, Manifest
from redistill.tools import data_card
from redistill.tools.distilled_set import DistilledSet, read_set
from redistill.tools.pack_format import CARD, LISTING, PICTURE, Contents, listing_in, listing_of, size_of, write_zip
from redistill.tools.portable import portable_manifest, portable_recipe


def pack(run_dir: Path, out: Path, overwrite: bool = False) -> None:
    if out.suffix.lower() != ".zip" or out.is_dir():
        raise RedistillError(f"--out {out} must be the name of a file that ends in .zip.")
    if out.exists() and not overwrite and not _is_a_pack(out):
        raise RedistillError(f"{out} exists, and is not a pack. Choose another --out, or pass --overwrite.")
    found = read_set(run_dir)
    tell_of_real_images(found)
    contents = contents_of(found, out.stem, out.name)
    require_space(out.parent, sum(map(size_of, contents.values())), "Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
        unfinished = Path(scratch, out.name)
        write_zip(unfinished, {**contents, LISTING: listing_of(contents).to_bytes()})
        unfinished.replace(out)
    say(f"pack: {out} ({size_text(out.stat().st_size)})")


def _is_a_pack(path: Path) -> bool:
    with suppress(RedistillError):
        return listing_in(path) is not None
    return False


def tell_of_real_images(found: DistilledSet) -> None:
    if real := found.real_content():
        warn(f"{real}. Share them only if you may share the originals.")


def contents_of(found: DistilledSet, title: str, source: str) -> Contents:
    """Every file of a pack but its listing. `source` is what its reader will give to `redistill pull`."""
    recipe = portable_recipe(found.recipe)
    if found.images_manifest is None:  # Only the chosen classes' images are packed.
        recipe = changed(recipe, {"recover.classes": None})
    if flags := data_card.also_needed(found.recipe):
        notice(f"to train your student, others will need what no pack holds: {' '.join(flags)}")
    contents: dict[str, Path | bytes] = {
        CARD: data_card.card_text(found, title, source).encode(errors="replace"),
        PICTURE: data_card.picture(found),
        SAVED_NAME: to_yaml(recipe).encode(),
    }
    for name in found.image_names:
        if "\\" in name or os.fsencode(name).decode(errors="replace") != name:
            raise RedistillError(f"a zip cannot hold the name {name!r}. Rename that image, and relabel.")
        contents[f"images/{name}"] = found.images.root / name
    if found.images_manifest is not None:
        contents[f"images/{MANIFEST}"] = _manifest_bytes(found.images_manifest)
    if found.labels is not None:
        contents |= {f"labels/{name}": found.recipe.folder("relabel") / name for name in found.labels.files}
        contents[f"labels/{MANIFEST}"] = _manifest_bytes(found.labels)
    return contents


def _manifest_bytes(manifest: Manifest) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        portable_manifest(manifest).write(Path(scratch, MANIFEST))
        return Path(scratch, MANIFEST).read_bytes()
