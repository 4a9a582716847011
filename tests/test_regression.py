"""The parts of `recover.method: regression`, and the coresets, each beside its formula."""

import copy

import faults  # noqa: F401 (registers a teacher)
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import contents, cpu_runtime, group_of, recovered, sets, views_at, with_random_statistics
from torch import nn

import redistill
from redistill.methods.context import RecoverTeacher
from redistill.methods.grouping import GroupKey, make_groups
from redistill.methods.parts import starting_images
from redistill.methods.regression import regression_errors
from redistill.methods.starts import covering_order, herding_order, k_center_order, spanning_order
from redistill.methods.views import ViewDraws, own_maps, views_of
from redistill.models.frozen import Embedder, Embedding
from redistill.models.registry import build_model
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover

EXAMPLE = torch.zeros(2, 3, 16, 16)


def regression(**changes):
    return Recover(**METHODS["regression"] | changes)


def convnet(seed=0):
    return with_random_statistics(build_model("convnet", 3, 3, 16), seed)


def plain_errors(model, views, real):
    """Ridge regression in the features' own space, where the code solves it in the views'."""
    (features, real_features), (logits, real_logits) = [
        [(one - pair[1].mean(0)) / pair[1].var(0, unbiased=False).sum().sqrt() for one in pair]
        for pair in (
            [model[:-1](x).double() for x in (views, real)],
            [model(x).double().log_softmax(1) @ (torch.eye(3).double() - 1 / 3) for x in (views, real)],
        )
    ]
    blends = real_features @ torch.inverse(features.T @ features + 0.1 * torch.eye(features.shape[1])) @ features.T
    feature_error = (blends @ features - real_features).square().sum() + 0.1 * blends.square().sum()
    return torch.stack([(blends @ logits - real_logits).square().sum(), feature_error]).float() / len(real)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_and_its_gradient_match_the_formula(compiled, capsys):
    runtime = cpu_runtime(compile=compiled).for_job("recover", 0, 0, {})
    if compiled and not runtime.compile:
        pytest.skip("needs a C++ compiler")
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 3)).requires_grad_(False)
    group = group_of([model], regression(), runtime=runtime)
    real, x = torch.randn(20, 3, 16, 16), torch.randn(6, 3, 16, 16, requires_grad=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    ours = torch.stack(list(regression_errors(group.teacher(x), group.teacher(real)).values()))
    plain = plain_errors(model, x, real)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), x) for loss in (ours, plain)), rtol=1e-3, atol=1e-7)
    assert (torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs) == compiled
    assert "uncompiled" not in capsys.readouterr().out


def test_features_are_the_classifiers_input_or_else_the_logits():
    model, x = convnet(), torch.randn(4, 3, 16, 16)
    torch.testing.assert_close(Embedder(copy.deepcopy(model), EXAMPLE)(x), Embedding(model(x), model[:-1](x)))
    headless = nn.Sequential(nn.Linear(16, 16), nn.Conv2d(3, 5, 16), nn.Flatten())
    torch.testing.assert_close(Embedder(headless, EXAMPLE)(x).features, headless(x))


def test_each_spanning_image_leaves_the_least_unexplained():
    features = torch.rand(15, 8, dtype=torch.float64)

    def left(rows):
        return (features - features @ torch.linalg.pinv(features[rows]) @ features[rows]).square().sum()

    order = spanning_order(features, 6)
    for slot, row in enumerate(order):
        assert row == min(set(range(15)) - set(order[:slot]), key=lambda other: left([*order[:slot], other]))


@pytest.mark.parametrize("features", [torch.zeros(5, 4), torch.ones(5, 4), torch.eye(5)[:, :2]])
@pytest.mark.parametrize("order", [covering_order, spanning_order, herding_order, k_center_order])
def test_no_image_is_chosen_twice_while_others_are_left(features, order):
    assert sorted(order(features.double(), 5)) == list(range(5))


def test_the_coresets_follow_their_definitions():
    features = torch.rand(20, 4, dtype=torch.float64, generator=torch.manual_seed(0))
    herd, centres = herding_order(features, 6), k_center_order(features, 6)
    assert herd[0] == centres[0] == min(range(20), key=lambda row: (features[row] - features.mean(0)).norm())
    for slot in range(1, 6):
        others = set(range(20)) - set(herd[:slot])
        assert herd[slot] == min(others, key=lambda r: (features[[*herd[:slot], r]].mean(0) - features.mean(0)).norm())
        assert centres[slot] == torch.cdist(features, features[centres[:slot]]).amin(1).argmax()


def test_each_candidate_is_embedded_once_however_many_groups_there_are(config, finished, monkeypatch):
    shown, call = [], RecoverTeacher.__call__

    def counting(teacher, images):
        shown.append(0 if images.requires_grad else len(images))
        return call(teacher, images)

    monkeypatch.setattr(RecoverTeacher, "__call__", counting)
    changes = {"recover.method": "regression", "recover.batch_size": 2, "recover.iterations": 1}
    redistill.run(config, "run", changes | {"squeeze.dir": finished / "teacher"})
    assert sum(shown) == 42 and shown.count(0) == 6


def test_own_crops_are_resized_crops():
    x, boxes = torch.randn(2, 3, 16, 16), np.array([[1, 4, 12, 10], [0, 0, 16, 16]])
    views = views_of(x, ViewDraws([own_maps(boxes, np.array([True, False]), 16)], 16, 16))
    expected = F.interpolate(x[:1, :, 1:13, 4:14], 16, mode="bilinear").flip(3)
    # At its edge, a view also blends in the pixels just outside the box.
    torch.testing.assert_close(views[:1, :, 1:-1, 1:-1], expected[:, :, 1:-1, 1:-1])
    torch.testing.assert_close(views[1], x[1])
    group = group_of([convnet()], Recover(views="own"), (0,), range(8))
    assert len(views_at(0, x[[0] * 8], group).unique(dim=0)) == 8


def test_a_group_is_ten_classes_at_several_slots():
    assert make_groups(regression(), range(1000), 10, 224)[1] == GroupKey(tuple(range(10, 20)), range(10))


def test_steps_start_from_real_images_and_lower_each_teachers_loss(data):
    models, settings = [convnet(0), convnet(1)], regression(iterations=30, own_crop_scale=(1, 1), flip=False)
    group = group_of(models, settings, real=data / "train")
    real = group.context.real
    images = [real.cut(real.centres(real.shuffled(index)), 16) for index in range(3)]
    first = starting_images(group)
    for index, own in enumerate(images):
        order = spanning_order(torch.cat([model[:-1](own) for model in models], 1).double(), 2)
        torch.testing.assert_close(first[index::3], own[order])
    last, _ = recovered(group)
    for model in models:
        before, after = (plain_errors(model, x, torch.cat(images)).sum() for x in (first, last))
        assert after < before


def test_it_needs_no_batchnorm_and_a_larger_ipc_keeps_whole_batches(cli, config, tmp_path):
    changes = {"recover.method": "regression", "teacher.model": "no-batchnorm", "recover.ipc": 1}
    redistill.run(config, "grown", changes)
    cli("recover", "--config", config, "--run-dir", "grown", *sets(changes | {"recover.ipc": 2}))
    redistill.run(config, "direct", changes | {"recover.ipc": 2})
    assert contents(tmp_path / "grown/images", "*.png") == contents(tmp_path / "direct/images", "*.png")
