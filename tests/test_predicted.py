"""The codec `predicted`."""

import shutil
from itertools import count, islice, product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, contents, cpu_runtime, replayed, sets

from redistill.batches.checking import TOLERANCE, logit_mismatch
from redistill.batches.planner import RandomPlanner
from redistill.labels.codecs import Choice, unpack_codec
from redistill.labels.codecs.base import Budget, Shape, signal_lost
from redistill.labels.codecs.pca import Pca, Room
from redistill.labels.codecs.predictor import TableFit
from redistill.labels.codecs.trellis import TrellisPca
from redistill.labels.store import LabelStore
from redistill.models.info import Preprocessing
from redistill.recipe.schema import Augmentation, Encoding

IMAGES, SIDE = 120, 32


def labelled(mix="cutmix", columns=64, first_epoch=0, strength=0.0, peak=0):
    """Endless batches of real plans. A view's logits blend its images' own vectors, and some noise."""
    vectors = np.random.default_rng(0).normal(size=(IMAGES, columns))
    planner = RandomPlanner(IMAGES, Augmentation(batch_size=40, mix=mix), SIDE, 0, "relabel")
    for epoch in count(first_epoch):
        for batch in range(planner.batches):
            plan = planner.plan(epoch, batch, lambda indices: np.full((len(indices), 2), SIDE))
            random = np.random.default_rng([epoch, batch])
            logits = vectors[plan.indices] * random.normal(1, strength, (40, 1))
            if mix == "cutmix":
                top, left, bottom, right = plan.mix_box
                logits += (bottom - top) * (right - left) / SIDE**2 * (logits[plan.partners] - logits)
            elif mix == "mixup":
                logits = plan.lam * logits + (1 - plan.lam) * logits[plan.partners]
            logits += random.normal(0, 0.1, logits.shape) + random.normal(0, 3, (40, 1))
            logits[np.arange(40), random.integers(columns, size=40)] += peak
            yield plan, logits.astype(np.float32)


def fitted(codec="predicted", data=None, epochs=300, **settings):
    data = data or {}
    shape = Shape(data.get("columns", 64), IMAGES, SIDE, epochs, epoch_views=IMAGES, epoch_batches=3)
    return Choice(Budget(Encoding(codec=codec, **settings), shape)).fit(labelled(**data))


def lost_on_fresh_views(chosen, data, temperature=20):
    codec = unpack_codec(chosen.pack()).codec
    batches = list(islice(labelled(first_epoch=1000, **data), 12))
    decoded = [codec.decode(plan, chosen.codec.encode(plan, logits)) for plan, logits in batches]
    return signal_lost(np.concatenate([logits for _, logits in batches]), np.concatenate(decoded), temperature)


@pytest.mark.parametrize("mix", ["none", "cutmix", "mixup"])
def test_it_loses_far_less_than_pca_at_twice_the_bytes_and_reports_it_truly(mix):
    data = {"mix": mix}
    chosen = fitted(data=data, bytes_per_view=3)
    lost = lost_on_fresh_views(chosen, data)
    assert lost < 0.03 and lost < lost_on_fresh_views(fitted("pca", data, bytes_per_view=6), data) / 10
    assert chosen.signal_lost == pytest.approx(lost, rel=0.3)


def test_the_table_is_the_ridge_solution():
    batches = [(plan, logits - logits.mean(1, keepdims=True)) for plan, logits in islice(labelled("mixup"), 12)]
    logits = np.concatenate([logits for _, logits in batches])
    fit, shares = TableFit(IMAGES, SIDE, logits.copy()), []
    for plan, values in batches:
        fit.add(plan, values)
        own = np.eye(IMAGES)[plan.indices]
        shares.append(plan.lam * own + (1 - plan.lam) * own[plan.partners])
    design = np.concatenate(shares)
    expected = np.linalg.solve(design.T @ design + 0.5 * np.eye(IMAGES), design.T @ (logits - logits.mean(0)))
    np.testing.assert_allclose(fit.tables()[1 / 16].vectors(np.arange(IMAGES)), expected, atol=0.04)


def test_the_trellis_finds_the_best_of_all_codes():
    values = np.random.default_rng(0).normal(size=(5, 600))
    widths = np.array([3, 2, 2, 1, 1], np.uint8)
    levels = TrellisPca.fit_all_levels(values, widths).astype(np.float32)
    codec = TrellisPca(5, 0, np.zeros(5, np.float32), np.eye(5, dtype=np.float16), widths, levels)
    possible = codec.logits(np.array(list(product(*(range(1 << width) for width in widths.tolist())))))
    least = np.square(values.T[:, None] - possible).sum(2).min(1)
    found = np.square(values.T - codec.logits(codec.quantise(values))).sum(1)
    np.testing.assert_allclose(found, least, atol=1e-4)


def test_the_trellis_leaves_less_error_than_rounding_each_component():
    fitting, fresh = np.random.default_rng(0).normal(size=(2, 2000, 61)).astype(np.float32)
    plain, trellis = (kind.fitted_to(fitting.copy(), 0, Room(120, np.inf, 1), False) for kind in (Pca, TrellisPca))
    assert plain.bits == trellis.bits and trellis.lost(fresh, 20) < 0.85 * plain.lost(fresh, 20)


def test_gains_follow_how_strongly_a_view_shows_its_image():
    data = {"mix": "none", "strength": 0.5}  # Without gains, a fifth of the signal would be lost.
    assert lost_on_fresh_views(fitted(data=data, bytes_per_view=1), data) < 0.05


def test_it_keeps_the_largest_logit_when_the_temperature_is_low():
    data = {"peak": 12}
    assert lost_on_fresh_views(fitted(data=data, bytes_per_view=4, temperature=1), data, temperature=1) < 0.001


def test_with_many_classes_an_image_takes_a_bounded_number_of_bytes(monkeypatch):
    monkeypatch.setattr("redistill.labels.codecs.base.Sample.usual_views", 600)
    data = {"columns": 1500}
    chosen = fitted(data=data, bytes_per_view=3, exact_logits=0)
    assert chosen.codec.predictor.table.deflated.nbytes <= 256 * IMAGES and lost_on_fresh_views(chosen, data) < 0.05


@pytest.mark.parametrize("budget", [0.2, 1, 5])
def test_bytes_per_view_counts_the_table_over_300_epochs(budget):
    codec = fitted(bytes_per_view=budget).codec
    used = codec.bits / 8 + codec.predictor.table.deflated.nbytes / (300 * IMAGES)
    assert budget - 1 / 8 < used <= budget


@pytest.mark.parametrize("epochs", [1, 3, 40])
def test_max_mb_counts_the_whole_codec(epochs):
    chosen = fitted(max_mb=0.012, epochs=epochs)
    assert len(chosen.pack()) + chosen.codec.bits * epochs * IMAGES / 8 <= 12_000


def test_a_codec_that_remembers_the_images_does_not_excuse_another_teacher(monkeypatch):
    codec = fitted(bytes_per_view=1).codec
    batches = list(islice(labelled(), 4))
    stored = [(plan, codec.round_trip(plan, logits)) for plan, logits in batches]
    monkeypatch.setattr("redistill.batches.checking.crop", lambda *_: torch.zeros(1))
    monkeypatch.setattr("redistill.batches.checking.mix_and_normalise", lambda *_: None)
    monkeypatch.setattr("redistill.batches.checking.ImageCache", lambda *_: None)

    def mismatch(order):
        answers = (torch.from_numpy(logits[:, order]) for _, logits in batches)

        def teacher(images, group):
            return next(answers)

        teacher.train_mode, teacher.runtime = False, cpu_runtime()
        teacher.preprocessing = Preprocessing(image_size=SIDE, mean=(0,), std=(1,))
        return logit_mismatch(stored, None, teacher, codec)

    assert mismatch(np.arange(64)) < TOLERANCE < mismatch(np.roll(np.arange(64), 1))


def test_the_stored_sample_replays_the_same_values():
    samples = ROOT / "tests/samples"
    store = samples / "v1-predicted/labels"
    codec = LabelStore(store).codec
    assert codec.predictor.gains is not None and codec.residual.exact and codec.predictor.table.lengths.min() > 1e-3
    found = replayed(samples / "v1/run/images", store)
    torch.testing.assert_close(found, load_file(samples / "v1-predicted/expected.safetensors"))


def test_an_extended_store_equals_a_fresh_one(cli, config, finished, tmp_path):
    reused = {"squeeze.dir": finished / "teacher", "recover.dir": finished / "images"}
    settings = sets({**reused, "relabel.codec": "predicted", "relabel.shard_views": 100})
    for run, epochs in (("grown", 2), ("grown", 20), ("fresh", 20)):
        cli("relabel", "--config", config, "--run-dir", run, *settings, f"relabel.epochs={epochs}")
    assert contents(tmp_path / "grown/labels") == contents(tmp_path / "fresh/labels")


@pytest.mark.parametrize("changes", [{}, {"relabel.epochs": 1, "relabel.batch_size": 9}, {"relabel.repetitions": 2}])
def test_compress_takes_a_store_of_any_length_and_its_batches_read_in_any_order(cli, run_dir, changes):
    cli("relabel", "--run-dir", run_dir, *sets({"relabel.dir": "source", **changes}))
    shutil.rmtree(run_dir / "teacher")
    cli("compress", "source", "--out", "small", "--set", "relabel.codec=predicted")
    source, small = LabelStore(run_dir.parent / "source"), LabelStore(run_dir.parent / "small")
    keys = [divmod(n, source.layout.batches) for n in range(source.layout.epochs * source.layout.batches)][::-1]
    true, decoded = (np.concatenate([store.read(*key)[1] for key in keys]) for store in (source, small))
    assert small.codec.name == "predicted" and signal_lost(true, decoded, 20) < 0.05
