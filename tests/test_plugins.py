"""A user's own starts, losses and methods."""

import re
import shutil
import signal
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, ROOT, contents, logged, pixels_of, plain_teacher, sets, start, student, torchrun, wait

import redistill
from redistill import RedistillError
from redistill.cli.settings import load_plugins
from redistill.labels.image_labels import ImageLabels, read_image_labels
from redistill.labels.store import LabelStore
from redistill.methods.registry import ALGORITHMS, CANVASES, LOSSES, STARTS
from redistill.recipe.presets import EXPERTS, METHODS
from redistill.recipe.stored import IMAGE_LABELS
from redistill.training.augmentations import AUGMENTATIONS, Augment
from redistill.training.losses import STUDENT_LOSSES

EXAMPLE = ROOT / "examples/feature_mean.py"
WHOLE_VIEWS = {"recover.flip": False, "recover.jitter": [0, 0], "recover.crop_scale": None}


@pytest.fixture(autouse=True)
def registries_as_they_were():
    registries = [registry.parts for registry in (ALGORITHMS, AUGMENTATIONS, CANVASES, LOSSES, STARTS, STUDENT_LOSSES)]
    before = [(names, dict(names)) for names in (*registries, METHODS, EXPERTS)]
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
    exec(compile(text, path, "exec"), {"__name__": path.stem, "__file__": str(path)})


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
    preprocessing, features = (
        LabelStore(finished / "labels").layout.model_info.preprocessing,
        plain_teacher(finished)[:-1],
    )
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
"""


@pytest.mark.parametrize(
    ("old", "new"), [("weight * size", "2 * weight * size"), (".mean()", ".sum()"), ("= 2", "= 4")]
)
def test_editing_a_plugin_or_what_it_calls_makes_its_run_stale(run, tmp_path, capsys, old, new):
    define(tmp_path / "mine.py", PLUGIN)
    run("run", {"recover.loss": "small"})
    define(tmp_path / "mine.py", "# A comment.\n" + PLUGIN)
    capsys.readouterr()
    run("run", {"recover.loss": "small", "recover.options.weight": "1"})
    assert capsys.readouterr().out.count("done, in") == 4
    define(tmp_path / "mine.py", PLUGIN.replace(old, new))
    with pytest.raises(RedistillError, match="input changed: the code of small"):
        run("run", {"recover.loss": "small"})


HELPED = """
import dataclasses
import torch
import redistill

weights = torch.tensor([1.0])
nested = {"inner": {"power": 2}}

@dataclasses.dataclass
class Base:
    scale: float = 1.0

class Mine(Base):
    pass

@redistill.register_loss("helped")
def helped(group):
    from plugin_helper import size
    return lambda views: Mine().scale * weights[0] * size(views) ** nested["inner"]["power"]
"""


def test_any_edit_of_a_plugins_files_makes_its_run_stale(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", ModuleType("mine"))
    helper = "def size(views):\n    return views.abs().mean()\n"
    (tmp_path / "plugin_helper.py").write_text(helper)
    define(tmp_path / "mine.py", HELPED)
    run("run", {"recover.loss": "helped"})
    for old, new in (("[1.0]", "[2.0]"), ('"power": 2', '"power": 3'), ("= 1.0", "= 2.0"), ("abs", "square")):
        (tmp_path / "plugin_helper.py").write_text(helper.replace(old, new))
        define(tmp_path / "mine.py", HELPED.replace(old, new))
        with pytest.raises(RedistillError, match="source files of helped"):
            run("run", {"recover.loss": "helped"})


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
        ({"recover.options.weight": "heavy"}, "recover.options.weight is 'heavy': Input should be a valid number"),
        ({"recover.loss": "smal"}, "The nearest is small"),
        ({"recover.start": "nois"}, "The nearest is noise"),
        ({"train.loss": "kll"}, "The nearest is kl"),
        ({"train.options.weight": 1}, "not an option of none and kl"),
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
        ("canvas", lambda start: start, "must be a torch.nn.Module"),
        ("augmentation", lambda images, generator: images[:1], r"must give images of \[4, 3, 16, 16\]"),
        ("student_loss", lambda outputs, batch: outputs.mean(), "a loss for each row"),
    ],
)
def test_a_part_that_breaks_its_contract_is_told_how(run, kind, function, words):
    getattr(redistill, f"register_{kind}")("broken")(function)
    with pytest.raises(RedistillError, match=words):
        key = {"student_loss": "train.loss", "augmentation": "train.augmentation"}.get(kind, f"recover.{kind}")
        run("run", {key: "broken", "train.labels": "online"})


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


def test_a_plugin_takes_a_built_in_name_with_a_notice_and_a_presets_keys_are_checked(run, tmp_path, capsys):
    redistill.register_loss("inversion")(lambda group: lambda views: 7 + 0 * views.sum())
    redistill.register_method("rded", start="real")
    assert capsys.readouterr().err.count("takes the place of the built-in one") == 2
    run("run", {"recover.method": "rded"})
    assert set(logged(tmp_path / "run", "recover")) == {7}
    with pytest.raises(RedistillError, match="The nearest is start"):
        redistill.register_method("mine", strat="real")


def test_the_manuals_parts_work_as_they_are_printed(cli, config, finished, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "from_the_manual.py").write_text("\n".join(blocks[:7]))
    changes = {"recover.start": "blend", "recover.optimise": False, "recover.options.images": 14}
    changes |= {"train.loss": "huber", "train.options.delta": 2, "squeeze.dir": finished / "teacher"}
    cli("run", "--config", config, "--run-dir", "run", "--plugin", "from_the_manual.py", *sets(changes))
    blend = np.asarray(Image.open(tmp_path / "run/images/bee/class001_id000.png"), float)
    real = np.mean([Image.open(path) for path in (config.parent / "train/bee").iterdir()], axis=0)
    losses = logged(tmp_path / "run", "train")
    assert np.abs(blend - real).max() <= 0.51 and sum(losses[-3:]) < sum(losses[:3])
    changes = {"recover.loss": "agreement", "recover.canvas": "pyramid", "squeeze.dir": finished / "teacher"}
    changes |= {"train.labels": "image", "train.augmentation": "noise", "recover.iterations": 20, "recover.lr": 0.05}
    cli("run", "--config", config, "--run-dir", "more", *sets(changes))
    losses = logged(tmp_path / "more", "recover")
    changes = {"recover.algorithm": "features", "recover.start": "real", "train.labels": "hard", "experts.epochs": 1}
    cli("run", "--config", config, "--run-dir", "algorithm", *sets(changes | {"experts.runs": 1}))
    first, *_, last = logged(tmp_path / "algorithm", "recover")[:6]
    assert last < first
    assert losses[19] < losses[0] and len(read_image_labels(tmp_path / "more/images").logits) == 9


STATEFUL = """
import torch
from torch import nn

import redistill

@redistill.register_canvas("pyramid")
class Pyramid(nn.Module):
    def __init__(self, start: torch.Tensor, levels: int = 4):
        super().__init__()
        self.register_buffer("start", start)
        sizes = [start.shape[-1] >> level for level in range(levels)]
        self.levels = nn.ParameterList(0.01 * torch.randn(*start.shape[:2], size, size) for size in sizes)

    def forward(self):
        return self.start + sum(nn.functional.interpolate(level, self.start.shape[-2:]) for level in self.levels)

@redistill.register_loss("pool")
class Pool(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.student = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, group.class_count))
        self.optimizer = torch.optim.Adam(self.student.parameters(), 0.1)
        self.labels = nn.Parameter(5.0 * torch.eye(group.class_count)[group.targets])
        self.register_buffer("running", None)

    def get_extra_state(self):
        return self.optimizer.state_dict()

    def set_extra_state(self, state):
        self.optimizer.load_state_dict(state)

    def forward(self, views):
        nn.functional.cross_entropy(self.student(views.detach()), self.group.targets).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        mean = views.detach().mean((0, 2, 3))[:, None, None]
        self.running = mean if self.running is None else self.running.lerp(mean, 1 / (self.group.step + 1))
        return (self.student(views - self.running) - self.labels).square().mean()
"""


def test_a_loss_with_state_and_labels_on_a_canvas_resumes_to_the_same_bytes(run, config, finished, tmp_path):
    (tmp_path / "stateful.py").write_text(STATEFUL)
    load_plugins(["stateful.py"])
    changes = {"recover.loss": "pool", "recover.canvas": "pyramid", "recover.options.levels": 3, "recover.mosaic": 2}
    changes |= {"recover.rounds": "[0.5,1]", "train.labels": "image", "runtime.checkpoint_seconds": 0}
    run("whole", changes | {"recover.rounds": [0.5, 1]})
    command = ["-m", "redistill", "run", "--config", config, "--run-dir", "run", "--plugin", "stateful.py"]
    command += ["--plugin", "faults", *sets({**changes, "squeeze.dir": finished / "teacher"})]
    wait(start(*command, FAULT="recover:12:SIGKILL"), -signal.SIGKILL)
    assert contents(tmp_path / "run/images", ".checkpoint-0-1.*")
    run("run", changes | {"recover.rounds": [0.5, 1]})
    for folder in ("images", "student"):
        assert contents(tmp_path / "run" / folder) == contents(tmp_path / "whole" / folder)

    run("run", changes | {"recover.rounds": [0.5, 1], "recover.ipc": 4, "train.dir": "more"})
    labels = read_image_labels(tmp_path / "run/images")
    assert labels.classes == list(CLASSES) and len(labels.logits) == 12
    for name, logits in labels.logits.items():
        assert logits.argmax(1).tolist() == [CLASSES.index(name.split("/")[0])] * 4 and logits.max() != 5


def test_a_canvas_that_clamps_itself_gives_the_bytes_of_pixels(run, finished, tmp_path):
    @redistill.register_canvas("mine")
    class Mine(torch.nn.Module):
        def __init__(self, start):
            super().__init__()
            self.values = torch.nn.Parameter(start.contiguous(memory_format=torch.channels_last))

        def forward(self):
            return self.values

        def clamp_(self, black, white):
            self.values.clamp_(black, white)

    run("run", {"recover.canvas": "mine"})
    assert contents(tmp_path / "run/images", "*.png") == contents(finished / "images", "*.png")


def test_an_augmentation_reaches_the_teacher_and_the_student_but_never_stored_labels(run, finished):
    seen = []

    @redistill.register_augmentation("shifted")
    def shifted(images, generator, by: float = 0.0):
        return images + by + torch.rand((), generator=generator)

    @redistill.register_student_loss("watched")
    def watched(outputs, batch):
        seen.append(batch)
        return outputs.sum(1)

    changes = {"train.augmentation": "shifted", "train.options.by": 9, "recover.dir": finished / "images"}
    with pytest.raises(RedistillError, match="stored labels belong"):
        run("run", changes)
    run("run", changes | {"train.labels": "online", "train.loss": "watched"})
    stored = redistill.replay(finished / "images", finished / "labels")
    shifts = [(batch.images - plain.images).mean().item() for batch, plain in zip(seen, stored, strict=False)]
    assert len(set(shifts)) == 3 and all(9 < shift < 10 for shift in shifts)
    torch.testing.assert_close(seen[0].logits, plain_teacher(finished)(seen[0].images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shared", [False, True])
def test_idc_is_a_flip_then_the_colour_changes_then_a_shift(channels, shared):
    """Seed 3 chooses the shift. The images are enlarged first."""
    images, draws = torch.randn(5, channels, 8, 8), torch.rand(7, 1 if shared else 5, generator=torch.manual_seed(3))
    ours = Augment("idc", {}, True, shared, 16)(images, torch.Generator().manual_seed(3))
    enlarged = torch.nn.functional.interpolate(images, 16, mode="bilinear")
    for one, x, (flip, bright, saturation, contrast, *moves, _) in zip(
        ours, enlarged, draws.T.expand(5, 7), strict=True
    ):
        x = (x.flip(2) if flip < 0.5 else x) + bright - 0.5
        x = (x - x.mean(0)) * 2 * saturation + x.mean(0)
        x = (x - x.mean()) * (contrast + 0.5) + x.mean()
        left, top = (int(5 * move) for move in moves)
        expected = torch.nn.functional.pad(x, [2] * 4)[:, top : top + 16, left : left + 16]
        torch.testing.assert_close(one, expected, rtol=0, atol=1e-4)


def test_dsa_makes_each_of_its_six_changes():
    images = torch.rand(64, 3, 16, 16, generator=torch.manual_seed(0)) + 1
    colour, shift, cutout, flip, scale, rotate = (
        Augment("dsa", {}, mirror=True)(images, torch.Generator().manual_seed(seed)) for seed in range(6)
    )
    assert 0.4 < (colour - images).mean((1, 2, 3)).abs().max() <= 0.5
    assert (shift < 0.5).float().mean((1, 2, 3)).max() == 1 - (14 / 16) ** 2
    assert (cutout == 0).float().mean((1, 2, 3)).max() == 0.25 and torch.equal(cutout, images * (cutout != 0))
    assert {(torch.allclose(a, b), torch.allclose(a, b.flip(2))) for a, b in zip(flip, images, strict=True)} == {
        (True, False),
        (False, True),
    }
    assert Augment("dsa", {}, mirror=False)(images, torch.Generator().manual_seed(3)).allclose(images)
    for warped in (scale, rotate):
        assert (warped[:, :, 4:12, 4:12] >= 1).all() and (warped[:, :, 0, 0] < 1).any()


def test_an_images_own_labels_are_mixed_as_its_pixels_are(run, refused, config, data, tmp_path):
    seen = []

    @redistill.register_student_loss("watched")
    def watched(outputs, batch):
        seen.append(batch)
        return outputs.sum(1)

    images = shutil.copytree(data / "train", tmp_path / "mine")
    changes = {"train.labels": "image", "recover.dir": images, "train.loss": "watched", "relabel.epochs": 1}
    with pytest.raises(RedistillError, match="no labels of their own"):
        redistill.run(config, "run", changes | {"teacher.model": "none"})
    names = sorted(contents(images))
    logits = torch.randn(len(names), 1, 3) * 4
    (images / IMAGE_LABELS).write_bytes(
        ImageLabels(list(CLASSES[::-1]), dict(zip(names, logits.flip(2), strict=True))).pack()
    )
    redistill.run(config, "run", changes)
    assert not (tmp_path / "run/teacher").exists() and len(seen) == 11
    for batch in seen:
        own = (logits[batch.indices, 0] / 4).softmax(1)
        expected = batch.own_share * own + (1 - batch.own_share) * own[batch.plan.partners]
        torch.testing.assert_close((batch.logits / 4).softmax(1), expected)


def test_distribution_matching_needs_no_teacher_and_its_loss_falls(cli, config, tmp_path):
    define(tmp_path / "mine.py", (ROOT / "examples/distribution_matching.py").read_text())
    changes = {
        "recover.method": "dm",
        "recover.start": "noise",
        "recover.lr": 1,
        "recover.ipc": 1,
        "recover.iterations": 30,
        "train.labels": "hard",
    }
    report = redistill.run(config, "run", changes | {"relabel.epochs": 40, "train.lr": 0.005, "relabel.mix": "none"})
    losses = logged(tmp_path / "run", "recover")
    assert np.mean(losses[25:30]) < 0.9 * np.mean(losses[:5]) and report.top1 >= 90
    assert not (tmp_path / "run/teacher").exists() and cli("run", "--run-dir", "run").count("done, in") == 2
    assert "done, in" in cli("train", "--run-dir", "run")
