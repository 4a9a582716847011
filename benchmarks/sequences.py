"""Play many random sequences of commands on tiny runs. tests/command_sequences.py says what must hold after each.

python benchmarks/sequences.py [--count 500] [--first 0]
"""

import argparse
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]

from command_sequences import Player


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first sequence's seed")
    arguments = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        player = Player(Path(folder))
        for seed in range(arguments.first, arguments.first + arguments.count):
            try:
                player.play(seed)
            except AssertionError as error:
                failures += 1
                print(f"FAILED {error}", flush=True)
            if (seed + 1) % 10 == 0:
                print(f"up to sequence {seed}: {dict(player.outcomes)}", flush=True)
    print(f"{arguments.count - failures} of {arguments.count} sequences held. Commands: {dict(player.outcomes)}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
