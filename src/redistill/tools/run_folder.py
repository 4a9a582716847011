"""Finding the outputs in a folder that the user names: a run folder, or one stage's."""

from pathlib import Path

from redistill.errors import RedistillError
from redistill.recipe.loading import load_recipe
from redistill.recipe.saved import SAVED_NAME
from redistill.recipe.schema import STAGES
from redistill.store.manifest import MANIFEST, Manifest, read_manifest
from redistill.store.output import is_claimed


class RunFolder:
    def __init__(self, folder: Path, images: Path | None = None) -> None:
        if not folder.is_dir():
            raise RedistillError(f"{folder} is not a folder")
        own = read_manifest(folder / MANIFEST)
        self.is_run = own is None and not is_claimed(folder)
        self.run_dir = folder if self.is_run else folder.absolute().parent
        saved = self.run_dir / SAVED_NAME
        self.recipe = load_recipe(saved, self.run_dir) if saved.is_file() else None
        places = {
            kind: self.recipe.folder(stage) if self.recipe else self.run_dir / kind for stage, kind in STAGES.items()
        }
        self.images = images or (folder if own and own.spec.kind == "images" else places["images"])
        self.finished: dict[str, tuple[Path, Manifest]] = {}
        self.unfinished: list[Path] = []
        for place in places.values() if self.is_run else [folder]:
            if manifest := read_manifest(place / MANIFEST):
                self.finished[manifest.spec.kind] = place, manifest
            elif is_claimed(place):
                self.unfinished.append(place)
        if not self.finished and not self.unfinished:
            raise RedistillError(
                f"{folder} is neither a run folder nor a stage's output: no {MANIFEST} of ours is there"
            )
