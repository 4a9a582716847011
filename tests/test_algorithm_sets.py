"""What an algorithm returns beside its images, in packs, `add`, `inspect` and `redistill.dataset`."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import contents, make_images, student
from test_class_lists import quick_picture  # noqa: F401 (a fixture)
from test_plugins import registries_as_they_were  # noqa: F401 (a fixture)

import redistill

RUN = {"recover.algorithm": "mine", "recover.start": "real", "recover.iterations": 1, "relabel.epochs": 1}
RUN |= {"squeeze.epochs": 2, "experts.runs": 1, "experts.epochs": 1, "experts.snapshots": 2}


def register(stored=None):
    @redistill.register_algorithm("mine", experts=True, real_images=True, teacher=False)
    class Mine(torch.nn.Module):
        def __init__(self, group, start, notes: Path | None = None):
            super().__init__()
            self.images, self.labels = torch.nn.Parameter(3 * start), torch.eye(group.class_count)[group.targets]

        def step(self):
            return {}

        def result(self):
            return redistill.Distilled(self.images, self.labels, student_lr=0.02, stored=stored)


@pytest.mark.parametrize(
    "changes",
    [
        {"recover.format": "float", "train.labels": "own", "teacher.model": "none"},
        {"recover.format": "float", "train.labels": "hard", "teacher.model": "none", "train.original": None},
        {"data.whiten": "zca", "train.labels": "stored"},
    ],
    ids=["float", "float, unused", "whitened"],
)
def test_a_pack_holds_the_whole_result_and_neither_experts_nor_paths(cli, refused, config, data, changes):
    register(stored={"codes": torch.ones(5)})
    Path("secret").mkdir()
    redistill.run(config, "run", RUN | changes | {"train.lr": "own", "recover.options.notes": "secret"})
    assert json.loads(cli("inspect", "run", "--json"))["experts"]["snapshots"] == 2
    cli("verify", "run")
    cli("pack", "run", "--out", "set.zip")
    assert b"secret" not in Path("set.zip").read_bytes()
    assert "learning rate, 0.02, was learnt" in zipfile.Path("set.zip", "README.md").read_text("utf-8")

    cli("pull", "set.zip", "--out", "pulled")
    cli("train", "--run-dir", "pulled")
    assert contents(Path("pulled/images"), "*.safetensors") == contents(Path("run/images"), "*.safetensors")
    torch.testing.assert_close(student(Path("pulled")), student(Path("run")), rtol=0, atol=0)
    found = json.loads(cli("inspect", "pulled", "--json"))
    assert "experts" not in found and (found["images"]["stored_bytes"], found["images"]["student_lr"]) == (60, 0.02)
    assert "stored.safetensors" in refused("add", "set.zip", data / "train", "--out", "more")


def test_a_pack_of_tiles_grows_with_new_experts_and_serves_its_tiles_enlarged(cli, config):
    register()
    changes = {"recover.mosaic": 2, "train.labels": "own", "train.lr": "own", "teacher.model": "none"}
    redistill.run(config, "run", RUN | changes)
    cli("pack", "run", "--out", "set.zip")
    shutil.rmtree("run")
    printed = cli("add", "set.zip", make_images(Path("new"), 14, ["dog"]), "--out", "more")
    assert "experts  will run" in printed and f"on {13 + 9 * 4} images" in printed

    tiles = redistill.dataset("more")
    tile = Image.open("more/images/ant/class000_id000.png").crop((8, 0, 16, 8))
    np.testing.assert_array_equal(tiles[1][0], tile.resize((16, 16), Image.Resampling.BILINEAR))
    assert len(tiles) == 4 * 3 * 4
