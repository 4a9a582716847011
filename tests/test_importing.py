"""`redistill import` of other papers' tensor files. Each test writes its file as that paper's code does."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from support import CLASSES, contents, make_images
from torchvision.datasets import ImageFolder

import redistill

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
NORMALISED = ["--mean", *MEAN, "--std", *STD]


def read(folder):
    """float32 [n, 3, height, width] from 0 to 1, with each image's class."""
    images = ImageFolder(folder, TF.to_tensor)
    return torch.stack([image for image, _ in images]), torch.tensor(images.targets)


def assert_imported(pixels, targets, classes=("00000", "00001", "00002"), levels=0):
    imported, imported_targets = read("out")
    assert ImageFolder("out").classes == list(classes) and torch.equal(imported_targets, targets)
    assert ((imported - pixels) * 255).abs().max() <= levels + 1e-3


@pytest.fixture
def real(tmp_path):
    """60 images of 8x6 px in `real`, and two of each class."""
    pixels, targets = read(make_images(tmp_path / "real", 20, size=(8, 6)))
    return pixels[::10].clone(), targets[::10].clone()


@pytest.fixture
def pair(real):
    torch.save(list(real), "data.pt")
    return ["import", "data.pt", "--out", "out"]


def test_dc_and_dm_keep_normalised_runs_in_a_dict(cli, refused, real):
    pixels, targets = real
    runs = [[TF.normalize(images, MEAN, STD), targets] for images in (pixels, 1 - pixels)]
    torch.save({"data": runs, "accs_all_exps": {"ConvNet": [np.float64(0.4)]}}, "res_DC.pt")
    command = ["import", "res_DC.pt", "--out", "out"]
    message = refused(*command)
    assert "--mean 0.4914 0.4822 0.4465 --std 0.2023 0.1994 0.2010" in message and "--zca" not in message
    printed = cli(*command, *NORMALISED)
    assert "This is run 0" in printed and "clipped 0.00%" in printed
    assert_imported(pixels, targets)
    cli(*command, "--mean", "0.4914,0.4822,0.4465", "--std", "[0.2023, 0.1994, 0.2010]", "--run", 1, "--overwrite")
    assert_imported(1 - pixels, targets)
    assert "no --run 2" in refused(*command, *NORMALISED, "--run", 2)


def test_mtt_keeps_its_labels_in_another_file(cli, refused, real, tmp_path):
    pixels, targets = real
    pixels[0, :, :3] = 1.2
    pixels[1, :, :3] = -0.2
    torch.save(TF.normalize(pixels, MEAN, STD).requires_grad_(), "images_best.pt")
    command = ["import", "images_best.pt", "--out", "out"]
    assert "--labels FILE" in refused(*command, *NORMALISED)
    torch.save(targets, "labels_best.pt")
    assert "--zca --set data.train=FOLDER" in refused(*command)
    assert "clipped 12.50%" in cli(*command, *NORMALISED, "--set", "data.train=real")
    assert_imported(pixels.clamp(0, 1), targets, CLASSES)
    assert np.asarray(Image.open("out/preview.png")).std() > 20
    assert json.loads((tmp_path / "out/import.json").read_text())["imported_from"]["share_clipped"] == 0.125


@pytest.mark.parametrize("images_a_step", [7, 1024])
def test_datm_is_whitened_and_has_learnt_labels(cli, refused, real, monkeypatch, images_a_step):
    monkeypatch.setattr("redistill.tools.whitening._IMAGES_A_STEP", images_a_step)
    pixels, targets = real
    pixels = pixels.flip(2)  # Not training images, so they leave the space that those span.
    training = read("real")[0].flatten(1).double().numpy()
    u, s, _ = np.linalg.svd(np.cov(training, rowvar=False))
    whitened = (pixels.flatten(1).numpy() - training.mean(0)) @ u @ np.diag((s + 0.1) ** -0.5) @ u.T
    torch.save(torch.from_numpy(whitened).float().view_as(pixels), "images.pt")
    torch.save(torch.eye(3)[targets] * 9 + torch.rand(6, 3), "soft.pt")
    command = ["import", "images.pt", "--labels", "soft.pt", "--out", "out"]
    assert "does not say" in refused(*command)
    assert "data.train=FOLDER" in refused(*command, "--zca")
    assert "replaces them with the teacher's" in cli(*command, "--zca", "--set", "data.train=real")
    assert_imported(pixels, targets, CLASSES)


def test_idc_and_ncfm_pack_tiles(cli, real):
    pixels, targets = real
    top, bottom = torch.cat([pixels, 1 - pixels], 3), torch.cat([pixels.flip(2), pixels.flip(3)], 3)
    packed = torch.cat([top, bottom], 2)
    torch.save([packed, targets], "data.pt")
    assert "--tiles 2" in cli("import", "data.pt", "--out", "out")
    assert_imported(packed, targets)
    cli("import", "data.pt", "--out", "out", "--tiles", 2, "--overwrite")
    tiles = [tile for image in pixels for tile in (image, 1 - image, image.flip(1), image.flip(2))]
    enlarged = [TF.to_pil_image(tile + 0.002).resize((12, 16), Image.Resampling.BILINEAR) for tile in tiles]
    assert_imported(torch.stack([TF.to_tensor(tile) for tile in enlarged]), targets.repeat_interleave(4), levels=1)


def test_grey_images_whose_side_is_no_multiple_of_the_tiles(cli):
    torch.save((torch.ones(2, 1, 8, 8), torch.tensor([1.0, 0.0])), "data.pt")
    cli("import", "data.pt", "--out", "out", "--tiles", 3)
    first, last = (np.asarray(Image.open(f"out/00001/class001_id00{tile}.png")) for tile in (0, 8))
    assert first.shape == (8, 8) and (first == 255).all() and (last[0, 0], last[-1, -1]) == (255, 128)


def test_numbered_class_folders_are_taken_by_their_numbers(cli, tmp_path):
    make_images(tmp_path / "real", 1, classes=[str(number) for number in range(11)])
    torch.save([torch.rand(2, 3, 4, 4), torch.tensor([2, 10])], "data.pt")
    assert "no images of 0, 1, 3" in cli("import", "data.pt", "--out", "out", "--set", "data.train=real")
    assert list(contents(tmp_path / "out", "class*")) == ["10/class010_id000.png", "2/class002_id000.png"]


@pytest.mark.parametrize("named", [True, False])
def test_the_folder_trains_a_student(cli, config, data, finished, named):
    pixels, targets = read(data / "train")
    order = torch.arange(0, len(pixels), 7).flip(0)
    torch.save([pixels[order], targets[order]], "data.pt")
    cli("import", "data.pt", "--out", "out", *(["--config", config] if named else []))
    before = contents(Path("out"))
    changes = {"recover.dir": "out", "teacher.weights": str(finished / "teacher/model.safetensors")}
    report = redistill.run(config, "run", {**changes, "relabel.epochs": 12, "relabel.mix": "none", "train.lr": 0.01})
    assert report.top1 > 90 and contents(Path("out")) == before
    loader = redistill.replay("out", "run/labels")
    assert loader.classes == list(CLASSES) and loader.dataset.targets.tolist() == [0, 0, 1, 1, 2, 2]


IMAGES, LABELS = torch.full((3, 3, 4, 4), 0.5), torch.arange(3)


@pytest.mark.parametrize(
    ("saved", "flags", "cause"),
    [
        ({"weight": IMAGES}, [], "a dict with the keys weight"),
        (LABELS, [], "a tensor of shape [3]"),
        ([IMAGES.permute(0, 2, 3, 1), LABELS], [], "[3, 4, 4, 3]"),
        ([IMAGES / 0, LABELS], [], "3 of the images"),
        ([IMAGES, LABELS[:2]], [], "3 images need"),
        ([IMAGES, ["a", "b", "c"]], [], "3 images need"),
        ([IMAGES, LABELS - 1], [], "the label -1"),
        ([IMAGES, LABELS / 2], [], "the label 0.5"),
        ([IMAGES, Fraction(1)], [], "could run any code"),
        ([IMAGES * 255, LABELS], [], "from 127.50"),
        ([torch.linspace(-0.4, 0.4, 144).view_as(IMAGES), LABELS], [], "does not say"),
        ([IMAGES, LABELS + 1], ["--set", "data.train=real"], "labels for 4 classes, but real has 3"),
        ([IMAGES, LABELS], ["--zca", "--set", "data.train=real"], "has one of 8x6"),
        ([IMAGES, LABELS], ["--mean", 0.5], "--std has 0 values"),
        ([IMAGES, LABELS], ["--mean", 0, "--std", 0], "above 0"),
        ([IMAGES, LABELS], ["--mean", "nan", "--std", 1], "not a number"),
        ([IMAGES, LABELS], ["--zca", *NORMALISED], "either"),
        ([IMAGES, LABELS], ["--tiles", 5], "only 4x4"),
        ([IMAGES, LABELS], ["--run", 0], "is not one"),
        ([IMAGES, LABELS], ["--fkd-seed", 0], "--fkd-seed is for upstream's labels"),
        ([IMAGES, LABELS], ["--labels", "absent.pt"], "no absent.pt"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_its_cause(refused, real, tmp_path, saved, flags, cause):
    torch.save(saved, "data.pt")
    assert cause in refused("import", "data.pt", "--out", "out", *flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.pt", "real"]


def test_only_an_untouched_import_is_replaced(cli, refused, pair, tmp_path):
    (tmp_path / "out").mkdir()
    cli(*pair)
    first = contents(tmp_path)
    cli(*pair)
    assert "--overwrite" in refused(*pair, "--tiles", 2)
    assert contents(tmp_path) == first
    for name in ("00000/class000_id000.png", "notes.txt", "import.json"):
        (tmp_path / "out" / name).write_text("mine")
        edited = contents(tmp_path)
        assert "did not write" in refused(*pair, "--overwrite")
        assert contents(tmp_path) == edited
    assert "outside real" in refused(*pair[:-1], "real/more", "--set", "data.train=real")
    assert "is a file" in refused(*pair[:-1], "out/notes.txt")


def test_a_full_disk_leaves_the_earlier_import(cli, refused, pair, tmp_path, monkeypatch):
    cli(*pair)
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)

    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full)
    assert "disk is full" in refused(*pair, "--tiles", 2, "--overwrite")
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before
