"""Data in archives, shards, tables and arrays, on disk and on the Hub."""

import hashlib
import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import stand_in_hub
import torch
from forms import (
    FORMS,
    arrays_of,
    as_parquet,
    as_webdataset,
    files_of,
    samples_of,
    write_parquet,
    write_tar,
    write_zip,
)
from PIL import Image
from stand_in_hub import reconnects
from support import CLASSES, flip_byte, make_images, student
from torch.utils.data import DataLoader

import redistill
from redistill import RedistillError
from redistill.recipe.schema import Data
from redistill.sources import published
from redistill.sources.opening import open_split
from redistill.sources.unpacking import unpacked, unwrapped


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REDISTILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub.serving(monkeypatch, tmp_path / "caches") as server:
        yield server


def opened(location, split="train", **keys):
    return open_split(Data(train=location, **keys), split)


def refusal(location, **keys):
    with pytest.raises(RedistillError) as caught:
        opened(location, **keys).readable(skip=False)
    return str(caught.value)


def assert_holds(source, folder, classes=None):
    """Against Pillow's own reading of the folder, in a shuffled order."""
    names, samples = samples_of(folder)
    assert source.classes == (classes or names) and source.targets.tolist() == [number for _, number in samples]
    order = np.random.default_rng(0).permutation(len(samples))
    expected = [np.asarray(Image.open(samples[index][0])) for index in order]
    np.testing.assert_array_equal(list(source.read(order, 3)), expected)
    assert source.shapes(order).tolist() == [list(image.shape[:2]) for image in expected]


def cached_files(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.parent.name != "locks"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_classes_pixels_and_student(form, config, data, finished, tmp_path, capsys):
    (out := tmp_path / "my [sets]").mkdir()
    location = FORMS[form](data / "train", out)
    source = opened(location)
    is_copied = form in ("tar.gz", "Parquet, snappy", "npz, compressed")
    assert ("unpacking it, once" in capsys.readouterr().out) == is_copied
    assert_holds(source, data / "train", ["0", "1", "2"] if form == "WebDataset, .cls" else None)
    assert opened(location).fingerprint() == source.fingerprint() and opened(location, "val") is None
    assert capsys.readouterr().out == "", "it is indexed once"
    if not form.startswith("npz"):
        assert source.contents(deep=True).tolist() == opened(data / "train").contents(deep=True).tolist()
    if form in ("zip, deflated", "WebDataset, .json", "Parquet, snappy", "CSV", "npz"):
        redistill.run(config, "run", {"data.train": location})
        torch.testing.assert_close(student(tmp_path / "run"), student(finished), rtol=0, atol=0)


class Images:
    def __init__(self, sources):
        self.sources = sources

    def __getitem__(self, index):
        return np.stack([next(source.read(np.array([index]), 3)) for source in self.sources])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_every_form(start, data, tmp_path):
    sources = []
    for number, write in enumerate(FORMS.values()):
        (tmp_path / str(number)).mkdir()
        sources.append(opened(write(data / "train", tmp_path / str(number))))
    order = [40, 3, 17, 0]
    workers = 2 if start == "fork" else 1
    loader = DataLoader(Images(sources), None, sampler=order, num_workers=workers, multiprocessing_context=start)
    _, samples = samples_of(data / "train")
    for index, images in zip(order, loader, strict=True):
        assert (images.numpy() == np.asarray(Image.open(samples[index][0]))).all()


def test_a_changed_archive_or_a_damaged_cache_is_indexed_again(data, tmp_path, cache):
    path = write_tar(tmp_path / "set.tgz", files_of(data / "train"), "w:gz")
    before = opened(path).fingerprint()
    assert before == opened(data / "train").fingerprint()
    for file in cached_files(cache):
        file.write_bytes(file.read_bytes()[:-1])
        assert_holds(opened(path), data / "train")
    write_tar(path, files_of(data / "val"), "w:gz")
    assert_holds(opened(path), data / "val")
    assert len(cached_files(cache)) == 2


def test_junk_odd_names_and_links_in_archives(tmp_path):
    folder = make_images(tmp_path / "set", 2, classes=["café", "猫 [1]"])
    files = files_of(folder, "a/b/")
    image = files["a/b/café/000.png"]
    junk = {"__MACOSX/a/b/café/._000.png": b"x", "a/b/café/._000.png": b"x", "a/cover.png": image, "a/b/notes.txt": b""}
    assert_holds(opened(write_zip(tmp_path / "junk.zip", files | junk, zipfile.ZIP_BZIP2)), folder)
    windows = {name.replace("/", "\\"): data for name, data in files.items()}
    assert_holds(opened(write_zip(tmp_path / "windows.zip", windows)), folder)
    # macOS writes UTF-8 names without the flag that says so.
    mac = write_zip(tmp_path / "mac.zip", {name.replace("é", "@@"): data for name, data in files.items()})
    mac.write_bytes(mac.read_bytes().replace(b"caf@@", "café".encode()))
    assert_holds(opened(mac), folder)
    linked = {".store/first.png": image, **files, "a/b/café/002.png": (tarfile.LNKTYPE, "a/b/café/000.png")}
    linked["a/b/twin"] = (tarfile.SYMTYPE, "café")
    path = write_tar(tmp_path / "linked.tar", linked)
    assert_holds(opened(path), unwrapped(unpacked(path)))


def test_a_zip_of_distilled_images_is_data(finished, tmp_path):
    assert len(opened(write_zip(tmp_path / "set.zip", files_of(finished / "images", "images/")))) == 9


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])
    return path


def encrypted(path):
    """Sets the flag of the first member, in the zip's directory."""
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + 8] |= 1
    path.write_bytes(data)
    return path


def flipped(path, at):
    flip_byte(path, at)
    return path


BAD_ARCHIVES = {
    "cut zip": (lambda files: cut(write_zip(Path("a.zip"), files), 9000), "cut short"),
    "tar cut in a file": (lambda files: cut(write_tar(Path("a.tar"), files), 1000), "cut short"),
    "tar cut between files": (lambda files: cut(write_tar(Path("a.tar"), files), 1536 * 20), "cut short"),
    "tar with a bad header": (lambda files: flipped(write_tar(Path("a.tar"), files), 1536 * 20), "damaged"),
    "cut tar.gz": (lambda files: cut(write_tar(Path("a.tar.gz"), files, "w:gz"), 9000), "cut short"),
    "tar.gz with a bad sum": (lambda files: flipped(write_tar(Path("a.tgz"), files, "w:gz"), -6), "damaged"),
    "empty file": (lambda files: cut(write_zip(Path("a.zip"), files), 0), "cut short"),
    "encrypted": (lambda files: encrypted(write_zip(Path("a.zip"), files)), "encrypted (at ant/000.png)"),
    "nested": (lambda files: write_zip(Path("a.zip"), files | {"dog.tar": b""}), "another archive, dog.tar"),
    "dots": (lambda files: write_zip(Path("a.zip"), files | {"ant/../../x.png": b""}), "ant/../../x.png"),
    "absolute": (lambda files: write_tar(Path("a.tar"), files | {f"{Path.cwd()}/x.png": b""}), "outside its folder"),
    "drive": (lambda files: write_zip(Path("a.zip"), files | {"C:\\x.png": b""}), "outside its folder"),
    "link": (lambda files: write_tar(Path("a.tar"), files | {"up": (tarfile.SYMTYPE, "..")}), "up -> .."),
    "bomb": (lambda files: write_tar(Path("a.tgz"), files | {"ant/0.bmp": bytes(2**21)}, "w:gz"), "max_unpack_gb"),
    "zip bomb": (lambda files: write_zip(Path("a.zip"), {"ant/0.bmp": bytes(2**21)}, 8), "over 1.0 MB"),
}


@pytest.mark.parametrize("kind", BAD_ARCHIVES)
def test_a_bad_archive_is_refused_by_name_and_leaves_nothing(kind, data, tmp_path, cache):
    make, cause = BAD_ARCHIVES[kind]
    path = make(files_of(data / "train"))
    with pytest.raises(RedistillError) as caught:
        unpacked(path, max_gb=0.001)
    for message in (refusal(path, max_unpack_gb=0.001), str(caught.value)):
        assert path.name in message and cause in message and "\n" not in message
    assert cached_files(cache) == [] and sorted(os.listdir()) == sorted([path.name, "cache"])


def test_a_chain_of_links_cannot_lead_out_of_the_unpacked_folder(tmp_path, cache):
    links = {"a/b": (tarfile.SYMTYPE, ".."), "a/b/c": (tarfile.SYMTYPE, "../.."), "a/b/c/x.png": b"x"}
    with pytest.raises(RedistillError, match=r"links\.tar"):
        unpacked(write_tar(tmp_path / "links.tar", links))
    assert cached_files(cache) == []


def test_a_damaged_member_is_named_or_skipped(data, tmp_path):
    path = flipped(write_zip(tmp_path / "set.zip", files_of(data / "train", "top/")), 400)
    assert f"{path}/top/ant/000.png is damaged" in refusal(path)
    assert len(opened(path).readable(skip=True)) == 41


def test_a_missing_shard_is_named(data, tmp_path):
    shards = as_webdataset(data / "train", tmp_path, "cls")
    tables = as_parquet(data / "train", tmp_path / "tables")
    assert len(opened(tmp_path / "shard-{000..002}.tar")) == 42
    assert "shard-003.tar" in refusal(tmp_path / "shard-{000..003}.tar")
    (tmp_path / "shard-001.tar").unlink()
    (tmp_path / "tables/train-00002-of-00003.parquet").unlink()
    assert "lacks the shard shard-001.tar" in refusal(shards)
    assert "train-00002-of-00003.parquet" in refusal(tables) and "00002-of" in refusal(tmp_path / "tables")
    assert len(opened(tmp_path / "shard-00[02].tar")) == len(opened(tmp_path / "tables/train-0000[01]-*")) == 28
    assert "matches no file" in refusal(tmp_path / "other-*.tar")


def test_webdataset_samples_must_be_whole_and_plain(data, tmp_path):
    image = (data / "train/ant/000.png").read_bytes()

    def shard(files):
        return write_tar(tmp_path / "shard.tar", {"0.png": image, "0.json": b'{"kind": "ant", "age": 3}', **files})

    assert "kind, age. Set data.label_column" in refusal(shard({}))
    assert opened(shard({"info.json": b"{}"}), label_column="age").classes == ["3"]
    assert "png, mask.png" in refusal(shard({"0.mask.png": image}), label_column="age").replace("json, ", "")
    assert len(opened(shard({"0.mask.png": b""}), label_column="age", image_column="png").readable(False)) == 1
    assert "shard.tar/1 has an image but no .cls" in refusal(shard({"1.png": image}), label_column="age")
    assert "shard.tar/1 has a label but no image" in refusal(shard({"1.cls": b"1"}), label_column="age")
    numbers = {f"{n}.{kind}": part for n in (10, 2) for kind, part in [("png", image), ("cls", b"%d\n" % n)]}
    source = opened(write_tar(tmp_path / "numbers.tar", numbers))
    assert source.classes == ["2", "10"] and source.targets.tolist() == [1, 0]
    boxes = {name.replace(".png", ".json"): b'{"boxes": []}' for name in files_of(data / "val")}
    assert_holds(opened(write_tar(tmp_path / "boxes.tar", files_of(data / "val") | boxes)), data / "val")


def test_parquet_columns_are_found_or_asked_for(data, tmp_path):
    image = {"bytes": (data / "train/ant/000.png").read_bytes(), "path": None}
    columns = {"img": [image] * 3, "fine_label": [2, 0, 2], "coarse_label": [0, 0, 1], "id": ["a", "b", "c"]}
    names = {"fine_label": ["zebra", "ape", "crane"], "coarse_label": ["crane", "crane"]}
    path = write_parquet(tmp_path / "set.parquet", columns, names, compression="none")
    assert "img, fine_label, coarse_label, id. Set data.label_column" in refusal(path)
    assert "no column 'species'" in refusal(path, label_column="species")
    source = opened(path, label_column="Fine_Label").readable(skip=False)
    assert source.classes == ["zebra", "crane"] and source.targets.tolist() == [1, 0, 1]
    assert opened(path, label_column="coarse_label").classes == ["crane", "crane (1)"]
    for change, cause in [
        ({"img": [image, {"bytes": None, "path": "/gone.png"}, image]}, "row 1 has no image file"),
        ({"fine_label": [0, 1, -1]}, "row 2 has no label"),
        ({"fine_label": [0, 7, 1]}, "row 1 has the label 7"),
        ({"fine_label": [[0, 1]] * 3}, "multi-hot"),
    ]:
        assert cause in refusal(write_parquet(path, columns | change, names), label_column="fine_label")
    assert "set.parquet is cut short" in refusal(cut(path, 300))


def test_captions_are_not_taken_for_classes(data, tmp_path):
    paths = [path for path, _ in samples_of(data / "train")[1]]
    images = [path.read_bytes() for path in paths]
    captions = [f"photo number {number}" for number in range(len(paths))]
    (tmp_path / "set.csv").write_text("photo,text\n" + "\n".join(map("{},{}".format, paths, captions)))
    shard = {f"{n}.png": image for n, image in enumerate(images)}
    shard |= {f"{n}.json": b'{"text": "%b"}' % caption.encode() for n, caption in enumerate(captions)}
    table = write_parquet(tmp_path / "set.parquet", {"image": images, "text": captions}, {})
    for location in (tmp_path / "set.csv", write_tar(tmp_path / "set.tar", shard), table):
        assert "'text' has 42 different values" in refusal(location)
        assert len(opened(location, label_column="text").classes) == 42
    columns = {"image": images[:2], "camera": [0, 0], "label": [4, 7]}
    assert opened(write_parquet(table, columns, {"camera": ["front"]})).classes == ["4", "7"]


def test_what_holds_no_labelled_images_is_refused(data, tmp_path):
    flat = files_of(data / "val/ant")
    for location in (write_zip(tmp_path / "empty.zip", {}), write_tar(tmp_path / "flat.tar", flat)):
        assert f"{location} has no class folders" in refusal(location)
    (tmp_path / "set.7z").touch()
    assert "kind of file that is not read" in refusal(tmp_path / "set.7z")
    assert "nothing is there" in refusal(tmp_path / "absent.zip") and opened(tmp_path / "absent.zip", "val") is None


CSV = "path,label\nant/000.png,ant\nbee/000.png,bee\nbee/001.png,bee\n"


@pytest.fixture
def table(data, tmp_path):
    folder = shutil.copytree(data / "val", tmp_path / "photos")

    def write(text, encoding="utf-8"):
        (folder / "set.csv").write_bytes(text.encode(encoding))
        return folder / "set.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        *(CSV.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("path,label", "File Name,LABEL"),
        CSV.replace("bee/001.png", "Bee/001.PNG"),
        "Insects, by hand;;\nmade;2024;\n;;\n" + CSV.replace(",", ";"),
        "sep=;\n" + CSV.replace(",", ";"),
        "\n" + CSV.replace("\n", ",,\n,,\n\n"),
        CSV.replace("/", "\\").replace("\nant", "\n.\\ant"),
        CSV.removeprefix("path,label\n"),
        ',species,photo\n0,ant,ant/000.png\n1,"bee",bee/000.png\n2,bee,bee/001.png',
        CSV.replace("\nbee/001", "\npath,label\nbee/001"),
    ],
)
def test_a_csv_as_spreadsheets_save_it(table, text):
    source = opened(table(text))
    assert list(source.names) == ["ant/000.png", "bee/000.png", "bee/001.png"]
    assert source.classes == ["ant", "bee"] and source.targets.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV + "bee/404.png,bee", "line 5 (bee/404.png)"),
        (CSV + ",bee", "line 5 (no path)"),
        (CSV + "bee/002.png,", "no label in line 5"),
        (CSV + "bee/002.png,Bee", "letter case, width or a full stop: Bee, bee"),
        (CSV + "bee/002.png,bee.", "bee, bee."),
        (CSV + "bee/002.png,bee\0", "control character"),
        (CSV + "bee/002.png,bee, queen", "line 5 has more cells"),
        (CSV + "bee/001.png,ant", "line 5 calls bee/001.png ant"),
        (CSV.replace(",ant", ',"ant'), "unclosed quote"),
        (CSV.replace("bee/", "C:\\photos\\bee\\"), "Windows drive"),
        ("photo,genus,age\nant/000.png,ant,3", "photo, genus, age. Set data.label_column"),
        ("a,b,label\nant/000.png,ant/001.png,ant", "Set data.image_column"),
        ("id,label\n000,ant", "needs its extension"),
    ],
)
def test_a_csv_that_cannot_be_read_names_the_cause(table, text, cause):
    message = refusal(table(text))
    assert "set.csv" in message and cause in message


def test_a_csvs_splits_numbers_and_encoding(table):
    path = table("path;label;split\nant/000.png;10,0;Train\nbee/000.png;2;train\nbee/001.png;2;val\ncat/000.png;;test")
    assert opened(path).classes == ["2", "10"] and list(opened(path, "val").names) == ["bee/001.png"]
    assert "CSV UTF-8" in refusal(table(CSV, "utf-16"))
    assert len(opened(table(CSV + "bee/404.png,bee"), skip_unreadable=True).readable(skip=True)) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda images: images / 255,
        lambda images: images.astype(">i4"),
        lambda images: images.astype(np.uint16) * 257,
        lambda images: images.transpose(0, 3, 1, 2),
        np.asfortranarray,
    ],
)
def test_arrays_of_any_usual_type_and_layout(change, data, tmp_path):
    images, labels = arrays_of(data / "val", "").values()
    np.savez(tmp_path / "set.npz", x=change(images), y=labels.ravel().astype(float))
    assert_holds(opened(tmp_path / "set.npz"), data / "val", ["0", "1", "2"])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"labels": np.eye(2)}, "multi-hot"),
        ({"labels": np.zeros(3)}, "has 2 images, but labels is (3,)"),
        ({"labels": np.array([{}, {}])}, "pickled"),
        ({"images": np.zeros((2, 8, 8, 8))}, "Volumes"),
        ({"images": np.full((2, 8, 8), -2.0)}, "normalisation"),
        ({"images": np.zeros((2, 64))}, "no array of images"),
        ({"y": np.zeros(2)}, "images, labels, y. Set data.label_column"),
    ],
)
def test_arrays_that_are_not_labelled_images_are_refused(arrays, cause, tmp_path):
    np.savez(tmp_path / "set.npz", **{"images": np.zeros((2, 8, 8), np.uint8), "labels": np.zeros(2), **arrays})
    assert cause in refusal(tmp_path / "set.npz")


def tiny_imagenet(data):
    """Its layout: CLASS/images/, a flat `val` with a table, and a `test` with no labels."""
    files = {name.replace("/", "/images/"): image for name, image in files_of(data / "train").items()}
    files = {f"train/{name}": image for name, image in files.items()}
    table = ""
    for name, image in files_of(data / "val").items():
        files[f"val/images/{name.replace('/', '_')}"] = files[f"test/images/{name.replace('/', '_')}"] = image
        table += f"{name.replace('/', '_')}\t{name[:3]}\t0\t0\t9\t9\n"
    return {
        f"tiny-imagenet-200/{name}": part for name, part in {**files, "val/val_annotations.txt": table.encode()}.items()
    }


@pytest.mark.parametrize("form", ["folder", "zip", "npz", "tables", "shards"])
def test_a_data_set_that_holds_its_splits(form, data, tmp_path, capsys):
    location = tmp_path / "set"
    location.mkdir()
    if form == "folder":
        location = unwrapped(unpacked(write_zip(tmp_path / "set.zip", tiny_imagenet(data))))
    elif form == "zip":
        location = write_zip(tmp_path / "set.zip", tiny_imagenet(data))
    elif form == "npz":
        arrays = arrays_of(data / "train", "train") | arrays_of(data / "val", "val") | arrays_of(data / "train", "test")
        np.savez_compressed(location := tmp_path / "set.npz", classes=CLASSES, **arrays)
    for split in ("train", "val"):
        if form == "tables":
            as_parquet(data / split, location / "data", split=split)
        elif form == "shards":
            as_webdataset(data / split, location, "json", split)
    assert_holds(opened(location), data / "train")
    assert_holds(opened(location, "val"), data / "val")
    printed = capsys.readouterr().out
    assert "training on train" in printed and "validating on val" in printed
    assert_holds(open_split(Data(val=location), "val"), data / "val")


def test_test_validates_only_if_it_has_labels_and_train_may_be_a_class(data, tmp_path, capsys):
    shutil.copytree(data / "train", tmp_path / "set/Train")
    shutil.copytree(data / "val/ant", tmp_path / "set/test/unknown")
    assert opened(tmp_path / "set", "val") is None and "test has no labels" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "set/test")
    shutil.copytree(data / "val", tmp_path / "set/test")
    assert_holds(opened(tmp_path / "set", "val"), data / "val")
    vehicles = make_images(tmp_path / "vehicles", 1, classes=["bus/images", "test/images", "train/images"])
    assert opened(vehicles).classes == ["bus", "test", "train"] and opened(vehicles, "val") is None


def test_a_run_validates_on_the_data_sets_own_split(config, data, finished, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(data / split, tmp_path / "set" / split)
    report = redistill.run(config, "run", {"data.train": "set", "data.val": None})
    assert report.val_images == 15 and report.top1 == redistill.run(None, finished).top1
    torch.testing.assert_close(student(tmp_path / "run"), student(finished), rtol=0, atol=0)


def test_a_named_data_set_is_downloaded_only_on_request(hub, data, tmp_path, monkeypatch):
    def named(split, **keys):
        return open_split(Data(name="tiny-imagenet", root=tmp_path / "root", **keys), split)

    archive = write_zip(io.BytesIO(), tiny_imagenet(data)).getvalue()
    hub.add("a/b", {"tiny-imagenet-200.zip": archive[:-1]})
    url = f"{hub.url}/datasets/a/b/resolve/main/tiny-imagenet-200.zip"
    download = published.DOWNLOADS["tiny-imagenet"]._replace(url=url, md5=hashlib.md5(archive).hexdigest())
    monkeypatch.setitem(published.DOWNLOADS, "tiny-imagenet", download)
    with pytest.raises(RedistillError, match=r"data\.download=true"):
        named("train")
    with pytest.raises(RedistillError, match="cannot download"):
        named("train", download=True)
    assert not list((tmp_path / "root").glob("*zip*"))
    hub.add("a/b", {"tiny-imagenet-200.zip": archive})
    assert_holds(named("train", download=True), data / "train")
    assert_holds(named("val"), data / "val")


def tables_of(data, tmp_path, folder):
    as_parquet(data / "train", tmp_path / folder)
    as_parquet(data / "val", tmp_path / folder, split="validation")
    as_parquet(data / "val", tmp_path / folder, split="test")
    return files_of(tmp_path / folder, f"{folder}/")


def test_a_hub_data_set_gives_the_same_student_and_is_fetched_once(hub, config, data, finished, tmp_path):
    hub.add("me/insects", {"README.md": b"", **tables_of(data, tmp_path, "data")}, private=True)
    hub.drops["train-00001"] = dropped = int(reconnects())
    report = redistill.run(config, "run", {"data.train": "hf://datasets/me/insects", "data.val": None})
    torch.testing.assert_close(student(tmp_path / "run"), student(finished), rtol=0, atol=0)
    assert report.val_images == 15 and len(hub.downloads) == 3 + 3 + dropped
    assert "hf://datasets/me/insects" in (tmp_path / "run/recipe.yaml").read_text()
    hub.drops["/api/"] = 99
    assert_holds(opened("hf://datasets/me/insects"), data / "train")
    assert len(hub.downloads) == 6 + dropped


def test_a_hub_that_refuses_or_drops_is_named_and_finished_files_are_kept(hub, data, tmp_path, monkeypatch):
    hub.add("me/insects", tables_of(data, tmp_path, "data"), private=True)
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_wrong")
        message = refusal("hf://datasets/me/insects")
    assert "me/insects (HTTP 401)" in message and "HF_TOKEN" in message and "hf_wrong" not in message
    assert "hf://datasets/OWNER/NAME" in refusal("hf://me/insects")
    hub.drops["train-00002"] = 99
    assert "train-00002-of-00003.parquet" in refusal("hf://datasets/me/insects")
    hub.drops.clear()
    hub.downloads.clear()
    assert_holds(opened("hf://datasets/me/insects"), data / "train")
    assert hub.downloads == ["data/train-00002-of-00003.parquet"]


def test_a_hub_data_set_of_several_parts_or_of_plain_files(hub, data, tmp_path):
    hub.add("me/both", tables_of(data, tmp_path, "small") | tables_of(data, tmp_path, "large"))
    hub.add("me/plain", files_of(data / "val", "images/"))
    assert "several data sets: large, small" in refusal("hf://datasets/me/both")
    assert_holds(opened("hf://datasets/me/both@main/small", "val"), data / "val")
    assert_holds(opened("hf://datasets/me/both/large/test-*"), data / "val")
    assert_holds(opened("hf://datasets/me/plain/images"), data / "val")
