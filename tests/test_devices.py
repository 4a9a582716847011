"""Each stage's step on the `meta` device, where `.item()` and a stray CPU tensor fail, and on a GPU if there is one."""

from dataclasses import replace

import faults
import pytest
import torch
from support import cpu_runtime, logged, make_images, plain_teacher, recovered, start, student, torchrun, trained, wait

import redistill
from redistill.batches.planner import RandomPlanner
from redistill.batches.views import Views
from redistill.fetcher import BatchKey
from redistill.labels.store import LabelStore
from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.methods.real_images import RealImages
from redistill.models.frozen import Labeller
from redistill.models.whitening import Space
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Augmentation, Recover, Student, Train
from redistill.runtime.metrics import Monitor
from redistill.sources.folder import FolderSource
from redistill.training.learner import Learner

DEVICES = ["meta", pytest.param("cuda:0", marks=pytest.mark.cuda)]


@pytest.fixture
def store(finished):
    return LabelStore(finished / "labels")


def views_on(device, finished, store, plans, capacity=10**6):
    images = FolderSource(finished / "images")
    return Views(images, plans, store.preprocessing, device, capacity)


def context_of(data, finished, settings, runtime):
    preprocessing = LabelStore(finished / "labels").layout.model_info.preprocessing
    space = Space(preprocessing, runtime.device)
    real = RealImages(FolderSource(data / "train"), [0, 1, 2], space, 0)
    return RecoverContext(settings, 0, [lambda: plain_teacher(finished)], space, 3, real, 3, runtime)


def on(device):
    return replace(cpu_runtime(), device=torch.device(device))


def assert_on_and_close(device, result, on_cpu):
    assert result.device == torch.device(device) and result.shape == on_cpu.shape
    if not result.is_meta:
        torch.testing.assert_close(result.cpu(), on_cpu, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        Train(labels="hard", optimizer="muon"),
        Train(accumulation=2, ema=0.9),
        Train(loss="mse", hard_weight=1),
    ],
)
@pytest.mark.parametrize("capacity", [0, 10**6])
def test_a_step_of_squeeze_or_train(finished, store, device, settings, capacity):
    def step(runtime):
        batch = views_on(runtime.device, finished, store, store, capacity)[BatchKey(0, 0)]
        return trained(Learner(plain_teacher(finished), 3, settings, 4, runtime), settings, [batch])[0]

    assert_on_and_close(device, step(on(device)), step(on("cpu")))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [
        Recover(tv_l2=0.1, l2_scale=0.1),
        Recover(loss="regression", views="own"),
        Recover(loss="pool_probe", canvas="smooth", views="own"),
    ],
)
def test_a_step_of_recover(data, finished, store, device, settings):
    def step(runtime):
        context = context_of(data, finished, settings.model_copy(update={"iterations": 1}), runtime)
        return recovered(Group(GroupKey((0, 1, 2), range(1)), context))[1][0]["loss"]

    assert_on_and_close(device, step(on(device)), step(on("cpu")))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "student", [Student(model="convnet", augmentation="none"), Student(model="conv3_in", augmentation="idc")]
)
def test_the_steps_of_best(data, finished, device, student):
    """One class, so it has rivals, and a pretrained teacher. The third step is the young student's turn."""
    settings = Recover(**METHODS["best"] | {"start": "real", "iterations": 3, "options": {"student_steps": 1}})
    context = replace(context_of(data, finished, settings, on(device)), student=student, is_pretrained=True)
    group = Group(GroupKey((1,), range(2)), context)
    context.experts = [[group.network().state_dict()] * 2]
    images, scalars = recovered(group)
    assert images.device == scalars[2]["student_distance"].device == torch.device(device)
    assert images.is_meta or images.isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mix", ["cutmix", "mixup"])
def test_a_step_of_relabel(finished, store, device, mix):
    def step(runtime):
        views = views_on(
            runtime.device, finished, store, RandomPlanner(9, Augmentation(mix=mix, shuffle_tiles=2), 16, 0, "")
        )
        return Labeller([plain_teacher(finished)], views.preprocessing, runtime, [0, 2])(views[BatchKey(0, 0)].images)

    assert_on_and_close(device, step(on(device)), step(on("cpu")))


def test_no_compiler_falls_back_with_one_line(config, finished, tmp_path):
    command = ["-m", "redistill", "run", "--config", config, "--run-dir", "run", "--set", "runtime.compile=true"]
    printed = wait(start(*command, CXX="/no/such/compiler", TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache"))
    assert printed.count("uncompiled") == 1 and "Traceback" not in printed
    torch.testing.assert_close(student(tmp_path / "run"), student(finished), rtol=0, atol=0)


@pytest.mark.cuda
def test_a_training_step_never_waits_for_the_gpu(finished, store):
    runtime = cpu_runtime(device="cuda", precision="auto")
    views = views_on(runtime.device, finished, store, store)
    learner = Learner(plain_teacher(finished), 3, Train(), 4, runtime)
    trained(learner, Train(), [views[BatchKey(0, 0)]])
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss,) = trained(learner, Train(), [views[BatchKey(0, 1)]])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "changes",
    [{"runtime.precision": "fp16"}, {"runtime.compile": True}, *({"recover.method": method} for method in METHODS)],
)
def test_a_whole_run_on_the_gpu_has_the_cpus_losses(cli, config, finished, tmp_path, changes):
    shared = {"squeeze.dir": finished / "teacher", "recover.method": changes.get("recover.method", "sre2l")}
    shared |= {"experts.runs": 1, "experts.epochs": 2, "experts.snapshots": 3, "recover.iterations": 1}
    redistill.run(config, "cpu", shared)
    redistill.run(config, "gpu", shared | {"runtime.device": "cuda"} | changes)
    for stage in ("recover", "train"):
        assert logged(tmp_path / "gpu", stage)[:1] == pytest.approx(logged(tmp_path / "cpu", stage)[:1], rel=0.1)
    assert "sampled batches agree" in cli("verify", "gpu", "--teacher")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "changes",
    [
        {"train.model": "conv3_in", "train.augmentation": "dsa"},
        {"data.whiten": "zca"},
        {"train.labels": "image"},
        {"recover.method": "probe", "recover.options.learn_labels": True, "train.labels": "own"},
        {"runtime.compile": True, "runtime.precision": "bf16"},
    ],
)
def test_on_the_gpu_a_stopped_run_resumes_and_takes_more_classes(config, tmp_path, monkeypatch, changes):
    """Each group has one class, so the others are its rivals."""
    plain = {"recover.method": "best", "train.labels": "hard", "experts.epochs": 2, "runtime.device": "cuda"}
    changes = plain | {"relabel.epochs": 20, "train.lr": 0.005} | changes
    with monkeypatch.context() as patch, pytest.raises(redistill.Stopped):
        patch.setattr(Monitor, "advance", faults.advance_with_fault("recover:4:SIGTERM"))
        redistill.run(config, "run", changes)
    assert redistill.run(config, "run", changes).top1 > 60
    if "data.whiten" not in changes:
        assert len(redistill.add("run", make_images(tmp_path / "new", 4, ["dog"], seed=5), out="more").classes) == 4


@pytest.mark.cuda
def test_two_gpus_with_synced_batchnorm(config):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = [
        "-m",
        "redistill",
        "run",
        "--config",
        config,
        "--set",
        "runtime.device=cuda",
        "train.sync_batchnorm=true",
    ]
    assert "on cuda x 2" in wait(torchrun(2, *command))
