"""`train.labels: image` from the teacher, and students on an import's own values."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from support import CLASSES, make_images, pixels_of, plain_teacher, sets, student
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import redistill
from redistill.models.frozen import Labeller
from redistill.recipe.schema import Train
from redistill.training.optimiser import learning_rate

SEEN = []


@redistill.register_augmentation("watched")
def watched(images, generator):
    SEEN.append(images.clone())
    return images


def test_the_teacher_labels_each_tile_once_and_is_then_not_needed(cli, config, finished, tmp_path):
    shutil.copytree(finished / "teacher", "run/teacher")
    changes = {"recover.method": "random", "recover.mosaic": 2, "train.labels": "image"}
    report = redistill.run(config, "run", changes)
    labels = load_file("run/images/labels.safetensors")
    assert not (tmp_path / "run/labels").exists() and {label.shape for label in labels.values()} == {(4, 3)}
    for name, label in labels.items():
        assert (label.argmax(1) == CLASSES.index(name.split("/")[0])).all() and len(label.unique(dim=0)) == 4
    cli("verify", "run")
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    cli("train", "--run-dir", "pulled")
    assert (
        student(tmp_path / "pulled")["0.weight"].equal(student(tmp_path / "run")["0.weight"])
        and report.labels == "image"
    )


def test_the_users_own_images_are_labelled_but_not_written_to(cli, config, finished, tmp_path):
    """Images of one colour look the same in every crop."""
    for index, name in enumerate(CLASSES):
        (tmp_path / "mine" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16), tuple(60 + 120 * (np.arange(3) == index))).save(f"mine/{name}/0.png")
    changes = {"recover.dir": "mine", "squeeze.dir": finished / "teacher", "train.labels": "image"}
    report = redistill.run(config, "run", changes)
    files = sorted((tmp_path / "mine").rglob("*.*"))
    labels = load_file("run/student/labels.safetensors")
    expected = plain_teacher(finished)(pixels_of(files, report))
    torch.testing.assert_close(torch.cat([labels[f"{name}/0.png"] for name in CLASSES]), expected, atol=1e-4, rtol=1e-4)
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    cli("train", "--run-dir", "pulled")
    assert student(tmp_path / "pulled")["0.weight"].equal(student(tmp_path / "run")["0.weight"])


def test_a_borrowed_teacher_labels_mirrored_views_only_if_this_run_mirrors(cli, config, finished, monkeypatch):
    """The images grow brighter to the right, and so does every crop that is not mirrored."""
    for name in CLASSES:
        Path("mine", name).mkdir(parents=True)
        Image.fromarray(np.tile(np.arange(16, dtype=np.uint8)[:, None] * 16, (16, 1, 3))).save(f"mine/{name}/0.png")
    shown, call = [], Labeller.__call__
    monkeypatch.setattr(Labeller, "__call__", lambda self, views: shown.append(views) or call(self, views))
    monkeypatch.setattr("redistill.pipeline.check_teacher", lambda *_: None)
    changes = {"recover.dir": "mine", "squeeze.dir": finished / "teacher", "train.labels": "image"}
    for mirror, share in ((True, 0.5), (False, 0)):
        cli("train", "--config", config, "--run-dir", f"run-{mirror}", *sets(changes | {"data.mirror": mirror}))
        assert (shown[-1][:, 0, 0, 0] > shown[-1][:, 0, 0, -1]).float().mean() == share


def same_images(ones, others):
    distances = torch.cdist(ones.flatten(1).double(), others.flatten(1).double())
    return distances.amin(0).max() < 1e-3 and distances.amin(1).max() < 1e-3


WHOLE = {"recover.dir": "set", "relabel.crop": "none", "relabel.flip": False, "relabel.mix": "none"}
WHOLE |= {"relabel.batch_size": 6, "train.labels": "own", "train.augmentation": "watched"}


def test_a_student_sees_the_released_values_unclipped(cli, refused, config):
    values = 4 * torch.randn(6, 3, 16, 16)
    torch.save([values, torch.arange(6) // 2], "data.pt")
    cli("import", "data.pt", "--mean", 0.5, "--std", 0.25, "--tiles", 1, "--config", config, "--out", "set")
    changes = WHOLE | {"data.mean": [0.5] * 3, "data.std": [0.25] * 3}
    assert redistill.run(config, "run", changes).labels == "hard" and same_images(SEEN[-1], values)
    assert "--plugin" in cli("pack", "run", "--out", "set.zip"), "the augmentation is a plug-in"
    redistill.run(config, "clipped", changes | {"train.original": None})
    assert SEEN[-1].abs().max() == pytest.approx(2)
    Image.new("RGB", (16, 16)).save("set/ant/class000_id000.png")
    assert "edited after the import" in refused("run", "--config", config, "--run-dir", "edited", *sets(changes))


def test_a_whitened_sets_student_and_baselines_work_in_its_whitening(cli, refused, config, tmp_path):
    def pixels(folder):
        return torch.stack([image for image, _ in ImageFolder(folder, to_tensor)]).flatten(1).double()

    real, val = (pixels(make_images(tmp_path / name, 8, size=(4, 4), seed=len(name))) for name in ("real", "val"))
    variances, directions = torch.linalg.eigh(real.T.cov())

    def whitened(rows):
        return ((rows - real.mean(0)) @ directions / (variances + 0.1).sqrt() @ directions.T).float().view(-1, 3, 4, 4)

    values = whitened(real[::4])
    values[0, 0, 0, 0] = 2  # Beyond white.
    torch.save(values, "images.pt")
    torch.save(F.one_hot(torch.arange(6) // 2) * 4 + torch.rand(6, 3), "labels.pt")
    changes = WHOLE | {"data.train": "real", "data.val": "val", "relabel.epochs": 30, "train.lr": 0.01}
    cli("import", "images.pt", "--zca", "--set", "data.train=real", "--out", "set")
    report = redistill.run(config, "run", changes)
    assert report.labels == "image" and same_images(SEEN[-1], values)

    loaded = redistill.load_student("run")
    inputs = torch.stack([loaded.preprocess(image) for image, _ in ImageFolder("val")])
    logits = loaded.model(whitened(val))
    torch.testing.assert_close(loaded(inputs), logits, atol=1e-4, rtol=1e-4)
    assert report.top1 == pytest.approx(
        100 * (logits.argmax(1) == torch.arange(24) // 8).float().mean().item(), abs=0.01
    )
    assert report.top1 > 60

    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    cli("train", "--run-dir", "pulled")
    assert student(tmp_path / "pulled")["0.weight"].equal(student(tmp_path / "run")["0.weight"])

    SEEN.clear()
    regimes = redistill.evaluate(None, "run", seeds=1)["regimes"]
    assert {kind: len(regime) for kind, regime in regimes.items()} == {"hard": 3, "image": 1}
    assert torch.cdist(SEEN[-1].flatten(1).double(), whitened(real).flatten(1).double()).amin(1).max() < 1e-3
    flags = sets(changes | {"train.image_size": 8})
    assert "train.original=null" in refused("run", "--config", config, "--run-dir", "larger", *flags)


def test_the_step_schedule_falls_to_a_tenth_after_half():
    rates = [learning_rate(Train(schedule="step", lr=1), epoch, 1, 1001) for epoch in (0, 500, 501, 1000)]
    assert rates == [1, 1, 0.1, 0.1]
