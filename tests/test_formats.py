"""What a release stored opens in every later one."""

import shutil

import faults  # noqa: F401 (registers the samples' model)
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, replayed, student

from redistill.store.manifest import VERSION


@pytest.fixture(params=range(1, VERSION + 1))
def sample(request, tmp_path):
    return shutil.copytree(ROOT / f"tests/samples/v{request.param}", tmp_path, dirs_exist_ok=True)


def test_every_stage_is_still_done_and_sound(cli, sample):
    assert cli("run", "--run-dir", "run").count("done, in") == 4
    assert "agree" in cli("verify", "run", "--teacher")


def test_every_codec_replays_the_same_values(sample):
    for key, expected in load_file(sample / "expected.safetensors").items():
        codec, name = key.split("/")
        torch.testing.assert_close(replayed("run/images", codec)[name], expected)


def test_a_checkpoint_resumes(cli, sample):
    assert "will go on" in cli("train", "--run-dir", "run", "--set", "train.dir=stopped")
    torch.testing.assert_close(student(sample, "stopped"), student(sample / "run"), rtol=0, atol=5e-3)


def test_the_planner_still_draws_the_same_batches(cli, sample):
    cli("relabel", "--run-dir", "run", "--set", "relabel.dir=again")
    torch.testing.assert_close(replayed("run/images", "again"), replayed("run/images", "run/labels"))
