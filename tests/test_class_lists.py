"""A set has one exact, ordered list of classes, wherever its images go."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, make_images, student

import redistill
from redistill.models.classes import Classes
from redistill.sources.class_list import open_set
from redistill.tools import pictures

UNSAFE = ["T-shirt/top", "Quercus sp.", "Paris, Texas"]
QUICK = {"recover.method": "random", "recover.ipc": 1, "relabel.epochs": 1, "squeeze.epochs": 1, "data.val": None}


@pytest.fixture(autouse=True)
def quick_picture(monkeypatch):
    monkeypatch.setattr(pictures, "save", lambda figure, file: file.write_bytes(b"picture"))


def arrays(file, names, first=0):
    """Four flat images of each class, whose red is 20 times its number."""
    labels = np.arange(4 * len(names)) % len(names)
    images = np.random.default_rng(first).integers(0, 4, (len(labels), 8, 8, 3), dtype=np.uint8)
    images[..., 0] += 20 * (first + labels[:, None, None]).astype(np.uint8)
    np.savez(file, images=images, labels=labels, classes=names)
    return file


def shown_classes(run):
    """The name that `dataset` gives each image, by the number that its pixels show."""
    images = redistill.dataset(run)
    return {image.getpixel((0, 0))[0] // 20: images.classes[target] for image, target in images}


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (UNSAFE, {"train.labels": "hard"}),
        (["new1", "dog", "cat"], {"train.labels": "image", "recover.folders": "upstream"}),
        (["2", "10", "1"], {"train.labels": "hard", "teacher.model": "none"}),
    ],
    ids=["unsafe", "upstream's folders", "numbers"],
)
def test_names_and_order_survive_pack_pull_and_add(cli, config, names, changes):
    assert redistill.run(config, "run", QUICK | changes | {"data.train": arrays("old.npz", names)}).classes == names
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    cli("train", "--run-dir", "pulled")
    found = json.loads(cli("inspect", "pulled", "--json"))
    assert found["student"]["classes"] == found["images"]["classes"] == names
    torch.testing.assert_close(student(Path("pulled")), student(Path("run")), rtol=0, atol=0)

    new = [name for name in ("Paris", "1", "01", "00002") if name not in names]
    printed = cli("add", "pulled", arrays("new.npz", new, first=3), "--out", "more")
    assert "refreshed" not in printed and shown_classes("more") == dict(enumerate(names + new))
    assert redistill.dataset("more").classes == names + new


def test_a_pack_of_an_import_keeps_the_names_that_its_file_gave(cli, config):
    cli("import", arrays("set.npz", UNSAFE), "--out", "set")
    cli("import", "set", "--ipc", 1, "--out", "fewer")
    changes = QUICK | {"recover.dir": "fewer", "train.labels": "hard", "data.train": None}
    assert redistill.run(config, "run", changes).classes == UNSAFE
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    assert shown_classes("pulled") == dict(enumerate(UNSAFE)) and redistill.dataset("pulled").classes == UNSAFE


@pytest.mark.parametrize("sample", sorted(ROOT.glob("tests/samples/pack-v[2-9]/*.zip")))
def test_stored_packs_have_their_authors_names(cli, sample):
    names = ["T-shirt/top", "Acer"] if sample.stem == "image" else ["T-shirt/top", "Quercus sp.", "Acer"]
    for _ in range(2):
        cli("pull", sample, "--out", "pulled")
    cli("train", "--run-dir", "pulled")
    assert json.loads(Path("pulled/student/report.json").read_text())["classes"] == names
    images = redistill.dataset("pulled")
    colours = {images.classes[target]: int(np.argmax(image.getpixel((0, 0)))) for image, target in images}
    assert colours == {name: ["T-shirt/top", "Quercus sp.", "Acer"].index(name) for name in names}


def test_only_a_pretrained_teachers_own_labels_list_synonyms():
    names = ("Paris, Texas", "new1")
    assert Classes(names=names).named_by(["Paris"]) is Classes(names=names).named_by(["1"]) is None
    assert Classes(names=names, synonyms=True).named_by(["Paris"]) == [0]
    assert not Classes.model_validate(Classes(names=names).model_dump()).synonyms
    assert Classes.model_validate({"names": names, "named": True}).synonyms, "a stored run keeps its matching"


def test_image_labels_of_a_latin_1_file_name_reach_dataset_and_a_pack(cli, config, finished):
    make_images(Path("mine"), 1)
    Path("mine/bee/000.png").rename(os.fsdecode(b"mine/bee/caf\xe9.png"))
    changes = {"recover.dir": "mine", "squeeze.dir": finished / "teacher", "train.labels": "image", "relabel.epochs": 1}
    redistill.run(config, "run", changes)
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    own, pulled = (torch.stack([p for _, p in redistill.dataset(run, labels="soft")]) for run in ("run", "pulled"))
    assert own.argmax(1).tolist() == [0, 1, 2] and torch.equal(own, pulled)
    with pytest.raises(redistill.RedistillError, match="no soft labels of their own"):
        redistill.dataset(finished, labels="soft")


def test_a_sheet_counts_the_images_that_it_shows():
    titles = [pictures.first_classes(open_set(make_images(Path(str(each)), each))).texts[0] for each in (9, 10)]
    assert [title.get_text() for title in titles] == ["27 images of 3 classes", "27 of the 30 images of 3 classes"]


def test_hugging_faces_trainer_learns_a_set_whose_classes_are_not_sorted(config, monkeypatch, capsys):
    names = ["cat", "ant", "bee"]
    files = sorted(make_images(Path("photos"), 4, names).glob("*/*"))
    labels = [names.index(file.parent.name) for file in files]
    np.savez("real.npz", images=np.stack([Image.open(file) for file in files]), labels=labels, classes=names)
    changes = {"data.train": "real.npz", "recover.ipc": 3, "train.labels": "hard", "teacher.model": "none"}
    redistill.run(config, "run", QUICK | changes)
    monkeypatch.setattr("sys.argv", ["", "run", "photos", "40"])
    runpy.run_path(ROOT / "examples/hf_trainer.py")
    assert "top-1 100.0 % on 12 images" in capsys.readouterr().out
