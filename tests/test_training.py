import copy
import math
from dataclasses import replace

import faults
import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import contents, cpu_runtime, logged, sets, student, trained

import redistill
from redistill.jobs.student_batches import replay_keys
from redistill.labels.store import LabelStore
from redistill.recipe.schema import Train
from redistill.store.checkpoints import load_checkpoint, save_checkpoint
from redistill.training.learner import Learner
from redistill.training.losses import student_loss
from redistill.training.muon import orthogonalised, steps_for
from redistill.training.optimiser import learning_rate, make_optimizer


@pytest.fixture
def batch(finished):
    return next(iter(redistill.replay(finished / "images", finished / "labels")))


def test_losses_match_their_formulas(batch):
    outputs = torch.randn(4, 3)
    teacher, ours = (batch.logits / 20).softmax(1), (outputs / 20).softmax(1)
    torch.testing.assert_close(student_loss(Train())(outputs, batch), (teacher * (teacher / ours).log()).sum(1))
    torch.testing.assert_close(
        student_loss(Train(loss="kl_t2"))(outputs, batch), 400 * student_loss(Train())(outputs, batch)
    )
    top, left, bottom, right = batch.plan.mix_box
    pasted = (bottom - top) * (right - left) / 16**2
    mixed = (1 - pasted) * F.one_hot(batch.targets, 3) + pasted * F.one_hot(batch.targets[batch.plan.partners], 3)
    hard = F.cross_entropy(outputs, mixed)
    torch.testing.assert_close(student_loss(Train(labels="hard"))(outputs, batch).mean(), hard)
    both = student_loss(Train(loss="mse", hard_weight=0.025))(outputs, batch).mean()
    torch.testing.assert_close(both, F.mse_loss(outputs, batch.logits) + 0.025 * hard)


def test_schedules_match_their_formulas():
    def lr(step, **settings):
        return learning_rate(Train(lr=2, **settings), step, steps_an_epoch=10, epochs=8)

    assert lr(39) == pytest.approx(1 + math.cos(math.pi * 3 / 8))
    assert lr(39, slowdown=2) == pytest.approx(1 + math.cos(math.pi * 3 / 16))
    assert lr(40, schedule_unit="step") == pytest.approx(1)
    assert lr(29, schedule="linear") == 1.5
    assert lr(4, schedule="constant", warmup_epochs=1) == 1


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.manual_seed(0)), full_matrices=False)
    inner = left.T @ orthogonalised((left * torch.logspace(-5, -3, 6) @ right)[None], torch.float32)[0] @ right.T
    torch.testing.assert_close(inner, inner.diag().diag(), rtol=0, atol=1e-3)
    assert inner.diag().min() > 0.65 and inner.diag().max() < 1.25


def test_padding_changes_no_matrixs_step():
    matrices = [scale * torch.randn(shape) for scale, shape in [(1, (4, 30)), (1e-4, (12, 5)), (0, (3, 3))]]
    alone = [steps_for([matrix], torch.float32)[0].flatten() for matrix in matrices]
    torch.testing.assert_close([*steps_for(matrices, torch.float32)], alone)


@pytest.mark.parametrize("unpadded", [(), ("cpu",)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_matches_torchs_on_hidden_weights_and_adamw_on_the_rest(monkeypatch, unpadded, precision, layout):
    """Of the hidden matrices, two have one shape, one is tall, and one is too wide to be padded."""
    monkeypatch.setattr("redistill.training.muon.UNPADDED_DEVICES", unpadded)
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(*sizes) for sizes in [(3, 8, 3), (5, 20, 1), (3, 8, 3), (300, 4, 3)]]
    ours = torch.nn.Sequential(*layers, torch.nn.Linear(8, 3)).to(memory_format=layout)
    start = [parameter.detach().clone() for parameter in ours.parameters()]
    plain = [torch.nn.Parameter(tensor.clone().flatten(1) if tensor.ndim > 1 else tensor.clone()) for tensor in start]
    runtime = replace(cpu_runtime(), precision=precision)
    optimizers = [
        make_optimizer(ours, Train(optimizer="muon", lr=0.1, weight_decay=0.5), runtime),
        torch.optim.Muon(plain[:8:2], 0.1, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": plain[8:9], "weight_decay": 0.5}, {"params": plain[1::2]}], 0.1, weight_decay=0),
    ]
    for _ in range(3):
        for one, other in zip(ours.parameters(), plain, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone().reshape_as(other)
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours.parameters(), plain, start, strict=True):
        assert (one - other.view_as(one)).norm() < 0.06 * (one - first).norm()  # torch's computes in bf16.


@pytest.mark.parametrize("accumulation", [1, 3, 9])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_steps_match_a_plain_loop_however_the_rows_are_split(batch, accumulation, optimizer):
    torch.manual_seed(0)
    model = faults.no_batchnorm(3)
    settings = Train(optimizer=optimizer, lr=0.01, accumulation=accumulation, temperature=2, weight_decay=0.5, ema=0.25)
    learner = Learner(copy.deepcopy(model), 3, settings, 4, cpu_runtime())
    ours = trained(learner, settings, [batch] * 3)
    groups = [
        {"params": [p for name, p in model.named_parameters() if name.endswith(kind)], "weight_decay": decay}
        for kind, decay in (("weight", 0.5), ("bias", 0))
    ]
    plain = torch.optim.AdamW(groups, 0.01) if optimizer == "adamw" else torch.optim.SGD(groups, 0.01, 0.9)
    average = None
    for step in range(3):
        loss = F.kl_div((model(batch.images) / 2).log_softmax(1), (batch.logits / 2).softmax(1), reduction="batchmean")
        plain.zero_grad()
        loss.backward()
        plain.step()
        torch.testing.assert_close(ours[step], loss.detach())
        now = copy.deepcopy(model.state_dict())
        average = {key: 0.25 * (average or now)[key] + 0.75 * now[key] for key in now}
    torch.testing.assert_close(learner.model.state_dict(), model.state_dict())
    torch.testing.assert_close(learner.result.state_dict(), average)


def test_a_batch_of_one_image_trains_on_batchnorms_running_statistics(batch):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3), torch.nn.BatchNorm1d(3))
    one, settings = replace(batch.sliced(range(1)), total_views=1), Train()
    learner = Learner(copy.deepcopy(model), 3, settings, 4, cpu_runtime())
    (loss,) = trained(learner, settings, [one])
    torch.testing.assert_close(loss, student_loss(settings)(model.eval()(one.images), one)[0].detach())
    assert not torch.equal(learner.model[1].weight, model[1].weight) and learner.model[2].training


def test_norms_and_biases_decay_only_on_request():
    for decay_norms, expected in ((False, 1), (True, 1 - 0.1 * 0.5)):
        norm = torch.nn.BatchNorm1d(2)
        settings = Train(optimizer="sgd", lr=0.1, weight_decay=0.5, decay_norms=decay_norms)
        optimizer = make_optimizer(norm, settings, cpu_runtime())
        norm.weight.grad, norm.bias.grad = torch.zeros(2), torch.zeros(2)
        optimizer.step()
        assert norm.weight.tolist() == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"relabel.mix": "mixup", "runtime.workers": 2, "data.cache_mb": 0.002},
        {"relabel.teacher_mode": "train", "relabel.teacher_group": 2, "relabel.shuffle_tiles": 2},
    ],
)
def test_stored_and_online_labels_give_the_same_student(config, finished, tmp_path, changes):
    changes = {**changes, "squeeze.dir": finished / "teacher", "recover.dir": finished / "images"}
    redistill.run(config, "stored", changes)
    redistill.run(config, "online", {**changes, "train.labels": "online"})
    assert not (tmp_path / "online/labels").exists()
    torch.testing.assert_close(student(tmp_path / "stored"), student(tmp_path / "online"), rtol=0, atol=0)


def test_workers_and_the_cache_change_no_byte(config, finished, tmp_path):
    redistill.run(config, "run", {"runtime.workers": 2, "data.cache_mb": 0.002})
    for stage in ("teacher", "images", "labels", "student"):
        assert contents(tmp_path / "run" / stage) == contents(finished / stage)


@pytest.mark.parametrize("labels", ["stored", "hard"])
def test_the_student_learns(config, finished, labels):
    changes = {"recover.method": "random", "relabel.epochs": 25, "train.lr": 0.005, "train.labels": labels}
    assert redistill.run(config, "run", {**changes, "squeeze.dir": finished / "teacher"}).top1 >= 90


def test_hard_labels_on_a_folder_need_no_teacher(config, data, tmp_path):
    report = redistill.run(config, "run", {"train.labels": "hard", "recover.dir": data / "train", "data.train": None})
    assert report.views == 4 * 42 and not (tmp_path / "run/teacher").exists()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_losses_of_fp32(config, finished, tmp_path, precision):
    changes = {"runtime.precision": precision, "squeeze.dir": finished / "teacher", "recover.ipc": 3}
    redistill.run(config, "run", changes)
    for stage in ("recover", "train"):
        half, full = logged(tmp_path / "run", stage)[0], logged(finished, stage)[0]
        assert half != full and half == pytest.approx(full, rel=0.25 if stage == "train" else 0.02)
    assert all(tensor.element_size() >= 4 for tensor in student(tmp_path / "run").values())


def test_auto_picks_bf16_only_with_the_hardware_and_keeps_its_choice(monkeypatch):
    for has in (False, True):
        monkeypatch.setattr("redistill.runtime.hardware.has_bf16", lambda device, has=has: has)
        runtime = cpu_runtime(precision="auto")
        assert runtime.precision == ("bf16" if has else "fp32")
    earlier = replace(runtime, precision="fp32").choices()
    assert runtime.for_job("recover", 1e20, 10**6, earlier).choices() == earlier
    assert runtime.for_job("recover", 1e9, 10, {**earlier, "hardware": "another"}).choices()["precision"] == "bf16"
    assert not runtime.for_job("recover", 1e9, 10, {}).compile
    assert not replace(runtime, precision="fp32").for_job("train", 1e20, 10**6, {}).compile


def test_epochs_are_reused_only_on_request_in_a_fresh_order(cli, refused, run_dir):
    more = {"train.epochs": 10, "train.dir": "longer"}
    assert "train.reuse_epochs" in refused("train", "--run-dir", run_dir, *sets(more))
    assert "90 views" in cli("train", "--run-dir", run_dir, *sets({**more, "train.reuse_epochs": True}))
    keys = list(replay_keys(range(36), epochs=4, batches=3, seed=0))
    first, second, third = keys[:12], keys[12:24], keys[24:]
    assert first == sorted(second) == sorted(third) and first != second != third
    assert list(replay_keys(range(17, 36), 4, 3, 0)) == keys[17:]


def test_a_student_sees_the_labelled_crops_at_its_own_growing_side(run_dir, monkeypatch):
    seen, passes = [], Learner.micro_batches
    monkeypatch.setattr(Learner, "micro_batches", lambda self, batch: seen.append(batch) or passes(self, batch))
    changes = {"train.dir": "grown", "train.first_image_size": 8, "train.image_size": 32}
    assert redistill.run(None, run_dir, changes).image_size == 32
    assert [batch.images.shape[-1] for batch in seen] == [8] * 3 + [16] * 3 + [24] * 3 + [32] * 3
    stored = next(iter(redistill.replay(run_dir / "images", run_dir / "labels")))
    torch.testing.assert_close(seen[0].images, F.interpolate(stored.images, 8, mode="bilinear", antialias=True))
    torch.testing.assert_close(seen[0].logits, stored.logits)


@pytest.mark.parametrize(("share", "least", "most"), [(1, 1, 1), (0.5, 0.3, 0.7)])
def test_views_inside_a_tile_are_part_of_the_stored_plan(cli, run_dir, share, least, most):
    changes = {"relabel.within_tiles": 2, "relabel.within_tiles_share": share, "relabel.crop_scale": [0.5, 1]}
    cli("relabel", "--run-dir", run_dir, "--overwrite", *sets(changes | {"relabel.epochs": 10}))
    boxes = torch.cat([torch.from_numpy(plan.boxes) for plan, _ in LabelStore(run_dir / "labels")])
    first, last = boxes[:, :2] // 8, (boxes[:, :2] + boxes[:, 2:] - 1) // 8
    inside = (first == last).all(1)
    assert least <= inside.float().mean() <= most and len(first[inside].unique(dim=0)) == 4
    assert "agree" in cli("verify", run_dir / "labels", "--teacher")


def test_a_network_that_checks_its_layers_versions_resumes(tmp_path):
    saved, resumed = (Learner(torchvision.models.MNASNet(0.1, 3), 3, Train(), 4, cpu_runtime()) for _ in "ab")
    save_checkpoint(tmp_path / "checkpoint", 7, saved.state())
    load_checkpoint(tmp_path / "checkpoint").restore(resumed.state(), torch.device("cpu"))
    torch.testing.assert_close(resumed.model.state_dict(), saved.model.state_dict())


def test_a_fused_optimiser_resumes_alike_though_its_parameters_layout_has_changed(tmp_path):
    def stepped(parameter, optimizer, seed):
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(2, 3, 4, 4, generator=torch.manual_seed(seed)))
        optimizer.step()
        return parameter

    saved = torch.nn.Parameter(torch.zeros(2, 3, 4, 4).contiguous(memory_format=torch.channels_last))
    stepped(saved, of_saved := torch.optim.Adam([saved], fused=True), 0)
    save_checkpoint(tmp_path / "checkpoint", 1, {"optimizer": of_saved})
    resumed = torch.nn.Parameter(saved.detach().contiguous())
    of_resumed = torch.optim.Adam([resumed], fused=True)
    load_checkpoint(tmp_path / "checkpoint").restore({"optimizer": of_resumed}, saved.device)
    torch.testing.assert_close(stepped(resumed, of_resumed, 1), stepped(saved, of_saved, 1))
