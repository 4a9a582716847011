"""No patient, video or run of near copies is on both sides of a held-out split."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from forms import write_parquet, write_tar
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from support import make_images, seeded, sets

import redistill
from redistill import RedistillError
from redistill.recipe.schema import Data
from redistill.runtime.context import random_state
from redistill.sources.holdout import held_out
from redistill.sources.registry import EMBEDDED
from redistill.sources.source import EncodedSource
from redistill.sources.split import Split


def held(location, seed=0, **keys):
    """The positions of the held-out images."""
    return set(Split(Data(train=location, **keys), seed).val.positions.tolist())


def assert_whole(positions, groups):
    """`groups` has each image's true group."""
    sides = [{group for at, group in enumerate(groups) if (at in positions) == side} for side in (True, False)]
    assert all(sides) and not sides[0] & sides[1]


def write_table(path, /, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return path


PATIENTS = [f"P{number // 5:02d}" for number in range(100)]
LABELS = ["ant"] * 50 + ["bee"] * 50


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Nothing in their pixels tells whose they are."""
    return sorted(make_images(tmp_path_factory.mktemp("photos"), 50, ["ant", "bee"]).rglob("*.png"))


@pytest.mark.parametrize("form", ["CSV", "Parquet", "WebDataset", "npz", "table in class folders", "paths"])
def test_no_patient_is_on_both_sides_in_any_form(form, photos, tmp_path, capsys):
    rows = list(zip(photos, LABELS, PATIENTS, strict=True))
    if form == "CSV":
        location = write_table(tmp_path / "set.csv", **{"path": photos, "label": LABELS, "Patient ID": PATIENTS})
    elif form == "Parquet":
        columns = {"image": [path.read_bytes() for path in photos], "label": LABELS, "subject_id": PATIENTS}
        location = write_parquet(tmp_path / "set.parquet", columns, {})
    elif form == "WebDataset":
        files = {f"{n}.png": path.read_bytes() for n, path in enumerate(photos)}
        files |= {f"{n}.json": json.dumps({"label": row[1], "video": row[2]}).encode() for n, row in enumerate(rows)}
        location = write_tar(tmp_path / "set.tar", files)
    elif form == "npz":
        pixels = [np.asarray(Image.open(path)) for path in photos]
        np.savez(location := tmp_path / "set.npz", images=pixels, labels=LABELS, patient_ids=PATIENTS)
    elif form == "paths":
        for path, label, patient in rows:
            (folder := tmp_path / "set" / label / f"patient_{patient[1:]}").mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
        location = tmp_path / "set"
    else:
        location = shutil.copytree(photos[0].parents[1], tmp_path / "set/images")
        names = [f"images/{label}/{path.name}" for path, label, _ in rows]
        write_table(tmp_path / "set/notes.csv", file=names[::-1], lesion_id=PATIENTS[::-1])
    draws = [held(location, seed) for seed in range(3)]
    for positions in draws:
        assert_whole(positions, PATIENTS)
        assert sorted(LABELS[at] for at in positions) == ["ant"] * 5 + ["bee"] * 5
    assert len(set(map(frozenset, draws))) > 1 and "keeps 100 images together in 20 groups" in capsys.readouterr().out
    assert len({PATIENTS[at] for at in held(location, group_column=None)}) > 2


def test_which_columns_group(photos, tmp_path, capsys):
    def table(**columns):
        return write_table(tmp_path / "set.csv", path=photos, label=LABELS, **columns)

    plain = held(table())
    assert "no images share a patient" in capsys.readouterr().out
    assert held(table(group=["control", "treated"] * 50, owner=PATIENTS)) == plain
    assert held(table(patient_id=["NA", ""] * 50)) == plain
    assert held(table(person_id=LABELS)) == plain and "person_id is not used" in capsys.readouterr().out
    assert_whole(held(table(owner=PATIENTS), group_column="Owner"), PATIENTS)
    # Sessions are counted within each patient, and would join them all.
    assert_whole(held(table(session_id=[1, 2] * 50, lesion_id=range(100), patient=PATIENTS)), PATIENTS)
    for location, column, cause in [
        (table(owner=LABELS), "owner", "most classes are one group each"),
        (tmp_path / "set.csv", "donor", "no column 'donor'. Its columns are path, label, owner"),
        (photos[0].parents[1], "donor", "has no table with that column"),
    ]:
        with pytest.raises(RedistillError, match=cause):
            held(location, group_column=column)
    val = write_table(tmp_path / "val.csv", path=photos[45:55], label=LABELS[45:55])
    assert len(held(table(owner=PATIENTS), group_column="owner", val=val)) == 10


def write_videos(root, motion, is_shuffled, videos=4, frames=12):
    """Smooth scenes, filmed with noise and a flicker. The result has each image's video, in the listing's order."""
    random, truth = np.random.default_rng(0), {}
    for label in ("ant", "bee"):
        (root / label).mkdir(parents=True)
        numbers = iter(random.permutation(videos * frames) if is_shuffled else range(videos * frames))
        for video in range(videos):
            scene = Image.fromarray(random.integers(30, 220, (6, 6, 3), np.uint8)).resize((96, 96))
            for frame in range(frames):
                pixels = np.asarray(scene)[:32, frame * motion :][:, :32] * random.uniform(0.95, 1.05)
                pixels = (pixels + random.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / (name := f"{label}/IMG_{next(numbers)}.png"))
                truth[name] = (label, video)
    return [truth[name] for name in sorted(truth)]


@pytest.mark.parametrize(("motion", "is_shuffled"), [(0, True), (1, True), (3, False)])
def test_a_videos_frames_stay_together_in_plain_folders(motion, is_shuffled, tmp_path, capsys):
    videos = write_videos(tmp_path / "set", motion, is_shuffled)
    for seed in range(4):
        assert_whole(positions := held(tmp_path / "set", seed), videos)
        assert len(positions) == 24
    assert "near copies keeps 96 images together in 8 groups" in capsys.readouterr().out


def test_copies_are_found_among_thousands_and_similar_images_are_not(tmp_path):
    source = Split(Data(name=EMBEDDED), 0).listed_train
    pixels = np.stack(list(source.read(np.arange(len(source)), 1)))
    np.savez(tmp_path / "plain.npz", x=pixels, y=source.targets)
    plain = Split(Data(train=tmp_path / "plain.npz"), 0)
    assert np.bincount(plain.val.targets).tolist() == (np.bincount(source.targets) // 10).tolist()
    assert plain.groups.numbers is None or len(set(plain.groups.numbers)) > 0.99 * len(source)

    originals = np.concatenate([np.arange(len(source))] * max(3, 2100 // len(source) + 1))
    noisy = (pixels[originals] + np.random.default_rng(0).normal(0, 4, pixels[originals].shape)).clip(0, 255)
    np.savez(tmp_path / "copies.npz", x=noisy.astype(np.uint8), y=source.targets[originals])
    sides = np.isin(np.arange(len(originals)), list(held(tmp_path / "copies.npz"))).reshape(-1, len(source))
    assert 0.09 < sides.mean() < 0.11 and (sides.any(0) & ~sides.all(0)).sum() <= 0.02 * sides.any(0).sum()


@pytest.mark.parametrize("spread", [0, 2, 6])
def test_arrows_on_plain_ground_keep_a_tenth_of_each_class_held_out(spread, tmp_path):
    random, images = np.random.default_rng(0), []
    for dx, dy in np.repeat([(0, -1), (-1, 0), (1, 0)], 100, axis=0).tolist():
        image, (x, y) = Image.new("L", (32, 32), 40), 16 + random.uniform(-spread, spread, 2)
        ImageDraw.Draw(image).line([x - 10 * dx, y - 10 * dy, x, y], 255, 3)
        ImageDraw.Draw(image).polygon([x + 10 * dx, y + 10 * dy, x + 7 * dy, y + 7 * dx, x - 7 * dy, y - 7 * dx], 255)
        images.append(np.asarray(image))
    np.savez(tmp_path / "set.npz", x=images, y=np.arange(300) // 100)
    counts = np.bincount([at // 100 for at in held(tmp_path / "set.npz")], minlength=3)
    assert counts.min() >= 7 and counts.max() <= 13


def test_groups_are_found_once(tmp_path, monkeypatch):
    write_videos(tmp_path / "set", 0, True, videos=3, frames=4)
    before = held(tmp_path / "set")
    monkeypatch.setattr(EncodedSource, "thumbnails", None)
    assert held(tmp_path / "set") == before


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20)), min_size=1), st.floats(0.01, 0.9), st.integers(0, 9))
def test_groups_stay_whole_and_lone_images_are_drawn_as_stored_runs_drew_them(images, share, seed):
    targets, groups = np.array(images).T
    classes = [np.flatnonzero(targets == label) for label in range(4)]
    mask = held_out(classes, targets, groups, share, seed)
    assert not set(groups[mask]) & set(groups[~mask]) and set(targets[~mask]) == set(targets)

    mask = held_out(classes, targets, np.arange(len(images)), share, seed)
    for label, members in enumerate(classes):
        count = max(0, min(max(1, round(len(members) * share)), len(members) - 1))
        assert set(members[mask[members]]) == set(random_state(seed, "holdout", label).permutation(members)[:count])


def test_a_run_and_its_teacher_keep_their_split(cli, refused, config, photos, tmp_path):
    table = write_table(tmp_path / "set.csv", path=photos, label=LABELS, patient=PATIENTS)
    keys = {"data.train": table, "data.val": None, "squeeze.epochs": 1, "recover.method": "random", "relabel.epochs": 1}
    assert "the column patient keeps 100 images" in cli("run", "--config", config, "--run-dir", "new", *sets(keys))
    assert "will" not in cli("run", "--run-dir", "new", "--dry-run")
    assert "data.group_column" in refused("train", "--run-dir", "new", "--set", "data.group_column=null")

    cli("squeeze", "--config", config, "--run-dir", "old", *sets(keys | {"data.group_column": None}))
    for run, column in [("old", None), ("new", "auto")]:
        second = keys | {"teacher.weights": f"{run}/teacher/model.safetensors"}
        report = redistill.run(config, f"after-{run}", second)
        assert (report.val_images, report.val_overlap) == (10, 0)
        assert f"group_column: {column or 'null'}" in Path(f"after-{run}/recipe.yaml").read_text()

    write_table(table, path=photos, label=LABELS, patient=PATIENTS[1:] + PATIENTS[:1])
    assert "its input changed: the real images" in refused("run", "--run-dir", "new")
