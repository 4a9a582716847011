"""Cut the embedded Fashion-MNIST subset: the first 600 training and 200 test images of each class.

python scripts/cut_fashion_mnist.py FOLDER_OF_THE_FOUR_IDX_GZ_FILES
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot"]
EMBEDDED = Path(__file__).resolve().parents[1] / "src/redistill/sources/embedded/fashion-mnist-subset.npz"


def read_idx(path: Path) -> np.ndarray:
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=EMBEDDED)
    arguments = parser.parse_args()
    arrays = {"classes": np.array(CLASSES)}
    for split, prefix, count in (("train", "train", 600), ("val", "t10k", 200)):
        labels = read_idx(arguments.folder / f"{prefix}-labels-idx1-ubyte.gz")
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)]))
        arrays[f"{split}_images"] = read_idx(arguments.folder / f"{prefix}-images-idx3-ubyte.gz")[chosen]
        arrays[f"{split}_labels"] = labels[chosen]
    np.savez_compressed(arguments.out, **arrays)


if __name__ == "__main__":
    main()
