import csv
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from command_sequences import RECIPE
from PIL import Image
from support import contents, make_images, start, torchrun, wait, write_recipe
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import redistill
from redistill.cli.main import main
from redistill.cli.settings import load_plugins
from redistill.comparison import tables
from redistill.comparison.figures import difference
from redistill.recipe.schema import Recipe
from redistill.tools.run_folder import recipe_in

GRID = ["--vary", "recover.method=random,herding", "train.lr=0.1,0.2", "--seeds", 2]


@pytest.fixture
def compare(tmp_path):
    make_images(tmp_path / "photos", 6, size=(6, 6))
    write_recipe(tmp_path / "tiny.yaml", RECIPE | {"relabel.epochs": 3, "recover.ipc": 2})
    return ["compare", "--config", "tiny.yaml"]


def share_of(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


def without_times(folder):
    return [{key: row[key] for key in ("settings", "top1", "views", "bytes")} for row in share_of(folder)]


def test_a_grid_shares_its_stages_and_trains_nothing_the_second_time(cli, compare, tmp_path):
    listed = cli(*compare, *GRID, "--out", "table", "--dry-run")
    assert "17 stages will run" in listed and "in about" in listed and not (tmp_path / "table").exists()
    assert "[17/17] train for recover.method=herding, train.lr=0.2, seed 2 of 2" in cli(
        *compare, *GRID, "--out", "table"
    )
    made = [folder.name.split("-")[0] for folder in (tmp_path / "table/runs").iterdir()]
    assert [made.count(stage) for stage in ("squeeze", "recover", "relabel", "train")] == [1, 4, 4, 8]

    rows = share_of(tmp_path / "table")
    assert [tuple(row["settings"].values()) for row in rows] == [
        (m, lr) for m in ("random", "herding") for lr in (0.1, 0.2)
    ]
    assert (
        rows[3]["baselines"]["random"]["students"] == rows[1]["students"] and "improvement_over_random" not in rows[1]
    )
    assert rows[3]["improvement_over_random"]["mean"] == pytest.approx(rows[3]["mean"] - rows[1]["mean"])
    alone = {"recover.method": "herding", "train.lr": 0.2, "recover.seed": 1, "relabel.seed": 1, "train.seed": 1}
    assert redistill.run("tiny.yaml", "alone", alone).top1 == rows[3]["top1"][1]
    assert contents(tmp_path / rows[3]["students"][1], "model*") == contents(tmp_path / "alone/student", "model*")
    stored = sum(len(data) for name in ("images", "labels") for data in contents(tmp_path / "alone" / name).values())
    assert rows[3]["bytes"]["total"] == pytest.approx(stored, rel=0.02) and rows[3]["views"] == 18
    assert len({str(contents(folder, "*.png")) for folder in tmp_path.glob("table/runs/recover-*/images")}) >= 3

    before = contents(tmp_path / "table/runs")
    assert "will " not in cli(*compare, *GRID, "--out", "table") and contents(tmp_path / "table/runs") == before
    assert Image.open(tmp_path / "table/results.png").width > 300

    runs = EventMultiplexer().AddRunsFromDirectory("table/tensorboard")
    assert len(runs.Runs()) == 17 and {"squeeze/all", "recover/recover.method=herding, seed 2"} < set(runs.Runs())
    events = Path(runs.RunPaths()["train/recover.method=herding, train.lr=0.2, seed 2"]).resolve()
    assert events == (tmp_path / rows[3]["students"][1]).parent / "tensorboard/train"

    with (tmp_path / "table/results.csv").open() as file:
        own, shared = zip(
            *((float(r["seconds"]), float(r["shared_seconds"])) for r in csv.DictReader(file)), strict=True
        )
    assert own == pytest.approx([row["stage_seconds"]["train"] for row in rows], abs=1e-3)
    of_sets = [row["stage_seconds"]["recover"] + row["stage_seconds"]["relabel"] for row in rows]
    assert shared == pytest.approx([of_sets[0], 0, of_sets[2], 0], abs=1e-3) and min(of_sets) > 0


def test_a_table_from_a_release_with_other_keys_and_defaults_is_not_trained_again(cli, compare, tmp_path, monkeypatch):
    command, settings = [*compare, "--seeds", 1, "--out", "table"], Recipe.settings

    def without_newer_keys(*given, **named):
        return {key: value for key, value in settings(*given, **named).items() if not key.endswith(".decay_norms")}

    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "settings", without_newer_keys)
        cli(*command, "--set", "train.lr=0.25")
    for marker in tmp_path.glob("table/runs/*/.redistill-run"):
        marker.write_text(json.dumps(json.loads(marker.read_text()) | {"train.lr": 0.25}))
    assert "[1/1] train for data.val_crop=0.5" in cli(*command, "--vary", "data.val_crop=auto,0.5")
    cli(*command, "--set", "seed=1")  # Nothing of the old table serves this one.
    assert recipe_in(Path(share_of(tmp_path / "table")[0]["students"][0]).parent).train.lr == Recipe().train.lr


def test_killed_and_restarted_on_two_ranks_it_gives_the_same_table(cli, compare, tmp_path):
    command = [*compare, "--vary", "train.lr=0.1,0.2", "--seeds", 2, "--plugin", "command_sequences", "--out"]
    cli(*command, "one")
    wait(start("-m", "redistill", *command, "two", "--plugin", "faults", FAULT="train:2:SIGKILL"), -signal.SIGKILL)
    wait(torchrun(2, "-m", "redistill", *command, "two"))
    assert without_times(tmp_path / "two") == without_times(tmp_path / "one")
    assert contents(tmp_path / "two", "model*") == contents(tmp_path / "one", "model*")


def test_a_cell_that_fails_is_reported_and_the_rest_go_on(compare, tmp_path, capsys):
    @redistill.register_student_loss("fails")
    def fails(outputs, batch):
        raise KeyError("the plug-in's mistake")

    grid = ["--vary", "train.loss=fails,kl", "train.model=speck,resnet19", "--seeds", "1"]
    assert main([*compare, *grid, "--out", "table"]) == 2 and "3 of 4 cells failed" in capsys.readouterr().err
    rows = share_of(tmp_path / "table")
    assert [len(row["top1"]) for row in rows] == [0, 0, 1, 0] and rows[2]["std"] is None
    assert "the plug-in's mistake" in rows[0]["error"] and "resnet19" in rows[3]["error"]


def test_lists_folders_of_images_and_all_the_real_data(compare, tmp_path):
    make_images(tmp_path / "theirs", 1, size=(6, 6), seed=3)
    found = redistill.compare("tiny.yaml", {"recover.dir": [None, "theirs"]}, 1, out="table", full_data=True)
    assert [(row["views"], row["baselines"]["random"]["views"]) for row in found["rows"]] == [(18, 18), (9, 9)]
    full, converged, hard = (found["rows"][0]["baselines"][name] for name in ("full", "converged", "hard"))
    assert found["rows"][0]["hard_label_recovery"] == {"mean": converged["mean"] - hard["mean"], "interval": None}
    assert (full["views"], full["val_overlap"]) == (24, 0) and (converged["views"], converged["labels"]) == (
        360,
        "hard",
    )
    assert found["rows"][1]["baselines"]["converged"] == converged and list(found) == ["rows"]
    assert "| all real, equal views | all real, 30 epochs |" in (tmp_path / "table/results.md").read_text("utf-8")


def test_one_command_ranks_settings_and_finds_how_few_images_will_do(cli, compare, tmp_path):
    flags = ["--vary", "train.lr=1e-9,0.3", "recover.ipc=2,1", "--set", "train.labels=hard", "--seeds", 1]
    flags += ["--full-data", "--full-epochs", 5, "--target", 0.9, "--columns", "recover.ipc", "--out", "table"]
    printed = cli(*compare, *flags)
    found = json.loads((tmp_path / "table/results.json").read_text())
    untrained, _, trained, _ = (row["baselines"]["converged"] for row in found["rows"])
    assert untrained["mean"] < trained["mean"] and trained["views"] == 5 * 12
    assert list(found["agreement"]) == ["distilled", "random", "full"]
    of_two = found["agreement"]["distilled"]["sets"][0]
    assert (of_two["settings"], of_two["spearman"], of_two["regret"]) == ({"recover.ipc": 2}, pytest.approx(1), 0)
    assert [curve["settings"] for curve in found["target"]["curves"]] == [{"train.lr": 1e-9}, {"train.lr": 0.3}]
    assert (
        "| the distilled set, recover.ipc=2 | 1.00 | 0.0 |" in printed and "smallest tried that keeps 90 %" in printed
    )
    assert f"| 0.3 | **{found['rows'][2]['mean']:.1f}** |" in printed


def test_a_data_set_that_is_no_folder_has_a_full_data_baseline_too(compare, tmp_path):
    shutil.make_archive("photos", "zip", "photos")
    changes = {"data.train": "photos.zip"}
    found = redistill.compare("tiny.yaml", seeds=1, out="table", overrides=changes, full_data=True, full_epochs=2)
    assert found["rows"][0]["baselines"]["full"]["views"] == 24


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "recover.ipcs=1,2"], "is recover.ipc"),
        (["--vary", "recover.method=random,rdde"], "is rded"),
        (["--vary", "relabel.crop_scale=[0.5,1],[1,0.5]"], "smaller number"),
        (["--vary", "train.lr"], "KEY=A,B"),
        (["--vary", "train.lr=1,2", "--set", "train.lr=3"], "both set and varied"),
        (["--set", "data.holdout=0"], "Set data.val"),
        (["--vary", "train.lr=1,2", "--target", 0.9], "--vary recover.ipc="),
        (["--vary", "recover.ipc=1,2", "--target", 90], "up to 1"),
        (["--vary", "train.lr=1,2", "--columns", "recover.ipc"], "Choose one of train.lr"),
        (["--full-epochs", 5], "with --full-data"),
    ],
)
def test_a_mistake_in_the_grid_is_refused_before_any_work(refused, compare, tmp_path, flags, words):
    assert words in refused(*compare, *flags, "--out", "table") and not (tmp_path / "table").exists()


def test_the_users_own_results_are_not_written_over(refused, compare, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert "results.csv" in refused(*compare, "--out", ".") and (tmp_path / "results.csv").read_text() == "mine"


def test_an_edited_table_is_not_written_over(refused, compare, odd_table):
    (odd_table / "results.tex").write_text("edited for the paper")
    assert "results.tex" in refused(*compare, "--out", odd_table)


@pytest.mark.parametrize(
    ("changes", "size", "tiles", "share"),
    [
        ({"recover.method": "herding", "recover.mosaic": 2, "recover.image_size": 12}, 12, 2, 1),
        ({"recover.method": "rded", "recover.tiles": 2, "recover.image_size": 8}, 8, 2, 0),
        ({"recover.dir": "theirs", "relabel.within_tiles": 3}, 18, 3, 1),
    ],
    ids=["mosaic", "patches", "own mosaics"],
)
def test_the_random_baseline_has_the_methods_tiles_size_and_format(compare, tmp_path, changes, size, tiles, share):
    for label, folder in enumerate(sorted((tmp_path / "photos").iterdir())):  # Each photo is one flat colour.
        for number, file in enumerate(sorted(folder.iterdir()) + [folder / f"more{n}.png" for n in range(12)]):
            Image.new("RGB", (6, 6), (10 * number, 100 * label, 0)).save(file)
    make_images(tmp_path / "theirs", 1, size=(18, 18), seed=3)
    (row,) = redistill.compare("tiny.yaml", seeds=1, out="table", overrides=changes | {"recover.ipc": 1})["rows"]
    student = Path(row["baselines"]["random"]["students"][0])
    recipe = recipe_in(student.parent)
    image = Image.open(min(recipe.folder("recover").rglob("*.png")))
    assert image.size == (size, size) and len(image.getcolors()) == tiles**2
    assert recipe.relabel.within_tiles_share == share and row["baselines"]["random"]["views"] == row["views"]


def test_finished_runs_on_other_data_or_code_are_not_averaged(compare, tmp_path):
    def run(name, seed, **changes):
        redistill.run("tiny.yaml", name, {"seed": seed, "train.loss": "mine", **changes})

    redistill.register_student_loss("mine")(lambda outputs, batch: (outputs - batch.logits).square().mean(1))
    run("a", 0)
    run("b", 1)
    make_images(tmp_path / "photos", 6, size=(6, 6), seed=5)
    run("other data", 2)
    (tmp_path / "edited.py").write_text(
        "import redistill\nredistill.register_student_loss('mine')(lambda outputs, batch: outputs.square().mean(1))"
    )
    load_plugins(["edited.py"])
    run("other code", 3)
    rows = redistill.compare(runs=["a", "b", "other data", "other code"], out="table")["rows"]
    assert [len(row["top1"]) for row in rows] == [2, 1, 1]
    assert len({json.dumps(row["settings"]) for row in rows}) == 3


def test_finished_runs_are_tabulated_by_the_keys_in_which_they_differ(cli, refused, compare, tmp_path):
    runs = {"a": {}, "b": {"seed": 1}, "c": {"recover.method": "k-center"}, "d": {"recover.ipc": 1}}
    scores = {name: redistill.run("tiny.yaml", name, changes).top1 for name, changes in runs.items()}
    cli("compare", *runs, "a", "--out", "table")
    rows = share_of(tmp_path / "table")
    assert [(row["settings"], row["top1"]) for row in rows] == [
        ({"recover.method": "random", "recover.ipc": 2}, [scores["a"], scores["b"]]),
        ({"recover.method": "k-center", "recover.ipc": 2}, [scores["c"]]),
        ({"recover.method": "random", "recover.ipc": 1}, [scores["d"]]),
    ]
    assert rows[1]["improvement_over_random"]["mean"] == pytest.approx(scores["c"] - rows[0]["mean"])
    cli("recover", "--run-dir", "d", "--set", "recover.ipc=3")
    assert "out of date" in refused("compare", "a", "d", "--out", "table")


def test_intervals_match_a_textbooks():
    """Student's own data on two soporifics. R's t.test gives these intervals; Welch's has 17.8 degrees of freedom."""
    one = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    other = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    assert difference(one, other, paired=True)["interval"] == pytest.approx([0.7001, 2.4599], abs=1e-3)
    assert difference(one, other, paired=False)["interval"] == pytest.approx([-0.2055, 3.3655], abs=0.01)


NAMES = ["=1+1", "a|b *c* <i>", r"\input{x} $5 & 10% #1 a_b ~^", "[é] 猫"]


@pytest.fixture
def odd_table(tmp_path):
    row = {"top1": [50, 52], "mean": 51, "std": 1.4, "views": 9, "scored_on_overlap": False, "bytes": {"total": 10}}
    row |= {"scored_classes": None, "baselines": {}, "improvement_over_random": difference([1, 2], [3, 5], True)}
    tables.write_all({"rows": [row | {"settings": {"recover.dir": name}} for name in NAMES]}, tmp_path)
    return tmp_path


def test_names_stay_text(odd_table):
    with (odd_table / "results.csv").open(encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    assert [record["recover.dir"] for record in records] == ["'=1+1", *NAMES[1:]]
    assert records[0]["improvement_over_random"] == "-2.5"
    assert r"| a\|b \*c\* \<i\> | 51.0 ± 1.4 |" in (odd_table / "results.md").read_text("utf-8")
    assert r"\textbackslash{}input\{x\} \$5 \& 10\% \#1 a\_b" in (odd_table / "results.tex").read_text("utf-8")


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
@pytest.mark.parametrize("file", ["results", "paper"])
def test_the_latex_compiles_alone_and_inside_a_paper(odd_table, file):
    (odd_table / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{results}After.\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", file], check=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert (odd_table / f"{file}.pdf").stat().st_size > 1000
