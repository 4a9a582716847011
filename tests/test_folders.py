import io
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from support import CLASSES, ROOT, SHARED, contents, make_images, needs_shared, results, sets
from torchvision.datasets import ImageFolder

import redistill
from redistill import RedistillError
from redistill.models.classes import Classes
from redistill.recipe.schema import Data
from redistill.sources.decode import decode, encode, require_encoder
from redistill.sources.folder import FolderSource
from redistill.sources.split import Split

GRADIENT = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3


def litter(root):
    first = min(path for path in root.iterdir() if path.is_dir())
    image = min(first.iterdir())
    for place in (root, first):
        for junk in (".ipynb_checkpoints", "__MACOSX"):
            (place / junk).mkdir()
            shutil.copy(image, place / junk)
        for junk in ("._a.jpg", ".DS_Store", "Thumbs.db", "notes.txt", "jpg"):
            (place / junk).write_text("junk")
    (root / "0 empty").mkdir()
    (root / "docs").mkdir()
    (root / "docs/readme.md").write_text("junk")
    return root


def read_one(tmp_path, image, name, channels=3, **options):
    (tmp_path / "one/class").mkdir(parents=True, exist_ok=True)
    image.save(tmp_path / "one/class" / name, **options)
    source = FolderSource(tmp_path / "one")
    (pixels,) = source.read(np.arange(1), channels)
    assert source.shapes(np.arange(1)).tolist() == [list(pixels.shape[:2])]
    return pixels


def test_junk_changes_nothing(config, data, finished, tmp_path):
    changes = {f"data.{split}": litter(shutil.copytree(data / split, tmp_path / split)) for split in ("train", "val")}
    redistill.run(config, "run", changes)
    assert results(tmp_path / "run") == results(finished)


@needs_shared
def test_littered_cifar_gives_the_same_list_and_run(config, tmp_path):
    with tarfile.open(SHARED / "cifar10-jpeg.tar.xz") as archive:
        wanted = (member for member in archive if ("/000" if "train" in member.name else "/0000") in member.name)
        archive.extractall(tmp_path, wanted, filter="data")  # Too few to validate on to refuse so poor a teacher.
    changes = {"data.train": "train", "data.val": "test", "squeeze.epochs": 1, "recover.ipc": 1}
    clean = list(FolderSource(tmp_path / "train").names)
    redistill.run(config, "clean", changes)
    litter(tmp_path / "test")
    assert list(FolderSource(litter(tmp_path / "train")).names) == clean and len(clean) == 100
    redistill.run(config, "littered", changes)
    assert results(tmp_path / "clean") == results(tmp_path / "littered")


def test_the_order_is_torchvisions_through_subfolders_and_links(tmp_path):
    make_images(tmp_path / "set", 2, classes=["b", "a-1", "a/images", "a", "a/images-2/deep", "10", "2"])
    (tmp_path / "set/linked").symlink_to(make_images(tmp_path / "elsewhere", 2, classes=["x"]) / "x")
    theirs = ImageFolder(tmp_path / "set")
    (tmp_path / "set/b/loop").symlink_to(tmp_path / "set")
    ours = FolderSource(tmp_path / "set")
    assert [(ours.path(n), target) for n, target in enumerate(ours.targets.tolist())] == theirs.samples


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.JPEG", {"format": "png"}),
        ("a.Jpg", {"format": "png"}),
        ("a.webp", {"lossless": True}),
        ("a.bmp", {}),
        ("a.TIFF", {}),
    ],
)
def test_files_are_read_by_content(tmp_path, name, options):
    np.testing.assert_array_equal(read_one(tmp_path, Image.fromarray(GRADIENT), name, **options), GRADIENT)


@pytest.mark.parametrize(
    ("image", "name", "shown"),
    [
        (Image.new("L", (1, 1), 7), "a.png", (7, 7, 7)),
        (Image.new("1", (2, 2), 1), "a.png", (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
        (Image.new("RGB", (2, 2), (0, 51, 102)).convert("P"), "a.png", (0, 51, 102)),
        (Image.new("RGBA", (2, 2), (0, 0, 255, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("I;16", (2, 2), 100 * 257), "a.png", (100, 100, 100)),
        (Image.new("I;16B", (2, 2), 100 * 257), "a.tif", (100, 100, 100)),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(tmp_path, image, name, shown):
    np.testing.assert_allclose(read_one(tmp_path, image, name)[0, 0], shown, atol=1)
    np.testing.assert_allclose(read_one(tmp_path, image, name, 1)[0, 0], np.dot(shown, [0.299, 0.587, 0.114]), atol=1)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jpg"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = read_one(tmp_path, Image.fromarray(GRADIENT), name, exif=exif, lossless=True, subsampling=0)
    np.testing.assert_allclose(pixels, np.rot90(GRADIENT, -1), atol=10 * name.endswith("jpg"))


def exif_block(*tags):
    """Little-endian EXIF from (tag, type, count, four bytes)."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    ("exif", "turns"),
    [
        (exif_block(TURNED, (0x0128, 2, 2, b"2")), -1),
        (exif_block(TURNED, (0x011A, 2, 2, b"7"), (0x0128, 3, 1, b"\2")), -1),
        (exif_block(TURNED, (0x0128, 3, 1, b"\2"))[:-10], -1),
        (b"Exif\0\0II*\0", 0),
        (b"Exif\0\0something else", 0),
    ],
    ids=["unit as text", "resolution as text", "cut late", "cut early", "junk"],
)
def test_damaged_exif_is_used_as_far_as_it_can_be_read(tmp_path, name, exif, turns):
    pixels = read_one(tmp_path, Image.fromarray(GRADIENT), name, exif=exif, lossless=True, subsampling=0)
    np.testing.assert_allclose(pixels, np.rot90(GRADIENT, turns), atol=10 if name == "a.jpg" else 0)


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([0, 0.2, 1.02], [0, 51, 255]),
        ([-0.1, 0.2, 3], [0, 51, 255]),
        ([np.nan, 0.2, np.inf], [0, 51, 255]),
        ([0, 51, 200], [0, 51, 200]),
    ],
)
def test_a_float_image_is_white_at_1_or_at_255(tmp_path, values, shown):
    assert read_one(tmp_path, Image.fromarray(np.float32([values])), "a.tiff", 1).ravel().tolist() == shown


def test_large_metadata_does_not_hide_the_pixels(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "x" * 3_000_000, zip=True)
    pixels = read_one(tmp_path, Image.fromarray(GRADIENT), "a.png", icc_profile=bytes(3_000_000), pnginfo=notes)
    np.testing.assert_array_equal(pixels, GRADIENT)


@pytest.mark.parametrize("format", ["jpeg", "webp", "avif"])
def test_a_higher_quality_costs_bytes_and_loses_less(format, monkeypatch):
    if format.upper() not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {format}")
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 1), dtype=np.uint8)
    low, high = (encode(pixels, format, quality) for quality in (20, 95))
    errors = [np.abs(decode(file, "", 1) - pixels.astype(int)).mean() for file in (low, high)]
    assert len(low) < len(high) and errors[1] < errors[0] / 2
    assert not {"exif", "icc_profile", "xmp"} & Image.open(io.BytesIO(high)).info.keys()
    monkeypatch.delitem(Image.SAVE, format.upper())
    with pytest.raises(RedistillError, match=f"cannot write {format}"):
        require_encoder(format)


def test_our_outputs_are_never_data(data, finished, tmp_path):
    photos = shutil.copytree(data / "train", tmp_path / "photos")
    clean = FolderSource(photos).fingerprint()
    old_run = shutil.copytree(ROOT / "tests/samples/v1/run", photos / "runs/old")
    shutil.copy(photos / "ant/000.png", old_run / "picture.png")
    shutil.copytree(finished / "images", photos / "ant/distilled")
    for folder_name, marker in [("stopped", ".progress-3.json"), ("new", ".redistill-run")]:
        (make_images(photos / folder_name, 1) / marker).touch()
    (photos / "bee/manifest.json").write_text('{"format": "another tool"}')
    shutil.copy(old_run / "recipe.yaml", photos / "cat")
    assert FolderSource(photos).fingerprint() == clean
    assert len(FolderSource(photos / "ant/distilled")) == 9


def spoil(root):
    (root / "ant/empty.png").write_bytes(b"")
    (root / "bee/cut.png").write_bytes((root / "bee/000.png").read_bytes()[:300])
    return root


def test_unreadable_files_are_listed_or_skipped(cli, refused, config, data, finished, tmp_path):
    spoiled = spoil(shutil.copytree(data / "train", tmp_path / "train"))
    where = ["--config", config, "--run-dir", "run", "--set", f"data.train={spoiled}"]
    message = refused("run", *where)
    assert all(word in message for word in ("empty.png", "cut.png", "data.skip_unreadable"))
    assert "skipped 2 unreadable" in cli("run", *where, f"recover.dir={spoiled}", "data.skip_unreadable=true")
    assert contents(tmp_path / "run/teacher", "model*") == contents(finished / "teacher", "model*")
    assert sum(len(batch) for batch in redistill.replay(spoiled, "run/labels")) == 42
    cli("verify", "run")


def test_a_folder_too_large_to_scan_stops_at_the_file_and_keeps_finished_work(refused, run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("redistill.sources.source._SCAN_FILES", 1)
    monkeypatch.setattr("redistill.pipeline.check_teacher", lambda *_: None)  # Its sample would be all of so few.
    photos = spoil(make_images(tmp_path / "photos", 20))
    (photos / "ant/empty.png").unlink()
    changes = {"recover.dir": photos, "relabel.dir": "labels", "relabel.shard_views": 4, "seed": 1, "data.cache_mb": 0}
    assert "cut.png" in refused("relabel", "--run-dir", run_dir, *sets(changes), "runtime.workers=1")
    assert contents(tmp_path / "labels", "batches*") and not (tmp_path / "labels/manifest.json").exists()


def test_a_large_folder_is_read_again_only_when_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("redistill.sources.source._REMEMBERED_FILES", 1)
    monkeypatch.setattr("redistill.sources.folder._CLOCK_STEP_NS", 0)
    photos = spoil(make_images(tmp_path / "photos", 2))

    def survey():
        source = FolderSource(photos)
        return source.fingerprint(), len(source.readable(skip=True))

    before = survey()
    reads = []
    read = FolderSource._bytes
    monkeypatch.setattr(FolderSource, "_bytes", lambda self, at: reads.append(self.names[at]) or read(self, at))
    assert survey() == before and reads == ["ant/empty.png", "bee/cut.png"]
    times = (path := photos / "cat/000.png").stat()
    path.write_bytes(bytes(times.st_size))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    fingerprint, count = survey()
    assert fingerprint != before[0] and (before[1], count) == (6, 5)


def test_class_folders_need_no_library_of_tables(data):
    program = (
        "import sys; from redistill.sources.split import Split, Data\n"
        f"Split(Data(train={str(data)!r}), 0).train, Split(Data(name='fashion-mnist-subset'), 0).train\n"
        "assert not {'pandas', 'datasets', 'pyarrow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "PYTHONPATH": str(ROOT / "src")})


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "png")
    header = b"IHDR" + struct.pack(">II", 16_000, 16_000) + file.getvalue()[24:29]
    (tmp_path / "set/a").mkdir(parents=True)
    (tmp_path / "set/a/huge.png").write_bytes(
        file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    )
    with pytest.raises(RedistillError, match=r"huge\.png has over 250 megapixels"):
        FolderSource(tmp_path / "set").readable(skip=False)


def test_odd_names_stay_text_everywhere(cli, tmp_path, config):
    names = sorted(["café au lait", "猫", "$HOME $x^$", 'it\'s "so"', "[a]*", "100%s"])
    photos = make_images(tmp_path / "my [photos] $1", 3, classes=names)
    make_images(tmp_path / "val", 1, classes=[unicodedata.normalize("NFD", name) for name in names], seed=1)
    printed = cli(
        "run", "--config", config, "--run-dir", "a [run] $x", *sets({"data.train": photos, "data.val": "val"})
    )
    assert "--logdir 'a [run] $x/tensorboard'" in printed
    report = redistill.run(None, "a [run] $x")
    assert report.classes == names and report.val_images == 6
    assert "$HOME $x^$" in cli("inspect", "a [run] $x/labels", "--picture", "picture.png")


def test_validation_is_matched_by_name(cli, refused, data, run_dir, tmp_path):
    val = shutil.copytree(data / "val", tmp_path / "val")
    shutil.rmtree(val / "ant")
    changes = {"data.val": val, "recover.method": "random", "relabel.epochs": 25, "train.lr": 0.005}
    assert "validation has no images of ant" in cli("run", "--run-dir", run_dir, "--overwrite", *sets(changes))
    assert redistill.run(None, run_dir).top1 >= 90
    make_images(val, 1, classes=["dog"])
    assert "dog" in refused("train", "--run-dir", run_dir)


def test_folder_names_find_the_teachers_classes():
    nameless = Classes.numbered(1000)
    assert nameless.indices(["0", "10", "2", "00007", "new999"], "") == [0, 10, 2, 7, 999]
    assert nameless.indices(["n01440764", "n03888257"], "") == [0, 701]
    assert Classes.of_count(1000).indices(["new217"], "") == [217]
    assert Classes(names=("0", "10", "2")).indices(["002", "10"], "") == [2, 1]
    assert Classes.numbered(2).indices(["cat", "dog"], "") == [0, 1]
    for folders in (["1000"], ["cat", "dog"]):
        with pytest.raises(RedistillError, match=folders[0]):
            nameless.indices(folders, "photos")


@pytest.mark.parametrize("layout", ["tiny-imagenet", "kaggle"])
def test_a_flat_validation_folder_is_read_from_its_table(tmp_path, layout):
    root = tmp_path / ("val" if layout == "tiny-imagenet" else "ILSVRC/Data/CLS-LOC/val")
    make_images(root, 3, classes=["images" if layout == "tiny-imagenet" else "."])
    if layout == "kaggle":
        with pytest.raises(RedistillError, match=r"cat/1\.jpg"):
            FolderSource(root)
        (tmp_path / "LOC_val_solution.csv").write_text(
            "ImageId,PredictionString\r\n000,n2 1 2 3 4\r\n001,n1 0\r\n002,n2 0\r\n"
        )
    else:
        (root / "val_annotations.txt").write_text("000.png\tn2\t0\n001.png\tn1\t0\n002.png\tn2\t0\n")
    source = FolderSource(root)
    found = {
        os.path.basename(name): source.classes[target]
        for name, target in zip(source.names, source.targets, strict=True)
    }
    assert found == {"000.png": "n2", "001.png": "n1", "002.png": "n2"}


@pytest.mark.parametrize("line", ["{}\t{}", "{}\t{}\t0\t3\t9\t9", "{} {} 0 3 9 9", "{}\t{} 0 3 9 9 "])
def test_an_annotated_class_may_have_spaces(tmp_path, line):
    root = make_images(tmp_path / "val", 2, classes=["images"])
    (root / "val_annotations.txt").write_text(
        line.format("000.png", "bear cub") + "\n" + line.format("001.png", "bear")
    )
    source = FolderSource(root)
    assert source.classes == ["bear", "bear cub"] and list(source.names) == ["images/001.png", "images/000.png"]


def test_a_folder_of_splits_is_not_taken_for_two_classes(data):
    with pytest.raises(RedistillError, match="holds splits"):
        FolderSource(data)


def test_the_holdout_is_seeded_and_stratified(tmp_path):
    for name, count in zip(CLASSES, (40, 10, 1), strict=True):
        make_images(tmp_path / "set", count, classes=[name])
    one, same, other = (Split(Data(train=tmp_path / "set"), seed) for seed in (0, 0, 1))
    assert one.val.targets.tolist() == [0, 0, 0, 0, 1]
    assert sorted(one.val.positions.tolist() + one.train.positions.tolist()) == list(range(51))
    assert one.val.positions.tolist() == same.val.positions.tolist() != other.val.positions.tolist()


def test_one_folder_of_two_unequal_classes_is_enough(cli, tmp_path):
    make_images(tmp_path / "photos", 20, classes=["a"], size=lambda number: (100 + number, 90))
    make_images(tmp_path / "photos", 10, classes=["b"], size=(80, 200))
    short = {"squeeze.epochs": 1, "recover.iterations": 2, "relabel.epochs": 1, "runtime.device": "cpu"}
    printed = cli("run", "--config", "custom", *sets({"data.train": "photos", "data.fit": "crop", **short}))
    report = redistill.run(None, "runs/custom")
    assert "holding out 3 of the 30" in printed and "at 64 px, with mean" in printed
    assert report.mean == pytest.approx([179.5 / 255, 59.5 / 255, 59.5 / 255], abs=0.01)
    assert (report.val_images, report.top5) == (3, 100)


def test_the_student_never_trains_on_what_is_held_out_of_its_own_folder(cli, config, data):
    printed = cli("run", "--config", config, *sets({"data.val": None, "recover.dir": data / "train"}))
    assert "4 epochs of 39 images" in printed and "on 3 validation images" in printed
