"""Exit with 0 if this interpreter has every dependency in pyproject.toml, and in the extras given as arguments."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path


def numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.split("+")[0])]


def is_met(requirement: str) -> bool:
    name, _, least = requirement.partition(">=")
    try:
        return numbers(metadata.version(name)) >= numbers(least)
    except metadata.PackageNotFoundError:
        return False


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [requirement for extra in sys.argv[1:] for requirement in project["optional-dependencies"][extra]]
    sys.exit(not all(map(is_met, project["dependencies"] + extras)))
