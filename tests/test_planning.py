"""The check over a command's whole plan: its folders, its split, its settings and its cost."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import CLASSES, TINY, contents, make_images, results, sets, student, write_recipe

import redistill
from redistill.batches.planner import RandomPlanner
from redistill.jobs.order import ORDER, read_products
from redistill.labels.store import LabelStore
from redistill.pipeline import execute
from redistill.planning.planner import Planner
from redistill.recipe.loading import load_recipe
from redistill.sources.split import Split
from redistill.store.report import Report
from redistill.tools.run_folder import recipe_in

QUICK = TINY | {"recover.method": "random", "squeeze.epochs": 1, "relabel.epochs": 2, "data.holdout": 0.25}


@pytest.fixture(scope="module")
def held_out_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("held-out")
    make_images(root / "photos", 8)
    make_images(root / "val", 2, seed=1)
    write_recipe(root / "quick.yaml", QUICK | {"data.train": "photos"})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        redistill.run("quick.yaml", "A")
    return root


@pytest.fixture
def here(held_out_run, tmp_path):
    """The working directory, with `photos`, `val`, `quick.yaml`, and a finished run `A` that held images out."""
    return shutil.copytree(held_out_run, tmp_path, dirs_exist_ok=True)


def new_run(*settings, command="run"):
    return [command, "--config", "quick.yaml", "--run-dir", "B", "--set", *settings]


def in_a(command, *settings):
    return [command, "--run-dir", "A", "--set", *settings]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (new_run("squeeze.dir=out", "train.dir=out"), "folder of its own"),
        (new_run("recover.dir=o", "relabel.dir=o"), "folder of its own"),
        (new_run("squeeze.dir=o", "relabel.dir=B/../o"), "folder of its own"),
        (new_run("train.dir=B/teacher"), "folder of its own"),
        (new_run("recover.dir=o", "train.dir=o/student"), "inside the distilled images"),
        (new_run("recover.dir=B"), "inside the distilled images"),
        (new_run("relabel.dir=photos/ant"), "among the images of data.train"),
        (new_run("train.dir=photos"), "among the images of data.train"),
        ([*new_run("seed=1", "squeeze.dir=A/teacher"), "--overwrite"], "teacher.weights"),
        ([*new_run("recover.ipc=2", "recover.dir=A/images"), "--overwrite"], "belongs to the run"),
        (new_run("relabel.epochs=3", "relabel.dir=A/labels"), "belongs to the run"),
        ([*new_run("train.lr=0.5", "train.dir=A/student"), "--overwrite"], "belongs to the run"),
        (new_run("train.dir=A"), "another run's folder"),
        (new_run("train.dir=A/images/ant"), "another run's"),
        (["run", "--config", "quick.yaml", "--run-dir", "A/labels"], "cannot be a run folder"),
        ([*in_a("run", "teacher.weights=A/student/model.safetensors"), "--overwrite"], "would replace"),
        (["compress", "A/labels", "--out", "A", "--set", "relabel.codec=int8"], "--out"),
        (new_run("data.val=photos/val"), "one inside the other"),
        (in_a("train", "data.holdout=0.5", "train.dir=second"), "data.holdout is 0.5, but A/images was made with 0.25"),
        (in_a("train", "relabel.epochs=50", "train.dir=s2"), "relabel.epochs is 50, but A/labels was made with 2"),
        (in_a("train", "data.image_size=32", "train.dir=s2"), "data.image_size is 32, but A/teacher was made with 16"),
        (in_a("relabel", "teacher.model=conv3"), 'teacher.model is "conv3", but A/teacher was made with "convnet"'),
        (in_a("relabel", "recover.method=rded"), 'recover.method is "rded", but A/images was made with "random"'),
        (in_a("train", "squeeze.lr=1"), "squeeze.lr is 1.0, but A/teacher was made with 0.01"),
        (in_a("train", "squeeze.dir=val", "seed=1", "--overwrite"), "holds no finished teacher, but this run's"),
        (in_a("train", "data.train=val"), "uses A/teacher as it is"),
        (in_a("train", "teacher.weights=A/student/model.safetensors"), "uses A/images as it is"),
        (new_run("recover.method=rded", "recover.tiles=16", "data.image_size=8"), "recover.tiles is 16"),
        ([*new_run("relabel.epochs=1e9"), "--dry-run"], "the limit is 200,000"),
        (["run", "--config", "imagenet1k-sre2l", "--set", "recover.ipc=100000", "--dry-run"], "is 2,000,000"),
    ],
)
def test_a_plan_that_would_lose_or_ignore_something_is_refused_with_nothing_changed(here, refused, command, words):
    if "data.val=photos/val" in command:
        shutil.copytree(here / "val", here / "photos/val")
    before = contents(here)
    assert words in refused(*command)
    assert contents(here) == before


def test_a_folder_outside_any_run_stays_that_of_the_run_that_made_it(here, cli, refused):
    cli(*new_run("squeeze.dir=shared", command="squeeze"))
    Path("link").symlink_to("shared")
    other = [
        "squeeze",
        "--config",
        "quick.yaml",
        "--run-dir",
        "C",
        "--overwrite",
        "--set",
        "seed=1",
        "squeeze.dir=link",
    ]
    assert "belongs to the run" in refused(*other)
    assert "will redo" in cli(*new_run("squeeze.dir=shared", "seed=1", command="squeeze"), "--overwrite")


def test_a_new_run_uses_another_runs_labels_if_it_makes_their_images(here, cli):
    before = contents(here / "A")
    assert "relabel  done" in cli(*new_run("relabel.dir=A/labels"))
    assert contents(here / "B/student") == contents(here / "A/student") and contents(here / "A") == before


def test_a_run_inside_its_own_data_is_not_a_class(here, cli, monkeypatch):
    monkeypatch.chdir(here / "photos")
    command = ["run", "--config", "../quick.yaml", "--set", "data.train=.", "relabel.dir=elsewhere"]
    cli(*command)
    assert cli(*command, "--overwrite").count("done, in") == 4
    assert Report.read(Path("runs/quick/student")).classes == list(CLASSES)


def test_the_users_own_recipe_yaml_and_logs_are_never_changed(here, cli, refused):
    mine = {"recipe.yaml": (here / "A/recipe.yaml").read_text() + "# My note.\n", "metrics/train.jsonl": "mine"}
    (here / "metrics").mkdir()
    for name, text in mine.items():
        (here / name).write_text(text)
    cli("run", "--config", "recipe.yaml", "--set", "train.lr=0.5")
    assert load_recipe(None, "runs/recipe").train.lr == 0.5
    assert "metrics/train.jsonl" in refused("squeeze", "--config", "recipe.yaml", "--run-dir", ".")
    assert {name: (here / name).read_text() for name in mine} == mine
    shutil.copy("recipe.yaml", "A")
    assert "settings are not saved" in cli(*in_a("train", "train.lr=0.5"), "--overwrite")
    assert (here / "A/recipe.yaml").read_text() == mine["recipe.yaml"]


@pytest.mark.parametrize(
    "command",
    [
        in_a("train", "data.val=val"),
        in_a("run", "data.val=val"),
        in_a("train", "data.skip_unreadable=true", "train.lr=0.1", "--overwrite"),
        in_a("train", "seed=1", "--overwrite"),
        in_a("recover", "seed=1", "--overwrite"),
        in_a("squeeze", "squeeze.lr=0.02", "train.lr=0.1", "--overwrite"),
        in_a("run", "recover.ipc=2", "train.dir=second", "--overwrite"),
    ],
)
def test_the_saved_recipe_describes_what_is_on_disk(here, cli, command):
    cli(*command)
    assert "will redo" not in cli("run", "--run-dir", "A")
    cli("run", "--config", "A/recipe.yaml", "--run-dir", "fresh")
    torch.testing.assert_close(student(here / "A"), student(here / "fresh"), rtol=0, atol=0)
    assert Report.read(here / "A/student") == Report.read(here / "fresh/student")


def test_a_second_students_recipe_gives_it_again(here, cli):
    cli(*in_a("train", "train.dir=second", "train.lr=0.1"))
    assert cli("run", "--config", "second/recipe.yaml", "--run-dir", "A").count("done, in") == 4


def held_out(recipe):
    val = Split(recipe.data, recipe.split_seed).val
    return [val.names[at] for at in val.positions.tolist()]


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        (in_a("train", "seed=1", "train.dir=second"), "second"),
        (new_run("teacher.weights=A/teacher/model.safetensors", "seed=1"), "B"),
        (new_run("squeeze.dir=A/teacher", "seed=5", command="recover"), "B"),
    ],
)
@pytest.mark.parametrize("recorded", [True, False])
def test_another_seed_keeps_the_split_that_the_teacher_was_made_with(here, cli, command, folder, recorded):
    if not recorded:  # As in a run of format version 1.
        shutil.rmtree("A/splits")
    assert "also training images" not in cli(*command)
    assert held_out(load_recipe(f"{folder}/recipe.yaml")) == held_out(load_recipe("A/recipe.yaml"))


def overlap_of(folder):
    return Report.read(Path(folder)).val_overlap


def test_validation_images_that_were_trained_on_are_left_out_and_counted(here, cli, refused):
    before = Report.read(here / "A/student")
    assert "all 24 validation images" in refused(*new_run("data.val=photos")) and not (here / "B").exists()
    cli(*in_a("train", "data.val=photos"))
    after = Report.read(here / "A/student")
    assert (before.val_overlap, after.val_overlap) == (0, 18)
    assert (after.val_images, after.per_class) == (6, before.per_class)


def test_copies_count_under_other_names_and_when_the_real_images_are_gone(here, cli):
    kept = set(held_out(load_recipe("A/recipe.yaml")))
    trained_on = [path for path in sorted(here.glob("photos/bee/*")) if f"bee/{path.name}" not in kept]
    for number, path in enumerate(trained_on[:2]):
        shutil.copy(path, here / f"val/bee/holiday {number}.png")
    shutil.rmtree("photos")
    assert "2 of the 8" in cli(*in_a("train", "data.val=val", "data.train=null"))
    assert overlap_of("A/student") == 2 and "2 more were also training" in cli("train", "--run-dir", "A")


def test_a_file_added_since_the_teacher_was_made_cannot_hide_an_overlap(here, cli):
    unseen = set(held_out(load_recipe("A/recipe.yaml"))) | {"ant/+first.png"}
    shutil.copy("val/ant/000.png", "photos/ant/+first.png")
    cli(*new_run("teacher.weights=A/teacher/model.safetensors", "seed=3"))
    assert overlap_of("B/student") == len(set(held_out(load_recipe("B/recipe.yaml"))) - unseen) > 0


@pytest.mark.parametrize("labels", ["hard", "stored"])
def test_training_on_the_real_folder_leaves_out_the_held_out_images(here, cli, labels):
    cli(*new_run("recover.dir=photos", f"train.labels={labels}"))
    report = Report.read(here / "B/student")
    assert (report.views, report.val_images, report.val_overlap) == (2 * 18, 6, 0)
    assert "will " not in cli("run", "--run-dir", "B")
    if labels == "stored":
        assert sorted(LabelStore(here / "B/labels").layout.skipped) == sorted(held_out(load_recipe("B/recipe.yaml")))


@pytest.mark.parametrize("labels", ["hard", "stored", "online"])
def test_chosen_classes_apply_to_the_users_own_images(here, cli, labels):
    cli(*new_run("recover.dir=val", "recover.classes=[0,2]", f"train.labels={labels}"))
    report = Report.read(here / "B/student")
    assert (report.classes, report.views) == (["ant", "cat"], 2 * 4)


@pytest.mark.parametrize("command", ["run", "recover"])
def test_a_smaller_ipc_never_passes_for_done(here, cli, refused, command):
    cli(*new_run("recover.ipc=4", "recover.ipc_start=0"))
    smaller = [command, "--run-dir", "B", "--set", "recover.ipc=1"]
    assert "recover.ipc was 4, and is now 1" in refused(*smaller)
    cli(*smaller, "--overwrite")
    assert len(contents(here / "B/images", "*.png")) == 3


def test_cda_crops_or_is_refused(here, refused):
    assert "no range of crops" in refused(*new_run("recover.method=cda", "recover.crop_scale=null"))
    assert load_recipe("quickstart", None, {"recover.method": "cda"}).recover.crop_scale == (0.08, 1)


def test_lossy_labels_are_tuned_at_the_students_temperature(here, cli):
    cli(*new_run("relabel.codec=topk", "relabel.topk=2", "train.temperature=3"))
    assert LabelStore(here / "B/labels").codec.temperature == 3
    for name in ("images", "labels"):
        shutil.copytree(here / "B" / name, here / "published" / name)
    printed = cli("train", "--config", "custom", "--run-dir", "published", "--set", "data.val=val")
    assert "record a temperature of 3, but train.temperature is 4" in printed
    assert "relabel  done" in cli(*in_a("run", "train.temperature=2", "train.dir=second"))


@pytest.mark.parametrize(
    ("config", "changes", "r_bn"),
    [
        ("imagenet1k-sre2l", {}, 0.01),
        ("imagenet1k-sre2l", {"teacher.model": "timm/resnet18.tv_in1k", "teacher.weights": "pretrained"}, 0.01),
        ("imagenette", {"teacher.model": "timm/resnet18.a1_in1k"}, "auto"),
        ("imagenette", {"teacher.model": "timm/resnet18.a1_in1k", "recover.r_bn": 2}, 2),
        ("tiny-imagenet", {"teacher.model": "conv3"}, "auto"),
        ("custom-finetune", {}, "auto"),
        ("upstream", {"teacher.model": "resnet50"}, 0.05),
    ],
)
def test_a_shipped_r_bn_holds_only_with_its_teacher(config, changes, r_bn):
    assert load_recipe(config, None, changes).recover.r_bn == r_bn


def test_other_real_images_bring_no_advice_that_loses_the_old_ones(here, refused):
    make_images(here / "more", 8, classes=("dog", "eel"))
    message = refused(*in_a("run", "data.train=more"))
    assert "redistill add" in message and "pass --overwrite" not in message


def test_each_job_is_planned_once(here, monkeypatch):
    planned = []
    for name, stage in ORDER.items():
        counting = replace(stage, plan=lambda *given, stage=stage: planned.append(stage.name) or stage.plan(*given))
        monkeypatch.setitem(ORDER, name, counting)
    redistill.run("quick.yaml", "B")
    assert planned == ["squeeze", "recover", "relabel", "train"]


def test_a_setting_of_a_later_finished_stage_is_not_lost_in_silence(here, cli):
    before = results(here / "A")
    assert "train.lr has no effect on this command" in cli(*in_a("squeeze", "train.lr=0.5"))
    assert results(here / "A") == before


def test_a_dry_run_downloads_nothing_and_counts_passes_over_real_images(here, cli, monkeypatch):
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *_, **__: pytest.fail("it downloads"))
    make_images(here / "wordnet", 4, classes=("n01440764", "n02102040"))
    changes = {"data.train": "wordnet", "data.holdout": 0, "relabel.epochs": 1, "recover.ipc": 1}
    printed = cli("recover", "--config", "imagenet1k-rded", "--dry-run", *sets(changes))
    assert "from 40 passes over real images" in printed and "0.1 TFLOP" in printed
    assert "will run" in cli(
        "squeeze", *new_run("teacher.model=resnet18", "squeeze.init=pretrained")[1:], "data.image_size=32", "--dry-run"
    )


def test_an_ensemble_member_of_other_classes_is_refused(here, refused):
    make_images(here / "others", 4, classes=("ant", "cat", "dog"))
    normalisation = {"data.mean": [0.5], "data.std": [0.25], "data.channels": 3}
    redistill.run("quick.yaml", "C", {"data.train": "others", **normalisation})
    member = "teacher.ensemble=[{model: convnet, weights: C/teacher/model.safetensors}]"
    assert "other classes" in refused(*new_run(member), *sets(normalisation))


def test_a_report_shows_the_classes_that_a_mean_hides(here, cli):
    @redistill.register_model("always-first")
    def always_first(num_classes):
        layers = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, num_classes))
        layers[2].bias.data[0] = 100
        return layers

    make_images(here / "val", 12, classes=("ant",), seed=2)
    printed = cli(*in_a("train", "data.val=val", "train.model=always-first", "train.dir=second"))
    report = json.loads((here / "second/report.json").read_text())
    assert (report["top1"], report["per_class"]) == (75, {"ant": 100, "bee": 0, "cat": 0})
    assert report["balanced_top1"] == pytest.approx(100 / 3, abs=1e-3)
    assert "never predicts 2 of 3 classes: bee, cat" in printed and "balanced accuracy: 33.33 %" in printed


def test_balanced_sampling_shows_a_rare_class_as_often_as_a_common_one(here, monkeypatch):
    make_images(here / "photos", 60, classes=("ant",))
    shown, plan = [], RandomPlanner.plan

    def watched(planner, *arguments):
        drawn = plan(planner, *arguments)
        shown.extend(drawn.indices.tolist())
        return drawn

    monkeypatch.setattr(RandomPlanner, "plan", watched)
    execute(load_recipe("quick.yaml", "B"), ["squeeze"])
    assert torch.bucketize(torch.tensor(shown), torch.tensor([45, 51]), right=True).bincount().tolist() == [19] * 3
    assert len(set(shown)) == 19 + 6 + 6


@pytest.mark.parametrize(("teacher", "share"), [("convnet", (0.25 + 1) / 2), ("conv3", 1)])
def test_a_small_round_costs_less_if_the_teacher_takes_small_views(here, teacher, share):
    def flops(rounds):
        changes = {"teacher.model": teacher, "data.image_size": 32, "recover.method": "sre2l", "recover.rounds": rounds}
        recipe = load_recipe("quick.yaml", "B", changes | {"recover.iterations": 4})
        return Planner(overwrite=False).plan(recipe, names=["squeeze", "recover"]).jobs[-1][1].work.flops

    assert flops([0.5, 1]) == pytest.approx(share * flops([1]))


def test_equal_stages_are_one_task_in_whichever_folder(here):
    planner, pool = Planner(overwrite=False), Path("pool")
    changes = [{}, {"train.lr": 0.5, "recover.dir": "elsewhere"}, {"recover.ipc": 2}]
    plans = [planner.plan(load_recipe("quick.yaml", f"run{at}", own), pool=pool) for at, own in enumerate(changes)]
    tasks = Counter(task.stage.name for task in {task for plan in plans for task, _ in plan.jobs})
    assert tasks == {"squeeze": 1, "recover": 2, "relabel": 2, "train": 3} and not pool.exists()
    assert plans[1].products.images.identity == read_products(load_recipe(None, "A"), "train").images.identity


def test_recipes_that_share_a_teacher_keep_their_own_ensembles(here):
    planner, member = Planner(overwrite=False), {"model": "convnet", "weights": "A/student/model.safetensors"}
    recipes = [load_recipe(None, "A", {"teacher.ensemble": members}) for members in ([], [member])]
    plans = [planner.plan(recipe, pool=Path("pool")) for recipe in recipes]
    assert [[task.stage.name for task, _ in plan.jobs] for plan in plans] == [[], ["recover", "relabel", "train"]]


@redistill.register_loss("may-learn", teacher=False)
class MayLearn(torch.nn.Module):
    def __init__(self, group, soft: bool = False):
        super().__init__()
        self.labels = torch.nn.Parameter(torch.eye(group.class_count)[group.targets]) if soft else None

    def forward(self, views):
        return views.square().mean() + (0 if self.labels is None else self.labels.square().mean())


OWN = {"recover.optimise": True, "recover.start": "noise", "recover.loss": "may-learn", "train.labels": "own"}


def test_own_labels_are_those_that_a_plug_in_turns_out_to_learn(here, cli):
    command = [*new_run(*sets(OWN)[1:]), "--overwrite", "--set"]
    for soft, labels in [(True, "image"), (False, "hard")]:
        cli(*command, f"recover.options.soft={soft}")
        assert Report.read(here / "B/student").labels == recipe_in(here / "B").train.labels == labels
        assert "will " not in cli(*command, f"recover.options.soft={soft}") + cli("run", "--run-dir", "B")
    assert not (here / "B/teacher").exists()

    rows = redistill.compare("quick.yaml", {"recover.options.soft": [True, False]}, 1, out="t", overrides=OWN)["rows"]
    assert [Report.read(Path(row["students"][0])).labels for row in rows] == ["image", "hard"]
    assert [row["bytes"]["labels"] > 0 for row in rows] == [True, False]


def test_own_labels_of_a_plain_image_folder_are_hard_whatever_the_method_would_learn(here, cli):
    changes = {"recover.dir": "val", "data.train": "photos", "train.model": "convnet", "relabel.epochs": 1}
    cli("run", "--config", "cifar10-dsa", "--run-dir", "B", *sets(changes))
    assert Report.read(here / "B/student").labels == "hard" and not (here / "B/teacher").exists()
