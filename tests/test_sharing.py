"""`pack`, `push` and `pull`."""

import hashlib
import io
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import stand_in_hub
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file
from stand_in_hub import reconnects
from support import ROOT, contents, flip_byte, replayed, sets, student

import redistill
from redistill.labels.image_labels import ImageLabels, read_image_labels
from redistill.store.files import write_whole
from redistill.store.manifest import read_manifest
from redistill.tools import pulling
from redistill.tools.pack_format import without_paths
from redistill.tools.packing import pack, push


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub.serving(monkeypatch, tmp_path / "caches") as server:
        yield server


@pytest.fixture(autouse=True)
def quick_picture(request, monkeypatch):
    """Matplotlib takes longer than the rest of a pack, so only the card's test draws."""
    if "card" not in request.node.name:
        monkeypatch.setattr("redistill.tools.pictures.save", lambda figure, file: file.write_bytes(b"picture"))


@pytest.fixture
def packed(finished, tmp_path):
    pack(finished, tmp_path / "set.zip")
    return tmp_path / "set.zip"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def weights(run_dir):
    return Path(run_dir, "student/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "changes",
    [
        {"recover.method": "random", "relabel.dir": "AUTHOR/elsewhere", "train.lr": 0.004, "train.seed": 3},
        {"teacher.weights": "AUTHOR/teacher.safetensors", "relabel.codec": "int8", "train.model": "conv3"},
        {"recover.dir": "AUTHOR/train", "data.val": None, "recover.classes": [0, 2]},
        {"train.labels": "hard", "seed": 5},
    ],
    ids=["labels elsewhere", "given teacher", "own images with a holdout", "hard labels"],
)
def test_a_pack_trains_the_same_student_on_another_path(changes, cli, config, data, finished, tmp_path, monkeypatch):
    author = shutil.copytree(data, tmp_path / "secret-author")
    shutil.copy(finished / "teacher/model.safetensors", author / "teacher.safetensors")
    changes = {"data.train": "AUTHOR/train", "data.val": "AUTHOR/val", "squeeze.epochs": 1, **changes}
    changes = json.loads(json.dumps(changes).replace("AUTHOR", str(author)))
    report = redistill.run(config, author / "run", changes)
    cli("pack", author / "run", "--out", "set.zip")
    expected = weights(author / "run")
    shutil.rmtree(author)

    files = members_of("set.zip")
    assert not [name for name, data in files.items() if b"secret-author" in data or str(tmp_path).encode() in data]
    assert {name.split("/")[0] for name in files} - {"labels"} == {
        *("README.md", "preview.png", "recipe.yaml", "pack.json", "images")
    }
    if "recover.dir" in changes:
        assert sum(name.startswith("images/") for name in files) == 2 * 13, "no held-out image, and no other class"
    (tmp_path / "reader").mkdir()
    monkeypatch.chdir(tmp_path / "reader")
    cli("pull", "../set.zip", "--out", "it's [here]")
    cli("verify", "it's [here]")
    cli("train", "--run-dir", "it's [here]")
    assert weights("it's [here]") == expected
    if "recover.dir" not in changes:
        assert f"{report.top1:.2f}" in cli("train", "--run-dir", "it's [here]", "--set", f"data.val={data / 'val'}")


def test_a_pack_of_the_users_photos_holds_pixels_and_nothing_of_what_stays_behind(cli, config, data, finished):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = "private author", 6
    logits = {}
    for number, file in enumerate(sorted((data / "train").rglob("*.png"))):
        name = f"{file.parent.name}/private album/private {number}.jpg"
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).save(Path("photos", name), exif=exif, comment="private remark")
        logits[name] = torch.tensor([[number // 14, number, 0.0]])
    Path("photos/ant/private damaged.jpg").write_bytes(b"private")
    Path("photos/private notes.txt").write_text("private")
    Path("photos/labels.safetensors").write_bytes(ImageLabels(["ant", "bee", "cat"], logits).pack())
    changes = {"data.train": "photos", "data.val": None, "recover.dir": "photos", "data.skip_unreadable": True}
    redistill.run(config, "run", {**changes, "squeeze.epochs": 1, "relabel.epochs": 1})
    assert "may be real ones" in cli("pack", "run", "--out", "set.zip")
    assert b"private" not in Path("set.zip").read_bytes()

    cli("pull", "set.zip", "--out", "here")
    torch.testing.assert_close(replayed("here/images", "here/labels"), replayed("photos", "run/labels"), rtol=0, atol=0)
    packed = read_image_labels(Path("here/images")).logits
    assert len(packed) == 39 and packed.keys() == contents(Path("here/images"), "*.png").keys()
    for name, label in packed.items():
        original = Image.open(Path("photos", list(logits)[int(label[0, 1])])).rotate(-90)
        assert Image.open(Path("here/images", name)).tobytes() == original.tobytes()


@pytest.mark.parametrize("source", ["set.zip", "repository", "me/first"])
def test_a_pack_of_format_1_opens_whole(source, hub, cli):
    import faults  # noqa: F401 (registers the sample's model)

    sample = ROOT / "tests/samples/pack-v1"
    hub.add("me/first", contents(sample / "repository"))
    cli("pull", source if "/" in source else sample / source, "--out", "here")
    cli("verify", "here")
    cli("train", "--run-dir", "here")
    found = replayed("here/images", "here/labels") | {f"student/{k}": v for k, v in student(Path("here")).items()}
    torch.testing.assert_close(found, load_file(sample / "expected.safetensors"), rtol=0, atol=5e-3)
    cli("pack", "here", "--out", "again.zip")
    cli("pull", "again.zip", "--out", "again")
    torch.testing.assert_close(replayed("again/images", "again/labels"), replayed("here/images", "here/labels"))


def test_a_second_student_and_a_cell_of_a_renamed_table_are_packed(cli, config, run_dir):
    cli("train", "--run-dir", "run", "--set", "train.dir=second", "train.lr=0.004")
    table = redistill.compare(config, {"squeeze.epochs": [1]}, 1, out="table", random=False)
    Path("table").rename("renamed")
    cell = Path("renamed", *Path(table["rows"][0]["students"][0]).parts[1:])
    for number, (folder, trained) in enumerate([(Path("second"),) * 2, (cell.parent, cell), (cell, cell)]):
        cli("pack", folder, "--out", "set.zip")
        assert b"student scored" in members_of("set.zip")["README.md"]
        cli("pull", "set.zip", "--out", number)
        cli("train", "--run-dir", number)
        assert weights(str(number)) == (trained / "model.safetensors").read_bytes()


def test_a_student_of_earlier_images_gives_the_pack_no_score(cli, config, finished):
    changes = {"train.labels": "hard", "recover.method": "random", "squeeze.dir": finished / "teacher"}
    redistill.run(config, "run", changes)
    cli("pack", "run", "--out", "set.zip")
    assert b"student scored" in members_of("set.zip")["README.md"]
    cli("recover", "--run-dir", "run", "--set", "recover.ipc=4")
    cli("pack", "run", "--out", "set.zip")
    assert b"no scored student" in members_of("set.zip")["README.md"]


def test_the_card_gives_scores_baselines_a_picture_and_a_command(cli, run_dir):
    assert "no baselines" in cli("pack", run_dir, "--out", "insects.zip")
    cli("evaluate", "--run-dir", run_dir, "--seeds", 2)
    results = json.loads((run_dir / "evaluate/results.json").read_text())
    assert "Share them" not in cli("pack", run_dir, "--out", "insects.zip"), "images from noise show no real ones"
    files = members_of("insects.zip")
    card = files["README.md"].decode()
    top1 = json.loads((run_dir / "student/report.json").read_text())["top1"]
    assert f"**{top1:.1f} %**" in card and "recover.method=sre2l" in card
    for name, row in [("distilled", "this set"), ("random", "random real images"), ("hard", "hard labels")]:
        assert f"{row} | {results[name]['mean']:.1f} ± {results[name]['std']:.1f} | 2 |" in card
    assert Image.open(io.BytesIO(files["preview.png"])).width > 300
    for command in card.split("```")[1].strip().splitlines():
        cli(*command.split()[1:])
    assert weights("distilled") == weights(run_dir)

    cli("run", "--run-dir", run_dir, "--overwrite", "--set", "relabel.epochs=5")
    assert "not of this student" in cli("pack", run_dir, "--out", "insects.zip")
    assert b"No baselines" in members_of("insects.zip")["README.md"]


def test_a_models_folder_is_no_part_of_a_pack(cli, run_dir):
    for folder, teacher in [("images", "hf//home/me/dino"), ("labels", None)]:
        manifest = read_manifest(run_dir / folder / "manifest.json")
        manifest.details["teacher"] = teacher or {**manifest.details["teacher"], "model": "hf//home/me/dino"}
        manifest.write(run_dir / folder / "manifest.json")
    recipe = (run_dir / "recipe.yaml").read_text()
    (run_dir / "recipe.yaml").write_text(recipe.replace("  init: null", "  init: /home/me/first.pth", 1))
    cli("pack", run_dir, "--out", "set.zip")
    assert not [name for name, data in members_of("set.zip").items() if b"/home/me" in data]
    cli("pull", "set.zip", "--out", "here")
    cli("train", "--run-dir", "here")
    assert weights("here") == weights(run_dir)
    names = ["hf/facebook/dinov2-small", "timm/resnet18", "1/2.5", "hf/~/models/dino", "hf/a/b/c", "old/first.pth"]
    assert without_paths(names) == [*names[:3], "hf/withheld", "hf/withheld", "withheld"]


def test_what_cannot_be_packed_is_refused(refused, cli, run_dir, tmp_path):
    (tmp_path / "mine.zip").write_bytes(b"mine")
    assert "did not write" in refused("pack", run_dir, "--out", "mine.zip", "--overwrite")
    assert "not a run folder" in refused("pack", run_dir / "images", "--out", "set.zip")
    image = min((run_dir / "images/bee").iterdir())
    for file in (image, min((run_dir / "labels").glob("batches*"))):
        flip_byte(file)
        assert file.name in refused("pack", run_dir, "--out", "set.zip")
        flip_byte(file)
    cli("train", "--run-dir", run_dir, "--overwrite", "--set", "train.labels=online")
    assert "holds no teacher" in refused("pack", run_dir, "--out", "set.zip")
    assert sorted(os.listdir()) == ["mine.zip", "run"] and (tmp_path / "mine.zip").read_bytes() == b"mine"


def repacked(files, changes, listed=False):
    """A pack with other contents. If they are `listed`, its digests agree with them."""
    listing = json.loads(files["pack.json"])
    for name, data in changes.items() if listed else []:
        listing["files"][name] = [len(data), hashlib.sha256(data).hexdigest()]
    files = {**files, "pack.json": json.dumps(listing).encode(), **changes}
    with zipfile.ZipFile("bad.zip", "w") as archive:
        for name in (name for name, data in files.items() if data is not None):
            archive.writestr(name, files[name])
    return "bad.zip"


def test_pull_verifies_every_file_and_leaves_nothing_of_a_bad_pack(refused, packed):
    files = members_of(packed)
    for name in files.keys() - {"pack.json"}:
        edited = bytes([files[name][0] ^ 1]) + files[name][1:]
        assert f"{name} of bad.zip does not match" in refused("pull", repacked(files, {name: edited}), "--out", "out")
    elsewhere = files["recipe.yaml"].replace(b"\ntrain:\n", b"\ntrain:\n  dir: ../elsewhere\n")
    newer = files["pack.json"].replace(b'"version":3', b'"version":99')
    for changes, listed, cause in [
        ({"labels/codec.safetensors": None}, False, "lacks labels/codec.safetensors"),
        ({"pack.json": None}, False, "not a pack"),
        ({"pack.json": newer}, False, "Upgrade"),
        ({"images/../../x.png": b""}, True, "not a path inside"),
        ({"sitecustomize.py": b""}, True, "no place in a pack"),
        ({"recipe.yaml": elsewhere}, True, "sets train.dir"),
    ]:
        assert cause in refused("pull", repacked(files, changes, listed), "--out", "out")
    assert "--max-gb" in refused("pull", packed, "--out", "out", "--max-gb", "0.000001")
    Path("bad.zip").write_bytes(packed.read_bytes()[:-100])
    assert "cut short" in refused("pull", "bad.zip", "--out", "out")
    assert "there is no pack" in refused("pull", "packs/absent.zip", "--out", "out")
    assert sorted(os.listdir()) == [".set.zip.redistill", "bad.zip", "set.zip"]


def test_pull_goes_on_after_a_stop_and_mends_only_its_own_folder(cli, refused, packed, finished, tmp_path, monkeypatch):
    write_whole(tmp_path / "out/.pack.json.0123abcd.partial", b'{"form')  # As a kill leaves it.
    copy, names = shutil.copyfileobj, []

    def stopping(member, file):
        names.append(member.name)
        if len(names) == 8:
            file.write(member.read(9))
            raise KeyboardInterrupt
        copy(member, file)

    monkeypatch.setattr(shutil, "copyfileobj", stopping)
    with pytest.raises(KeyboardInterrupt):
        pulling.pull(str(packed), tmp_path / "out", 1)
    assert not (tmp_path / "out/recipe.yaml").exists()
    cli("pull", packed, "--out", "out")
    names = [name for name in names if "/" in name]
    assert len(names) == len(set(names)) + 1, "only the file that was cut off is written twice"
    assert not list(tmp_path.rglob("*.partial"))
    flip_byte(tmp_path / "out/labels/codec.safetensors")
    (tmp_path / "out/README.md").write_text("my notes")
    cli("pull", packed, "--out", "out")
    for folder in ("images", "labels"):
        assert contents(tmp_path / "out" / folder) == contents(finished / folder)
    assert (tmp_path / "out/README.md").read_text() == "my notes"
    (tmp_path / "out/pack.json").unlink()
    assert "holds other files" in refused("pull", packed, "--out", "out")


def test_a_plugins_name_in_a_pack_is_never_imported(cli, refused, packed, tmp_path, monkeypatch):
    (tmp_path / "their_plugin.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    files = members_of(packed)
    recipe = files["recipe.yaml"].replace(b"method: sre2l", b"method: their_plugin")
    cli("pull", repacked(files, {"recipe.yaml": recipe}, listed=True), "--out", "method")
    cli("train", "--run-dir", "method")
    recipe = recipe.replace(b"loss: kl", b"loss: their_plugin")
    cli("pull", repacked(files, {"recipe.yaml": recipe}, listed=True), "--out", "loss")
    assert "--plugin" in refused("train", "--run-dir", "loss")
    assert "--plugin" in cli("pack", "loss", "--out", "again.zip") and "their_plugin" not in sys.modules


def test_push_is_private_and_pull_gives_the_authors_student(hub, cli, refused, finished, monkeypatch):
    assert "(private)" in cli("push", finished, "me/insects")
    repository = hub.repositories["me/insects"]
    assert repository.private and b"redistill pull me/insects" in repository.files["README.md"]
    repository.files["README.md"] += b"A line that the author added on the Hub."
    hub.drops["pack.zip"] = 2 if reconnects() else 0
    cli("pull", "hf://datasets/me/insects", "--out", "out")
    cli("train", "--run-dir", "out")
    assert weights("out") == weights(finished) and hub.drops["pack.zip"] == 0

    for name, data in repository.files.items():
        write_whole(Path("clone", name), data)
    cli("pull", "clone", "--out", "from-clone")
    assert contents(Path("from-clone/labels")) == contents(finished / "labels")

    repository.files |= {"parts/part-00000.zip": b"of format 1", "parts/notes.txt": b"mine"}
    cli("push", finished, "me/insects")
    assert [name for name in repository.files if name.startswith("parts/")] == ["parts/notes.txt"]
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    for command in (("push", finished, "me/other"), ("pull", "me/insects", "--out", "other")):
        message = refused(*command)
        assert "HTTP 401" in message and "HF_TOKEN" in message and "hf_wrong" not in message
    assert list(hub.repositories) == ["me/insects"] and not Path("other").exists()


def test_a_dropped_transfer_leaves_nothing_half_done_and_goes_on(hub, cli, refused, finished):
    hub.drops["/commit/"] = 1
    assert "same command again" in refused("push", finished, "me/insects")
    assert list(hub.repositories["me/insects"].files) == [".gitattributes"]
    hub.drops["/upload/"] = 99  # What was uploaded is not sent again.
    cli("push", finished, "me/insects")

    hub.drops["pack.zip"] = 99
    assert "same command again" in refused("pull", "me/insects", "--out", "out") and not Path("out").exists()
    hub.drops.clear()
    cli("pull", "me/insects", "--out", "first")
    cached = next(Path("caches").rglob("pack.zip")).resolve()
    flip_byte(cached, 100)
    cli("pull", "me/insects", "--out", "out")
    assert contents(Path("out/labels")) == contents(finished / "labels")

    hub.repositories["me/insects"].files["pack.zip"] = cached.read_bytes()[:-100]
    assert "me/insects is cut short" in refused("pull", "me/insects", "--out", "other")


def test_push_says_first_that_images_are_real_and_respects_what_is_there(hub, cli, refused, run_dir, capsys):
    cli("run", "--run-dir", run_dir, "--overwrite", *sets({"recover.method": "random"}))
    with pytest.raises(redistill.RedistillError, match="nothing was pushed"):
        push(run_dir, "me/real", public=True, overwrite=False, confirm=lambda question: False)
    assert "are real training images" in capsys.readouterr().err and hub.repositories == {}
    assert "(public)" in cli("push", run_dir, "me/real", "--public")
    assert not hub.repositories["me/real"].private and b"are real" in hub.repositories["me/real"].files["README.md"]
    assert "is public" in refused("push", run_dir, "me/real")
    hub.add("me/notes", {"README.md": b"mine"}, private=True)
    assert "README.md" in refused("push", run_dir, "me/notes")
    assert hub.repositories["me/notes"].files == {"README.md": b"mine"}
    assert "not a pack" in refused("pull", "me/notes", "--out", "out")
    assert "OWNER/NAME" in refused("push", run_dir, "insects")
