"""`redistill train`, from a clone. It takes a recipe or upstream's flags, and runs under python or torchrun."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1] / "src")

from redistill.cli.main import launch

if __name__ == "__main__":
    launch("train")
