"""What the folders in a download are: classes, splits, wrappers or mere storage, and which tables hold its labels."""

from itertools import islice
from pathlib import Path

from redistill.errors import RedistillError, listed
from redistill.sources.listing import (
    SPLIT_NAMES,
    STORAGE_WORDS,
    TRAIN_NAMES,
    VAL_NAMES,
    annotations,
    entries,
    image_files,
    image_folders,
    is_junk,
    is_named_for_images,
    is_named_for_masks,
    ranked,
    split_in,
    without_split,
    words,
)

_MOST_FOLDERS_OF_A_DOWNLOAD = 10
_LABEL_WORDS = {"metadata", "labels", "label", "annotations", "classes"}


def is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt", ".jsonl", "metadata.parquet"))


def metadata_table(folder: Path) -> Path | None:
    """The table of a Hugging Face image folder."""
    return next(filter(Path.is_file, (folder / f"metadata.{kind}" for kind in ("csv", "jsonl", "parquet"))), None)


def _first_two(root: Path) -> list[str]:
    return list(islice(image_folders(root), 2))


def wrappers(root: Path) -> list[Path]:
    """`root`, and then each folder that is alone in the one before."""
    inner = _first_two(root) or entries(root).folders  # The first leaves out a stage's output.
    is_alone = len(inner) == 1 and not root.resolve().is_relative_to((root / inner[0]).resolve())
    return [root, *wrappers(root / inner[0])] if is_alone else [root]


def _train_with_twin(root: Path) -> str | None:
    """A folder such as `train_images` that has a `test_images` beside it."""
    folders = entries(root).folders
    twins = {without_split(name).lower() for name in ranked(folders, VAL_NAMES)}
    return next((name for name in ranked(folders, TRAIN_NAMES) if without_split(name).lower() in twins), None)


def split_folders(root: Path) -> list[str]:
    """The folders in `root` that have images, if they are splits such as `train`; none if they are classes."""
    named = [name for name in entries(root).folders if name.lower() in SPLIT_NAMES]
    train = _train_with_twin(root)
    if all(map(split_in, image_folders(root))):
        are_splits = bool(train) or any(_first_two(root / name) for name in named)
    else:  # Beside other folders, `train` may be a class, as it is in CIFAR-100.
        are_splits = train is not None and len(_first_two(root / train)) > 1
    return list(image_folders(root)) if are_splits or any(metadata_table(root / name) for name in named) else []


def has_class_folders(root: Path) -> bool:
    """Whether its folders, or its splits' folders, give the classes. If not, a table may."""
    if splits := split_folders(root):
        return any(len(_first_two(root / split)) > 1 and not masks_in(root / split) for split in splits)
    if annotations(root):
        return True
    return len(_first_two(root)) > 1 and not (_only_store(root) or _train_with_twin(root) or masks_in(root))


def masks_in(root: Path) -> tuple[str, str] | None:
    """A folder such as `images`, and one beside it that has a mask or some other picture of each of those images."""
    names = entries(root).folders
    if len(names) > _MOST_FOLDERS_OF_A_DOWNLOAD or not any(map(is_named_for_images, names)):
        return None
    folders = list(image_folders(root))
    for images in filter(is_named_for_images, folders):
        stems = [Path(name).stem for name in islice(image_files(root / images), 20)]
        for other in (name for name in folders if not is_named_for_images(name)):
            theirs = tuple(Path(name).stem for name in image_files(root / other))
            # Every class may number its files from 0, and `image` is a class beside `table` and `text`.
            is_paired = words(images) != ["image"] and all(
                any(name.startswith(stem) for name in theirs) for stem in stems
            )
            if is_paired or is_named_for_masks(other):
                return images, other
    return None


def _only_store(root: Path) -> bool:
    """`images` and `train_data` only store images, and so do `skin_part_1` and `skin_part_2`. `bad_part` is a class."""
    first = words(next(image_folders(root)))
    names = map(words, image_folders(root))
    if first and STORAGE_WORDS.issuperset(first):
        return all(name and STORAGE_WORDS.issuperset(name) for name in names)
    return bool(STORAGE_WORDS.intersection(first)) and all(name == first for name in names)


def is_labelled(root: Path, split: str) -> bool:
    """Whether the folder `split` says which class its images have. A competition's test folder does not."""
    classes = _first_two(root / split)
    if len(classes) > 1 or annotations(root / split):
        return True
    # A lone folder, such as `images` or `unknown`, is a class only if training has it too.
    trains = ranked(entries(root).folders, TRAIN_NAMES)
    return bool(classes) and (not trains or classes[0] in entries(root / trains[0]).folders)


def tables_in(folder: Path) -> list[Path]:
    names = (name for name in entries(folder).others if is_table(name) and not is_junk(name))
    return [folder / name for name in names if "submission" not in name.lower()]


def label_tables(folder: Path) -> dict[str, Path]:
    """The folder's tables of labels, by the name of their split. One that names no split is for training."""
    files = [path.name for path in tables_in(folder)]
    files = [name for name in files if not name.lower().endswith(".txt")] or list(filter(split_in, files))
    tables = {Path(name).stem: folder / name for name in files if split_in(name)}
    if ranked(tables, TRAIN_NAMES):
        return tables
    others = [name for name in files if not split_in(name)]
    usual = [name for name in others if _LABEL_WORDS.intersection(words(name))]
    found = usual or ([] if split_in(folder.name) else others)
    if len(found) > 1:
        raise RedistillError(f"{folder} has several tables: {listed(found)}. Name the one with the labels.")
    return {"train": folder / found[0], **tables} if found else tables
