"""`load_student`, `predict` and `export`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from support import CLASSES, ROOT, contents, flip_byte, make_images, plain_teacher, student

import redistill
from redistill.models.registry import build_model
from redistill.tools.student import load_student


def share_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def noise(root, size, each=12):
    """Colour noise, so that a student's answers hang on the exact pixels."""
    random = np.random.default_rng(0)
    for name in CLASSES:
        (root / name).mkdir(parents=True)
        for number in range(each):
            coarse = Image.fromarray(random.integers(0, 256, (3, 3, 3), dtype=np.uint8))
            coarse.resize(size(number)).save(root / name / f"{number}.png")
    return root


def test_the_student_is_the_stored_network_behind_its_normalisation(finished, data):
    report = json.loads((finished / "student/report.json").read_text())
    plain = build_model("convnet", 3, 3, 16).eval()
    plain.load_state_dict(student(finished))
    image = Image.open(data / "val/bee/000.png")
    pixels = (np.asarray(image) / 255 - report["mean"]) / report["std"]
    expected = plain(torch.from_numpy(pixels).float().permute(2, 0, 1)[None])
    random_state = torch.get_rng_state()
    for place in (finished, str(shutil.copytree(finished / "student", "alone"))):
        loaded = load_student(place)
        assert loaded.classes == list(CLASSES) and not loaded.training
        torch.testing.assert_close(loaded(loaded.preprocess(image)[None]), expected)
    assert torch.equal(torch.get_rng_state(), random_state)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90).save("turned.png", exif=exif)
    torch.testing.assert_close(loaded.preprocess(Image.open("turned.png")), loaded.preprocess(image))


def test_a_teachers_folder_gives_the_teacher(finished):
    loaded, images = load_student(finished / "teacher"), torch.randn(2, 3, 16, 16)
    assert loaded.classes == list(CLASSES) and torch.equal(loaded(images), plain_teacher(finished)(images))


def test_a_student_of_the_first_release_loads():
    import faults  # noqa: F401 (registers the sample's model)

    loaded = load_student(ROOT / "tests/samples/v1/run")
    assert loaded(loaded.preprocess(Image.new("P", (1, 1)))[None]).shape == (1, 3)


def test_a_student_whose_plugin_was_edited_is_refused(cli, refused, run_dir, data):
    code = (
        "import redistill\nfrom torch import nn\n@redistill.register_model('edited')\ndef mine(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.ReLU(), nn.Linear(768, num_classes))\n"
    )
    Path("before.py").write_text(code)
    Path("after.py").write_text(code.replace("ReLU", "Tanh"))
    cli("train", "--run-dir", run_dir, "--plugin", "before.py", "--set", "train.model=edited", "train.dir=mine")
    assert "top-1" in cli("predict", "mine", data / "val")
    assert "edited has changed" in refused("predict", "mine", data / "val", "--plugin", "after.py")


STUDENTS = {
    "convnet at an odd size": ({"data.image_size": 28}, lambda n: (20, 20)),
    "cropped photos": ({"data.image_size": 20, "data.val_crop": 0.7}, lambda n: (70 + 5 * n, 90)),
    "grey": ({"data.channels": 1, "train.model": "conv3_in"}, lambda n: (16, 16)),
    "grey, repeated": ({"data.channels": 1, "train.model": "timm/test_vit"}, lambda n: (16, 16)),
}


@pytest.mark.parametrize("kind", STUDENTS)
def test_predict_gives_the_reports_accuracy_and_onnx_the_same_logits(cli, config, tmp_path, kind):
    changes, size = STUDENTS[kind]
    val = noise(tmp_path / "val", size)
    report = redistill.run(config, "run", {"data.val": val, "recover.method": "random", **changes})
    assert f"top-1 {report.top1:.2f} % on 36 images" in cli(
        "predict", "run", val, "--csv", "out.csv", "--device", "cpu"
    )
    rows = share_of("out.csv")
    right = [Path(row["path"]).parent.name == row["class"] for row in rows]
    assert 100 * np.mean(right) == pytest.approx(report.top1, abs=1e-3)
    if kind == "cropped photos":
        return

    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    cli("export", "run", "--onnx", "deploy/student.onnx", *(["--opset", 21] if kind == "grey" else []))
    assert [path.name for path in Path("deploy").glob("[!.]*")] == ["student.onnx"]
    assert str(ROOT).encode() not in Path("deploy/student.onnx").read_bytes()
    session = runtime.InferenceSession("deploy/student.onnx", providers=["CPUExecutionProvider"])
    written = pytest.importorskip("onnx").load("deploy/student.onnx")
    assert (written.opset_import[0].version, written.ir_version) == ((21, 10) if kind == "grey" else (18, 8))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    loaded = load_student("run")
    for count in (1, 5):
        images = [Image.open(row["path"]).resize((report.image_size,) * 2) for row in rows[:count]]
        if "grey" in kind:  # Pillow rounds its grey levels, and the exported file does not.
            images = [image.convert("L").convert("RGB") for image in images]
        pixels = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
        expected = loaded(torch.stack([loaded.preprocess(image) for image in images]))
        np.testing.assert_allclose(session.run(None, {"images": pixels})[0], expected.detach(), atol=1e-4)
    assert loaded.grey == ("grey" in kind)


def test_an_unreadable_file_gets_its_line_and_stops_nothing(cli, finished, tmp_path):
    photos = make_images(tmp_path / "photos", 1, classes=['it\'s, "猫"'])
    good = photos / 'it\'s, "猫"/000.png'
    (photos / "cut.png").write_bytes(good.read_bytes()[:200])
    (photos / "notes.txt").write_text("not an image")
    (photos / "._junk.png").write_text("")
    printed = cli("predict", finished, "absent.jpg", photos, good, "--csv", "out.csv")
    assert printed.count("unreadable: ") == 2 and "2 of 4 files" in printed and "top-1" not in printed
    rows = share_of("out.csv")
    assert [row["path"] for row in rows] == ["absent.jpg", str(photos / "cut.png"), str(good), str(good)]
    assert [bool(row["class"]) for row in rows] == [False, False, True, True]
    assert 1 / 3 < float(rows[2]["probability"]) <= 1


def test_no_cell_of_the_csv_is_a_formula(cli, config, tmp_path):
    train = make_images(tmp_path / "train", 6, classes=["-1", "=1+1"])
    redistill.run(config, "run", {"data.train": train, "data.val": None, "recover.method": "random", "train.lr": 0.01})
    shutil.copy(train / "=1+1/000.png", "@a.png")
    cli("predict", "run", "@a.png", train, "--csv", "out.csv")
    rows = share_of("out.csv")
    assert rows[0]["path"] == "./@a.png" and {row["class"] for row in rows} == {"-1", "'=1+1"}


@pytest.mark.parametrize(
    "command", [["predict", "photo.png", "--csv", "out.csv"], ["inspect", "--picture", "out.png"]], ids=lambda c: c[0]
)
def test_an_output_replaces_only_an_unedited_output(cli, refused, finished, data, command):
    shutil.copy(data / "val/ant/000.png", "photo.png")
    command, out = [command[0], finished, *command[1:]], Path(command[-1])
    cli(*command)
    cli(*command)
    edited = out.read_bytes() + b"photo.png,bee,1\n"
    out.write_bytes(edited)
    assert "edited since" in refused(*command) and out.read_bytes() == edited


def test_what_cannot_be_used_is_refused_and_nothing_is_lost(refused, run_dir, data):
    photo = Path(shutil.copy(data / "val/ant/000.png", "photo.png"))
    for name in ("labels.csv", "model.onnx"):
        Path(name).write_text("path,class,probability\n")
    before = contents(Path())
    assert "did not write" in refused("predict", run_dir, "--csv", "labels.csv", data / "val")
    assert "did not write" in refused("export", run_dir, "--onnx", "model.onnx")
    assert "did not write" in refused("inspect", run_dir, "--picture", photo)
    assert "did not write" in refused("inspect", run_dir, "--picture", min(run_dir.glob("images/ant/*.png")))
    assert contents(Path()) == before
    assert "no image could be read" in refused("predict", run_dir, "absent.png")
    assert "has no images" in refused("predict", run_dir, run_dir / "teacher")
    assert "no finished student" in refused("predict", run_dir / "images", photo)
    assert "from 18 to" in refused("export", run_dir, "--onnx", "student.onnx", "--opset", "17")
    flip_byte(run_dir / "student/model.safetensors")
    assert "model.safetensors is missing or damaged" in refused("export", run_dir, "--onnx", "student.onnx")
