"""Data in archives, shards, tables and arrays, on disk and on the Hub."""

import csv
import hashlib
import io
import json
import os
import shutil
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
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
from redistill.sources.archives import unpacked
from redistill.sources.registry import DOWNLOADS
from redistill.sources.split import open_split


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
    assert (", once, into" in capsys.readouterr().out) == (form != "CSV")
    assert_holds(source, data / "train", ["0", "1", "2"] if form == "WebDataset, .cls" else None)
    assert opened(location).fingerprint() == source.fingerprint() and opened(location, "val") is None
    assert capsys.readouterr().out == "", "it is indexed once"
    if not form.startswith("npz"):
        assert source.contents(deep=True).tolist() == opened(data / "train").contents(deep=True).tolist()
    if form in ("WebDataset, .json", "CSV", "npz"):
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


@pytest.mark.parametrize("form", ["tar.gz", "Parquet"])
def test_a_changed_file_or_a_partly_deleted_cache_is_read_again(form, data, tmp_path, cache):
    location = FORMS[form](data / "train", tmp_path)
    before = opened(location).fingerprint()
    max(cached_files(cache), key=lambda path: path.stat().st_size).unlink()
    assert opened(location).fingerprint() == before
    count = len(cached_files(cache))
    assert_holds(opened(FORMS[form](data / "val", tmp_path)), data / "val")
    assert len(cached_files(cache)) <= count


def test_the_fingerprints_that_stored_runs_record_do_not_change(tmp_path):
    for number in range(6):
        (path := tmp_path / f"set/{['bee', 'ant'][number % 2]}/{number}.pgm").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P5 2 1 255 " + bytes([number, 9 * number]))
    found = {form: opened(write(tmp_path / "set", tmp_path)).fingerprint() for form, write in FORMS.items()}
    assert found == FINGERPRINTS


FINGERPRINTS = {
    "zip": "900923d4d4a126b4",
    "tar.gz": "900923d4d4a126b4",
    "WebDataset, .cls": "317e0c339ef31f8e",
    "WebDataset, .json": "70e6de88b31f059e",
    "Parquet": "102661130f13d501",
    "CSV": "a659f79b59076e2b",
    "npz": "f994f51f47ad7e53",
}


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
    assert_holds(opened(path), unpacked(path) / "a/b")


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


def zeroed(path, at):
    data = path.read_bytes()
    path.write_bytes(data[:at] + bytes(512) + data[at + 512 :])
    return path


def doubled(path):
    path.write_bytes(2 * path.read_bytes())
    return path


BAD_ARCHIVES = {
    "cut zip": (lambda files: cut(write_zip(Path("a.zip"), files), 9000), "cut short"),
    "tar cut in a file": (lambda files: cut(write_tar(Path("a.tar"), files), 1000), "cut short"),
    "tar cut between files": (lambda files: cut(write_tar(Path("a.tar"), files), 1536 * 20), "cut short"),
    "tar with a bad header": (lambda files: flipped(write_tar(Path("a.tar"), files), 1536 * 20), "damaged"),
    "tar with a zeroed header": (lambda files: zeroed(write_tar(Path("a.tar"), files), 1536 * 20), "byte 30720"),
    "joined tars": (lambda files: doubled(write_tar(Path("a.tar"), files)), "joined by `cat`"),
    "joined tar.gz": (lambda files: doubled(write_tar(Path("a.tgz"), files, "w:gz")), "joined by `cat`"),
    "cut tar.gz": (lambda files: cut(write_tar(Path("a.tar.gz"), files, "w:gz"), 9000), "cut short"),
    "tar.gz with a bad sum": (lambda files: flipped(write_tar(Path("a.tgz"), files, "w:gz"), -6), "damaged"),
    "joined zips": (lambda files: doubled(write_zip(Path("a.zip"), files)), "joined by `cat`"),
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


def test_links_to_folders_of_links_do_not_multiply(data, tmp_path):
    files = {"ant/0.png": (data / "val/ant/000.png").read_bytes(), "1/0.png": (tarfile.SYMTYPE, "../ant/0.png")}
    files |= {f"{n + 1}/{side}": (tarfile.SYMTYPE, f"../{n}") for n in range(1, 12) for side in "ab"}
    assert len(opened(write_tar(tmp_path / "links.tar", files))) < 30


def test_a_damaged_member_or_image_is_named(data, tmp_path):
    files = files_of(data / "train", "top/")
    assert "set.zip (at top/ant/000.png) is cut short, damaged" in refusal(
        flipped(write_zip(Path("set.zip"), files), 400)
    )
    path = write_zip(tmp_path / "set.zip", files | {"top/ant/000.png": b"text"})
    assert "set.zip/top/ant/000.png is empty or not an image" in refusal(path)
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
    with tarfile.open(shard({}), "a") as joined:
        joined.add(data / "train/ant/001.png", "0.png")
    assert "holds 0.png twice" in refusal(tmp_path / "shard.tar", label_column="age")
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
        ({"fine_label": [0, 7, 1]}, "row 1 has the label 7"),
        ({"fine_label": [[0, 2]] * 3}, "multi-hot"),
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
        assert f"{location.name} has no class folders" in refusal(location)
    (tmp_path / "set.7z").touch()
    assert "kind of file that is not read" in refusal(tmp_path / "set.7z")
    assert "data.train: absent.zip is not" in refusal("absent.zip") and opened("absent.zip", "val") is None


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
        CSV.removeprefix("path,label\n").replace(",", " "),
        CSV.replace(".png", ""),
        "path,ant,bee\nant/000.png,1.0,0.0\nbee/000.png,,1.00E+00\nbee/001.png,False,True",
        ',species,photo\n0,ant,ant/000.png\n1,"bee",bee/000.png\n2,bee,bee/001.png',
        CSV.replace("\nbee/001", "\npath,label\nbee/001"),
        'note,path,label\n"two\nlines, ""one"" cell",ant/000.png,ant\n5" wide,bee/000.png,bee\n,bee/001.png,bee',
        pytest.param(CSV.replace("label", "label,mask").replace(",ant", f",ant,{'7 ' * 99_000}"), id="a huge cell"),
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
        ("path,label\nant/000.png,NA", "has no labels"),
        ("path,labels\nant/000.png,sun\nant/001.png,sun lake\nbee/000.png,lake road", "several tags"),
        ("path,label\nant/000.png,sun\nant/001.png,lake\nbee/000.png,sun lake", "several tags"),
        ("path,label\nant/000.png,sun\nant/001.png,sun|lake", "several tags"),
        ("path,label\nant/000.png,['sun']\nant/001.png,\"['sun', 'lake']\"", "must be one class"),
        ("path,a,b,c\nant/000.png,1,0,0\nant/001.png,0,1,0\nant/002.png,0,0,1x", "line 4 has something but 0 or 1"),
        ("path,ant,bee\nant/000.png,1,0\nant/001.png,1,1", "line 3 marks several of ant, bee"),
        ("path,label,split\nant/000.png,ant,train\nant/001.png,ant,trian", "line 3 has the split 'trian'"),
        ("path,label,split\nant/000.png,ant,train\nant/001.png,ant,", "line 3 has no split"),
        ("path,label,partition\nant/000.png,ant,0\nant/001.png,ant,1", "'partition' has 0, 1"),
        (CSV + "bee/002.png,Bee", "letter case, width or a full stop: Bee, bee"),
        (CSV + "bee/002.png,bee.", "bee, bee."),
        (CSV + "bee/002.png,bee\0", "control character"),
        (CSV + "bee/002.png,bee, queen", "line 5 has more cells"),
        (CSV + "bee/001.png,ant", "line 5 calls bee/001.png ant"),
        (CSV.replace(",ant", ',"ant'), "unclosed quote"),
        ('path\tlabel\tnote\nant/000.png\tant\t"big\nant/001.png\tant\t5"\nbee/000.png\tbee', "line 2 has an unclosed"),
        ('note,path,label\n,ant/000.png,ant\n"big,ant/001.png,ant\n5",bee/000.png,bee', "line 3 has an unclosed"),
        ('path,label,note\nant/000.png,ant,"big\nbee/000.png,bee,\n', "line 2 has an unclosed"),
        ('path,label,note\nant/000.png,ant,"a\nb\nc"\n\nbee/404.png,bee,', "line 6 (bee/404.png)"),
        (CSV.replace("bee/", "C:\\photos\\bee\\"), "Windows drive"),
        ("photo,genus,age\nant/000.png,ant,3", "photo, genus, age. Set data.label_column"),
        ("a,b,label\nant/000.png,ant/001.png,ant", "Set data.image_column"),
        ("id,label\n000,ant", "fits the images of several folders: ant, bee, cat"),
        ("id,label\n404,ant", "no row with an image's path"),
    ],
)
def test_a_csv_that_cannot_be_read_names_the_cause(table, text, cause):
    message = refusal(table(text))
    assert "set.csv" in message and cause in message


def test_a_table_is_parsed_again_only_when_it_changes_or_its_files_move(table, monkeypatch):
    path = table(CSV.replace(".png", ""))
    before = opened(path).fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(csv, "reader")
        assert opened(path).fingerprint() == before
    (path.parent / "ant/000.png").rename(path.parent / "ant/000.jpg")
    assert opened(path).names[0] == "ant/000.jpg"
    assert opened(table("path,label\ncat/000.png,cat")).classes == ["cat"]


def test_a_csvs_splits_numbers_and_encoding(table):
    path = table("path;label;split\nant/000.png;10,0;Train\nbee/000.png;2;train\nbee/001.png;2;val\ncat/000.png;;test")
    assert opened(path).classes == ["2", "10"] and list(opened(path, "val").names) == ["bee/001.png"]
    accented = CSV.replace(",ant", ",émmet")
    assert opened(table(accented, "utf-16")).classes == ["bee", "émmet"]
    assert opened(table("\ufeff" + accented, "utf-16-be")).classes == ["bee", "émmet"]
    assert "set.csv" in refusal(table(accented, "utf-16-le"))
    assert opened(table("path;label\nant/000.png;0,000\nbee/000.png;1,000\ncat/000.png;1")).classes == ["0", "1"]
    assert "CSV UTF-8" in refusal(table(accented, "cp1252"))
    assert len(opened(table(CSV + "bee/404.png,bee"), skip_unreadable=True).readable(skip=True)) == 3


@pytest.mark.parametrize(
    "labels",
    [
        ("bear", "polar bear", "brown bear"),
        ("None", "dent", "?"),
        ("-1", "1", "1"),
        ("a, b", "a, c", "a, d"),
        ("1", "5", "1,000", "5,000", "1.000"),
        ("$1", "$5", "$1,000", "$5,000"),
    ],
)
def test_classes_that_only_look_like_tags_or_gaps_are_kept(table, labels):
    source = opened(table("path;label\n" + "".join(f"ant/00{n}.png;{label}\n" for n, label in enumerate(labels))))
    assert [source.classes[target] for target in source.targets] == list(labels)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("split", ["train", "Training", "valid"]),
        ("is_valid", ["False", "False", "True"]),
        ("is_train", ["1", "1", "0"]),
        ("Usage", ["Training", "Training", "PublicTest"]),
        ("group", ["train", "train", "test"]),
    ],
)
def test_a_column_of_splits_under_any_usual_name(table, column, values, capsys):
    path = table("\n".join(map("{},{}".format, CSV.split(), [column, *values])))
    assert list(opened(path).names) == ["ant/000.png", "bee/000.png"]
    assert list(opened(path, "val").names) == ["bee/001.png"] and "train 2" in capsys.readouterr().err


@pytest.mark.parametrize("gap", [-1, None, "NA", "#N/A", ""])
def test_rows_with_no_label_are_left_out_and_counted_in_every_form(gap, data, tmp_path, capsys):
    labels = ["bee", gap, "ant"] if isinstance(gap, str) else [1, gap, 0]
    paths = sorted((data / "val/ant").iterdir())[:3]
    pixels = [np.asarray(Image.open(path)) for path in paths]
    rows = [{"file_name": str(path), "label": label} for path, label in zip(paths, labels, strict=True)]
    Path("set.csv").write_text("\n".join(f"{row['file_name']},{row['label']}" for row in rows))
    Path("set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    np.savez("set.npz", x=pixels, y=np.array(labels, float if gap is None else None))
    write_parquet(Path("set.parquet"), {"image": [path.read_bytes() for path in paths], "label": labels}, {})
    shard = {f"{n}.png": path.read_bytes() for n, path in enumerate(paths)}
    write_tar("set.tar", shard | {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)})
    redistill.register_dataset("gaps", list(zip(pixels, labels, strict=True)))
    for settings in [Data(name="gaps"), *(Data(train=path) for path in Path().glob("set.*"))]:
        source = open_split(settings, "train").readable(skip=False)
        assert len(source.classes) == 2 and source.targets.tolist() == [1, 0]
        np.testing.assert_array_equal(list(source.read(np.arange(2), 3)), pixels[::2])
        assert "left out 1 of the 3 images" in capsys.readouterr().err


@pytest.mark.parametrize(("gap", "others"), [("-1", ["0", "1"]), ("NA", ["AS", "EU"])])
def test_a_gap_that_may_be_a_class_is_refused_until_the_recipe_says_which(table, gap, others, capsys):
    def with_gaps(count):
        rows = [
            f"{folder}/00{n}.png,{label}"
            for folder, label in zip(("ant", "bee"), others, strict=True)
            for n in range(5)
        ]
        return table("\n".join(["path,label", *rows, *(f"cat/00{n}.png,{gap}" for n in range(count))]))

    assert opened(with_gaps(2)).classes == others and "data.unlabelled=[]" in capsys.readouterr().err
    assert f"4 rows labelled {gap}, beside {', '.join(others)}" in refusal(path := with_gaps(4))
    assert opened(path, unlabelled=[]).classes == sorted([gap, *others])
    assert opened(path, unlabelled=[gap]).classes == opened(path, listing=1).classes == others


def flat(folder, prefix):
    """Its images as `PREFIX0.png` and so on, and their classes."""
    classes, samples = samples_of(folder)
    files = {f"{prefix}{number}.png": path.read_bytes() for number, (path, _) in enumerate(samples)}
    return files, [classes[number] for _, number in samples]


def written(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


@pytest.mark.parametrize(("folder", "extension"), [("{}_images/", ".png"), ("{}/", ""), ("images/{}/", "")])
def test_a_competitions_folder_is_read_by_its_table(folder, extension, hub, data, tmp_path):
    files, labels = flat(data / "train", folder.format("train"))
    files |= flat(data / "val", folder.format("test"))[0]
    rows = "".join(f"{number}{extension},{number % 2},{label}\n" for number, label in enumerate(labels))
    files["train.csv"] = f"image_id,site,target\n{rows}".encode()
    files["test.csv"] = f"image_id,site\n0{extension},1".encode()
    files["sample_submission.csv"] = f"image_id,target\n0{extension},ant".encode()
    root = written(tmp_path / "set", files)
    for location in (root, root / "train.csv", write_zip(tmp_path / "set.zip", files_of(root, "top/"))):
        assert_holds(opened(location), data / "train")
        assert opened(location, "val") is None
    if extension:
        hub.add("me/contest", files)
        assert_holds(opened("hf://datasets/me/contest/train.csv"), data / "train")
    for table in root.glob("*.csv"):
        table.unlink()
    if not folder.startswith("images"):
        assert "has no class folders" in refusal(root)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_a_hugging_face_image_folder(kind, data, tmp_path):
    for split, name in [("train", "train"), ("val", "test")]:
        files, labels = flat(data / split, "")
        files = {f"shelf{n % 2}/" * (split == "val") + name: files[name] for n, name in enumerate(files)}
        frame = pd.DataFrame({"file_name": list(files), "label": labels})
        options = {"jsonl": {"orient": "records", "lines": True}}.get(kind, {})
        save = getattr(frame, f"to_{kind.removesuffix('l')}")
        save(written(tmp_path / "set" / name, files) / f"metadata.{kind}", index=False, **options)
    assert_holds(opened(tmp_path / "set"), data / "train")
    assert_holds(opened(tmp_path / "set", "val"), data / "val")


@pytest.mark.parametrize("name", ["metadata.parquet", "labels.parquet"])
@pytest.mark.parametrize("index", [None, "file_name"])
def test_a_parquet_table_with_names_in_its_index_and_a_binary_column(name, index, data, tmp_path):
    files, labels = flat(data / "val", "")
    frame = pd.DataFrame({"hash": b"\xff\0", "species": labels}, pd.Index(files, name=index))
    frame.to_parquet(written(tmp_path / "set", files) / name)
    assert_holds(opened(tmp_path / "set"), data / "val")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("Test.csv", "Width,ClassId,Path", "16,{label},Test/{file}"),
        ("GT-final_test.csv", "Filename;site;species", "{file};4;{label}"),
        ("labels.csv", "path,label,split\nTrain/ant/000.png,ant,train", "Test/{file},{label},test"),
    ],
)
def test_a_flat_test_folder_is_labelled_by_the_table_beside_it(name, header, row, data, tmp_path):
    files, labels = flat(data / "val", "Test/")
    root = written(tmp_path / "set", files | files_of(data / "train", "Train/") | flat(data / "val/", "Meta/")[0])
    (root / "test_sites.csv").write_text("file,site\n0.png,ant\n1.png,4")
    assert opened(root, "val") is None
    rows = [row.format(file=file.removeprefix("Test/"), label=label) for file, label in zip(files, labels, strict=True)]
    (root / name).write_text("\n".join([header, *rows]))
    assert_holds(opened(root), data / "train")
    assert_holds(opened(root, "val"), data / "val")


@pytest.mark.parametrize("folder", [lambda n: f"images_part_{n // 8}/", lambda n: f"scans/{'abc'[n % 3]}/"])
def test_one_table_for_the_images_of_several_folders(folder, data, tmp_path):
    files, labels = flat(data / "val", "I_")
    root = written(tmp_path / "set", {folder(n) + name: files[name] for n, name in enumerate(files)})
    (root / "metadata.csv").write_text("image_id,dx\n" + "\n".join(f"I_{n},{dx}" for n, dx in enumerate(labels)))
    assert_holds(opened(root / "metadata.csv"), data / "val")


def test_lists_that_a_number_joins_name_the_folder_to_use(data, tmp_path):
    root = written(tmp_path / "set", files_of(data / "val", "images/"))
    assert f"Name the folder {root / 'images'} " in refusal(root)
    (root / "train_test_split.txt").write_text("1 0\n2 1\n")
    assert refusal(root).startswith(f"{root} only wraps a data set. Name the folder {root / 'images'} ")


@pytest.mark.parametrize("masks", ["annotations/trimaps/", "SegmentationClass/", "1st_manual/"])
@pytest.mark.parametrize("splits", [[""], ["train/", "val/"]])
def test_images_and_their_masks_are_not_two_classes(masks, splits, data, tmp_path):
    files, labels = flat(data / "val", "")
    for split in splits:
        written(tmp_path / "set" / split / "images", files)
        written(tmp_path / "set" / split / masks, {name.replace(".", "_m."): b"" for name in files})
    assert f"masks or other pictures of them in {masks.partition('/')[0]}" in refusal(tmp_path / "set")
    (tmp_path / "set" / splits[0] / "labels.csv").write_text("\n".join(map("{},{}".format, files, labels)))
    assert_holds(opened(tmp_path / "set"), data / "val")


def test_what_class_folders_hold_besides_their_images_is_left_out_and_counted(data, tmp_path, capsys):
    files = {name.replace("/", "/images/"): image for name, image in files_of(data / "val").items()}
    others = {name.replace("/images/", "/masks/"): image for name, image in files.items()}
    others |= files_of(data / "train/ant", "no_label/") | {"ant/images/000.CR2": b""}
    root = written(tmp_path / "set", files | others)
    assert_holds(opened(root), data / "val")
    printed = capsys.readouterr().err
    assert all(f"left out {count} images" in printed for count in (15, 14, 1)) and "data.unlabelled=[]" in printed
    assert opened(root, unlabelled=[]).classes == [*CLASSES, "no_label"]

    written(root, {"bee/images/scan.dcm": b"", "dog/1.jxl": b""})
    assert "2 unreadable images" in refusal(root) and "DCM file" in refusal(root)
    stored = opened(root, listing=1)
    assert (stored.classes, len(stored)) == ([*CLASSES, "no_label"], 44) and "left out 3" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [["crooked_label", "no_label"], ["mask", "no_mask"], ["image", "table", "text"]])
def test_classes_that_only_sound_like_masks_or_gaps_are_kept(classes, tmp_path):
    assert opened(make_images(tmp_path / "set", 2, classes)).classes == classes


def test_a_stray_table_does_not_replace_class_folders(tmp_path):
    folder = make_images(tmp_path / "set", 2, classes=["bad_part", "good_part"])
    for name in ("answers.csv", "metadata.csv"):
        (folder / name).write_text("file_name,label\nbad_part/000.png,bad")
    assert_holds(opened(folder), make_images(tmp_path / "same", 2, classes=["bad_part", "good_part"]))


def test_a_folder_from_save_to_disk(data, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(CLASSES)))
    splits = {}
    for split in ("train", "val"):
        rows = [{"image": str(path), "label": number} for path, number in samples_of(data / split)[1]]
        splits[split] = datasets.Dataset.from_list(rows, features)
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "my [set]", num_shards={"train": 2, "val": 1})
    assert_holds(opened(tmp_path / "my [set]"), data / "train")
    assert_holds(opened(tmp_path / "my [set]", "val"), data / "val")
    assert_holds(opened(tmp_path / "my [set]/val"), data / "val")
    for name in ("train/data-00001-of-00002.arrow", "train/dataset_info.json", "train/state.json", "dataset_dict.json"):
        damaged = shutil.copytree(tmp_path / "my [set]", tmp_path / name.replace("/", " ").replace(".", " "))
        assert Path(name).name in refusal(cut(damaged / name, 20).parents[name.count("/")])
        if name != "dataset_dict.json":
            (damaged / name).unlink()
            assert Path(name).name in refusal(damaged)


@pytest.mark.parametrize("write", [as_parquet, partial(as_webdataset, label="json")])
@pytest.mark.parametrize(("val", "other"), [("test", "test_fog"), ("val", "id_val")])
def test_splits_with_similar_names_are_not_merged(write, val, other, data, tmp_path):
    for name, split in {"train": "train", "train_extra": "val", val: "val", other: "train"}.items():
        write(data / split, tmp_path, split=name)
    assert_holds(opened(tmp_path), data / "train")
    assert_holds(opened(tmp_path, "val"), data / "val")
    assert len(opened(tmp_path / "train*")) == 42 + 15


def test_a_folder_that_only_wraps_a_data_set_names_it(data, tmp_path):
    inner = shutil.copytree(data / "train", tmp_path / "set/ILSVRC/Data/CLS-LOC/train").parent
    written(inner, flat(data / "val", "val/")[0])
    (tmp_path / "set/LOC_train_solution.csv").write_text("ImageId,PredictionString\n000,ant 1 1 9 9")
    assert f"Name the folder {inner} " in refusal(tmp_path / "set")


def test_one_hot_arrays_are_read(data, tmp_path):
    images, labels = arrays_of(data / "val", "").values()
    np.savez(tmp_path / "set.npz", x=images, y=np.eye(3)[labels.ravel()], classes=CLASSES)
    assert_holds(opened(tmp_path / "set.npz"), data / "val")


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
        ({"labels": np.ones((2, 2))}, "multi-hot"),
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
        location = unpacked(write_zip(tmp_path / "set.zip", tiny_imagenet(data))) / "tiny-imagenet-200"
    elif form == "zip":
        location = write_zip(tmp_path / "set.zip", tiny_imagenet(data))
    elif form == "npz":
        arrays = arrays_of(data / "train", "train") | arrays_of(data / "val", "val") | arrays_of(data / "train", "test")
        np.savez_compressed(location := tmp_path / "set.npz", classes=CLASSES, **arrays)
    for split in ("train", "val"):
        if form == "tables":
            as_parquet(data / split, location / "data", split=split)
        elif form == "shards":
            as_webdataset(data / split, location, "json", split=split)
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
    download = DOWNLOADS["tiny-imagenet"]._replace(url=url, md5=hashlib.md5(archive).hexdigest())
    monkeypatch.setitem(DOWNLOADS, "tiny-imagenet", download)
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


@pytest.mark.parametrize("status", [400, 413, 429])
def test_the_hubs_own_reason_is_given(status, hub, monkeypatch):
    said = {"X-Error-Message": "Not today"}
    monkeypatch.setattr(stand_in_hub.Handler, "do_GET", lambda self: self.answer(status, {}, said))
    assert f"HTTP {status} for me/insects: Not today" in refusal("hf://datasets/me/insects")


def test_a_split_that_the_hubs_export_cut_short_is_read_only_by_name(hub, data, tmp_path):
    as_parquet(data / "val", tmp_path / "repository/default/partial-train", split="x")
    hub.add("me/cut", files_of(tmp_path / "repository"))
    assert "only the start of a split, in partial-train" in refusal("hf://datasets/me/cut")
    assert_holds(opened("hf://datasets/me/cut/default/partial-train"), data / "val")


def test_a_hub_data_set_of_several_parts_or_of_plain_files(hub, data, tmp_path):
    hub.add("me/both", tables_of(data, tmp_path, "small") | tables_of(data, tmp_path, "large"))
    hub.add("me/plain", files_of(data / "val", "images/"))
    assert "several data sets: large, small" in refusal("hf://datasets/me/both")
    assert_holds(opened("hf://datasets/me/both@main/small", "val"), data / "val")
    assert_holds(opened("hf://datasets/me/both/large/test-*"), data / "val")
    assert_holds(opened("hf://datasets/me/plain/images"), data / "val")


CARD = """---
configs:
- config_name: swapped
  data_files: [{split: train, path: "data/test-*"}, {split: test, path: ["data/train-*"]}]
- config_name: main
  default: true
  data_dir: data
  data_files: [{split: train, path: "train-*"}, {split: validation, path: "**/test-*"}]
- config_name: plain
  data_files: [{split: train, path: "a/**"}, {split: test, path: "b/*/*.png"}]
---
"""


def test_a_cards_configs_give_the_splits_on_the_hub_and_in_a_copy(hub, data, tmp_path):
    as_parquet(data / "train", tmp_path / "copy/data")
    as_parquet(data / "val", tmp_path / "copy/data", split="test")
    as_parquet(data / "train", tmp_path / "copy/data", split="validation")
    others = {"README.md": CARD.encode()} | files_of(data / "val", "a/") | files_of(data / "train/", "b/")
    hub.add("me/set", files_of(written(tmp_path / "copy", others)))
    for location in ("hf://datasets/me/set", tmp_path / "copy"):
        assert_holds(opened(location), data / "train")
        assert_holds(opened(location, "val"), data / "val")
    assert_holds(opened("hf://datasets/me/set/swapped"), data / "val")
    assert_holds(opened("hf://datasets/me/set/plain"), data / "val")
    for old, new, cause in [("  default: true\n", "", "swapped, main, plain"), ("split: v", "spilt: v", "README.md")]:
        (tmp_path / "copy/README.md").write_text(CARD.replace(old, new))
        assert cause in refusal(tmp_path / "copy")
