"""`redistill import` of other papers' tensor files. Each test writes its file as that paper's code does."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import CLASSES, contents, flip_byte, make_images
from torchvision.datasets import ImageFolder

import redistill
from redistill.comparison.figures import stored_bytes
from redistill.tools.run_folder import recipe_in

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


def image_labels(folder, classes):
    with safe_open(f"{folder}/labels.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == list(classes)
    labels = dict(sorted(load_file(f"{folder}/labels.safetensors").items()))
    assert list(labels) == [name for name in contents(Path(folder), "*.png") if "/" in name]
    return labels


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
    assert "This is run 0" in printed and "clip 0.00%" in printed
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
    assert "clip 12.50%" in cli(*command, *NORMALISED, "--set", "data.train=real")
    assert_imported(pixels.clamp(0, 1), targets, CLASSES)
    assert np.asarray(Image.open("out/preview.png")).std() > 20
    assert json.loads((tmp_path / "out/import.json").read_text())["imported_from"]["share_clipped"] == 0.125
    kept = load_file("out/original.safetensors")
    torch.testing.assert_close(kept["images"] * kept["std"][:, None, None] + kept["mean"][:, None, None], pixels)
    assert not Path("out/labels.safetensors").exists()


@pytest.mark.parametrize("images_a_step", [7, 1024])
def test_datm_is_whitened_and_has_learnt_labels(cli, refused, real, monkeypatch, images_a_step):
    monkeypatch.setattr("redistill.jobs.originals._IMAGES_A_STEP", images_a_step)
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
    cli(*command, "--zca", "--set", "data.train=real")
    assert_imported(pixels, targets, CLASSES)
    assert torch.equal(torch.cat(list(image_labels("out", CLASSES).values())), torch.load("soft.pt"))
    kept = load_file("out/original.safetensors")
    assert torch.equal(kept["images"], torch.load("images.pt"))
    torch.testing.assert_close((pixels.flatten(1) - kept["zca_mean"]) @ kept["zca_matrix"], kept["images"].flatten(1))


def test_learnt_labels_follow_equal_blocks_and_go_wherever_the_images_go(cli, refused, config, finished):
    pixels, logits = torch.rand(12, 3, 16, 16), 5 * torch.eye(3).repeat_interleave(4, 0)
    logits[0, 1] = logits[4, 0] = 5.2
    torch.save([pixels, logits], "data.pt")
    cli("import", "data.pt", "--out", "out", "--config", config)
    assert_imported(pixels, torch.arange(12) // 4, CLASSES, levels=0.5)
    size = Path("out/labels.safetensors").stat().st_size
    found = json.loads(cli("inspect", "out", "--json"))
    assert (found["images"]["images"], found["image_labels"]["labels"], found["image_labels"]["bytes"]) == (
        12,
        12,
        size,
    )

    redistill.run(config, "run", {"recover.dir": "out", "train.labels": "image", "relabel.epochs": 1})
    assert stored_bytes(recipe_in(Path("run")))["labels"] == size
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    assert torch.equal(torch.cat(list(image_labels("pulled/images", CLASSES).values())), logits)
    soft = torch.stack([label for _, label in redistill.dataset("pulled", labels="soft")])
    torch.testing.assert_close(soft, logits.softmax(1))
    cli("import", "out", "--ipc", 1, "--out", "fewer")
    assert torch.equal(torch.cat(list(image_labels("fewer", CLASSES).values())), logits[::4])
    flip_byte(Path("out/labels.safetensors"))
    assert "labels.safetensors has changed" in refused("verify", "out")


@pytest.mark.parametrize("order", [[0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 2]], ids=["interleaved", "unequal"])
def test_probabilities_that_are_in_no_blocks_follow_their_largest(cli, order):
    shares = (4 * torch.eye(3)[order] + torch.rand(6, 3)).softmax(1)
    torch.save([torch.rand(6, 3, 4, 4), shares], "data.pt")
    cli("import", "data.pt", "--out", "out", "--tiles", 2)
    assert read("out")[1].tolist() == sorted(order * 4)
    labels = image_labels("out", ("00000", "00001", "00002"))
    expected = shares[np.argsort(order, kind="stable")].repeat_interleave(4, 0)
    torch.testing.assert_close(torch.cat(list(labels.values())).softmax(1), expected)


@pytest.mark.parametrize("form", ["npz", "npz, channels last", "npy", "safetensors"])
def test_named_arrays(cli, real, form):
    pixels, targets = real
    images = (pixels * 255).round().byte().permute(0, 2, 3, 1) if "last" in form else pixels
    np.savez("images.npz", images=images, labels=np.eye(3, dtype="float32")[targets] - 0.1, k=np.float32(3))
    np.save("images.npy", images)
    np.save("labels.npy", targets)
    save_file({"x": pixels.contiguous(), "y": targets}, "images.safetensors")
    cli("import", f"images.{form.split(',')[0]}", "--out", "out")
    assert_imported(pixels, targets)
    assert not Path("out/labels.safetensors").exists(), "one-hot rows are classes"


def test_a_npz_file_is_never_unpickled(refused):
    np.savez("set.npz", images=np.array([Fraction(1)]))
    assert "more than arrays of numbers" in refused("import", "set.npz", "--out", "out")


WOOF = "n02096294 n02093754 n02111889 n02088364 n02086240 n02089973 n02087394 n02115641 n02099601 n02105641"


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        (["--set", "data.train=real"], WOOF.split()),
        (["--classes", "imagewoof"], WOOF.split()),
        (["--set", "data.train=real", "--classes", *sorted(WOOF.split())], sorted(WOOF.split())),
    ],
    ids=["known", "named", "stated"],
)
def test_labels_in_the_order_of_the_papers_subsets(cli, tmp_path, flags, order):
    make_images(tmp_path / "real", 1, classes=order)
    torch.save([torch.arange(100, 110).view(10, 1, 1, 1).expand(10, 3, 4, 4).byte(), torch.arange(10)], "data.pt")
    assert f"0 is {order[0]}, 1 is {order[1]}" in cli("import", "data.pt", "--out", "out", *flags)
    assert [Image.open(min(Path("out", name).iterdir())).getpixel((0, 0))[0] - 100 for name in order] == [*range(10)]


IDC = "n02869837 n01749939 n02488291 n02107142 n13037406 n02091831 n04517823 n04589890 n03062245 n01773797"


def coloured(number, count):
    """uint8 [count, 8, 8, 3]: noise around a colour that no other class has."""
    colour = 25 + 100 * np.array(np.unravel_index(number, (3, 3, 3)))
    return (colour + np.random.default_rng([number, count]).integers(-20, 20, (count, 8, 8, 3))).astype(np.uint8)


def save_real(file, names, numbers):
    images = np.concatenate([coloured(number, 12) for number in numbers])
    np.savez(file, images=images, labels=np.repeat(names, 12))


@pytest.mark.parametrize("order", [IDC.split(), sorted(IDC.split())], ids=["IDC's", "sorted"])
def test_the_real_images_choose_among_the_known_orders_and_refuse_any_other(cli, refused, order):
    save_real("real.npz", order, range(10))
    images = torch.from_numpy(np.concatenate([coloured(number, 1) for number in range(10)]))
    torch.save([images, torch.arange(10)], "data.pt")
    command = ["import", "data.pt", "--set", "data.train=real.npz", "--out"]
    cli(*command, "out")
    assert [np.asarray(Image.open(min(Path("out", name).iterdir()))).tolist() for name in order] == images.tolist()

    swapped = [order[1], order[0], *order[2:]]
    assert f"{order[0]} like {order[1]}" in refused(*command, "other", "--classes", *swapped)
    torch.save([images, torch.arange(10).roll(3)], "data.pt")
    assert "another order" in refused(*command, "other")
    for old, new in [(order[0], "spare"), (order[1], order[0]), ("spare", order[1])]:
        Path("out", old).rename(Path("out", new))
    assert "Rename its folders" in refused("import", "out", *command[2:], "other") and not Path("other").exists()


def test_a_whitening_from_other_real_images_is_refused(refused):
    """The file's classes differ in their stripes, and these real ones in their colours."""
    save_real("other.npz", CLASSES, [1, 3, 9])
    stripes = torch.stack([torch.cos(torch.arange(8) * torch.pi * rate / 2) for rate in (1, 2, 0.5)])
    torch.save([stripes.view(3, 1, 1, 8).expand(3, 3, 8, 8), torch.arange(3)], "data.pt")
    assert "look nothing like" in refused("import", "data.pt", "--zca", "--set", "data.train=other.npz", "--out", "out")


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
    assert "2 is 2" in cli("import", "data.pt", "--out", "out", "--set", "data.train=real")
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
        ([IMAGES[:, :2], LABELS], [], "[3, 2, 4, 4]"),
        ([IMAGES, LABELS.clamp(max=1)], ["--set", "data.train=real"], "--classes"),
        ([IMAGES, LABELS], ["--classes", "ant", "ant", "bee"], "3 different names"),
        ([IMAGES, LABELS], ["--classes", "ant", "dog", "bee", "--set", "data.train=real"], "names dog"),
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
