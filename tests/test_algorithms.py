"""`register_algorithm`: its experts, its student, its results, and the space that it works in."""

import json
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import faults
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file
from support import ROOT, contents, cpu_runtime, group_of, logged, pixels_of, sets, start, student, torchrun, wait
from test_plugins import registries_as_they_were  # noqa: F401 (a fixture)

import redistill
from redistill import RedistillError
from redistill.models.registry import build_model
from redistill.recipe.schema import Recover, Student
from redistill.runtime.metrics import Monitor

EXAMPLE = ROOT / "examples/expert_features.py"
PLAIN_RUN = {"teacher.model": "none", "train.labels": "hard", "recover.start": "real", "recover.algorithm": "mine"}
SEEN = []


class Plain(torch.nn.Module):
    """It adds 1 to the images at each step."""

    def __init__(self, group, start):
        super().__init__()
        self.group, self.images = group, torch.nn.Parameter(start)
        SEEN.append((group, start.clone()))

    def step(self):
        self.images.data += 1
        return {"mean": self.images.mean()}

    def result(self):
        return redistill.Distilled(self.images)


def register(kind=Plain, **declarations):
    SEEN.clear()
    redistill.register_algorithm("mine", **{"teacher": False, "real_images": True} | declarations)(kind)


AT_EXIT = """
import atexit, gc
from redistill.runtime.ranks import Ranks

gc.disable()
atexit.register(lambda: print(f"held: {sum(type(one) is Ranks and one.size > 1 for one in gc.get_objects())}."))
"""


def test_ranks_let_go_of_their_group_before_python_exits(config, tmp_path):
    (tmp_path / "at_exit.py").write_text(AT_EXIT)
    command = ["-m", "redistill", "recover", "--config", config, "--run-dir", "run", "--plugin", "at_exit.py"]
    changes = {"recover.method": "random", "train.labels": "hard", "teacher.model": "none"}
    assert wait(torchrun(2, *command, *sets(changes))).count("held: 0.") == 2


def test_the_example_gives_the_same_bytes_when_killed_twice_and_resumed_on_two_ranks(config, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    runpy.run_path(str(EXAMPLE))
    changes = {"recover.method": "expert_features", "train.labels": "own", "runtime.checkpoint_seconds": 0}
    changes |= {"experts.batch_size": 21, "recover.options.real_images": 4, "train.augmentation": "dsa"}
    redistill.run(config, "whole", changes)
    command = ["-m", "redistill", "recover", "--config", config, "--run-dir", "run", "--plugin", EXAMPLE]
    command += ["--plugin", "faults", *sets(changes)]
    wait(start(*command, FAULT="experts:9:SIGKILL"), -signal.SIGKILL)
    wait(start(*command, FAULT="recover:9:SIGKILL"), -signal.SIGKILL)
    assert contents(tmp_path / "run/images", ".checkpoint-1-0*") and "will go on" in wait(torchrun(2, *command))
    for folder, count in (("experts", 8), ("images", 10)):
        resumed, whole = (contents(tmp_path / run / folder, "*.[ps]*") for run in ("run", "whole"))
        assert len(whole) == count and resumed == whole
    assert json.loads((tmp_path / "whole/student/report.json").read_text())["labels"] == "image"
    assert not (tmp_path / "whole/teacher").exists()


def test_experts_are_snapshots_of_the_students_training_by_squeezes_step(cli, config, tmp_path):
    register(experts=True, whole_set=True)
    changes = PLAIN_RUN | {"train.model": "no-batchnorm", "experts.runs": 2, "experts.snapshots": 3}
    changes |= {"experts.schedule": "constant", "experts.warmup_epochs": 0, "experts.batch_size": 14}
    printed = cli("recover", "--config", config, "--run-dir", "four", *sets(changes | {"experts.epochs": 4}))
    assert "2 × no-batchnorm for 4 epochs" in printed and "one rank makes them all" in printed
    ((group, first),) = SEEN
    assert len(first) == 9 and [len(run) for run in group.experts] == [3, 3]
    network, real = group.network(), torch.cat([group.real(index, 14) for index in range(3)])
    losses = []
    for weights in group.experts[1]:
        network.load_state_dict(weights)
        losses.append(F.cross_entropy(network(real), torch.arange(42) // 14))
    assert losses[0] > losses[1] > losses[2]
    assert not group.experts[0][0]["0.weight"].equal(group.experts[1][0]["0.weight"])

    cli("recover", "--config", config, "--run-dir", "two", *sets(changes | {"experts.epochs": 2}))
    torch.testing.assert_close(SEEN[1][0].experts[1][-1], group.experts[1][1], rtol=0, atol=0)
    printed = cli("recover", "--run-dir", "two", "--overwrite", "--set", "recover.iterations=2")
    assert "experts  done" in printed
    assert "recover  will redo" in cli("recover", "--run-dir", "two", "--overwrite", "--set", "experts.lr=0.1")


def test_another_student_never_redoes_recover(cli, refused, config, tmp_path):
    register(experts=True)
    changes = PLAIN_RUN | {"experts.epochs": 1, "experts.runs": 1, "train.model": "no-batchnorm"}
    assert "for no-batchnorm with the augmentation none" in cli(
        "run", "--config", config, "--run-dir", "run", *sets(changes)
    )
    other = sets(changes | {"train.model": "convnet", "train.augmentation": "dsa", "train.dir": "second"})
    assert cli("run", "--config", config, "--run-dir", "run", *other).count("done, in") == 2
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["recover"]["student"]["model"] == "no-batchnorm"
    assert "recover.student" in refused("run", "--run-dir", "run", "--set", "recover.student.model=convnet")
    SEEN.clear()
    del changes["train.model"]
    redistill.compare(
        config, {"train.model": ["no-batchnorm", "with-dropout"]}, seeds=1, out="table", overrides=changes
    )
    assert [group.context.student.model for group, _ in SEEN] == ["convnet"] * 3  # One set, of three groups.


@pytest.mark.parametrize("name", ["dsa", "idc", "idc-matching", "mine"])
def test_batches_share_one_differentiable_draw_and_a_lone_batch_does_not(name):
    redistill.register_augmentation("mine")(lambda x, generator: x * torch.rand(len(x), 1, 1, 1, generator=generator))
    group = group_of([], Recover())
    group.context.student = Student(model="convnet", augmentation=name)
    image, alike, changed = torch.randn(1, 3, 16, 16, requires_grad=True), [], []
    for step in range(12):
        group.begin_step(step)
        one, other = group.augment(image.expand(3, -1, -1, -1), image.expand(5, -1, -1, -1))
        torch.testing.assert_close(torch.cat([one, other]), one[:1].expand(8, -1, -1, -1))
        assert torch.autograd.grad(other.square().sum(), image)[0].any()
        lone = group.augment(image.expand(8, -1, -1, -1))
        alike.append(bool((lone == lone[0]).all()))
        changed.append(not one[0].equal(image[0]))
    assert sum(alike) <= 1 and sum(changed) >= 8


def test_a_network_is_the_plain_model_in_the_runs_precision():
    group, images = group_of([], Recover(), runtime=cpu_runtime(precision="bf16")), torch.randn(4, 3, 16, 16)
    network, plain = group.network("conv3_in"), build_model("conv3_in", 3, 3, 16)
    plain.load_state_dict(network.state_dict())
    logits, features = group.embed(network, images)
    assert logits.dtype == features.dtype == torch.float32 and logits.equal(logits.bfloat16().float())
    torch.testing.assert_close(logits, plain(images), rtol=0.05, atol=0.02)
    torch.testing.assert_close(features, plain[:-1](images), rtol=0.05, atol=0.05)
    assert group_of([], Recover(), runtime=cpu_runtime(precision="fp16")).network()(images).dtype == torch.float32


def test_float_values_a_learnt_rate_and_stored_codes_reach_the_student(cli, config, tmp_path):
    class Rich(Plain):
        def result(self):
            rate = 0.01 * (1 + self.group.classes[0])
            return redistill.Distilled(self.images, student_lr=rate, stored={"codes": torch.ones(5)})

    seen = []
    register(Rich)
    redistill.register_augmentation("spy")(lambda images, generator: seen.append(images) or images)
    changes = PLAIN_RUN | {"recover.format": "float", "train.lr": "own", "train.augmentation": "spy"}
    changes |= {"relabel.crop": "none", "relabel.mix": "none", "relabel.flip": False, "relabel.epochs": 1}
    redistill.run(config, "run", changes)
    made = torch.cat([first for _, first in SEEN]) + 6
    torch.testing.assert_close(load_file(tmp_path / "run/images/original.safetensors")["images"], made)
    assert torch.cdist(torch.cat(seen).flatten(1), made.flatten(1)).amin(0).max() < 0.5
    assert logged(tmp_path / "run", "train", "lr")[0] == pytest.approx(0.02)
    assert json.loads((tmp_path / "run/images/manifest.json").read_text())["details"]["stored_bytes"] == 60
    assert np.array(redistill.dataset("run")[0][0]).min() == 255
    assert cli("run", "--run-dir", "run").count("done, in") == 2


def test_a_rate_of_its_own_is_refused_for_a_set_without_one(refused, config):
    assert "no learning rate" in refused("run", "--config", config, "--set", "train.lr=own")


@pytest.mark.parametrize("labels", ["hard", "stored"])
def test_under_zca_every_stage_sees_whitened_images(cli, config, data, tmp_path, monkeypatch, labels):
    class Still(Plain):
        def step(self):
            return {}

    inputs = {"teacher": [], "student": []}
    for name, seen in inputs.items():

        def spy(num_classes, seen=seen):
            network = faults.no_batchnorm(num_classes)
            network.register_forward_pre_hook(lambda _, x: seen.append(x[0].detach()) if x[0].any() else None)
            return network

        redistill.register_model(f"spy-{name}", spy)
    register(Still, teacher=True, experts=True)
    changes = PLAIN_RUN | {"teacher.model": "spy-teacher", "train.model": "spy-student", "train.labels": labels}
    changes |= {"data.whiten": "zca", "experts.runs": 1, "experts.epochs": 1, "squeeze.epochs": 1, "relabel.epochs": 1}
    for stage in ("squeeze", "experts", "relabel"):
        changes |= {f"{stage}.crop": "none", f"{stage}.mix": "none", f"{stage}.flip": False}
    monkeypatch.setattr("redistill.jobs.squeeze.require_above_chance", lambda *_: None)
    monkeypatch.setattr("redistill.pipeline.check_teacher", lambda *_: None)
    monkeypatch.setattr("redistill.jobs.train.sample_answers", lambda *_: [])
    redistill.run(config, "run", changes)

    def pixels(folder):
        return pixels_of(sorted(folder.rglob("*.png")), SimpleNamespace(mean=[0.0], std=[1.0])).flatten(1).double()

    train, both = pixels(data / "train"), pixels(data)
    variances, directions = torch.linalg.eigh(train.T.cov())
    whitened = ((both - train.mean(0)) @ directions / (variances + 0.1).sqrt() @ directions.T).float()
    group, first = SEEN[0]
    group.teacher(first)
    of_networks = [
        torch.cat([x for x in seen if x.flatten(1).std(0).sum() > 0 or len(x) == 1]) for seen in inputs.values()
    ]
    for seen in (first, group.real(2, 3), *of_networks):
        assert torch.cdist(seen.flatten(1), whitened).amin(1).max() < 0.02
    assert all(len(seen) >= 42 + 15 for seen in of_networks)
    saved = [path.read_bytes() for path in (tmp_path / "run/images").rglob("*.png")]
    redistill.run(config, "plain", {"recover.method": "random", "teacher.model": "none", "train.labels": "hard"})
    assert sorted(saved) == sorted(contents(tmp_path / "plain/images", "*.png").values())
    assert "whitening.matrix" in student(tmp_path / "run") and "will" not in cli("run", "--run-dir", "run")


def test_a_file_that_an_option_names_is_an_input(config, tmp_path):
    @redistill.register_start("mine", teacher=False)
    def from_a_file(group, file: Path):
        return torch.full(group.shape, float(file.read_text()))

    changes = PLAIN_RUN | {"recover.start": "mine", "recover.algorithm": "default", "recover.optimise": False}
    changes["recover.options.file"] = "level.txt"
    with pytest.raises(RedistillError, match=r"recover.options.file is level.txt, which does not exist"):
        redistill.run(config, "run", changes)
    (tmp_path / "level.txt").write_text("0")
    redistill.run(config, "run", changes)
    (tmp_path / "level.txt").write_text("1")
    with pytest.raises(RedistillError, match=r"its input changed: the content of recover.options.file"):
        redistill.run(config, "run", changes)


def test_schedulers_and_optimisers_in_a_list_resume(config, tmp_path, monkeypatch):
    class Scheduled(Plain):
        def __init__(self, group, start):
            super().__init__(group, start)
            self.optimizers = [torch.optim.SGD([self.images], 0.1, momentum=0.9)]
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 2, 0.5)

        def step(self):
            self.images.grad = torch.randn_like(self.images)
            self.optimizers[0].step()
            self.scheduler.step()
            return {}

    register(Scheduled)
    redistill.run(config, "whole", PLAIN_RUN)
    with monkeypatch.context() as patch, pytest.raises(redistill.Stopped):
        patch.setattr(Monitor, "advance", faults.advance_with_fault("recover:3:SIGTERM"))
        redistill.run(config, "run", PLAIN_RUN)
    redistill.run(config, "run", PLAIN_RUN)
    assert contents(tmp_path / "run/images") == contents(tmp_path / "whole/images")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self: None}, "must give a dict of scalars"),
        ({"result": lambda self: self.images}, "must be a redistill.Distilled"),
        ({"result": lambda self: redistill.Distilled(self.images[1:])}, "must give images of"),
        ({"result": lambda self: redistill.Distilled(self.images, torch.zeros(3))}, "labels of recover.algorithm"),
        ({"step": lambda self: self.group.experts}, "registered with experts=True"),
        ({"step": lambda self: {"x": self.images.data.mul_(torch.nan).sum()}}, "NaN or infinite"),
    ],
)
def test_an_algorithm_that_breaks_its_contract_is_told_how(config, members, message):
    register(type("Broken", (Plain,), members))
    with pytest.raises(RedistillError, match=message):
        redistill.run(config, "run", PLAIN_RUN)


def test_a_tensor_that_no_checkpoint_would_hold_is_refused(config):
    class Loose(Plain):
        def __init__(self, group, start):
            super().__init__(group, start)
            self.optimizer = torch.optim.SGD([start.clone().requires_grad_()], 0.1)

    register(Loose)
    with pytest.raises(RedistillError, match="could not resume"):
        redistill.run(config, "run", PLAIN_RUN)
