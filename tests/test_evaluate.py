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
    assert printed.count("improvement over random") == 2 and printed.count("train    will run") == 11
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


def test_the_real_folder_as_the_images_gets_a_real_score_and_one_seed_no_spread(cli, config, data, tmp_path):
    changes = {"recover.dir": data / "train", "data.val": None, "relabel.epochs": 3, "train.lr": 0.01}
    printed = cli("evaluate", "--config", config, "--run-dir", "run", "--seeds", 1, *sets(changes))
    found = json.loads((tmp_path / "run/evaluate/results.json").read_text())
    report = json.loads((tmp_path / "run/student/report.json").read_text())
    assert found["distilled"]["top1"] == [report["top1"]] and (report["val_images"], report["val_overlap"]) == (3, 0)
    assert found["distilled"]["views"] == found["random"]["views"] == 3 * 39
    assert found["distilled"]["std"] is None and "±" not in printed


def test_the_baseline_gets_the_codec_and_views_of_a_converted_store(cli, run_dir, tmp_path):
    cli("relabel", "--run-dir", run_dir, *sets({"relabel.dir": "long", "relabel.epochs": 7, "relabel.mix": "mixup"}))
    cli("compress", "long", "--out", "small", "--set", "relabel.codec=int8")
    cli("evaluate", "--run-dir", run_dir, "--seeds", 1, "--set", "relabel.dir=small", "train.dir=second")
    baseline = json.loads(cli("inspect", run_dir / "evaluate/random/labels", "--json"))["labels"]
    assert (baseline["codec"], baseline["epochs"], baseline["mix"]) == ("int8", 7, "mixup")


def test_a_dry_run_lists_every_training(cli, config, tmp_path):
    printed = cli("evaluate", "--config", config, "--seeds", 2, "--dry-run")
    assert printed.count("train    will run") == 6 and printed.count("recover  will run") == 2
    assert not any(tmp_path.iterdir())


def test_redrawn_seeds_hard_recipes_and_all_the_real_images(run_dir):
    changes = {"train.labels": "hard", "train.dir": run_dir / "hard"}
    found = redistill.evaluate(None, run_dir, changes, seeds=2, redraw=True, full_data=True)
    assert found["hard"]["students"] == found["distilled"]["students"] and found["full"]["views"] == 42
    assert found["hard_label_recovery"] == pytest.approx(found["full"]["mean"] - found["distilled"]["mean"])
    for first, second in (("images", "distilled/seed1/images"), ("evaluate/random/images", "random/seed1/images")):
        one, other = (contents(folder, "*.png") for folder in (run_dir / first, run_dir / "evaluate" / second))
        assert one.keys() == other.keys() and one != other
    assert len(list(run_dir.rglob("teacher"))) == 1
