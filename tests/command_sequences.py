"""Random sequences of commands on tiny runs. `test_sequences.py` plays a few, and `benchmarks/sequences.py` many.

After each command, one of these holds:

- it was refused, and nothing changed
- the run's student is, bit for bit, that of a fresh run of its saved recipe
- the run has no student
- a command extended an earlier stage and warned that the student is out of date, and `run` refuses to report it

And no file of the user's, or of the other run, has changed.
"""

import io
import os
import random
import shutil
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from support import contents, make_images, write_recipe
from torch import nn

from redistill import register_model
from redistill.cli.main import main
from redistill.recipe.loading import changed, load_recipe, to_yaml
from redistill.recipe.schema import STAGES

RECIPE = {"data.train": "photos", "data.holdout": 0.34, "teacher.model": "speck", "train.model": "speck"}
RECIPE |= {"squeeze.epochs": 1, "recover.method": "random", "recover.ipc": 1, "recover.iterations": 1}
RECIPE |= {"relabel.epochs": 1, "runtime.threads": 1, "runtime.precision": "fp32", "runtime.device": "cpu"}
SETTINGS = {
    "seed": [0, 1],
    "data.val": ["val", "null"],
    "data.holdout": [0.34, 0.6],
    "data.image_size": [4],
    "squeeze.lr": [0.1],
    "recover.method": ["random", "sre2l"],
    "recover.ipc": [1, 2],
    "relabel.epochs": [1, 2],
    "relabel.mix": ["mixup"],
    "train.lr": [0.1, 0.2],
    "train.labels": ["stored", "online", "hard"],
    "teacher.weights": ["{other}/teacher/model.safetensors"],
}
PLACES = ["shared", "shared/inner", "mine", "photos", "photos/ant", "{own}", "{own}/images", "{own}/images/in"]
PLACES += ["{own}/second", "{other}", "{other}/{kind}", "{other}/{kind}", "{other}/{kind}", "{other}/images"]
COMMANDS = ["squeeze", "recover", "relabel", "train"]
OF_THE_USER = ("mine/notes.txt", "tiny.yaml", "A/notes.txt")


@register_model("speck")
def speck(num_classes):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, num_classes)]
    return nn.Sequential(*layers)


def command(*arguments):
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        return main([str(argument) for argument in arguments]), printed.getvalue()


def draw(draws):
    own, other = draws.choice([("A", "B"), ("A", "B"), ("B", "A")])
    arguments = [draws.choice(["run", "run", "run", "train", *COMMANDS]), "--run-dir", own]
    if not Path(own, "recipe.yaml").exists() or draws.random() < 0.15:
        arguments += ["--config", "tiny.yaml"]
    settings = {key: draws.choice(SETTINGS[key]) for key in draws.sample(list(SETTINGS), draws.choice([0, 1, 1, 2]))}
    for stage in draws.sample(COMMANDS, draws.choice([0, 0, 1, 1, 2])):
        settings[f"{stage}.dir"] = draws.choice(PLACES).replace("{kind}", STAGES[stage])
    for key, value in settings.items():
        arguments += ["--set", f"{key}={value}".format(own=own, other=other)]
    return own, other, arguments + ["--overwrite"] * (draws.random() < 0.6)


class Player:
    def __init__(self, folder):
        """Makes the starting point, with the finished run A, in `folder`, which becomes the working directory."""
        self.folder, self.outcomes, self._fresh = folder, Counter(), {}
        make_images(folder / "start/photos", 3, size=(6, 6))
        make_images(folder / "start/val", 1, size=(6, 6), seed=1)
        os.chdir(folder / "start")
        write_recipe(Path("tiny.yaml"), RECIPE)
        assert command("run", "--config", "tiny.yaml", "--run-dir", "A")[0] == 0
        for notes in (Path("mine/notes.txt"), Path("A/notes.txt")):
            notes.parent.mkdir(exist_ok=True)
            notes.write_text("mine")
        self._of_the_user = {name: data for name, data in contents(Path()).items() if self._is_users(name)}

    @staticmethod
    def _is_users(name):
        return name.startswith(("photos/", "val/")) or name in OF_THE_USER

    def play(self, seed, length=4):
        os.chdir(self.folder)
        shutil.rmtree(self.folder / "now", ignore_errors=True)
        os.chdir(shutil.copytree(self.folder / "start", self.folder / "now"))
        draws, history, outdated = random.Random(seed), [], set()
        made_by = {"A": set(contents(Path())) - set(self._of_the_user), "B": set()}
        for _ in range(length):
            own, other, arguments = draw(draws)
            before = contents(Path())
            status, printed = command(*arguments)
            after = contents(Path())
            history.append(f"redistill {' '.join(arguments)}\n{printed}")
            story = f"sequence {seed}:\n" + "\n".join(history)
            assert all(after.get(name) == data for name, data in self._of_the_user.items()), story
            assert all(after.get(name) == before[name] for name in made_by[other]), story
            made_by[own] = (made_by[own] | (after.keys() - before.keys())) & after.keys()
            if status != 0:
                assert status == 2 and after == before, story
                self.outcomes["refused"] += 1
                continue
            if "out of date" in printed:
                outdated.add(own)
            # A run that reads the other's folders is out of date too, once the other has redone them.
            if any(after.get(name) != before[name] for name in before if "manifest" in name):
                outdated.add(other)
            self.outcomes[self._outcome(own, own in outdated, story)] += 1
        os.chdir(self.folder)

    def _outcome(self, own, may_be_outdated, story):
        if not Path(own, "recipe.yaml").exists():
            return "no student"
        recipe = load_recipe(None, own)
        weights = recipe.folder("train") / "model.safetensors"
        if not weights.exists():
            return "no student"
        if weights.read_bytes() == self._fresh_student(recipe):
            return "equal to a fresh run"
        status, printed = command("run", "--run-dir", own, "--dry-run")
        assert may_be_outdated and (status == 2 or "train    done" not in printed), story
        return "out of date, and not reported"

    def _fresh_student(self, recipe):
        folders = {f"{stage}.dir": None for stage in STAGES}
        if recipe.recover.dir and not (recipe.recover.dir / "manifest.json").exists():  # The user's own images.
            del folders["recover.dir"]
        text = to_yaml(changed(recipe, folders))
        key = text, Path(recipe.teacher.weights).read_bytes() if recipe.teacher.weights else None
        if key not in self._fresh:
            shutil.rmtree(fresh := self.folder / "fresh", ignore_errors=True)
            (self.folder / "fresh.yaml").write_text(text)
            status, _ = command("run", "--config", self.folder / "fresh.yaml", "--run-dir", fresh)
            self._fresh[key] = (fresh / "student/model.safetensors").read_bytes() if status == 0 else None
        return self._fresh[key]
