import copy
import math
from itertools import pairwise

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image, features
from support import (
    CLASSES,
    ROOT,
    contents,
    cpu_runtime,
    group_of,
    make_images,
    pixels_of,
    plain_teacher,
    recovered,
    sets,
    views_at,
    with_random_statistics,
)
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.datasets import ImageFolder

import redistill
from redistill.labels.store import LabelStore
from redistill.methods import schedules
from redistill.methods.grouping import GroupKey, make_groups
from redistill.methods.parts import Objective, starting_images
from redistill.methods.sre2l import class_moments, standardised_distance
from redistill.methods.starts import patches, select_patches
from redistill.models.cpu_layers import use_cpu_layers
from redistill.models.registry import build_model
from redistill.models.statistics import Moments, Observed
from redistill.recipe.loading import load_recipe
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover
from redistill.runtime.context import random_state

MODELS = {
    "convnet": lambda: build_model("convnet", 3, 3, 16),
    "resnet18": lambda: build_model("resnet18", 3, 3, 16),
    "BatchNormAct2d": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "SyncBatchNorm": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(build_model("conv3", 3, 3, 16)),
    "BatchNorm1d": lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)),
}


def batchnorm_inputs(model, images):
    seen, norms = [], [module for module in model.modules() if isinstance(module, _BatchNorm)]
    hooks = [norm.register_forward_pre_hook(lambda module, inputs: seen.append((module, inputs[0]))) for norm in norms]
    logits = model(images)
    for hook in hooks:
        hook.remove()
    return logits, [(norm, x.transpose(0, 1).flatten(1)) for norm, x in seen]


def plain_loss(model, x, targets, settings):
    logits, layers = batchnorm_inputs(model, x)
    loss = F.cross_entropy(logits, targets)
    for number, (norm, values) in enumerate(layers):
        distance = (values.mean(1) - norm.running_mean).norm() + (
            values.var(1, unbiased=False) - norm.running_var
        ).norm()
        loss = loss + settings.r_bn * (10 if number == 0 else 1) * distance
    differences = [x.diff(dim=3), x.diff(dim=2), x[..., 1:, :-1] - x[..., :-1, 1:], x[..., 1:, 1:] - x[..., :-1, :-1]]
    priors = settings.tv_l2 * sum(d.norm() for d in differences) + settings.l2_scale * x.flatten(1).norm(dim=1).mean()
    return loss + priors


def assert_matches_formula(model, runtime):
    settings, targets = Recover(r_bn=0.05, tv_l2=1e-3, l2_scale=1e-2), torch.arange(6) % 3
    x = torch.randn(6, 3, 16, 16).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, plain = (
        Objective(group_of([model], settings, runtime=runtime))(x)["loss"],
        plain_loss(model, x, targets, settings),
    )
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(plain, x), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_gradient_match_the_formula(name):
    assert_matches_formula(with_random_statistics(MODELS[name]()), cpu_runtime())


def test_the_compiled_loss_matches_too(capsys):
    runtime = cpu_runtime(compile=True).for_job("recover", 0, 0, {})
    if not runtime.compile:
        pytest.skip("needs a C++ compiler")
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    model.extend([nn.MaxPool2d(3, ceil_mode=True), nn.Flatten(), nn.Linear(32, 3)])
    assert_matches_formula(with_random_statistics(model), runtime)
    assert "uncompiled" not in capsys.readouterr().out


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [1, 3, 7])
@pytest.mark.parametrize("sides", [(8, 12), (7, 8), (8, 9), (15, 15)])
def test_the_faster_layers_have_the_plain_ones_first_and_second_gradients(kernel, stride, sides):
    plain = nn.Sequential(nn.Conv2d(3, 4, kernel, stride, kernel // 2), nn.AvgPool2d(2)).eval().requires_grad_(False)
    fast, x = copy.deepcopy(plain), torch.randn(2, 3, *sides, requires_grad=True)
    use_cpu_layers(fast)
    assert not any(isinstance(layer, nn.Conv2d | nn.AvgPool2d) for layer in fast)

    def gradients(model):
        first = torch.func.grad(lambda images: model(images).sin().sum())(x)
        return first, torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(gradients(fast), gradients(plain))


def test_a_pool_with_other_settings_is_kept():
    model = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), nn.AvgPool2d(2, divisor_override=1), nn.AvgPool2d(2, 1))
    use_cpu_layers(model)
    assert all(isinstance(layer, nn.AvgPool2d) for layer in model)


def test_statistics_accumulate_in_fp32_under_bf16():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval().requires_grad_(False)
    x = (torch.randn(64, 3, 32, 32) + 10).bfloat16()
    _, seen = Observed(model, torch.zeros(2, 3, 4, 4))(x)
    torch.testing.assert_close(seen.variances[0], x.float().var((0, 2, 3), unbiased=False), rtol=1e-3, atol=0)
    torch.testing.assert_close(seen.means[0], x.float().mean((0, 2, 3)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("rounds", [(1.0,), (0.75, 1.0)])
def test_steps_match_the_algorithm_written_plainly(rounds):
    """Adam, the cosine, the clamp, teachers in turn, and FADRM's rounds with their residual."""
    models = [with_random_statistics(MODELS["convnet"](), seed) for seed in (0, 1)]
    settings = Recover(iterations=6, r_bn=0.01, crop_scale=None, flip=False, jitter=(0, 0), rounds=rounds, residual=0.4)
    group = group_of(models, settings)
    start, (ours, _) = starting_images(group), recovered(group)
    x = None
    for step in range(6):
        if step % (6 // len(rounds)) == 0:
            side = int(16 * rounds[step * len(rounds) // 6])
            fresh = F.interpolate(start, side, mode="bilinear", antialias=True)
            x = fresh if x is None else 0.6 * F.interpolate(x.detach(), side, mode="bilinear") + 0.4 * fresh
            adam = torch.optim.Adam([x.requires_grad_()], betas=(0.5, 0.9))
        adam.param_groups[0]["lr"] = 0.25 * (1 + math.cos(math.pi * step / 6)) / 2
        adam.zero_grad()
        plain_loss(models[step % 2], x, torch.arange(6) % 3, settings).backward()
        adam.step()
        x.data.clamp_(-2, 2)
    assert (ours - x).abs().mean() < 1e-3 < (start - x).abs().mean()


def test_a_view_is_one_flip_and_roll_for_the_whole_batch():
    group = group_of([MODELS["convnet"]()], Recover(crop_scale=None, jitter=(0, 2)))
    start = starting_images(group)
    options = [x.roll((down, right), (2, 3)) for x in (start, start.flip(3)) for down in range(3) for right in range(3)]
    seen = {
        [torch.equal(views_at(step, start, group), option) for option in options].index(True) for step in range(200)
    }
    assert len(seen) == 18


@pytest.mark.parametrize("side", [9, 16, 40])
def test_a_views_matrices_give_what_slicing_does(side, monkeypatch):
    group, images = group_of([MODELS["convnet"]()], Recover(image_size=side)), torch.randn(6, 3, side, side)
    by_matrices = [views_at(step, images, group) for step in range(6)]
    monkeypatch.setattr("redistill.methods.views._SMALL_SIZE", 0)
    torch.testing.assert_close(by_matrices, [views_at(step, images, group) for step in range(6)])


def test_curricula_follow_their_formulas():
    for step in (0, 250, 799):
        u = step / 800
        expected = {
            "cosine": 0.08 + 0.46 * (1 + math.cos(math.pi * u)),
            "linear": 1 - 0.92 * u,
            "step": 1,
            "none": 0.08,
        }
        for form, smallest in expected.items():
            assert schedules.crop_scale(Recover(curriculum=form, milestone=0.8), step) == pytest.approx((smallest, 1))
    assert schedules.crop_scale(Recover(curriculum="cosine", milestone=0.8), 800) == (0.08, 1)
    fadrm = Recover(rounds="auto", iterations=10)
    assert schedules.rounds(fadrm, 224) == [
        (200, range(3)),
        (224, range(3, 5)),
        (200, range(5, 8)),
        (224, range(8, 10)),
    ]
    assert [size for size, _ in schedules.rounds(fadrm, 32)] == [32] * 4


def test_groups_are_consecutive_classes_or_one_class():
    groups = make_groups(Recover(), range(1000), 2, 224)
    assert len(groups) == 20 and groups[3] == GroupKey(tuple(range(100, 200)), range(1, 2))
    assert make_groups(Recover(), range(10), 10, 224) == [GroupKey(tuple(range(10)), range(10))]
    by_class = make_groups(Recover(statistics="class"), range(2), 5, 224)
    assert by_class == [GroupKey((0,), range(5)), GroupKey((1,), range(5))]


def test_auto_weight_gives_one_loss_however_a_teacher_is_scaled():
    model, x = with_random_statistics(MODELS["convnet"]()), torch.randn(6, 3, 16, 16, requires_grad=True)
    scaled = copy.deepcopy(model)
    for convolution, norm in pairwise(scaled):
        if isinstance(norm, nn.BatchNorm2d):
            convolution.weight.mul_(30)
            norm.running_mean.mul_(30)
            norm.running_var.mul_(900)
    one, other = (Objective(group_of([m], Recover()))(x) for m in (model, scaled))
    torch.testing.assert_close(one, other, rtol=1e-3, atol=0)
    fixed = [Objective(group_of([m], Recover(r_bn=0.01)))(x)["statistics"] for m in (model, scaled)]
    assert one["statistics"] > 0 and fixed[1] > 100 * fixed[0]


def test_auto_weight_measures_each_layer_against_its_wanted_moments():
    wanted = Moments([torch.zeros(2), torch.ones(1)], [torch.tensor([3.0, 4.0]), torch.tensor([4.0])])
    seen = Moments([torch.tensor([7**0.5, 0]), torch.ones(1)], [torch.tensor([6.0, 8.0]), torch.tensor([6.0])])
    assert standardised_distance(seen, wanted, 3) == pytest.approx((3 * (1 + 1) + (0 + 0.5)) / 4)


def test_class_statistics_are_those_of_all_its_images_together(data):
    model = with_random_statistics(MODELS["convnet"]())
    pixels = np.stack([Image.open(path) for path in sorted((data / "train/bee").iterdir())])
    _, layers = batchnorm_inputs(model, (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    ours = class_moments(group_of([model], Recover(batch_size=4), (1,), real=data / "train"))
    torch.testing.assert_close(ours.means, [values.mean(1) for _, values in layers])
    torch.testing.assert_close(ours.variances, [values.var(1, unbiased=False) for _, values in layers])


def test_selection_keeps_each_images_easiest_crop_and_tiles_the_best(finished, data):
    model, settings = plain_teacher(finished), Recover(tiles=2, candidates=10, candidate_crops=3)
    group = group_of([model], settings, (2,), range(1, 2), data / "train")
    real, chosen = group.context.real, select_patches(group.context, 2)
    candidates = real.squares(real.shuffled(2)[:10], 3, random_state(0, "patches", 2))
    scores = F.cross_entropy(model(F.pad(real.cut(candidates, 8), [4] * 4)), torch.full([30], 2), reduction="none")
    best = [min(range(image * 3, image * 3 + 3), key=scores.__getitem__) for image in range(10)]
    np.testing.assert_array_equal(chosen, candidates[sorted(best, key=scores.__getitem__)])
    assert (candidates[:, 3] == candidates[:, 4]).all()
    second = patches(group)[0]
    quarters = [second[:, top : top + 8, left : left + 8] for top in (0, 8) for left in (0, 8)]
    torch.testing.assert_close(torch.stack(quarters), real.cut(chosen[4:8], 8))


def test_selection_scores_among_the_chosen_classes_and_a_stored_run_among_all(data):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    for among, columns in (("chosen", [0, 2]), ("all", [0, 1, 2])):
        settings = Recover(classes=(2, 0), tiles=1, candidate_crops=1, score_among=among)
        context = group_of([model], settings, (0, 2), real=data / "train").context
        losses = -model(context.real.cut(select_patches(context, 2), 16))[:, columns].log_softmax(1)[:, -1]
        assert (losses.diff() > -1e-5).all()
    assert load_recipe(None, ROOT / "tests/samples/v2/run").recover.score_among == "all"


def test_a_missing_teacher_is_blamed_on_the_part_that_needs_it(refused, config):
    changes = {"teacher.model": "none", "train.labels": "hard", "recover.method": "random", "recover.start": "herding"}
    assert "part herding needs a teacher" in refused("run", "--config", config, *sets(changes))


def test_each_preset_makes_images_of_its_own_that_the_teacher_knows(cli, config, finished, tmp_path):
    made = set()
    for method in METHODS:
        changes = {"recover.method": method, "recover.iterations": 20, "squeeze.dir": finished / "teacher"}
        if METHODS[method]["algorithm"] not in ("default", "best"):
            continue  # See test_papers.py.
        changes["recover.r_bn"] = 0.01  # In so few steps, auto's statistics would outweigh the class.
        cli("recover", "--config", config, "--run-dir", method, *sets(changes))
        images = ImageFolder(tmp_path / method / "images")
        assert images.classes == list(CLASSES) and len(images) == 9
        preprocessing = LabelStore(finished / "labels").layout.model_info.preprocessing
        logits = plain_teacher(finished)(pixels_of([file for file, _ in images.samples], preprocessing))
        assert (logits.argmax(1) == torch.tensor(images.targets)).sum() >= 8, method
        made.add(tuple(contents(tmp_path / method / "images", "*.png").values()))
    assert len(made) == len(METHODS) - 4 - 1  # So small an image has one tile, which makes mosaic the same as best.


def test_random_saves_distinct_real_images_of_the_right_class(cli, config, data, finished, tmp_path):
    cli(
        "recover",
        "--config",
        config,
        "--run-dir",
        "run",
        *sets({"recover.method": "random", "squeeze.dir": finished / "teacher"}),
    )
    for name in CLASSES:
        saved = {Image.open(path).tobytes() for path in (tmp_path / "run/images" / name).iterdir()}
        assert len(saved) == 3 and saved <= {Image.open(path).tobytes() for path in (data / "train" / name).iterdir()}


def test_a_class_with_too_few_images_is_repeated_with_a_notice(cli, config, finished):
    changes = {"recover.method": "random", "recover.ipc": 15, "squeeze.dir": finished / "teacher"}
    assert "repeats those of ant, bee, cat" in cli("recover", "--config", config, *sets(changes))


def test_chosen_classes_and_jpeg(config, finished, tmp_path):
    changes = {"recover.classes": [2, 0], "recover.format": "jpeg", "squeeze.dir": finished / "teacher"}
    report = redistill.run(config, "run", changes)
    assert (report.classes, report.val_images, report.top5) == (["ant", "cat"], 10, 100)
    assert Image.open(tmp_path / "run/images/cat/class002_id000.jpg").format == "JPEG"
    everything = redistill.run(config, "all", {**changes, "relabel.all_logits": True})
    assert everything.classes == list(CLASSES)


def test_a_teacher_of_one_size_is_shown_smaller_rounds_at_its_own(config, tmp_path):
    changes = {"recover.method": "fadrm", "teacher.model": "conv3", "data.image_size": 72, "recover.ipc": 1}
    changes |= {"squeeze.epochs": 1, "relabel.epochs": 1, "recover.candidates": 4, "recover.candidate_crops": 1}
    redistill.run(config, "run", changes | {"data.train": make_images(tmp_path / "few", 4), "data.val": None})
    assert Image.open(tmp_path / "run/images/ant/class000_id000.png").size == (72, 72)


@pytest.mark.parametrize("format", ["webp", "avif"])
def test_small_formats_follow_their_quality(cli, config, finished, tmp_path, format):
    if not features.check(format):
        pytest.skip(f"this Pillow has no {format}")
    sizes = []
    for quality in (10, 95):
        changes = {"recover.format": format, "recover.quality": quality, "squeeze.dir": finished / "teacher"}
        redistill.run(config, f"q{quality}", changes)
        sizes.append(sum(map(len, contents(tmp_path / f"q{quality}/images", f"*.{format}").values())))
    assert 0 < sizes[0] < sizes[1] and "agree" in cli("verify", "q10", "--teacher")
