import json
import shutil

import pytest
from PIL import Image
from support import contents, make_images, sets, student, torchrun, wait

import redistill


def test_it_compares_reuses_finished_work_and_shares_trainings_among_ranks(cli, run_dir, tmp_path):
    other = shutil.copytree(run_dir, tmp_path / "other")
    flags = ["--seeds", 2, "--students", "convnet,conv3", "--json"]
    printed = cli("evaluate", "--run-dir", run_dir, *flags, "one.json")
    found = json.loads((tmp_path / "one.json").read_text())
    assert printed.count("improvement over random") == 2 and printed.count("will run: train") == 11
    assert [len(found[name]["top1"]) for name in ("distilled", "random", "hard")] == [2, 2, 2]
    assert {found[name]["views"] for name in ("distilled", "random", "hard")} == {36}
    assert found["distilled"]["top1"][0] == redistill.run(None, run_dir).top1
    assert found["improvement_over_random"] == pytest.approx(
        (sum(found["distilled"]["top1"]) - sum(found["random"]["top1"])) / 2
    )
    assert found["teacher_top1"] == json.loads(cli("inspect", run_dir, "--json"))["teacher"]["top1"]
    assert found["bytes"]["images"] == sum(map(len, contents(run_dir / "images", "*.png").values()))
    assert Image.open(run_dir / "evaluate/results.png").width > 300
    seeds = [student(run_dir / f"evaluate/random/conv3-seed{seed}")["0.weight"] for seed in (0, 1)]
    assert not seeds[0].equal(seeds[1])
    assert "will " not in cli("evaluate", "--run-dir", run_dir, *flags, "again.json")

    wait(torchrun(2, "-m", "redistill", "evaluate", "--run-dir", other, *flags, "two.json"))
    assert contents(other, "model.safetensors") == contents(run_dir, "model.safetensors")


def test_the_users_own_images_get_a_baseline_of_their_size(cli, config, finished, tmp_path):
    changes = {"recover.dir": make_images(tmp_path / "mine", 2), "squeeze.dir": finished / "teacher"}
    cli("evaluate", "--config", config, "--run-dir", "run", "--seeds", 1, *sets(changes))
    assert len(contents(tmp_path / "run/evaluate/random/images", "*.png")) == 6


def test_it_needs_real_images(refused, run_dir):
    assert "random baseline needs real images" in refused("evaluate", "--run-dir", run_dir, "--set", "data.train=null")
