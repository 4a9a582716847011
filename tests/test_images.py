"""Images as people bring them: mirroring, fit, bit depth and decoding are decided from the data, and then followed."""

import io
import json
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from support import ROOT, TINY, make_images, sets, write_recipe

import redistill
from redistill.errors import RedistillError
from redistill.labels.store import LabelStore
from redistill.planning import image_rules
from redistill.planning.planner import Planner
from redistill.recipe.loading import load_recipe
from redistill.recipe.schema import Data
from redistill.recipe.types import Decoding
from redistill.sources import decode
from redistill.sources.folder import FolderSource
from redistill.sources.source import ArraySource
from redistill.sources.split import Split

QUICK = TINY | {"recover.method": "random", "recover.ipc": 8, "relabel.batch_size": 8, "relabel.epochs": 12}
QUICK |= {"squeeze.crop": "none", "relabel.crop": "none", "relabel.mix": "none", "train.lr": 0.01}
QUICK |= {"squeeze.epochs": 8, "data.image_size": 16}


def save(root, classes, suffix=".png"):
    """`classes` has each class's images, as arrays."""
    for name, images in classes.items():
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(Path(root, name, f"{number:03d}{suffix}"))
    return Path(root)


def signs(text, count=20, seed=0, shift=6):
    """Light characters at random places and sizes, on noise."""
    random = np.random.default_rng([seed, ord(text)])
    for _ in range(count):
        image = Image.fromarray(random.integers(20, 90, (32, 32), dtype=np.uint8))
        place, font = tuple(16 + random.uniform(-shift, shift, 2)), ImageFont.load_default(random.uniform(22, 28))
        ImageDraw.Draw(image).text(place, text, 255, font, "mm", stroke_width=1)
        yield np.asarray(image)


def mirrors(classes):
    images = [np.stack(list(own)) for own in classes.values()]
    targets = np.arange(len(images)).repeat([len(own) for own in images])
    return image_rules.choose_mirror(ArraySource("here", list(classes), np.concatenate(images), targets))


@pytest.mark.parametrize(("texts", "value"), [("<>^", False), ("bdAOTX", False), ("3479", False), ("AOTX", True)])
def test_signs_are_mirrored_only_if_they_stay_the_same_signs(texts, value):
    assert mirrors({text: signs(text) for text in texts}).value is value


def test_shoes_that_face_one_way_are_mirrored_but_left_and_right_shoes_are_not():
    fashion = Split(Data(name="fashion-mnist-subset"), 0).train
    assert image_rules.choose_mirror(fashion).value is True
    classes = {
        name: [image[:, :, 0] for image in fashion.read(np.flatnonzero(fashion.targets == index)[:40], 1)]
        for index, name in enumerate(fashion.classes)
    }
    boots = classes.pop(fashion.classes[9])
    found = mirrors(classes | {"left": boots[:20], "right": [boot[:, ::-1] for boot in boots[20:]]})
    assert found.value is False and "left look like right" in found.reason


def test_bursts_of_one_scene_do_not_stop_mirroring():
    random = np.random.default_rng(0)
    scenes = np.kron(random.integers(20, 230, (2, 15, 4, 4)), np.ones((8, 8))).repeat(8, axis=1)
    frames = (scenes + random.integers(-9, 9, scenes.shape)).astype(np.uint8)
    assert mirrors({"a": frames[0], "b": frames[1]}).value is True


@pytest.mark.parametrize(
    ("shapes", "fit"),
    [
        ([[(18, 32), (32, 18), (24, 32)]] * 2, "crop"),
        ([[(16, 16)] * 5 + [(8, 64)]] * 2, "crop"),
        ([[(8, 32)]] * 2, "stretch"),
        ([[(8, 24), (8, 64), (40, 8)]] * 2, "stretch"),
        ([[(8, 24), (8, 26)], [(8, 60), (8, 64)]], "pad"),
    ],
)
def test_long_images_are_shown_whole(shapes, fit):
    root = save("set", {name: [np.zeros(s, np.uint8) for s in own * 4] for name, own in zip("ab", shapes, strict=True)})
    assert image_rules.choose_fit(FolderSource(root)).value == fit


def test_a_fitted_image_is_whole_and_has_the_shape_that_was_announced():
    strip = np.full((8, 32), 200, np.uint8)
    strip[:, :4] = 100
    source, first = FolderSource(save("set", {"a": [strip]})), np.arange(1)
    expected = {"stretch": np.tile([100, 100] + [200] * 14, (16, 1)), "pad": np.pad(strip, ((12, 12), (0, 0)))}
    for fit, pixels in expected.items():
        fitted = source.decoded_as(Decoding(fit))
        np.testing.assert_allclose(next(fitted.read(first, 1))[:, :, 0], pixels, atol=13)
        assert fitted.shapes(first).tolist() == [list(pixels.shape)]


def png_48(values):
    """A PNG of uint16 [height, width, 3], which Pillow cannot write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(values, colours=3, deflate=False):
    """A TIFF of [height, width, bands], of which the first `colours` are grey or RGB."""
    height, width, bands = values.shape
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * bands, 259: [8 if deflate else 1]}
    tags |= {262: [1 + (colours == 3)], 273: [8], 277: [bands], 278: [height], 279: [len(data)]}
    tags |= {338: [0] * (bands - colours)} if bands > colours else {}
    entries = b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"<{len(numbers)}H", *numbers)
        if len(packed) > 4:
            data, packed = data + packed, struct.pack("<I", 8 + len(data))
        entries += struct.pack("<HHI4s", tag, 3, len(numbers), packed)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def by_pillow(values, format="tiff", **options):
    Image.fromarray(values).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def with_hot_pixel(values):
    values[0, 0] = 60000
    return values


def with_white_text(values):
    values[0] = 65535
    return values


DEEP_FILES = {
    "8 bits": lambda grey: by_pillow(grey, "png"),
    "10 bits": lambda grey: by_pillow(grey.astype(np.uint16) * 4, "png"),
    "12 bits and a hot pixel": lambda grey: by_pillow(with_hot_pixel(grey.astype(np.uint16) * 16)),
    "10 bits and white text": lambda grey: by_pillow(with_white_text(grey.astype(np.uint16) * 4)),
    "16 bits": lambda grey: by_pillow(grey.astype(np.uint16) * 257),
    "far from zero": lambda grey: by_pillow(grey.astype(np.uint16) * 2 + 32000),
    "signed": lambda grey: by_pillow(grey.astype(np.int32) * 8 - 1000),
    "floats": lambda grey: by_pillow(grey.astype(np.float32) / 5000),
    "colour PNG": lambda grey: png_48(np.dstack([grey] * 3).astype(np.uint16) * 4),
    "colour TIFF": lambda grey: tiff(np.dstack([grey] * 3).astype("<u2") * 4),
    "compressed colour TIFF": lambda grey: tiff(np.dstack([grey] * 3).astype("<u2") * 4, deflate=True),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
def test_any_bit_depth_gives_the_8_bit_pixels_under_one_window(kind):
    """The second image is dark, and must stay so."""
    ramp = np.resize(np.arange(256, dtype=np.uint8), (48, 48))
    Path("set/a").mkdir(parents=True)
    for number, grey in enumerate([ramp, ramp // 16]):
        Path(f"set/a/{number}.tif").write_bytes(DEEP_FILES[kind](grey))
    source = FolderSource(Path("set"))
    window = image_rules.choose_range(source).value
    assert (window is None) == (kind == "8 bits")
    found = np.stack(list(source.decoded_as(Decoding(range=window or (0, 15))).read(np.arange(2), 1)))
    np.testing.assert_array_equal(found[:, 1:, :, 0], np.stack([ramp, ramp // 16])[:, 1:])


def test_tiffs_with_further_bands_or_pages_are_refused_with_their_number():
    page = np.zeros((8, 8), np.uint8)
    files = {
        "4 bands": tiff(np.dstack([page] * 4)),
        "13 bands": tiff(np.dstack([page] * 13).astype("<u2"), colours=1),
        "3 pages": by_pillow(page, save_all=True, append_images=[Image.fromarray(page)] * 2),
        "DNG file": by_pillow(page),
    }
    for problem, data in files.items():
        with pytest.raises(RedistillError, match=problem):
            decode.thumbnail(data, "a.DNG" if "DNG" in problem else "a.tif")
    with_preview = by_pillow(page, save_all=True, append_images=[Image.new("L", (4, 4))])
    for data in (with_preview, by_pillow(np.dstack([page] * 4))):
        assert decode.decode(data, "a.tif", 3).shape == (8, 8, 3)


def test_heic_is_read_or_refused_with_the_extra_that_reads_it(cli, refused, finished, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), (200, 0, 0))).save("IMG_1.HEIC")
    pixels = decode.decode(Path("IMG_1.HEIC").read_bytes(), "IMG_1.HEIC", 3)
    np.testing.assert_allclose(pixels, np.tile([200, 0, 0], (32, 64, 1)), atol=4)
    assert re.search(r"IMG_1.HEIC\t\w+\t", cli("predict", finished, "."))
    monkeypatch.setattr(decode, "_HAS_HEIF", False)
    assert ".[heic]" in refused("predict", finished, ".")


def arrows(seed):
    return {name: list(signs(text, seed=seed, shift=1)) for name, text in (("left", "<"), ("right", ">"))}


def strips(seed):
    """A stain near one end, which a centre crop would miss."""
    images = np.random.default_rng(seed).integers(100, 140, (2, 20, 16, 64), dtype=np.uint8)
    images[1, ::2, 4:12, 2:14] = images[1, 1::2, 4:12, 50:62] = 250
    return {"good": images[0], "stained": images[1]}


def scans(seed):
    """Both classes round to the same level on a scale of 16 bits."""
    images = np.random.default_rng(seed).integers(900, 940, (2, 20, 16, 16)).astype(np.uint16)
    images[1, :, 4:12, 4:12] += 100
    return {"clear": images[0], "patch": images[1]}


def documented_client():
    """The code of the manual's ONNX client, which reads student.onnx and one.jpg."""
    return next(code for code in (ROOT / "docs/models.md").read_text().split("```python") if "onnxruntime." in code)


@pytest.mark.parametrize(
    ("make", "key", "value"), [(arrows, "mirror", False), (strips, "fit", "stretch"), (scans, "range", [900, 1039])]
)
def test_every_way_of_using_the_student_follows_what_was_decided(cli, capsys, make, key, value):
    save("train", make(0))
    val = save("val", make(1))
    recipe = write_recipe(Path("quick.yaml"), QUICK | {"data.train": "train", "data.val": "val"})
    assert re.search(rf"^data +{key} .+: \w+", cli("run", "--config", recipe, "--run-dir", "run"), re.MULTILINE)
    report = json.loads(Path("run/student/report.json").read_text())
    assert report[key] == value and report["top1"] >= 97
    assert any(plan.flips.any() for plan, _ in LabelStore(Path("run/labels"))) == (key != "mirror")
    for network in ("run", "run/teacher"):
        assert float(re.search(r"top-1 (\S+) %", cli("predict", network, val))[1]) >= 97

    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    assert redistill.run(None, "pulled", {"data.val": val}).model_dump(mode="json")[key] == value
    assert json.loads(Path("pulled/student/report.json").read_text())["top1"] == report["top1"]

    if key != "mirror":
        pytest.importorskip("onnxruntime")
        assert {"fit": "stretch it", "range": "900 as black"}[key] in cli("export", "run", "--onnx", "student.onnx")
        for file in sorted(val.glob("*/00[01].png")):
            shutil.copy(file, "one.jpg")
            exec(documented_client().partition("```")[0], {})
            assert capsys.readouterr().out == f"{file.parent.name}\n"


def test_choices_are_made_once_for_a_run_and_anew_for_other_images(cli, monkeypatch):
    save("arrows", arrows(0))
    make_images(Path("photos"), 6)
    recipe = write_recipe(Path("quick.yaml"), QUICK | {"data.train": "arrows", "squeeze.epochs": 1})
    cli("squeeze", "--config", recipe, "--run-dir", "run")
    with monkeypatch.context() as later_release:
        later_release.setattr(image_rules, "choose_mirror", lambda source: pytest.fail("decided again"))
        assert "mirror false" in cli("squeeze", "--config", recipe, "--run-dir", "new", "--dry-run")
        later_release.setattr(image_rules, "VERSION", 0)
        for flags in (["--config", recipe], [], ["--overwrite"]):
            assert "done, in" in cli("squeeze", "--run-dir", "run", *flags)

    def flips(**changes):
        saved = load_recipe(
            "run/recipe.yaml", "other", {key.replace("_", "."): value for key, value in changes.items()}
        )
        settled = Planner(overwrite=False).plan(saved, names=["squeeze"]).recipe
        return [settled.data.mirror, settled.squeeze.flip, settled.recover.flip, settled.relabel.flip]

    assert flips() == [False] * 4
    assert flips(relabel_flip=True) == [False, False, False, True]
    assert flips(data_train="photos") == flips(data_mirror=True) == [True] * 4
    assert flips(data_train="photos", data_mirror=False) == [False] * 4


def test_a_stored_run_keeps_its_values_until_one_is_stated(cli):
    import faults  # noqa: F401 (registers the sample's model)

    shutil.copytree(ROOT / "tests/samples/v2", ".", dirs_exist_ok=True)
    for config in (None, "made-with.yaml"):
        kept = Planner(overwrite=False).plan(load_recipe(config, "run")).recipe
        assert (kept.data.mirror, kept.data.decoding) == (True, Decoding("crop", None, None))
        changed = Planner(overwrite=True).plan(load_recipe(config, "run", {"data.mirror": False})).recipe
        assert not (changed.squeeze.flip or changed.recover.flip or changed.relabel.flip)


def test_another_fit_than_the_teachers_is_refused_for_a_student(refused, run_dir):
    assert 'was made with "crop"' in refused("train", "--run-dir", run_dir, *sets({"data.fit": "pad"}))


def test_a_large_jpeg_is_decoded_small_and_alike_everywhere(finished):
    coarse = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
    photo = np.asarray(Image.fromarray(coarse).resize((2001, 1501), Image.Resampling.BICUBIC))
    root = save("photos", {"ant": [photo, photo[:700]]}, ".jpg")
    val = Split(load_recipe(None, finished, {"data.val": root}).data, 0).val
    images = list(val.read(np.arange(2), 3))
    assert [image.shape[:2] for image in images] == [(376, 501), (700, 2001)]
    assert val.shapes(np.arange(2)).tolist() == [[376, 501], [700, 2001]]

    student, opened = redistill.load_student(finished), Image.open(root / "ant/000.jpg")
    drafted = student.preprocess(opened)
    assert torch.equal(drafted, student.preprocess(Image.fromarray(images[0]))) and opened.size == (2001, 1501)
    assert 0 < ((drafted - student.preprocess(opened.convert("RGB"))) * student.std * 255).abs().mean() < 1


def test_add_keeps_the_range_and_stops_mirroring_for_a_mirrored_class(cli, refused):
    def deep(text, scale=4):
        return [image.astype(np.uint16) * scale for image in signs(text, shift=1)]

    save("old", {"left": deep("<"), "round": deep("O")})
    save("new", {"right": deep(">")})
    save("brighter", {"right": deep(">", 200)})
    changes = {"data.train": "old", "data.mirror": True, "squeeze.epochs": 1, "relabel.epochs": 1}
    old = redistill.run(write_recipe(Path("quick.yaml"), QUICK | changes), "run")
    assert "data.range=" in refused("add", "run", "brighter", "--out", "more") and not Path("more").exists()
    new = redistill.add("run", "new", out="more")
    assert (old.mirror, new.mirror) == (True, False) and new.range == old.range == (80, 1020)
    assert not load_recipe("more/recipe.yaml", "more").settings("relabel")["relabel.flip"]
