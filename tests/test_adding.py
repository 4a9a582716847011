"""`redistill add`: more classes, without the old photos."""

import json
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import TINY, contents, start, student, wait, write_recipe

import redistill

OLD, NEW = ("bee", "dog"), ("ant",)
COLOURS = {"bee": 0, "dog": 1, "ant": 2, "cat": 2}


def photos(root, names, each=8, seed=0, size=(16, 16)):
    """A colour for each class's name, with a little noise."""
    for name in names:
        (root / name).mkdir(parents=True)
        pixels = np.random.default_rng([seed, COLOURS[name]]).integers(50, 70, (each, *size, 3), dtype=np.uint8)
        pixels[..., COLOURS[name]] += 120
        for number, image in enumerate(pixels):
            Image.fromarray(image).save(root / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A run of two classes, whose photos have been deleted."""
    root = tmp_path_factory.mktemp("adding")
    settings = TINY | {"recover.method": "best", "recover.mosaic": 2, "relabel.epochs": 15, "train.lr": 0.01}
    redistill.run(write_recipe(root / "tiny.yaml", settings), root / "old", {"data.train": photos(root / "gone", OLD)})
    shutil.rmtree(root / "gone")
    return root / "old"


def card(pack):
    return zipfile.Path(pack, "README.md").read_text("utf-8")


def images_of(run, name):
    return list(contents(run / "images" / name).values())


def test_new_classes_join_the_old_and_the_new_run_stands_alone(cli, old, tmp_path):
    first = shutil.copytree(old, tmp_path / "first")
    before = contents(first)
    val = photos(tmp_path / "val", ("ant", "bee"), seed=1)
    printed = cli("add", first, photos(tmp_path / "new", NEW, size=(30, 22)), "--val", val, "--out", "second")
    assert contents(first) == before and "make 3 images" in printed
    assert "2 old classes: top-1 100.00 % on 8 images; no validation images of dog" in printed
    growth = json.loads((tmp_path / "second/student/report.json").read_text())["growth"]
    assert growth["new"].items() >= {"classes": ["ant"], "top1": 100, "val_images": 8, "without_val_images": []}.items()
    assert all(images_of(tmp_path / "second", name) == images_of(first, name) for name in OLD)

    shutil.rmtree(first)
    second = (tmp_path / "second").rename(tmp_path / "moved")
    assert "will " not in cli("run", "--run-dir", second)
    cli("verify", second)
    found = redistill.evaluate(None, second, seeds=1, labels=["hard"])
    assert found["random"]["views"] == found["distilled"]["views"]
    cli("pack", second, "--out", "set.zip")

    grey = photos(tmp_path / "grey", ["cat"])
    for file in grey.rglob("*.png"):
        Image.open(file).convert("L").save(file)
    report = redistill.add("set.zip", grey, out="third")
    assert report.classes == redistill.dataset("third").classes == ["bee", "dog", "ant", "cat"]
    assert (report.val_images, report.growth.old.top1) == (1, None), "one new photo is held out, and no old image"
    assert report.growth.old.unchecked and not growth["old"]["unchecked"]
    cli("pack", "third", "--out", "third.zip")
    assert "on 1 images that were held out of the training set, of only 1 of the 4 classes: cat." in card("third.zip")
    assert images_of(tmp_path / "third", "ant") == images_of(second, "ant")


def test_new_photos_refresh_a_known_class_and_no_score_counts_what_the_old_run_saw(old, tmp_path):
    val = photos(tmp_path / "val", ["dog"])  # The very photos that the old run was made from.
    shutil.copytree(old / "images/bee", val / "bee")
    report = redistill.add(old, photos(tmp_path / "new", ["bee"], seed=2), out="fresh", val=val)
    assert report.classes == list(OLD) and (report.val_images, report.val_overlap) == (1, 10)
    fresh = tmp_path / "fresh"
    assert images_of(fresh, "dog") == images_of(old, "dog")
    assert len(images_of(fresh, "bee")) == 3 and images_of(fresh, "bee") != images_of(old, "bee")


def test_a_killed_command_resumes_to_the_same_student(cli, refused, old, tmp_path):
    command = ["add", old, photos(tmp_path / "new", NEW), "--set", "runtime.checkpoint_seconds=0", "--out"]
    cli(*command, "whole")
    (temporary := tmp_path / "temporary").mkdir()
    killed = start(
        "-m", "redistill", *command, "run", "--plugin", "faults", FAULT="recover:3:SIGKILL", TMPDIR=temporary
    )
    wait(killed, -signal.SIGKILL)
    assert not [*temporary.rglob("*.png"), *tmp_path.glob("run/.adding*")]
    message = refused(*command, "run", "--set", "seed=1")
    assert "seed was 0" in message and "--overwrite" not in message
    cli(*command, "run")
    assert student(tmp_path / "run")["0.weight"].equal(student(tmp_path / "whole")["0.weight"])


def test_what_cannot_be_extended_is_refused_before_any_work(cli, refused, old, finished, tmp_path):
    new = photos(tmp_path / "new", NEW)
    unfinished = shutil.copytree(old, tmp_path / "unfinished")
    shutil.rmtree(unfinished / "images")
    damaged = shutil.copytree(old, tmp_path / "damaged")
    shutil.rmtree(damaged / "labels")
    next(damaged.glob("images/bee/*")).unlink()
    for arguments, cause in [
        ((finished, new, "--out", "out"), "soft labels"),
        ((unfinished, new, "--out", "out"), "no finished images"),
        ((damaged, new, "--out", "out"), "is missing"),
        ((old, "nowhere", "--out", "out"), "nowhere"),
        ((old, new, "--out", "out", "--set", "recover.ipc=5"), "recover.ipc"),
        ((old, new, "--out", old / "inside"), "never changed"),
        ((old, new, "--out", unfinished), "holds other files"),
        ((old, new, "--out", new / "runs/more", "--val", photos(tmp_path / "val", ["cat"])), "cat"),
    ]:
        before = sorted(tmp_path.rglob("*"))
        assert cause in refused("add", *arguments) and sorted(tmp_path.rglob("*")) == before
    assert "will run" in cli("add", old, new, "--out", "out", "--dry-run") and not (tmp_path / "out").exists()


def test_a_run_among_its_photos_at_another_size_grows_again_and_tells_of_real_images(cli, refused, config, tmp_path):
    settings = {"recover.method": "random", "train.labels": "hard", "relabel.epochs": 1, "squeeze.epochs": 1}
    redistill.run(config, "real", settings | {"data.train": photos(tmp_path / "jan", OLD), "data.val": None})
    from_noise = ["recover.method=best", "recover.start=noise", "recover.iterations=1", "data.image_size=24"]
    feb = photos(tmp_path / "feb", NEW)
    assert "new classes: ant" in cli("add", "real", feb, "--out", "feb/run", "--set", *from_noise)
    assert "recover.ipc is 2" in refused("run", "--run-dir", "feb/run", "--overwrite", "--set", "recover.ipc=2")
    assert "no unclamped" in refused("run", "--run-dir", "feb/run", "--overwrite", "--set", "recover.format=float")

    printed = cli("add", "feb/run", feb, "--out", "more")
    assert "refreshed with the new photos: ant" in printed and redistill.dataset("more").classes == [*OLD, *NEW]
    warning = "kept from an earlier run are real training images"
    assert warning in cli("pack", "more", "--out", "set.zip") and warning in card("set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    assert warning in cli("pack", "pulled", "--out", "again.zip")


def test_colour_is_lost_only_if_the_command_asks(cli, refused, config, tmp_path):
    settings = {"recover.method": "random", "train.labels": "hard", "teacher.model": "none", "data.channels": 1}
    redistill.run(config, "grey", settings | {"relabel.epochs": 1})
    command = ["add", "grey", photos(tmp_path / "new", ["dog"]), "--out", "more"]
    assert "data.channels=1" in refused(*command) and not Path("more").exists()
    cli(*command, "--set", "data.channels=1")
    assert redistill.dataset("more")[-1][0].mode == "L"


def test_a_given_teacher_tells_which_of_its_classes_the_new_photos_show(config, data, finished):
    """`01` is the teacher's class `1`, and not the old set's `01, old`."""
    names = ["01, old", "1", "cat"]
    for place, name, of_data in [("old", names[0], "ant"), ("old", "cat", "cat"), ("new", "01", "bee")]:
        shutil.copytree(data / "val" / of_data, Path(place, name))
    settings = {"teacher.weights": str(finished / "teacher/model.safetensors"), "teacher.classes": names}
    settings |= {"data.train": "old", "data.val": None, "recover.method": "random", "relabel.epochs": 1}
    redistill.run(config, "run", settings)
    report = redistill.add("run", "new", out="more")
    assert report.classes == names and report.growth.new.classes == ["1"] and report.labels == "stored"
    assert images_of(Path("more"), names[0]) == images_of(Path("run"), names[0])
