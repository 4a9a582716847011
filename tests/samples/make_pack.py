"""Write the samples of the current pack version. Run it once for each new version, and never change an old sample.

python tests/samples/make_pack.py
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.parents[1] / "src")]

NAMES = ["T-shirt/top", "Quercus sp.", "Acer"]
"""No folder can have the first two, and the order is not the alphabet's."""
KINDS = {
    "hard": {"train.labels": "hard"},
    "image": {"train.labels": "image", "recover.folders": "upstream", "recover.classes": [0, 2]},
}


def main():
    import numpy as np

    import redistill
    from redistill.tools.pack_format import VERSION
    from redistill.tools.packing import pack

    (folder := HERE / f"pack-v{VERSION}").mkdir()
    labels = np.arange(18) % 3
    images = np.random.default_rng(0).integers(0, 60, (18, 8, 8, 3)) + 150 * np.eye(3)[labels][:, None, None]
    for kind, changes in KINDS.items():
        with TemporaryDirectory() as scratch:
            np.savez(f"{scratch}/real.npz", images=images.astype("uint8"), labels=labels, classes=NAMES)
            settings = {"data.name": None, "data.train": f"{scratch}/real.npz", "recover.method": "random"}
            settings |= {"squeeze.epochs": 8, "recover.ipc": 1, "relabel.epochs": 2, "runtime.precision": "fp32"}
            Path(scratch, "empty.yaml").write_text("seed: 0\n")
            redistill.run(f"{scratch}/empty.yaml", f"{scratch}/run", settings | changes)
            pack(Path(scratch, "run"), Path(scratch, f"{kind}.zip"))
            (folder / f"{kind}.zip").write_bytes(Path(scratch, f"{kind}.zip").read_bytes())


if __name__ == "__main__":
    main()
