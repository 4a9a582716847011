"""Which class each label of another paper's tensor file stands for. Most files do not say."""

from collections.abc import Sequence
from pathlib import Path

from redistill.errors import RedistillError, listed
from redistill.models.classes import Classes, wordnet_ids
from redistill.sources.source import Source

_IMAGENET_SUBSETS: dict[str, tuple[int, ...]] = {
    "imagenette": (0, 217, 482, 491, 497, 566, 569, 571, 574, 701),
    "imagewoof": (193, 182, 258, 162, 155, 167, 159, 273, 207, 229),
    "imagemeow": (281, 282, 283, 284, 285, 291, 292, 290, 289, 287),
    "imagesquawk": (84, 130, 88, 144, 145, 22, 96, 9, 100, 89),
    "imagefruit": (953, 954, 949, 950, 951, 957, 952, 945, 943, 948),
    "imageyellow": (309, 986, 954, 951, 987, 779, 599, 291, 72, 11),
}
"""The ImageNet-1K index of each label, in the order that MTT chose and later papers keep."""

_IMAGENET_100 = (
    *(452, 64, 374, 236, 993, 176, 882, 904, 503, 74, 57, 959, 953, 508, 872, 228, 122, 421, 599, 858),
    *(157, 449, 994, 608, 151, 209, 15, 876, 246, 766, 455, 857, 131, 119, 234, 90, 45, 936, 479, 272),
    *(665, 653, 659, 158, 960, 765, 908, 703, 407, 560, 317, 938, 724, 748, 331, 619, 120, 267, 155, 708),
    *(368, 772, 167, 494, 180, 431, 342, 854, 305, 54, 268, 667, 166, 277, 662, 798, 313, 498, 299, 222),
    *(682, 593, 775, 674, 592, 137, 758, 717, 606, 281, 796, 211, 620, 830, 544, 275, 242, 570, 99, 169),
)
"""The same for IDC's ImageNet-100. Its smaller subsets, such as ImageNet-10, are runs of this list."""


def possible_orders(
    file: Path, count: int, real: Source | None, stated: Sequence[str]
) -> tuple[Classes, dict[str, list[int]]]:
    """The set's classes, and the index among them of each of the `count` labels, in each order that may be the file's.

    The likeliest order comes first, and each is under a phrase that says whose it is. `stated` is empty, or the class
    of each label, or the name of one of the papers' subsets.
    """
    if len(stated) == 1 and stated[0].lower() in _IMAGENET_SUBSETS:
        stated = _wordnet_ids(_IMAGENET_SUBSETS[stated[0].lower()])
    if stated and not len(stated) == len(set(stated)) == count:
        raise RedistillError(f"{file} has labels for {count} classes, so --classes needs {count} different names.")
    if real is None:
        classes = Classes(names=tuple(stated)) if stated else Classes.numbered(count)
        return classes, {"as stated" if stated else "by number": list(range(count))}

    # As text, 10 would come before 2.
    names = sorted(real.classes, key=int) if all(name.isdecimal() for name in real.classes) else real.classes
    classes = Classes(names=tuple(names))
    if stated:
        if (order := classes.named_by(stated)) is None:
            unknown = [name for name in stated if classes.named_by([name]) is None]
            raise RedistillError(
                f"{file} or --classes names {listed(unknown)}, but {real.where} has {listed(names)}. "
                "Give each label's class with --classes."
            )
        return classes, {"as stated": order}
    if count != len(names):
        raise RedistillError(
            f"{file} has labels for {count} classes, but {real.where} has {len(names)}. Set data.train to the data "
            "that it was distilled from, or name each label's class with --classes."
        )
    subsets = [(f"in the papers' order of {name}", indices) for name, indices in _IMAGENET_SUBSETS.items()]
    subsets += [("in IDC's order", _IMAGENET_100[start : start + count]) for start in range(0, 100, count)]
    found = ((whose, classes.named_by(_wordnet_ids(indices))) for whose, indices in subsets if len(indices) == count)
    orders = {whose: order for whose, order in found if order is not None}
    return classes, orders | {f"in the order of {real.where}": list(range(count))}


def _wordnet_ids(indices: Sequence[int]) -> list[str]:
    return [wordnet_ids(1000)[index] for index in indices]
