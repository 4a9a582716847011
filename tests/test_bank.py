"""`recover.method: bank`: its step beside its formula, and the set that it makes."""

import signal

import faults
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, PLAIN, ROOT, contents, group_of, logged, make_images, pixels_of, start, wait
from test_plugins import registries_as_they_were  # noqa: F401 (a fixture)

import redistill
from redistill.models.registry import build_model
from redistill.recipe.loading import load_recipe
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover, Student
from redistill.runtime.metrics import Monitor
from redistill.stages.recover import Recover as Stage

BANK = {"recover.method": "bank", "train.labels": "hard", "experts.epochs": 4, "experts.batch_size": 14}
GOLDEN = (5**0.5 - 1) / 2


@pytest.mark.parametrize("model", ["conv3_in", "convnet"])
@pytest.mark.parametrize("classes", [(0, 1, 2), (1,)])
def test_the_loss_and_its_gradient_match_the_formula_and_the_bank_is_read_once(tmp_path, model, classes):
    """With two images a class, each step takes them all. The augmentation is a factor that follows the seed."""
    redistill.register_augmentation("dim")(
        lambda x, generator: x / (2 + seed if (seed := generator.initial_seed()) < 9 else 1)
    )
    real = make_images(tmp_path / "real", 5)
    settings = Recover(**METHODS["bank"] | {"iterations": 3, "options": {"draws": 2, "cross_entropy": 0.5}})
    group = group_of([], settings, classes, real=real)
    group.context.student = Student(model=model, augmentation="dim")
    group.context.experts = [[build_model(model, 3, 3, 16).state_dict() for _ in range(4)]]
    stage, photos, (run,) = Stage(group), pixels_of(sorted(real.rglob("*.png")), PLAIN), group.context.experts
    half_trained, trained = (build_model(model, 3, 3, 16).eval() for _ in "ab")
    trained.load_state_dict(run[-1])

    for number, draw in enumerate([0, 1, 0]):
        share = (draw + 1) * GOLDEN % 1
        between = {key: (1 - share) * run[0][key] + share * run[-1][key] for key in run[0]}
        half_trained.load_state_dict(between if model == "conv3_in" else run[[2, 1][draw]])
        images = stage.result().images
        of_photos, own = (half_trained[:-1](x / (2 + draw)) for x in (photos, images))
        wanted = torch.stack([of_photos[5 * c : 5 * c + 5].mean(0) for c in classes]).detach()
        means = torch.stack([own[at :: len(classes)].mean(0) for at in range(len(classes))])
        distance = (means - wanted).square().sum() / (wanted - of_photos.mean(0).detach()).square().sum()
        loss = distance + 0.5 * F.cross_entropy(trained(images), group.targets)
        (gradient,) = torch.autograd.grad(loss, finest := stage.algorithm.canvas.residuals[-1])
        taken = []
        hook = finest.register_hook(taken.append)
        if number == 2:
            group.context.real_images = None
        torch.testing.assert_close(stage.step(number)["loss"], loss, rtol=2e-3, atol=0)
        hook.remove()
        assert (taken[0] - gradient).norm() < 0.02 * gradient.norm()


def test_from_noise_its_images_teach_their_classes_with_no_teacher(config, tmp_path):
    changes = BANK | {"recover.start": "noise", "recover.batch_size": 9, "relabel.epochs": 20, "train.lr": 0.005}
    report = redistill.run(config, "run", changes | {"recover.iterations": 30, "recover.options.lr": 0.1})
    losses = logged(tmp_path / "run", "recover")
    assert report.top1 > 75 and np.mean(losses[-5:]) < 0.6 * np.mean(losses[:5])
    assert not (tmp_path / "run/teacher").exists()


def test_a_stopped_run_gives_the_same_bytes(config, tmp_path, monkeypatch):
    changes = BANK | {"recover.options.draws": 4, "experts.epochs": 1}
    redistill.run(config, "whole", changes)
    for step in (2, 5):
        with monkeypatch.context() as patch, pytest.raises(redistill.Stopped, match=str(signal.SIGTERM.value)):
            patch.setattr(Monitor, "advance", faults.advance_with_fault(f"recover:{step}:SIGTERM"))
            redistill.run(config, "run", changes)
    redistill.run(config, "run", changes)
    assert contents(tmp_path / "run/images") == contents(tmp_path / "whole/images")


def test_it_chooses_tiles_which_a_plain_loop_gets_enlarged_and_a_pack_can_grow(cli, config, data, tmp_path):
    redistill.run(config, "run", BANK | {"data.image_size": 32, "recover.ipc": 1, "recover.iterations": 2})
    cli("pack", "run", "--out", "set.zip")
    cli("add", "set.zip", make_images(tmp_path / "new", 3, ["dog"]), "--out", "more")
    tiles = redistill.dataset("more")
    assert tiles.classes == [*CLASSES, "dog"] and len(tiles) == 16 and tiles[0][0].size == (32, 32)
    assert "top-1 100.0" in wait(start(ROOT / "examples/own_loop.py", "run", data / "val", 30))


def test_progress_is_estimated_on_held_out_images_and_changes_no_result(config, tmp_path, monkeypatch):
    changes = {"recover.method": "dm", "train.labels": "hard", "recover.batch_size": 9, "recover.iterations": 2}
    monkeypatch.setattr("redistill.engine.preview.SHARE_OF_THE_TIME", 0)
    redistill.run(config, "without", changes)
    monkeypatch.setattr("redistill.engine.preview.SHARE_OF_THE_TIME", 1e9)
    monkeypatch.setattr("redistill.engine.preview._STEPS", 20)
    redistill.run(config, "with", changes)
    assert [logged(tmp_path / run, "recover", "estimated_top1") for run in ("without", "with")] == [[], [100, 100]]
    assert contents(tmp_path / "with/images") == contents(tmp_path / "without/images")


def test_a_loss_or_canvas_beside_it_chooses_the_default_algorithm():
    assert load_recipe("imagenette-fast").recover.algorithm == "bank"
    varied = load_recipe("imagenette-fast", None, {"recover.canvas": "pixels"}).recover
    assert (varied.algorithm, varied.loss, varied.canvas) == ("default", "pool_probe", "pixels")
