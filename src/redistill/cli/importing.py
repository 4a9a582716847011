"""`import`: whether its source is upstream's labels, a released set of images, or another paper's tensor file."""

from argparse import Namespace
from pathlib import Path

from redistill.errors import RedistillError
from redistill.recipe.schema import Recipe
from redistill.sources.archives import is_archive
from redistill.store.output import require_separate
from redistill.tools.imported_folder import copy_images
from redistill.tools.tensor_import import Convention, import_tensors
from redistill.upstream.importing import import_labels
from redistill.upstream.label_folders import DEFAULT_IMAGE_SIZE, DEFAULT_SEED, image_folder, label_folder, opened

_LABELS, _IMAGES, _TENSORS = "upstream's labels", "a set of image files", "a tensor file"
_OWN_FLAGS = {
    _LABELS: ("--images", "--image-size", "--fkd-seed"),
    _IMAGES: ("--ipc",),
    _TENSORS: ("--mean", "--std", "--zca", "--tiles", "--labels", "--classes", "--run"),
}


def import_source(options: Namespace, recipe: Recipe) -> None:
    source, out = options.source, options.out
    reads = [file for file in (source, options.images, options.labels) if file is not None]
    if missing := [file for file in reads if not file.exists()]:
        raise RedistillError(f"there is no {missing[0]}. Check the path.")
    reads += [place for place in (recipe.data.train, recipe.data.val) if isinstance(place, Path)]
    require_separate(out, reads)

    if source.is_file() and not is_archive(source):
        _refuse_other_flags(options, _TENSORS)
        mean = [number for part in options.mean or [] for number in part]
        std = [number for part in options.std or [] for number in part]
        convention = Convention(mean, std, bool(options.zca), options.tiles, options.classes or [])
        import_tensors(source, out, recipe, convention, options.labels, options.run, options.overwrite)
        return
    folder = opened(source, recipe.data.max_unpack_gb)
    labels = label_folder(folder, source)
    if labels is not None or options.images is not None:
        _refuse_other_flags(options, _LABELS)
        _import_labels(labels or source, options, recipe)
    else:
        _refuse_other_flags(options, _IMAGES)
        copy_images(image_folder(folder), source, out, options.ipc, recipe, options.overwrite)


def _refuse_other_flags(options: Namespace, kind: str) -> None:
    for other, flags in _OWN_FLAGS.items():
        for flag in flags:
            if other != kind and getattr(options, flag.removeprefix("--").replace("-", "_")) is not None:
                raise RedistillError(f"{flag} is for {other}, but {options.source} is read as {kind}. Leave it out.")


def _import_labels(labels: Path, options: Namespace, recipe: Recipe) -> None:
    if options.images is None:
        raise RedistillError(f"{options.source} holds labels. Name the images that they were made from, with --images.")
    images = options.images
    if images.is_file():
        images = image_folder(opened(images, recipe.data.max_unpack_gb))
    image_size = options.image_size or DEFAULT_IMAGE_SIZE
    seed = DEFAULT_SEED if options.fkd_seed is None else options.fkd_seed
    names_a_teacher = options.config or any(not text.startswith("data.max_unpack_gb") for text in options.set)
    import_labels(labels, images, options.out, image_size, seed, recipe if names_a_teacher else None, options.overwrite)
    if images != options.images:
        print(f"images: {images}")
    print(f"labels: {options.out}")
