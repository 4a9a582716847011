"""What a release stored opens in every later one."""

import json
import shutil

import faults  # noqa: F401 (registers the samples' model)
import pytest
import torch
import yaml
from pydantic import create_model
from safetensors.torch import load_file
from support import PLAIN, ROOT, make_images, pixels_of, replayed, student

from redistill.recipe import loading
from redistill.recipe.schema import DEFAULTS, Recipe
from redistill.recipe.stored import FORMAT_1_DEFAULTS, UNLISTED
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


@pytest.mark.parametrize("flags", [[], ["--config", "made-with.yaml"]])
def test_a_stored_run_of_best_is_done_and_a_stopped_one_resumes(cli, tmp_path, flags):
    shutil.copytree(ROOT / "tests/samples/best-v2", tmp_path, dirs_exist_ok=True)
    assert cli("run", "--run-dir", "run", *flags).count("done, in") == 3
    assert loading.load_recipe(None, "stopped", {"recover.method": "best"}).recover.algorithm == "default"
    assert "will go on" in cli("run", "--run-dir", "stopped", *flags)
    resumed, whole = (pixels_of(sorted(tmp_path.glob(f"{run}/images/*/*.png")), PLAIN) for run in ("stopped", "run"))
    assert len(resumed) == 6 and (resumed - whole).abs().mean() < 0.005


def test_a_stored_run_with_experts_is_done_and_a_stopped_one_resumes(cli, tmp_path):
    shutil.copytree(ROOT / "tests/samples/v3", tmp_path, dirs_exist_ok=True)
    assert cli("run", "--run-dir", "with-experts").count("done, in") == 4
    assert "will go on" in cli("run", "--run-dir", "stopped-in-recover")
    resumed, whole = (load_file(f"{run}/images/original.safetensors") for run in ("stopped-in-recover", "with-experts"))
    assert resumed.keys() == whole.keys()
    assert (resumed["images"] - whole["images"]).abs().mean() < 0.005  # The sample had its rivals in another order.


@pytest.mark.parametrize("stored", ["run", "set.zip"])
def test_a_stored_run_or_pack_of_best_takes_more_classes(cli, tmp_path, stored):
    shutil.copytree(ROOT / "tests/samples/best-v2", tmp_path, dirs_exist_ok=True)
    cli("add", stored, make_images(tmp_path / "new", 4, ["dog"], (8, 8)), "--out", "more")
    assert json.loads((tmp_path / "more/student/report.json").read_text())["classes"] == ["ant", "bee", "cat", "dog"]
    assert yaml.safe_load((tmp_path / "more/recipe.yaml").read_text())["recover"]["algorithm"] == "default"
    old, kept = (pixels_of(sorted(tmp_path.glob(f"{run}/images/[a-c]*/*.png")), PLAIN) for run in ("run", "more"))
    assert old.equal(kept)


@pytest.fixture
def other_defaults(monkeypatch):
    """A later release, in which the defaults of keys that shape every stage have changed."""
    changes = {"squeeze.flip": False, "recover.lr": 0.5, "relabel.mix": "mixup", "train.weight_decay": 0.3}
    for key, value in changes.items():
        section, name = key.split(".")
        kind = type(getattr(Recipe(), section))
        later = create_model(kind.__name__, __base__=kind, **{name: (kind.model_fields[name].annotation, value)})
        monkeypatch.setattr(
            loading, "Recipe", create_model("Recipe", __base__=loading.Recipe, **{section: (later, later())})
        )
        monkeypatch.setitem(DEFAULTS, key, value)
    assert loading.load_recipe("made-with.yaml", "new").recover.lr == 0.5


def test_a_change_of_defaults_harms_no_stored_run(cli, sample, other_defaults):
    for recipe in ([], ["--config", "made-with.yaml"]):
        assert cli("run", *recipe, "--run-dir", "run").count("done, in") == 4
    assert "agree" in cli("verify", "run", "--teacher")
    assert "will go on" in cli("train", "--run-dir", "run", "--set", "train.dir=stopped")
    cli("run", "--run-dir", "run", "--set", "train.dir=new", "relabel.epochs=3", "train.epochs=2")
    for folder in ("stopped", "new"):
        torch.testing.assert_close(student(sample, folder), student(sample / "run"), rtol=0, atol=5e-3)


def test_every_key_that_format_1_lacks_has_a_meaning_there():
    in_no_stages_settings = {key for key in DEFAULTS if key.startswith(("runtime.", "experts."))} | {
        "run_dir",
        "teacher.classes",
    }
    assert DEFAULTS.keys() - FORMAT_1_DEFAULTS.keys() - in_no_stages_settings <= UNLISTED.keys()


@pytest.mark.parametrize(("on_a_cpu", "image_size"), [(True, 8), (False, "auto")])
def test_a_saved_recipe_keeps_the_meaning_of_dropped_keys(tmp_path, on_a_cpu, image_size):
    saved = yaml.safe_load((ROOT / "tests/samples/v1/run/recipe.yaml").read_text())
    saved["squeeze"]["cpu_image_size"] = 8
    saved["recover"] |= {"format": "jpeg", "jpeg_quality": 33, "quality": 80, "levels": 3}
    (tmp_path / "teacher").mkdir()
    (tmp_path / "teacher/manifest.json").write_text(json.dumps({"spec": {"settings": {"sized for a CPU": on_a_cpu}}}))
    (tmp_path / "recipe.yaml").write_text(yaml.dump(saved))
    recipe = loading.load_recipe("recipe.yaml")
    assert (recipe.data.image_size, recipe.recover.image_quality, recipe.recover.canvas) == (image_size, 33, "levels")
    assert not recipe.squeeze.balance


def test_images_made_under_another_formula_for_auto_are_not_taken_as_done(refused, run_dir, monkeypatch):
    monkeypatch.setattr("redistill.methods.sre2l.AUTO_FORMULA", "another")
    assert "formula of recover.r_bn" in refused("run", "--run-dir", run_dir)
