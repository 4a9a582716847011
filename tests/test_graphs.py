"""Each step's computing half is one graph, whatever it drew, which is what a CUDA graph needs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import PLAIN, cpu_runtime, group_of, make_images, with_random_statistics
from test_best import stage_of
from test_papers import begun
from test_plugins import registries_as_they_were  # noqa: F401 (a fixture)
from torch import nn

import redistill
from redistill.batches.planner import RandomPlanner
from redistill.batches.render import Crops, Mix, crop_batch, mix_and_normalise, normalised
from redistill.methods.group import Group
from redistill.methods.views import draw_views, views_of
from redistill.models.frozen import Labeller
from redistill.models.registry import build_model
from redistill.planning.costs import noise_batch
from redistill.recipe.schema import Recover, Relabel, RuntimeSettings, Train
from redistill.runtime import compiling
from redistill.stages.recover import Recover as Stage
from redistill.training.learner import Learner
from redistill.training.losses import student_loss


def graphs_for(function, calls, learnt=()):
    """How many graphs `function` needs for all these arguments. Its values and gradients must be the eager ones."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=counting, fullgraph=True, dynamic=False)
    for arguments in calls:
        losses = [way(*arguments) for way in (compiled, function)]
        torch.testing.assert_close(*losses)
        if learnt:
            ours, eager = (torch.cat([g.flatten() for g in torch.autograd.grad(loss, learnt)]) for loss in losses)
            assert ours.dist(eager) < 5e-3 * eager.norm()  # Rounding can put a value on the other side of a ReLU.
    return len(graphs)


def convnet():
    return with_random_statistics(build_model("convnet", 3, 3, 16))


@pytest.mark.parametrize("views", ["shared", "own"])
def test_sre2l(views):
    group = group_of([convnet()], Recover(views=views))
    loop = Stage(group).algorithm

    def loss(draws):
        return loop.objective(views_of(loop.canvas(), draws))["loss"]

    calls = [group.begin_step(step) or [draw_views(16, group)] for step in range(5)]
    loss(*calls[0])  # The teacher is made ready at its first use.
    assert graphs_for(loss, calls, loop.learnt) == 1


@pytest.mark.parametrize(("model", "augmentation", "graphs"), [("convnet", "none", 2), ("conv3_in", "idc", 2)])
def test_best(tmp_path, model, augmentation, graphs):
    """One for the snapshots, whose layers are made faster, and one for the student."""
    stage = stage_of(tmp_path, model, (0, 1, 2), augmentation, options={"student_steps": 1})
    best = stage.algorithm
    stage.step(0)
    stage.step(2)

    def loss(network, draws):
        return sum(best.views_and_loss(stage.group.targets, network, draws, best.bank[0])[1:])

    networks = [*best.snapshots, best.student] * 3
    calls = [(network, best.drawn(seed, stage.group.shape)) for seed, network in enumerate(networks)]
    assert graphs_for(loss, calls, list(best.canvas.parameters())) == graphs


@pytest.mark.parametrize("mix", ["cutmix", "mixup"])
def test_relabel_and_train(mix):
    cpu, stack = torch.device("cpu"), torch.randint(256, (8, 20, 20, 3), dtype=torch.uint8)
    planner, statistics = RandomPlanner(8, Relabel(batch_size=4, mix=mix), 16, 0, "test"), PLAIN.tensors(cpu)
    plans = [planner.plan(epoch, 0, lambda indices: np.full((len(indices), 2), 20)) for epoch in range(4)]
    draws = [(Crops.of(plan, slice(None), (20, 20), 16, cpu), Mix.of(plan, 4, (16, 16, 3), cpu)) for plan in plans]

    def views(crops, mix):
        return normalised(mix.blend(crops.cut(stack)), *statistics)

    for plan, drawn in zip(plans, draws, strict=True):
        assert views(*drawn).equal(mix_and_normalise(crop_batch(stack, plan, 16), plan, 4, *statistics))
    teacher, batch = Labeller([convnet()], PLAIN, cpu_runtime()), noise_batch(4, (3, 3, 16), cpu)
    assert graphs_for(lambda *drawn: teacher(views(*drawn)), draws) == 1
    student, loss = Learner(build_model("convnet", 3, 3, 16), 3, Train(), 4, cpu_runtime()), student_loss(Train())
    learnt = [*student.model.parameters()]
    assert graphs_for(lambda *drawn: loss(student(views(*drawn)), batch).sum(), draws, learnt) == 1


@pytest.fixture
def graphs(monkeypatch):
    """Those that a compiling runtime traces. They run with their backward traced too, but no C++ is built."""
    traced, compile_it = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_it(function, backend=backend, fullgraph=True))
    return traced


def small(num_classes, dropout=0):
    layers = [nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(64, num_classes))


@pytest.mark.parametrize(
    ("method", "dropout", "options", "count"),
    [
        ("dm", 0, {}, 2),
        ("dsa", 0, {"network_epochs": 1, "real_images": 2}, 3),
        ("mtt", 0, {"unroll": 2, "lr": 1.0}, 2),
        ("mtt", 0.5, {"unroll": 2, "lr": 1.0}, 0),
        ("dance", 0, {}, 3),
    ],
)
def test_a_papers_method_compiles_once_for_all_its_networks(
    tmp_path, monkeypatch, graphs, method, dropout, options, count
):
    monkeypatch.setattr(Group, "part_size", 2)
    redistill.register_model("small")(lambda num_classes: small(num_classes, dropout))
    real, moves = make_images(tmp_path, 4), []
    for runtime in (cpu_runtime(), replace(cpu_runtime(), compile=True)):
        torch.manual_seed(0)
        stage, start, *_ = begun(method, real, "small", runtime=runtime, **options)
        for step in range(3):
            stage.step(step)
        moves.append((stage.result().images - start).detach())
    assert len(graphs) == count and moves[0].any() and moves[0].dist(moves[1]) < 1e-3 * moves[0].norm()


def test_a_later_group_of_best_compiles_nothing(tmp_path, graphs):
    redistill.register_model("small")(lambda num_classes: small(num_classes))
    runtime, counts = replace(cpu_runtime(), compile=True), []
    first = stage_of(tmp_path, "small", (0,), "none", runtime, options={"student_steps": 1})
    for stage in (first, Stage(Group(first.group.key._replace(classes=(1,)), first.group.context))):
        for step in range(3):
            stage.step(step)
        counts.append(len(graphs))
    assert counts == [3, 3]


def test_only_short_steps_of_one_gpu_become_cuda_graphs(monkeypatch):
    monkeypatch.setattr(compiling, "compiler_works", lambda device: True)
    monkeypatch.setattr("redistill.runtime.hardware.describe", str)
    on_cpu = replace(cpu_runtime(), settings=RuntimeSettings(compile=True))
    on_gpu = replace(on_cpu, device=torch.device("cuda"))
    assert on_gpu.for_job("recover", 7e14, 1000, {}).cuda_graphs
    assert not on_gpu.for_job("train", 1e16, 1000, {}).cuda_graphs
    assert not on_cpu.for_job("recover", 7e14, 1000, {}).cuda_graphs
    assert [compiling.waits_on_launches(on_gpu.device, stage, 1, 1, 8) for stage in ("recover", "train")] == [
        True,
        False,
    ]


def test_what_a_cuda_graph_gives_outlives_its_next_replay(monkeypatch):
    static = torch.zeros(2)
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda x: {"loss": static.copy_(x)})
    replayed = compiling.Compiled(None, [2], enabled=True, cuda_graphs=True)
    assert [result["loss"][0] for result in [replayed(torch.ones(2)), replayed(torch.zeros(2))]] == [1, 0]
