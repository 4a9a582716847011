import json
import shutil
from functools import partial

import pytest
import torch
import torchvision.transforms.functional as TF
from support import make_images, plain_teacher, replayed, student
from torch.utils.data import DataLoader, default_collate
from torchvision.datasets import ImageFolder

import redistill
from redistill import FKDDataLoader, ImageFolder_FKD_MIX, RedistillError
from redistill.models.registry import build_model


@pytest.fixture(scope="module", params=["cutmix", "mixup", "none"])
def relabelled(request, config, finished, tmp_path_factory):
    """Fifteen images of mixed sizes, in batches of four with a short last one."""
    folder = tmp_path_factory.mktemp("relabelled")
    make_images(folder / "photos", 5, size=lambda number: (16 + 20 * number, 30))
    changes = {"relabel.mix": request.param, "relabel.epochs": 2, "relabel.shard_views": 12}
    redistill.run(config, folder, {**changes, "recover.dir": folder / "photos", "squeeze.dir": finished / "teacher"})
    return folder / "photos", folder / "labels"


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_the_teacher_gives_the_stored_logits_on_replayed_batches(relabelled, finished, context):
    workers = {"workers": 2, "multiprocessing_context": context, "persistent_workers": True} if context else {}
    loader, teacher = redistill.replay(*relabelled, **workers), plain_teacher(finished)
    targets, orders = torch.tensor(ImageFolder(relabelled[0]).targets), []
    for epoch in range(loader.epochs):
        loader.set_epoch(epoch)
        batches = list(loader)
        assert [len(batch.images) for batch in batches] == [4, 4, 4, 3] and len(loader) == 4
        for batch in batches:
            torch.testing.assert_close(teacher(batch.images), batch.logits, rtol=1e-4, atol=1e-4)
            assert torch.equal(batch.targets, targets[batch.indices])
        orders.append(torch.cat([batch.indices for batch in batches]).tolist())
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(15)) and orders[0] != orders[1]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_large_set_is_cached_as_workers_read_it(run_dir, monkeypatch, context):
    expected = replayed(run_dir / "images", run_dir / "labels")["images"]
    monkeypatch.setattr("redistill.batches.cache._QUICK_TO_DECODE", 0)
    loader = redistill.replay(run_dir / "images", run_dir / "labels", workers=1, multiprocessing_context=context)
    assert len(list(loader)) == 3
    shutil.rmtree(run_dir / "images")
    loader.set_epoch(loader.epochs - 1)
    assert torch.equal(torch.cat([batch.images for batch in loader]), expected)


def test_our_data_set_serves_upstreams_loop(relabelled, finished):
    dataset = ImageFolder_FKD_MIX(relabelled[1], "fkd_load", 2, 4, root=relabelled[0], transform=None)
    loader, teacher = FKDDataLoader(dataset, batch_size=4, shuffle=True, num_workers=1), plain_teacher(finished)
    loader.dataset.set_epoch(1)
    assert len(list(loader)) == len(loader) == 4
    for (images, targets, flips, crops), partners, lam, box, logits in loader:
        assert crops.shape == (len(targets), 4) and flips.dtype == torch.bool
        if box is not None:
            images[:, :, box[0] : box[2], box[1] : box[3]] = images[partners, :, box[0] : box[2], box[1] : box[3]]
        elif partners is not None:
            images = lam * images + (1 - lam) * images[partners]
        torch.testing.assert_close(teacher(images), logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(RedistillError, match="FKDDataLoader"):
        next(iter(DataLoader(dataset)))
    with pytest.raises(RedistillError, match=r"args_bs is 8, but .* of 4"):
        ImageFolder_FKD_MIX(relabelled[1], "fkd_load", 2, 8, root=relabelled[0])


def test_a_train_mode_ensemble_averages_logits_by_groups(cli, config, finished, tmp_path):
    other = tmp_path / "other"
    cli("squeeze", "--config", config, "--run-dir", other, "--set", "seed=1")
    changes = {
        "teacher.ensemble": [{"model": "convnet", "weights": str(finished / "teacher/model.safetensors")}],
        "relabel.teacher_mode": "train",
        "relabel.teacher_group": 2,
        "recover.batch_size": 9,
    }
    redistill.run(config, "run", {**changes, "seed": 1, "squeeze.dir": other / "teacher"})
    batch = next(iter(redistill.replay("run/images", "run/labels")))
    teachers = [plain_teacher(folder).train() for folder in (other, finished)]
    expected = torch.cat([(teachers[0](half) + teachers[1](half)) / 2 for half in batch.images.split(2)])
    torch.testing.assert_close(batch.logits, expected, rtol=1e-3, atol=1e-3)
    assert "sampled batches agree" in cli("verify", "run", "--teacher")


def with_number(fetch, key):
    return {**fetch(key), "number": key.batch}


@pytest.mark.parametrize("workers", [0, 2])
def test_worker_fn_adds_fields_and_its_errors_name_the_batch(finished, workers):
    replay = partial(redistill.replay, finished / "images", finished / "labels", workers)
    assert [(batch.number, len(batch.images)) for batch in replay(worker_fn=with_number)] == [(0, 4), (1, 4), (2, 1)]
    assert [(key.batch, len(batch)) for key, batch in replay(worker_fn=lambda f, key: (key, f(key)))][2] == (2, 1)
    with pytest.raises(ZeroDivisionError, match="epoch=0, batch=0"):
        list(replay(worker_fn=lambda fetch, key: 1 / key.batch))


def count_rows(rows):
    return len(rows), default_collate(rows)


def test_a_loader_class_and_a_collate_get_the_finished_rows(finished):
    replay = partial(redistill.replay, finished / "images", finished / "labels")
    usual = list(replay())
    for loader in (replay(collate_fn=count_rows), replay(1, loader_class=partial(DataLoader, collate_fn=count_rows))):
        for (count, batch), expected in zip(loader, usual, strict=True):
            assert count == len(expected) and torch.equal(batch.images, expected.images)
    batch = next(iter(replay(loader_class=DataLoader, worker_fn=with_number)))
    assert torch.equal(batch.logits, usual[0].logits) and batch.number.tolist() == [0] * 4


def test_misuse_is_named(finished):
    with pytest.raises(RedistillError, match="shuffle"):
        redistill.replay(finished / "images", finished / "labels", shuffle=True)
    with pytest.raises(RedistillError, match="no epoch 4"):
        redistill.replay(finished / "images", finished / "labels").set_epoch(4)


def test_replay_leaves_the_global_generator_alone(finished):
    before = torch.get_rng_state()
    list(redistill.replay(finished / "images", finished / "labels", workers=1))
    assert torch.equal(before, torch.get_rng_state())


def test_the_report_is_the_plain_students_accuracy(data, finished):
    report = json.loads((finished / "student/report.json").read_text())
    model = build_model("convnet", 3, 3, 16).eval()
    model.load_state_dict(student(finished))
    images = ImageFolder(data / "val", lambda image: TF.normalize(TF.to_tensor(image), report["mean"], report["std"]))
    right = sum(model(image[None]).argmax().item() == target for image, target in images)
    assert report["top1"] == pytest.approx(100 * right / 15, abs=1e-3) and report["classes"] == images.classes
