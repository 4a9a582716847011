"""Finding the outputs in a folder that the user names: a run folder, or one stage's."""

from pathlib import Path

from redistill.errors import RedistillError
from redistill.jobs.job import with_own_labels
from redistill.recipe.loading import changed, load_recipe
from redistill.recipe.schema import STAGES, Recipe
from redistill.recipe.stored import SAVED_NAME
from redistill.store.manifest import MANIFEST, Manifest, read_manifest
from redistill.store.output import is_claimed
from redistill.tools.imported_folder import read_record


class RunFolder:
    def __init__(self, folder: Path, images: Path | None = None) -> None:
        if not folder.is_dir():
            raise RedistillError(f"{folder} is not a folder")
        own = read_manifest(folder / MANIFEST) or read_record(folder)
        self.is_run = own is None and not is_claimed(folder)
        # A stage that was sent elsewhere, such as a second student, keeps a recipe of its own.
        self.run_dir = folder if self.is_run or (folder / SAVED_NAME).is_file() else folder.absolute().parent
        self.recipe = recipe_in(self.run_dir) if (self.run_dir / SAVED_NAME).is_file() else None
        places = {
            kind: self.recipe.folder(stage) if self.recipe else self.run_dir / kind for stage, kind in STAGES.items()
        }
        self.images = images or (folder if own and own.spec.kind == "images" else places["images"])
        self.finished: dict[str, tuple[Path, Manifest]] = {}
        self.unfinished: list[Path] = []
        for place in places.values() if self.is_run else [folder]:
            if manifest := own or read_manifest(place / MANIFEST):
                self.finished[manifest.spec.kind] = place, manifest
            elif is_claimed(place):
                self.unfinished.append(place)
        if not self.finished and not self.unfinished and not (self.recipe and self.images.is_dir()):
            raise RedistillError(
                f"{folder} is neither a run folder nor a stage's output: no {MANIFEST} of ours is there"
            )


def recipe_in(folder: Path) -> Recipe:
    """The recipe saved in `folder`, with each stage where it is now, though a folder above them all was renamed."""
    recipe = load_recipe(folder / SAVED_NAME, folder)
    own = read_manifest(folder / MANIFEST)
    places = {}
    for stage, kind in STAGES.items():
        if own and own.spec.kind == kind:
            places[f"{stage}.dir"] = folder
        elif (recorded := getattr(recipe, stage).dir) and not recorded.exists():
            tails = [Path(*recorded.parts[start:]) for start in range(len(recorded.parts) - 1)]
            moved = (above / tail for tail in tails for above in folder.resolve().parents)
            places[f"{stage}.dir"] = next((place for place in moved if place.is_dir()), recorded)
    return with_own_labels(changed(recipe, places))
