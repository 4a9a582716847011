"""A user's own starts, losses and methods."""

import re
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, ROOT, contents, logged, pixels_of, plain_teacher, sets, start, student, torchrun, wait

import redistill
from redistill import RedistillError
from redistill.labels.store import LabelStore
from redistill.methods.registry import LOSSES, STARTS
from redistill.recipe.presets import METHODS
from redistill.training.losses import STUDENT_LOSSES

EXAMPLE = ROOT / "examples/feature_mean.py"
WHOLE_VIEWS = {"recover.flip": False, "recover.jitter": [0, 0], "recover.crop_scale": None}


@pytest.fixture(autouse=True)
def registries_as_they_were():
    before = [(names, dict(names)) for names in (LOSSES.parts, STARTS.parts, STUDENT_LOSSES.parts, METHODS)]
    yield
    for names, entries in before:
        names.clear()
        names.update(entries)


@pytest.fixture
def run(config, finished):
    return lambda folder, changes, **more: redistill.run(
        config, folder, {"squeeze.dir": finished / "teacher", **changes}, **more
    )


def define(path, text):
    """Write a plug-in and run it, as a new process would import it."""
    path.write_text(text)
    exec(compile(text, path, "exec"), {"__name__": path.stem})


def test_the_example_resumes_on_two_ranks_with_the_images_of_one(run, config, finished, tmp_path):
    define(tmp_path / "mine.py", EXAMPLE.read_text())
    changes = {"recover.method": "feature_mean", "recover.options.weight": 2, "runtime.checkpoint_seconds": 0}
    run("whole", changes)
    command = ["-m", "redistill", "run", "--config", config, "--run-dir", "run", "--plugin", EXAMPLE]
    command += ["--plugin", "faults", *sets({**changes, "squeeze.dir": finished / "teacher"})]
    wait(start(*command, FAULT="recover:9:SIGKILL"), -signal.SIGKILL)
    assert contents(tmp_path / "run/images", ".checkpoint*") and "will go on" in wait(torchrun(2, *command))
    assert contents(tmp_path / "run/images") == contents(tmp_path / "whole/images")


def test_the_examples_loss_is_its_formula_and_falls(run, data, finished, tmp_path):
    define(tmp_path / "mine.py", EXAMPLE.read_text())
    run("start", {"recover.method": "random", "recover.ipc": 1})
    changes = {"recover.start": "real", "recover.loss": "feature_mean", "recover.options": {"weight": 3}}
    run("run", changes | WHOLE_VIEWS | {"recover.ipc": 1, "recover.lr": 0.02})
    preprocessing, features = LabelStore(finished / "labels").layout.card.preprocessing, plain_teacher(finished)[:-1]
    means = [features(pixels_of((data / "train" / name).iterdir(), preprocessing)).mean(0) for name in CLASSES]
    first = features(pixels_of(sorted((tmp_path / "start/images").rglob("*.png")), preprocessing))
    losses = logged(tmp_path / "run", "recover")
    assert losses[0] == pytest.approx(3 * (first - torch.stack(means)).square().sum(1).mean().item(), rel=1e-3)
    assert losses[-1] < losses[0]


PLUGIN = """
import redistill

POWER = 2

def size(views):
    return views.abs().pow(POWER).mean()

@redistill.register_loss("small")
def small(group, weight: float = 1.0):
    return lambda views: weight * size(views)

def unrelated():
    return 1
"""


@pytest.mark.parametrize(
    ("old", "new"), [("weight * size", "2 * weight * size"), (".mean()", ".sum()"), ("= 2", "= 4")]
)
def test_editing_a_plugin_or_what_it_calls_makes_its_run_stale(run, tmp_path, capsys, old, new):
    define(tmp_path / "mine.py", PLUGIN)
    run("run", {"recover.loss": "small"})
    define(tmp_path / "mine.py", "# A comment.\n" + PLUGIN.replace("return 1", "return 22"))
    capsys.readouterr()
    run("run", {"recover.loss": "small", "recover.options.weight": "1"})
    assert capsys.readouterr().out.count("done, in") == 4
    define(tmp_path / "mine.py", PLUGIN.replace(old, new))
    with pytest.raises(RedistillError, match="input changed: the code of small"):
        run("run", {"recover.loss": "small"})


def test_the_example_is_stale_once_edited(run, tmp_path):
    define(tmp_path / "mine.py", EXAMPLE.read_text())
    run("run", {"recover.method": "feature_mean"})
    define(tmp_path / "mine.py", EXAMPLE.read_text().replace(".square()", ".abs()"))
    with pytest.raises(RedistillError, match="the code of feature_mean"):
        run("run", {"recover.method": "feature_mean"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"recover.options.wieght": 2}, "The nearest is weight"),
        ({"recover.options.weight": "heavy"}, "recover.options.weight is 'heavy', but must be a valid number"),
        ({"recover.loss": "smal"}, "The nearest is small"),
        ({"recover.start": "nois"}, "The nearest is noise"),
        ({"train.loss": "kll"}, "The nearest is kl"),
        ({"train.options.weight": 1}, "not an option of kl"),
    ],
)
def test_a_wrong_name_or_option_is_refused_before_any_work(config, tmp_path, changes, words):
    define(tmp_path / "mine.py", PLUGIN)
    with pytest.raises(RedistillError, match=words):
        redistill.run(config, "run", {"recover.loss": "small", **changes})
    assert not (tmp_path / "run").exists()


def test_a_start_its_randomness_and_named_terms(run, tmp_path):
    @redistill.register_start("grey")
    def grey(group, level: float):
        return level + 0.01 * torch.randn(group.shape, generator=group.generator)

    @redistill.register_loss("noisy")
    def noisy(group):
        return lambda views: {
            "own": (views * torch.rand(1, generator=group.generator)).mean(),
            "global": views.mean() * torch.rand(()),
        }

    with pytest.raises(RedistillError, match=r"needs recover\.options\.level"):
        run("run", {"recover.start": "grey"})
    changes = {"recover.start": "grey", "recover.loss": "noisy", "recover.options.level": 1, "recover.lr": 1e-6}
    run("run", changes)
    run("more", changes | {"recover.ipc_start": 1})
    total, own, other = (torch.tensor(logged(tmp_path / "run", "recover", name)) for name in ("loss", "own", "global"))
    torch.testing.assert_close(total, own + other)
    assert len(own.unique()) == 18 and not torch.allclose(own, other, atol=0.05)
    assert logged(tmp_path / "more", "recover") == logged(tmp_path / "run", "recover")[6:]


@pytest.mark.parametrize(
    ("kind", "function", "words"),
    [
        ("start", lambda group: torch.zeros(1), r"must give images of \[3, 3, 16, 16\]"),
        ("start", lambda group: group.real(0, 3), "real_images=True"),
        ("loss", lambda group: torch.zeros(()), "function of the views"),
        ("loss", lambda group: lambda views: views.mean((1, 2, 3)), "scalar"),
        ("loss", lambda group: lambda views: views.detach().mean(), "no gradient"),
        ("student_loss", lambda outputs, batch: outputs.mean(), "a loss for each row"),
    ],
)
def test_a_part_that_breaks_its_contract_is_told_how(run, kind, function, words):
    getattr(redistill, f"register_{kind}")("broken")(function)
    with pytest.raises(RedistillError, match=words):
        run("run", {"train.loss" if kind == "student_loss" else f"recover.{kind}": "broken"})


def test_a_student_loss_with_options_equals_the_built_in_one(run, finished, tmp_path):
    @redistill.register_student_loss("power")
    def power(outputs, batch, exponent: int = 1):
        return (outputs - batch.logits).pow(exponent).mean(dim=1)

    shared = {"recover.dir": finished / "images", "relabel.dir": finished / "labels"}
    run("own", shared | {"train.loss": "power", "train.options.exponent": 2})
    run("ours", shared | {"train.loss": "mse"})
    torch.testing.assert_close(student(tmp_path / "own"), student(tmp_path / "ours"))
    with pytest.raises(RedistillError, match=r"train\.options was"):
        run("own", shared | {"train.loss": "power", "train.options.exponent": 4})


def test_a_plugins_run_is_used_and_moved_without_the_plugin(run, cli, refused, tmp_path):
    define(tmp_path / "mine.py", EXAMPLE.read_text())
    run("run", {"recover.method": "feature_mean", "recover.options.weight": "2"})
    del METHODS["feature_mean"], LOSSES.parts["feature_mean"]
    shutil.move("run", "moved")
    assert "student accuracy" in cli("train", "--run-dir", "moved", "--set", "train.dir=second")
    assert "feature_mean" in cli("inspect", "moved") and "--plugin" in refused("run", "--run-dir", "moved")


def test_built_in_names_are_taken_and_a_presets_keys_are_checked():
    for register in (lambda: redistill.register_loss("inversion")(len), lambda: redistill.register_method("rded")):
        with pytest.raises(RedistillError, match="is taken"):
            register()
    with pytest.raises(RedistillError, match="The nearest is start"):
        redistill.register_method("mine", strat="real")


def test_the_manuals_start_and_student_loss_work_as_they_are_printed(cli, config, finished, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "from_the_manual.py").write_text("\n".join(blocks[:3]))
    changes = {"recover.start": "blend", "recover.optimise": False, "recover.options.images": 14}
    changes |= {"train.loss": "huber", "train.options.delta": 2, "squeeze.dir": finished / "teacher"}
    cli("run", "--config", config, "--run-dir", "run", "--plugin", "from_the_manual.py", *sets(changes))
    blend = np.asarray(Image.open(tmp_path / "run/images/bee/class001_id000.png"), float)
    real = np.mean([Image.open(path) for path in (config.parent / "train/bee").iterdir()], axis=0)
    losses = logged(tmp_path / "run", "train")
    assert np.abs(blend - real).max() <= 0.51 and losses[-1] < losses[0]
