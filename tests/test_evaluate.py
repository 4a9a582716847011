import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import CLASSES, contents, make_images, pixels_of, plain_teacher, sets, student, torchrun, wait

import redistill
from redistill.comparison import evaluation, plots
from redistill.tools.run_folder import recipe_in


def folder_of(scores, stage, seed=0):
    return recipe_in(Path(scores["students"][seed]).parent).folder(stage)


def test_it_compares_reuses_finished_work_and_shares_trainings_among_ranks(cli, refused, run_dir, data, tmp_path):
    val = shutil.copytree(data / "val", tmp_path / "val")
    for number in range(4):  # So that no score is 100 %, and none is another's by luck.
        (val / f"ant/00{number}.png").rename(val / f"bee/ant{number}.png")
    cli("train", "--run-dir", run_dir, "--set", f"data.val={val}")
    other = shutil.copytree(run_dir, tmp_path / "other")
    flags = ["--seeds", 2, "--students", "convnet,conv3", "--labels", "hard,view", "--json"]
    printed = cli("evaluate", "--run-dir", run_dir, *flags, "one.json")
    found = json.loads((tmp_path / "one.json").read_text())
    assert printed.count("train    will run") == 23
    assert {found[name]["views"] for name in ("distilled", "random", "hard")} == {36}
    assert found["distilled"]["students"][0] == str(run_dir / "student")
    assert found["bytes"]["images"] == sum(map(len, contents(run_dir / "images").values()))

    files = sorted(val.rglob("*.png"))
    truth = torch.tensor([CLASSES.index(file.parent.name) for file in files])
    images = pixels_of(files, redistill.run(None, run_dir))

    def top1(model):
        return pytest.approx(100 * float((model(images).argmax(1) == truth).float().mean()), abs=0.01)

    assert found["teacher_top1"] == top1(plain_teacher(run_dir)) and found["teacher_top1"] < 80
    means = []
    for model, own in found["students"].items():
        for kind, words in [("hard", "hard"), ("view", "one a view")]:
            for name, images_words in [("distilled", "this set"), ("random", "random real"), ("coreset", "coreset")]:
                scores = own["regimes"][kind][name]
                assert scores["top1"] == [top1(redistill.load_student(folder)) for folder in scores["students"]]
                means.append(sum(scores["top1"]) / 2)
                assert f"| {model} | {words} | {images_words} | {means[-1]:.1f} ± " in printed
        assert own["improvement_over_random"] == pytest.approx(means[-3] - means[-2])
        assert own["hard"] == own["regimes"]["hard"]["distilled"] and own["random"] == own["regimes"]["view"]["random"]
    bars = plots.bars(evaluation.as_rows(found)).axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx(means) and len(set(means)) > 1
    assert Image.open(run_dir / "evaluate/results.png").format == "PNG"

    random = found["students"]["conv3"]["random"]
    first, second = (student(Path(folder), "")["0.weight"] for folder in random["students"])
    assert not first.equal(second)
    one, other_seed = (contents(folder_of(random, "recover", seed), "*.png") for seed in (0, 1))
    assert one.keys() == other_seed.keys() and one != other_seed
    for name in ("distilled", "coreset"):
        assert folder_of(found[name], "relabel", 0) == folder_of(found[name], "relabel", 1)
    assert "will " not in cli("evaluate", "--run-dir", run_dir, *flags, "one.json")
    assert "did not write" in refused("evaluate", "--run-dir", run_dir, *flags, run_dir / "student/report.json")

    wait(torchrun(2, "-m", "redistill", "evaluate", "--run-dir", other, *flags, "two.json"))
    assert contents(other, "model.safetensors") == contents(run_dir, "model.safetensors")


def test_the_users_own_images_get_a_baseline_of_their_size(config, finished, tmp_path):
    changes = {"recover.dir": make_images(tmp_path / "mine", 2), "squeeze.dir": finished / "teacher"}
    found = redistill.evaluate(config, "run", changes, seeds=1, labels=["view"])
    assert len(contents(folder_of(found["random"], "recover"), "*.png")) == 6


def test_it_needs_real_images(refused, run_dir):
    assert "random baseline needs real images" in refused("evaluate", "--run-dir", run_dir, "--set", "data.train=null")


def test_the_real_folder_as_the_images_gets_a_real_score_and_one_seed_no_spread(cli, config, data, tmp_path):
    changes = {"recover.dir": data / "train", "data.val": None, "relabel.epochs": 3, "train.lr": 0.01}
    printed = cli("evaluate", "--config", config, "--run-dir", "run", "--seeds", 1, "--labels", "view", *sets(changes))
    found = json.loads((tmp_path / "run/evaluate/results.json").read_text())
    report = json.loads((tmp_path / "run/student/report.json").read_text())
    assert found["distilled"]["top1"] == [report["top1"]] and (report["val_images"], report["val_overlap"]) == (3, 0)
    assert found["distilled"]["views"] == found["random"]["views"] == 3 * 39
    assert found["distilled"]["std"] is None and not re.search(r"\d ±", printed)


def test_the_baseline_gets_the_codec_and_views_of_a_converted_store(cli, run_dir, tmp_path):
    cli("relabel", "--run-dir", run_dir, *sets({"relabel.dir": "long", "relabel.epochs": 7, "relabel.mix": "mixup"}))
    cli("compress", "long", "--out", "small", "--set", "relabel.codec=int8")
    cli(
        "evaluate",
        "--run-dir",
        run_dir,
        "--seeds",
        1,
        "--labels",
        "view",
        "--set",
        "relabel.dir=small",
        "train.dir=second",
    )
    found = json.loads((run_dir / "evaluate/results.json").read_text())
    baseline = json.loads(cli("inspect", folder_of(found["random"], "relabel"), "--json"))["labels"]
    assert (baseline["codec"], baseline["epochs"], baseline["mix"]) == ("int8", 7, "mixup")


def test_a_dry_run_lists_every_training(cli, config, tmp_path):
    printed = cli("evaluate", "--config", config, "--seeds", 2, "--dry-run")
    assert printed.count("train    will run") == 18 and printed.count("recover  will run") == 4
    assert not any(tmp_path.iterdir())


def test_redrawn_seeds_hard_recipes_and_all_the_real_images(run_dir):
    changes = {"train.labels": "hard", "train.dir": run_dir / "hard"}
    found = redistill.evaluate(
        None, run_dir, changes, seeds=2, labels=["hard"], redraw=True, full_data=True, full_epochs=2
    )
    assert found["hard"]["students"] == found["distilled"]["students"] and found["full"]["views"] == 42
    assert found["converged"]["views"] == 2 * 42
    assert [row["settings"]["images"] for row in evaluation.as_rows(found)[-2:]] == [
        "all real, equal views",
        "all real, 2 epochs",
    ]
    assert found["hard_label_recovery"] == pytest.approx(found["converged"]["mean"] - found["distilled"]["mean"])
    for name in ("distilled", "random"):
        one, other = (contents(folder_of(found[name], "recover", seed), "*.png") for seed in (0, 1))
        assert one.keys() == other.keys() and one != other
    assert len(list(run_dir.rglob("teacher"))) == 1


def test_each_kind_of_label_has_its_bytes_and_the_baselines_have_the_sets_tiles(refused, config, finished, tmp_path):
    changes = {"squeeze.dir": finished / "teacher", "recover.mosaic": 2, "train.labels": "hard"}
    regimes = redistill.evaluate(config, "run", changes, seeds=1)["regimes"]
    assert list(regimes) == ["hard", "image", "view"]
    for name in ("distilled", "random", "coreset"):
        hard, image, view = (regime[name] for regime in regimes.values())
        assert hard["bytes"]["labels"] == 0 and 9 * 4 * 3 * 4 < image["bytes"]["labels"] < view["bytes"]["labels"]
        assert folder_of(hard, "recover") == folder_of(image, "recover") == folder_of(view, "recover")
        assert len(redistill.dataset(Path(hard["students"][0]).parent)) == 9 * 4
        assert [redistill.load_student(one["students"][0]).image_size for one in (hard, image, view)] == [16] * 3
    assert "not soft" in refused("evaluate", "--run-dir", "run", "--labels", "soft")


def test_with_no_teacher_it_gives_the_hard_column_and_trains_none(cli, refused, config, tmp_path):
    flags = ["--config", config, "--run-dir", "run", "--seeds", 1]
    flags += sets({"recover.dir": make_images(tmp_path / "mine", 2, seed=5), "train.labels": "hard"})
    assert "there is no teacher" in cli("evaluate", *flags)
    found = json.loads((tmp_path / "run/evaluate/results.json").read_text())
    assert {kind: list(regime) for kind, regime in found["regimes"].items()} == {
        "hard": ["distilled", "random", "coreset"]
    }
    students = [redistill.load_student(scores["students"][0]) for scores in found["regimes"]["hard"].values()]
    assert all(one.mean.equal(students[0].mean) for one in students) and not list(tmp_path.rglob("teacher"))
    assert "need a teacher" in refused("evaluate", *flags, "--labels", "view")


@pytest.mark.parametrize("command", [["evaluate"], ["compare", "--out", "table"]])
def test_a_misspelt_run_is_refused(refused, tmp_path, command):
    assert "no such run" in refused(*command, "--run-dir", "runs/qiuckstart") and not any(tmp_path.iterdir())


def test_a_command_that_says_which_images_to_make_begins_a_run(cli):
    keys = ["recover.method=best", "recover.iterations=300", "train.labels=hard", "relabel.epochs=100"]
    assert "with best" in cli("evaluate", "--run-dir", "runs/best", "--labels", "hard", "--dry-run", "--set", *keys)


def test_results_that_a_person_wrote_or_edited_are_kept(cli, refused, run_dir):
    command, file = (
        ["evaluate", "--run-dir", run_dir, "--seeds", 1, "--labels", "hard"],
        run_dir / "evaluate/results.json",
    )
    file.parent.mkdir()
    file.write_text('{"mine": 1}')
    assert "results.json" in refused(*command) and contents(file.parent) == {"results.json": b'{"mine": 1}'}
    file.unlink()
    cli(*command)
    for record in file.parent.glob(".*.redistill"):  # As in a run from before there were such records.
        record.unlink()
    cli(*command)
    file.write_text(edited := file.read_text().replace('"views": 36', '"views": 37'))
    assert "edited" in refused(*command) and file.read_text() == edited


def test_a_score_names_the_classes_that_it_covers(cli, run_dir, data, tmp_path):
    shutil.copytree(data / "val/bee", tmp_path / "val/bee")
    printed = [cli("train", "--run-dir", run_dir, "--set", "data.val=val"), cli("inspect", run_dir / "student")]
    printed.append(cli("compare", run_dir, "--out", "table"))
    printed.append(cli("evaluate", "--run-dir", run_dir, "--seeds", 1, "--labels", "view"))
    assert all("of only 1 of the 3 classes: bee" in text for text in printed)
    assert "(1 of 3 classes)" in (tmp_path / "table/results.tex").read_text()
