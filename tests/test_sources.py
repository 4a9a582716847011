"""Data that is not an image folder: the user's own data sets, and torchvision's."""

import struct
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import contents, make_images, sets, student
from torch.utils.data import DataLoader
from torchvision.datasets import CIFAR10, ImageFolder
from torchvision.transforms import Compose, Normalize, PILToTensor, ToTensor

import redistill
from redistill import RedistillError, register_dataset, register_model
from redistill.recipe.loading import load_recipe, shipped_recipes
from redistill.recipe.schema import Data
from redistill.sources.registry import open_named


def inverting_collate(samples):
    return {"image": [255 - image for image, _ in samples], "label": [label for _, label in samples]}


def padding_collate(samples):
    height = max(image.shape[1] for image, _ in samples)
    images = [F.pad(image, (0, 0, 0, height - image.shape[1])) for image, _ in samples]
    return torch.stack(images), torch.tensor([label for _, label in samples])


def inverted(image):
    return 255 - PILToTensor()(image)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (None, {}),
        (np.asarray, {}),
        (ToTensor(), {"loader_class": DataLoader, "dims": (3, 16, 16)}),
        (inverted, {"loader_class": partial(DataLoader, collate_fn=inverting_collate, num_workers=2)}),
    ],
)
def test_a_registered_data_set_gives_the_same_run_as_its_folder(config, data, finished, tmp_path, transform, options):
    register_dataset("mine", *(ImageFolder(data / split, transform) for split in ("train", "val")), **options)
    assert redistill.run(config, "run", {"data.name": "mine"}) == redistill.run(None, finished)
    torch.testing.assert_close(student(tmp_path / "run"), student(finished), rtol=0, atol=0)


def test_samples_of_any_shape_give_the_same_run_at_any_capacity(config, tmp_path):
    train = ImageFolder(make_images(tmp_path / "set", 6, size=lambda number: (16 + 5 * number, 16)), ToTensor())
    register_dataset("ragged", train, loader_class=partial(DataLoader, collate_fn=padding_collate), dims=(3, None, 16))
    changes = {"data.name": "ragged", "recover.method": "fadrm"}
    assert redistill.run(config, "cached", changes).val_images == 3
    redistill.run(config, "streamed", {**changes, "data.cache_mb": 0.003, "runtime.workers": 1})
    assert contents(tmp_path / "cached/student") == contents(tmp_path / "streamed/student")


@pytest.mark.parametrize(
    ("transform", "dims", "cause"),
    [(Compose([ToTensor(), Normalize(0.5, 0.2)]), None, "Leave out Normalize"), (ToTensor(), (3, 8, None), "dims is")],
)
def test_a_data_set_that_breaks_the_contract_is_refused(config, data, transform, dims, cause):
    register_dataset("bad", ImageFolder(data / "train", transform), dims=dims)
    with pytest.raises(RedistillError, match=cause):
        redistill.run(config, "run", {"data.name": "bad"})


def registered_with(labels, loader_class):
    samples = [(torch.zeros(3, 4, 4), label) for label in labels]
    register_dataset("labelled", samples, loader_class=loader_class, dims=(3, 4, 4))
    return open_named(Data(name="labelled"), "train")


@pytest.mark.parametrize("loader_class", [None, DataLoader])
@pytest.mark.parametrize("form", [float, np.float32, bool, lambda n: torch.tensor([float(n)]), lambda n: [n]])
def test_a_whole_number_is_a_label_in_any_type(form, loader_class):
    source = registered_with(map(form, [1, 0, 1]), loader_class)
    assert source.targets.tolist() == [1, 0, 1] and source.targets.dtype == torch.int64


@pytest.mark.parametrize("loader_class", [None, DataLoader])
@pytest.mark.parametrize("label", [0.5, torch.tensor([0.3, 0.7]), np.array([1, 0, 1]), [0, 2], -3, 1e18])
def test_any_other_label_is_refused_in_a_line(label, loader_class):
    with pytest.raises(RedistillError, match=r"^labelled \(train\), row 0 has the label [^\n]+$"):
        registered_with([label] * 3, loader_class)


class Large:
    def __init__(self, shade, shift=0):
        self.shade, self.shift, self.targets, self.reads = shade, shift, [0, 1] * 20, 0

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.reads += 1
        return np.full((2, 2), self.shade, np.uint8), self.targets[index - self.shift]


def test_a_large_data_set_is_known_by_a_sample_of_its_pixels_and_labels(monkeypatch):
    monkeypatch.setattr("redistill.sources.foreign._TOO_MANY_TO_SCAN", 10)
    monkeypatch.setattr("redistill.sources.foreign._CHECKED_SAMPLES", 5)

    def opened(dataset):
        register_dataset("large", dataset)
        return open_named(Data(name="large"), "train")

    assert opened(first := Large(0)).pixel_sample == opened(Large(0)).pixel_sample != opened(Large(9)).pixel_sample
    assert first.reads == 5
    assert opened(Large(0, shift=1)).targets.tolist() == [1, 0] * 20


def test_only_plugin_loads_code(cli, refused, config, tmp_path, monkeypatch):
    (tmp_path / "my_plugin.py").write_text(
        "import redistill, torch.nn as nn\n"
        "redistill.register_model('my_plugin.net', lambda n: nn.Sequential(nn.Flatten(), nn.Linear(768, n)))\n"
    )
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path)])
    where = ["--config", config, "--set", "train.model=my_plugin.net"]
    assert "unknown model" in refused("run", *where)
    assert "unknown data set" in refused("run", *where, "data.name=my_plugin")
    assert "no such module" in refused("run", *where, "--plugin", "absent")
    assert "train my_plugin.net" in cli("run", *where, "--plugin", "my_plugin.py")
    with pytest.raises(RedistillError, match="taken"):
        register_model("conv3", torch.nn.Linear)


def test_fashion_mnist_is_read_from_torchvisions_files(config, tmp_path):
    raw = tmp_path / "data/FashionMNIST/raw"
    raw.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 28), dtype=np.uint8)
    for prefix, images in [("train", pixels), ("t10k", 255 - pixels)]:
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 20, 28, 28) + images.tobytes())
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 20) + bytes(range(10)) * 2)
    report = redistill.run(config, "run", {"data.name": "fashion-mnist", "recover.method": "random", "recover.ipc": 1})
    assert report.classes[0] == "T-shirt/top" and report.val_images == 20
    assert Image.open(tmp_path / "run/images/00003/class003_id000.png").tobytes() in (
        pixels[3].tobytes(),
        pixels[13].tobytes(),
    )


def test_cifar_is_downloaded_only_on_request(refused, monkeypatch):
    assert "data.download=true" in refused("run", "--config", "cifar10")

    def pretend(self, root, train, download=False):
        assert download
        self.classes, self.data, self.targets = ["a", "b"], np.full((2, 32, 32, 3), 9 * train, np.uint8), [1, 0]

    monkeypatch.setattr(CIFAR10, "__init__", pretend)
    source = open_named(Data(name="cifar10", download=True), "train")
    assert source.targets.tolist() == [1, 0] and next(source.read(np.arange(1), 3)).mean() == 9


@pytest.mark.parametrize("name", shipped_recipes())
def test_each_shipped_recipe_runs_for_a_step_on_made_up_data(cli, tmp_path, name):
    recipe = load_recipe(name)
    changes = {"data.train": make_images(tmp_path / "set", 4, size=(32, 32)), "data.image_size": 32}
    changes |= {
        "squeeze.epochs": 1,
        "recover.iterations": 4,
        "recover.ipc": 1,
        "relabel.bytes_per_view": recipe.relabel.bytes_per_view and 200,  # Three views must pay for a whole header.
        "relabel.epochs": 1,
        "recover.classes": None,
    }
    changes |= {"experts.runs": 1, "experts.epochs": 2, "experts.snapshots": 3}
    if recipe.recover.method == "mtt":  # Its rates suit an expert that moves far more than these two steps do.
        changes["recover.options"] = "{unroll: 1, lr: 0.1, lr_of_student_lr: 0}"
    changes |= {"teacher.weights": None, "squeeze.init": None, "teacher.ensemble": [], "train.epochs": None}
    assert "student accuracy" in cli("run", "--config", name, "--run-dir", "run", *sets(changes))
    assert redistill.run(None, "run").model == recipe.train.model
