import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_images, seeded
from torchvision.transforms import RandomResizedCrop

from redistill.batches.cache import ImageCache
from redistill.batches.planner import RandomPlanner, resized_crops, share_of
from redistill.batches.render import crop, crop_batch, crop_one, mix_and_normalise
from redistill.labels.plan import Plan
from redistill.recipe.schema import Augmentation
from redistill.sources.folder import FolderSource


def plan_for(shape, side, rows=12, **settings):
    planner = RandomPlanner(rows, Augmentation(batch_size=rows, **settings), side, 0, "test")
    return planner.plan(0, 0, lambda indices: np.tile(shape, (len(indices), 1)))


def with_torchvision(images, plan, side):
    views = []
    for row, index in enumerate(plan.indices):
        pixels = images[index]
        for axis in () if plan.tiles is None else (0, 1):
            tiles = np.split(pixels, plan.tiles.shape[2], axis)
            pixels = np.concatenate([tiles[number] for number in plan.tiles[row, axis]], axis)
        view = TF.resized_crop(Image.fromarray(pixels.squeeze()), *plan.boxes[row].tolist(), [side, side])
        views.append(np.atleast_3d(TF.hflip(view) if plan.flips[row] else view))
    return torch.from_numpy(np.stack(views))


@pytest.mark.parametrize("settings", [{}, {"crop": "pad"}, {"crop": "none"}, {"shuffle_tiles": 2}])
@pytest.mark.parametrize(
    ("shape", "side"),
    [((32, 32, 3), 32), ((28, 28, 1), 28), ((64, 40, 3), 16), ((224, 224, 3), 224), ((300, 500, 3), 64)],
)
def test_both_renderers_match_torchvision(shape, side, settings):
    images = np.random.default_rng(0).integers(0, 256, (12, *shape), dtype=np.uint8)  # Noise is the hardest case.
    plan = plan_for(shape[:2], side, **settings)
    tiles = [None] * len(plan) if plan.tiles is None else plan.tiles
    singly = [
        crop_one(images[i], *row)
        for i, *row in zip(plan.indices, plan.boxes, [side] * 12, plan.flips, tiles, strict=True)
    ]
    for ours in (torch.stack(singly), crop_batch(torch.from_numpy(images), plan, side)):
        error = (ours.float() - with_torchvision(images, plan, side)).abs()
        assert error.max() <= 3 and error.mean() <= 0.5


@pytest.mark.parametrize("size", [(16, 16), lambda n: (16, 16) if n % 2 == 0 else (90 + n, 33), lambda n: (1 + n, 1)])
def test_pixels_are_the_same_at_any_cache_capacity(tmp_path, size):
    source = FolderSource(make_images(tmp_path / "images", 4, size=size))
    planner = RandomPlanner(12, Augmentation(batch_size=24, repetitions=2), 16, 0, "test")
    rendered = []
    for capacity in (10**9, 5000, 10, 0):
        for cache in (ImageCache(source, 3, capacity), *[ImageCache(source, 3, capacity, lazy=True)] * 2):
            assert cache.bytes <= capacity
            rendered.append(crop(cache, planner.plan(0, 0, cache.shapes), 16))
    assert all(torch.equal(pixels, rendered[0]) for pixels in rendered)


@pytest.mark.parametrize("mix", ["cutmix", "mixup", "none"])
def test_mixing_follows_the_formula_and_any_share_of_rows_agrees(mix):
    images = torch.randint(0, 256, (12, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    plan, mean, std = plan_for((16, 16), 16, mix=mix), torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.25])
    expected = TF.normalize(crop_batch(images, plan, 16).permute(0, 3, 1, 2) / 255, mean, std)
    if mix == "mixup":
        expected = plan.lam * expected + (1 - plan.lam) * expected[plan.partners]
    if mix == "cutmix":
        top, left, bottom, right = plan.mix_box
        expected[:, :, top:bottom, left:right] = expected[plan.partners][:, :, top:bottom, left:right]
    for ranks in (1, 5):
        parts = []
        for rows in (share_of(12, (rank, ranks)) for rank in range(ranks)):
            part = plan.for_rows(rows)
            parts.append(mix_and_normalise(crop_batch(images, part, 16), part, len(rows), mean, std))
        torch.testing.assert_close(torch.cat(parts), expected)
        assert parts[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("shape", "scale"), [((100, 140), (0.08, 1.0)), ((20, 200), (0.5, 1.0))])
def test_crops_have_torchvisions_distribution(shape, scale):
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(1, *shape), scale, (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    ours = resized_crops(np.random.RandomState(0), np.tile(shape, (3000, 1)), scale)
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=2)
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()


@seeded
@given(
    st.integers(1, 40),
    st.tuples(st.integers(1, 15000), st.integers(1, 15000)),
    st.sampled_from(["resized", "pad"]),
    st.sampled_from(["cutmix", "mixup", "none"]),
    st.integers(1, 3),
)
def test_a_packed_plan_comes_back_whole(rows, shape, crop_kind, mix, tiles):
    plan = plan_for(shape, 32, rows, crop=crop_kind, mix=mix, shuffle_tiles=tiles)
    again, rest = Plan.unpack(plan.pack() + b"logits")
    assert rest == b"logits"
    np.testing.assert_equal(vars(again), vars(plan))
