"""`recover.mosaic` and `recover.image_size`: tiles are made as images, saved together, and cropped alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import CLASSES, contents, group_of, sets, views_at, with_random_statistics

import redistill
from redistill.batches.planner import CentrePlanner
from redistill.labels.store import LabelStore
from redistill.methods.mosaics import Mosaic
from redistill.methods.parts import starting_images
from redistill.models.registry import build_model
from redistill.recipe.schema import Recover

MOSAICS = {"recover.ipc": 2, "recover.mosaic": 2, "recover.image_size": 24, "recover.batch_size": 6}


@pytest.fixture
def run(config, finished):
    return lambda name, changes: redistill.run(config, name, {"squeeze.dir": finished / "teacher"} | changes)


def pictures(folder):
    return [np.asarray(Image.open(file)) for file in sorted(folder.glob("*.png"))]


@pytest.mark.parametrize("method", ["random", "sre2l", "rded", "lpld", "fadrm", "best", "centroid"])
def test_the_tiles_are_the_images_that_the_method_would_make_apart(run, tmp_path, method):
    run("together", {"recover.method": method} | MOSAICS)
    run("apart", {"recover.method": method, "recover.ipc": 8, "recover.image_size": 12, "recover.batch_size": 24})
    for name in CLASSES:
        mosaics, tiles = (pictures(tmp_path / folder / "images" / name) for folder in ("together", "apart"))
        cut = [mosaic[top : top + 12, left : left + 12] for mosaic in mosaics for top in (0, 12) for left in (0, 12)]
        assert [mosaic.shape for mosaic in mosaics] == [(24, 24, 3)] * 2
        np.testing.assert_array_equal(cut, tiles)


def test_the_method_mosaic_tiles_large_images_and_moves_them_from_the_random_ones(run, tmp_path):
    large = {"recover.ipc": 1, "recover.image_size": 112}
    run("ours", large | {"recover.method": "mosaic"})
    run("tiled", large | {"recover.method": "random", "recover.mosaic": 2})
    run("whole", large | {"recover.method": "random"})
    ours, tiled, whole = (pictures(tmp_path / name / "images/bee")[0] / 1.0 for name in ("ours", "tiled", "whole"))
    assert 0 < np.abs(ours - tiled).mean() < np.abs(ours - whole).mean()


def test_relabel_crops_inside_tiles_without_being_told(run, config, finished, cli, tmp_path):
    def tiles_shown(run_dir):
        boxes = np.concatenate([plan.boxes for plan, _ in LabelStore(tmp_path / run_dir / "labels")])
        first, last = boxes[:, :2] // 12, (boxes[:, :2] + boxes[:, 2:] - 1) // 12
        return {tuple(one) if (one == other).all() else "several" for one, other in zip(first, last, strict=True)}

    run("made", {"recover.method": "random", "relabel.epochs": 8} | MOSAICS)
    assert tiles_shown("made") == {(0, 0), (0, 1), (1, 0), (1, 1)}

    borrowing = {"squeeze.dir": finished / "teacher", "recover.dir": "made/images", "relabel.epochs": 8}
    cli("relabel", "--config", config, "--run-dir", "borrowed", *sets(borrowing))
    assert contents(tmp_path / "borrowed/labels") == contents(tmp_path / "made/labels")
    printed = cli("relabel", "--config", config, "--run-dir", "whole", *sets(borrowing), "relabel.within_tiles_share=0")
    assert "several" in tiles_shown("whole") and "no effect" not in printed


@pytest.mark.parametrize("views", ["own", "shared"])
def test_the_teacher_sees_each_tile_enlarged_to_its_own_side(views):
    whole = {"crop_scale": None, "own_crop_scale": (1, 1), "flip": False, "jitter": (0, 0)}
    model = with_random_statistics(build_model("convnet", 3, 3, 16))
    group = group_of([model], Recover(mosaic=2, views=views, **whole), slots=range(1))
    tiles = starting_images(group)
    assert tiles.shape == (12, 3, 8, 8)
    same = (views_at(0, tiles, group) - F.interpolate(tiles, 16, mode="bilinear")).flatten(1).abs().amax(1) < 1e-4
    assert same.all()


@pytest.mark.parametrize(
    ("side", "teacher_size", "across"),
    [(224, 224, 2), (224, 64, 4), (112, 112, 2), (64, 64, 1), (32, 32, 1), (299, 299, 1)],
)
def test_auto_keeps_tiles_large_enough(side, teacher_size, across):
    assert Mosaic.of(Recover(mosaic="auto", image_size=side), teacher_size) == (side, across)


def test_a_side_that_does_not_divide_is_refused_with_one_that_does(config, refused):
    assert "recover.image_size=18" in refused(
        "run", "--config", config, "--run-dir", "run", "--set", "recover.mosaic=3"
    )


def test_a_budget_holds_for_images_larger_than_the_teachers(run, tmp_path):
    large = {"recover.method": "random", "recover.ipc": 1, "recover.mosaic": 2, "recover.image_size": 600}
    run(
        "run",
        large | {"relabel.codec": "pca", "relabel.epochs": 200, "relabel.shard_views": 600, "relabel.max_mb": 0.021},
    )
    assert sum(map(len, contents(tmp_path / "run/labels").values())) <= 21_000


def test_recover_checks_its_mosaics_one_tile_at_a_time():
    plan = CentrePlanner(5, 5, 1.0, tiles=2).plan(0, 0, lambda indices: np.full((len(indices), 2), 24))
    corners = [[0, 0], [0, 12], [12, 0], [12, 12], [0, 0]]
    torch.testing.assert_close(plan.boxes, np.array([[*corner, 12, 12] for corner in corners]))
