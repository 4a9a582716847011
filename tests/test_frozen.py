"""Frozen backbones, students from given weights, the method `centroid` and the recipe `photos`."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from support import CLASSES, contents, flip_byte, make_images, sets, student, torchrun, wait, write_recipe
from torch import nn

import redistill
from redistill import RedistillError, Stopped
from redistill.methods.canvases import Levels
from redistill.methods.centroid import equal_parts
from redistill.models import frozen as frozen_module
from redistill.models import registry
from redistill.recipe.loading import load_recipe
from redistill.tools.pictures import write_contact_sheet
from redistill.tools.student import load_student

VALIDATE_ONCE = {"squeeze.val_every": 1000, "train.val_every": 1000}


class Counted(nn.Sequential):
    """Counts the images that it is shown, apart from the flat ones of checks."""

    shown = 0
    stop_at = None

    def __init__(self, num_classes):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        super().__init__(*layers, nn.Dropout(0.5), nn.Linear(8, num_classes))

    def forward(self, images):
        if images.std() > 0:
            Counted.shown += len(images)
            if Counted.stop_at == Counted.shown:
                os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(images)


@pytest.fixture
def frozen(monkeypatch):
    """The settings of a run whose teacher and student share one frozen backbone."""
    monkeypatch.setitem(registry._FACTORIES, "counted", Counted)
    monkeypatch.setattr(Counted, "shown", 0)
    torch.save(Counted(7).state_dict(), "backbone.pt")
    changes = {"recover.method": "centroid", "recover.ipc": 1, "train.epochs": 20, "train.reuse_epochs": True}
    changes |= {"teacher.model": "counted", "squeeze.init": "backbone.pt", "squeeze.freeze": True, **VALIDATE_ONCE}
    return changes | {"train.model": "counted", "train.init": "backbone.pt", "train.freeze": True, "train.lr": 0.01}


def features_of(folder, run="run"):
    """Straight from the backbone's file, for each class."""
    model = Counted(7).eval()
    model.load_state_dict(torch.load("backbone.pt", weights_only=True))
    model[-1] = nn.Identity()
    preprocess = load_student(run).preprocess
    batches = [[preprocess(Image.open(file)) for file in sorted(Path(folder, name).iterdir())] for name in CLASSES]
    return [model(torch.stack(images)).detach() for images in batches]


def test_only_the_heads_change_and_no_image_is_embedded_twice(cli, config, data, frozen):
    report = redistill.run(config, "run", frozen)
    real, validation, steps, recognised, views, sample_answers = 42, 15, 6 * 3, 3, 4 * 3, 2
    assert Counted.shown == real + validation + steps + recognised + 2 * views + sample_answers
    before = torch.load("backbone.pt", weights_only=True)
    for folder in ("teacher", "student"):
        after = student(Path("run"), folder)
        assert [key for key in before if not torch.equal(before[key], after[key])] == ["6.weight", "6.bias"]
    assert report.top1 == 100 and "top-1 100.00 %" in cli("predict", "run", data / "val")
    stored = safetensors.torch.load_file("run/teacher/features.safetensors")
    torch.testing.assert_close(stored["train"], torch.cat(features_of(data / "train")))

    make_images(Path("other"), 2, seed=5)
    weights = student(Path("run"))
    assert redistill.run(config, "run", frozen | {"data.val": "other"}).val_images == 6
    torch.testing.assert_close(student(Path("run")), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("balance", "share"), [(False, 0.9), (True, 0.5)])
def test_a_balanced_head_does_not_favour_the_larger_class(cli, config, frozen, balance, share):
    for name, count in (("many", 18), ("few", 2)):  # The same image throughout, so only the counts tell.
        Path("same", name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (16, 16), "red").save(f"same/{name}/{number}.png")
    changes = {"data.train": "same", "data.val": None, "data.holdout": 0, "squeeze.balance": balance}
    changes |= {"squeeze.batch_size": 20, "squeeze.epochs": 100, "squeeze.lr": 0.1}
    cli("squeeze", "--config", config, "--run-dir", "run", *sets(frozen | changes))
    teacher = Counted(2).eval()
    teacher.load_state_dict(student(Path("run"), "teacher"))
    features = safetensors.torch.load_file("run/teacher/features.safetensors")["train"]
    assert teacher[-1](features).softmax(1)[0, 1].item() == pytest.approx(share, abs=0.03)


def test_stored_features_give_the_images_that_fresh_ones_do_and_are_checked(config, frozen):
    redistill.run(config, "run", frozen | {"recover.ipc": 2})
    given = {"teacher.weights": "run/teacher/model.safetensors", "recover.ipc": 2}
    redistill.run(config, "fresh", frozen | given)
    for file in Path("run/images").glob("*/*.png"):
        other = Image.open(Path("fresh", *file.parts[1:]))
        np.testing.assert_allclose(np.asarray(Image.open(file), int), np.asarray(other, int), atol=1)
    flip_byte(Path("run/teacher/features.safetensors"))
    with pytest.raises(RedistillError, match=r"features\.safetensors has changed"):
        redistill.run(config, "run", frozen)


def test_centroid_starts_at_the_nearest_image_and_moves_to_the_class_mean(config, data, frozen):
    redistill.run(config, "start", frozen | {"recover.optimise": False})
    redistill.run(config, "run", frozen | {"recover.iterations": 60, "recover.own_crop_scale": [0.9, 1]})
    real = features_of(data / "train")
    centre = torch.cat(real).mean(0)
    for features, start, made in zip(real, features_of("start/images"), features_of("run/images"), strict=True):
        likeness = F.cosine_similarity(torch.cat([features, made]) - centre, features.mean(0) - centre)
        torch.testing.assert_close(start[0], features[likeness[:-1].argmax()])
        assert likeness[-1] > 0.995


def test_each_image_gets_its_own_part_of_the_class(config, frozen):
    for number in range(4):  # Each class has dark images and bright ones.
        for label, name in enumerate(CLASSES):
            pixels = np.full((16, 16, 3), 20 + number + 150 * (number % 2), np.uint8)
            pixels[:, :, label] += 40
            Path("two", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"two/{name}/{number}.png")
    changes = frozen | {"data.train": "two", "recover.ipc": 2, "recover.batch_size": 3, "recover.optimise": False}
    redistill.run(config, "run", changes)
    for name in CLASSES:
        dark, bright = sorted(np.mean(Image.open(file)) for file in Path("run/images", name).iterdir())
        assert dark < 60 and bright > 160
    with pytest.raises(RedistillError, match=r"recover\.ipc was 2"):  # The parts would be others.
        redistill.run(config, "run", changes | {"recover.ipc": 3})


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (7, 7), (10, 3), (50, 6)])
def test_parts_are_of_one_size_and_leave_nothing_out(rows, count):
    parts = equal_parts(torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows)), count)
    assert sorted(torch.cat(parts).tolist()) == list(range(rows))
    assert len(parts) == count and {len(part) for part in parts} <= {rows // count, rows // count + 1}


def test_levels_take_the_steps_of_an_image_that_is_their_sum():
    target = torch.randn(2, 3, 12, 12)
    plain = [torch.zeros(2, 3, side, side, requires_grad=True) for side in (12, 6, 3, 1)]
    canvas = Levels(torch.zeros(2, 3, 12, 12), SimpleNamespace(settings=SimpleNamespace(levels=6)))
    optimizer = torch.optim.Adam([*plain, *canvas.parameters()], 0.1)

    def total():
        return sum(F.interpolate(level, 12, mode="bilinear") for level in plain)

    for _ in range(4):
        optimizer.zero_grad()
        ((total() - target).square().sum() + (canvas() - target).square().sum()).backward()
        optimizer.step()
        with torch.no_grad():
            canvas.clamp_(-9, 9)
    torch.testing.assert_close(canvas.images, total(), atol=1e-4, rtol=0)


def test_embedding_goes_on_where_it_was_stopped(config, frozen, monkeypatch):
    monkeypatch.setitem(frozen_module._PIXELS_A_CALL, "cpu", 8 * 16 * 16)
    redistill.run(config, "whole", frozen)
    unbroken = Counted.shown
    monkeypatch.setattr(Counted, "stop_at", unbroken + 16)
    with pytest.raises(Stopped):
        redistill.run(config, "run", frozen)
    redistill.run(config, "run", frozen)
    assert Counted.shown == 2 * unbroken
    for folder in ("teacher", "student"):
        assert contents(Path("run", folder)) == contents(Path("whole", folder))


def test_two_ranks_train_the_same_heads(config, finished):
    init = finished / "teacher/model.safetensors"
    changes = {"recover.method": "random", "squeeze.init": init, "train.init": init, "train.optimizer": "sgd"}
    changes |= {"squeeze.freeze": True, "train.freeze": True, "squeeze.optimizer": "sgd", **VALIDATE_ONCE}
    process = torchrun(2, "-m", "redistill", "run", "--config", config, "--run-dir", "two", *sets(changes))
    redistill.run(config, "one", changes)
    wait(process)
    for folder in ("teacher", "student"):
        torch.testing.assert_close(student(Path("two"), folder), student(Path("one"), folder), atol=1e-4, rtol=1e-3)


def test_a_student_from_weights_starts_there_and_keeps_their_normalisation(config, finished):
    init = finished / "teacher/model.safetensors"
    own = json.loads((finished / "student/report.json").read_text())
    changes = {"data.mean": [0.9] * 3, "data.std": [3] * 3, "recover.method": "random", "train.init": init}
    report = redistill.run(config, "run", changes | {"train.lr": 1e-9})
    assert (report.mean, report.std) == (own["mean"], own["std"])
    torch.testing.assert_close(student(Path("run"))["0.weight"], student(finished, "teacher")["0.weight"])

    # BatchNorm's statistics show what the student was given: nearly what the weights were trained on.
    seen, trained_on = (state["1.running_var"] for state in (student(Path("run")), student(finished, "teacher")))
    assert 0.7 < (seen / trained_on).mean() < 1.3
    with pytest.raises(RedistillError, match="initial weights"):
        redistill.run(config, "run", changes | {"train.lr": 1e-9, "train.init": finished / "student/model.safetensors"})


def test_what_cannot_be_frozen_is_refused_before_any_work(refused, config, monkeypatch):
    def pooled(num_classes):
        return nn.Sequential(nn.Conv2d(3, num_classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    monkeypatch.setitem(registry._FACTORIES, "pooled", pooled)
    torch.save(pooled(2).state_dict(), "pooled.pt")
    command = ["run", "--config", config, "--run-dir", "run", "--set", "train.freeze=true"]
    assert "convnet has no pretrained weights" in refused(*command)
    assert "no head to train alone" in refused(*command, "train.model=pooled", "train.init=pooled.pt")
    assert not Path("run/teacher").exists()


def test_photos_scores_each_class_keeps_its_size_and_draws_its_sheet(cli, monkeypatch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 28, "image_size": 224}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.2)).save_pretrained("tiny")
    make_images(Path("photos"), 3, classes=["$a$", "b", "猫"])
    make_images(Path("photos"), 30, classes=["$a$"])
    make_images(Path("val"), 2, classes=["$a$", "b", "猫"], seed=1)
    changes = {"teacher.model": "hf/tiny", "train.model": "hf/tiny", "data.train": "photos", "data.val": "val"}
    changes |= {"recover.iterations": 3, "squeeze.epochs": 30, "relabel.epochs": 3, **VALIDATE_ONCE}
    recipe = write_recipe(Path("mine.yaml"), {"base": "photos", **changes})
    assert cli("run", "--config", recipe, "--dry-run", "--set", "runtime.device=cpu").count("time about") == 4
    printed = cli("run", "--config", recipe, "--set", "runtime.device=cpu")
    assert "by class: $a$ 100, b 100, 猫 100" in printed
    assert load_student("runs/mine").image_size == 112

    sheet = write_contact_sheet(load_recipe(recipe))
    cells = np.asarray(Image.open(sheet).convert("RGB"))[156, [92, 268, 444]]
    assert cells.argmax(axis=1).tolist() == [0, 1, 2]
    Image.new("RGB", (1, 1)).save(sheet)
    assert write_contact_sheet(load_recipe(recipe)) is None and Image.open(sheet).size == (1, 1)
