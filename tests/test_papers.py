"""DM, DSA, MTT and DANCE, each beside its paper's algorithm written plainly, and the protocol of IDC."""

import copy

import faults  # noqa: F401 (registers models)
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import PLAIN, group_of, make_images, pixels_of
from test_plugins import registries_as_they_were  # noqa: F401 (a fixture)
from torch import nn
from torch.func import functional_call

import redistill
from redistill.models.registry import build_model
from redistill.planning.timing import TensorMeter
from redistill.recipe.loading import load_recipe
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover, Student
from redistill.stages.recover import Recover as Stage
from redistill.training.optimiser import learning_rate


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("real"), 5)


def begun(method, real, model="conv3_in", mosaic=1, runtime=None, **options):
    """The stage, its start by class, the real images by class, and every network that the group hands out."""
    group = group_of(
        [], Recover(**METHODS[method] | {"options": options, "mosaic": mosaic}), real=real, runtime=runtime
    )
    group.context.student, handed = Student(model=model, augmentation="none"), []
    first = build_model(model, 3, 3, 16).state_dict()
    drift = {key: 0.01 * torch.randn(value.shape) for key, value in first.items() if value.is_floating_point()}
    group.context.experts = [[first | {key: first[key] + n * drift[key].abs() for key in drift} for n in range(3)]]
    new, group.part_size = group.network, group.part_size  # The network that measures it is not handed out.

    def network():
        handed.append(build_model(model, 3, 3, 16))
        ours = new()
        ours.load_state_dict(handed[-1].state_dict())
        return ours

    group.network = network
    stage = Stage(group)
    start = stage.result().images.detach().clone().requires_grad_()
    return stage, start, pixels_of(sorted(real.rglob("*.png")), PLAIN).split(5), handed


def assert_moved_alike(stage, start, expected):
    moved = expected - start
    assert moved.any() and ((stage.result().images - start) - moved).norm() < 2e-3 * moved.norm()


def test_dm(real):
    stage, start, photos, handed = begun("dm", real, lr=2.0)
    ours, features = stage.step(0)["loss"], handed[-1][:-1]
    loss = sum((features(photos[c]).mean(0) - features(start[c::3]).mean(0)).square().sum() for c in range(3))
    torch.testing.assert_close(ours, loss, rtol=1e-4, atol=0)
    assert_moved_alike(stage, start, start - 2 * torch.autograd.grad(loss, start)[0])


def test_dsa_and_its_networks_training(real, monkeypatch):
    monkeypatch.setattr("redistill.methods.group.Group.part_size", 3)
    stage, start, photos, handed = begun("dsa", real, network_epochs=1)
    ours, network, loss = stage.step(0)["loss"], handed[-1], 0
    for c in range(3):
        losses = [F.cross_entropy(network(x), torch.full([len(x)], c)) for x in (photos[c], start[c::3])]
        of_real, own = (torch.autograd.grad(each, network.parameters(), create_graph=True) for each in losses)
        for a, b in ((a.detach().flatten(1), b.flatten(1)) for a, b in zip(of_real, own, strict=True) if a.ndim > 1):
            loss = loss + (1 - (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-6)).sum()
    torch.testing.assert_close(ours, loss, rtol=1e-4, atol=0)
    assert_moved_alike(stage, start, start - 0.1 * torch.autograd.grad(loss, start)[0])

    F.cross_entropy(network(stage.result().images.detach()), torch.arange(6) % 3).backward()
    trained = [weight - 0.01 * weight.grad for weight in network.parameters()]
    torch.testing.assert_close([*stage.algorithm.network.parameters()], trained, rtol=0, atol=1e-5)
    made = len(handed)
    assert [(stage.step(number), len(handed) - made)[1] for number in (1, 2)] == [0, 1]  # Two images a class.


@pytest.mark.parametrize("model", ["conv3_in", "convnet"])
def test_mtts_gradient_is_that_of_the_whole_unrolled_graph(real, model):
    stage, start, _, handed = begun("mtt", real, model, unroll=3, lr=0.01, student_lr=0.001, lr_of_student_lr=1e-9)
    ours, network, rate = stage.step(0), handed[-1], torch.tensor(0.001, requires_grad=True)
    first, _, goal = (
        {name: snapshot[name] for name, _ in network.named_parameters()} for snapshot in stage.group.experts[0]
    )
    weights = {name: weight.clone().requires_grad_() for name, weight in first.items()}
    for _ in range(3):
        entropy = F.cross_entropy(functional_call(network, weights, start), torch.arange(6) % 3)
        gradients = torch.autograd.grad(entropy, [*weights.values()], create_graph=True)
        weights = {name: weights[name] - rate * gradient for name, gradient in zip(weights, gradients, strict=True)}
    left, whole = (sum((one[name] - goal[name]).square().sum() for name in goal) for one in (weights, first))
    torch.testing.assert_close(ours["loss"], left / whole)
    expected = torch.autograd.grad(left / whole, [start, rate])
    for group, gradient in zip(stage.algorithm.optimizer.param_groups, expected, strict=True):
        taken = stage.algorithm.optimizer.state[group["params"][0]]["momentum_buffer"]
        assert (taken - gradient).norm() < 5e-3 * gradient.norm()


def test_mtt_keeps_no_activations_of_its_unrolled_steps(real):
    peaks = []
    for unroll in (2, 12):
        stage = begun("mtt", real, "no-batchnorm", unroll=unroll)[0]
        with TensorMeter() as meter:
            peaks.append(meter.peak_of(lambda: stage.step(0)))  # noqa: B023
    views, weights = 6 * 3 * 16 * 16 * 4, 323 * 4
    assert (peaks[1] - peaks[0]) / 10 < 2.1 * views + weights  # One step's activations are twice that.


@pytest.mark.parametrize("method", ["dsa", "mtt"])
def test_second_derivatives_pass_through_attention_and_a_lone_image_through_batchnorm(real, method, monkeypatch):
    @redistill.register_model("attentive")
    def attentive(num_classes):
        layers = [nn.Conv2d(3, 8, 8, 8), nn.Flatten(2), nn.TransformerEncoderLayer(4, 1, 8, 0, batch_first=True)]
        return nn.Sequential(*layers, nn.Flatten(), nn.BatchNorm1d(32), nn.Linear(32, num_classes))

    monkeypatch.setattr("redistill.methods.dsa._NETWORK_BATCH", 5)
    options = {"batch_size": 5, "unroll": 2} if method == "mtt" else {"network_epochs": 1}
    stage, start, *_ = begun(method, real, "attentive", **options)
    assert stage.step(0)["loss"].isfinite() and not stage.result().images.equal(start)


def test_mtt_refuses_experts_that_do_not_move(data):
    changes = {"data.train": data / "train", "data.whiten": "none", "experts.runs": 1, "experts.epochs": 1}
    with pytest.raises(redistill.RedistillError, match=r"Raise experts\.epochs"):
        redistill.run("cifar10-mtt", "run", changes | {"train.model": "no-batchnorm"})


def test_dance(real):
    redistill.register_augmentation("idc-matching")(lambda images, generator: images)
    stage, start, photos, handed = begun("dance", real, mosaic=2)
    asked, mixed = [], stage.group.between
    stage.group.between = lambda *arguments: asked.append(arguments) or mixed(*arguments)
    stage.step(0)
    between, trained = handed[-1], copy.deepcopy(handed[-1])
    (first, _, last), share = stage.group.experts[0], asked[0][2]
    between.load_state_dict({key: (1 - share) * first[key] + share * last[key] for key in first})
    trained.load_state_dict(last)
    pixels = (start.detach() / 4 + 0.5).requires_grad_()
    optimizer = torch.optim.SGD([pixels], 0.01 * 2, momentum=0.5)
    for c in [0, 1, 2, 3, 4, 5]:
        own = F.interpolate((pixels[c % 3 :: 3] - 0.5) * 4, 16, mode="bilinear")
        optimizer.zero_grad()
        if c < 3:
            (between[:-1](photos[c]).mean(0) - between[:-1](own).mean(0)).square().sum().backward()
        else:
            F.cross_entropy(trained(own), torch.full([8], c - 3)).backward()
        optimizer.step()
    assert start.shape == (24, 3, 8, 8)
    assert_moved_alike(stage, start, (pixels.clamp(0, 1) - 0.5) * 4)


def test_a_step_of_mtt_at_most_halves_the_students_rate(real):
    stage, *_ = begun("mtt", real, unroll=2, lr=0.01, student_lr=0.5, lr_of_student_lr=1.0)
    assert stage.step(0)["student_lr"] == 0.25


@pytest.mark.parametrize("method", ["dm", "dsa", "mtt", "dance"])
def test_each_papers_recipe_runs_beside_its_baseline(data, method):
    changes = {"data.train": data / "train", "data.val": data / "val", "recover.ipc": 1, "recover.iterations": 2}
    changes |= {"relabel.epochs": 2, "train.model": "no-batchnorm", "runtime.precision": "fp32"}
    if method in ("mtt", "dance"):
        changes |= {"experts.runs": 1, "experts.epochs": 2, "experts.snapshots": 3}
    if method == "mtt":  # The paper's rates diverge beside an expert that has barely moved.
        changes |= {"recover.options.lr": 0.01, "recover.options.lr_of_student_lr": 1e-9}
    (row,) = redistill.compare(f"cifar10-{method}", {}, seeds=1, out="table", overrides=changes)["rows"]
    assert "error" not in row and len(row["top1"]) == len(row["baselines"]["random"]["top1"]) == 1


@pytest.mark.parametrize(("name", "weights"), [("alexnet_dc", 1_872_202), ("vgg11_dc", 9_231_114)])
def test_the_networks_of_other_architectures_have_the_papers_sizes(name, weights):
    """The counts are those of the classes in the DC paper's repository."""
    assert sum(weight.numel() for weight in build_model(name, 10, 3, 32).parameters()) == weights
    for channels, size in ((1, 28), (3, 64)):
        assert build_model(name, 7, channels, size)(torch.zeros(2, channels, size, size)).shape == (2, 7)


def test_idcs_student_sees_each_tile_once_an_epoch_and_mixes_after_augmenting(data, tmp_path):
    before, after = [], []

    @redistill.register_augmentation("idc", before_mix=True)
    def numbered(images, generator):
        before.append(images)
        return torch.arange(len(images)).float()[:, None, None, None].expand_as(images)

    redistill.register_student_loss("watched")(lambda outputs, batch: after.append(batch) or outputs.sum(1))
    changes = {"data.train": data / "train", "data.val": data / "val", "recover.method": "random", "recover.ipc": 2}
    changes |= {"recover.mosaic": 2, "relabel.epochs": 40, "train.model": "no-batchnorm", "train.loss": "watched"}
    redistill.run("cifar10-idc", "run", changes | {"data.mean": [0.0], "data.std": [1.0]})
    tiles = torch.from_numpy(np.stack([tile for tile, _ in redistill.dataset("run")])).permute(0, 3, 1, 2) / 255
    enlarged = F.interpolate(tiles, 16, mode="bilinear")
    for images in before:
        nearest = torch.cdist(images.flatten(1), enlarged.flatten(1), p=torch.inf).min(1)
        assert sorted(nearest.indices.tolist()) == list(range(24)) and nearest.values.max() < 2 / 255
    assert len(after) == 40 and 10 <= sum(batch.own_share == 1 for batch in after) <= 30
    for batch in after:
        own = (batch.images == torch.arange(24)[:, None, None, None]).float().mean((1, 2, 3))
        assert own.min() == pytest.approx(batch.own_share)

    settings = load_recipe("cifar10-idc").train
    rates = [learning_rate(settings, 7 * epoch, 7, 1000) for epoch in (665, 666, 832, 833)]
    assert rates == pytest.approx([0.01, 0.002, 0.002, 0.0004])
