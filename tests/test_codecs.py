import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import contents, flip_byte, seeded, sets, torchrun, wait

import redistill
from redistill import RedistillError
from redistill.labels.bits import pack_bits, unpack_bits
from redistill.labels.codecs.base import signal_lost
from redistill.labels.codecs.choosing import CODECS, Choice, unpack_codec
from redistill.labels.codecs.plain import TopK
from redistill.labels.store import LabelStore
from redistill.recipe.schema import Encoding


def logits(rows, seed=0, columns=200, peak=0):
    """Thirty directions of falling strength, with a little noise, and optionally one class far above the rest."""
    directions = np.random.default_rng(99).normal(size=(30, columns)) / np.arange(1, 31)[:, None]
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, 30)) @ directions + random.normal(0, 0.02, (rows, columns))
    values[np.arange(rows), random.integers(columns, size=rows)] += peak
    return values.astype(np.float32)


def fitted(draw=logits, **settings):
    return Choice(Encoding(**settings), 200, views=10**6, growing_bytes=0, fixed_bytes=0).fit(
        (None, row[None]) for row in draw(2000)
    )


def softmax(values, temperature):
    return (torch.from_numpy(values).double() / temperature).softmax(1)


@seeded
@given(st.lists(st.integers(0, 56), min_size=1, max_size=8), st.integers(1, 9))
def test_bits_come_back(widths, rows):
    widths = np.array(widths)
    table = np.random.default_rng(0).integers(0, 1 << widths, (rows, len(widths)))
    np.testing.assert_array_equal(unpack_bits(pack_bits(table, widths) + b"\xff", rows, widths), table)


def test_signal_lost_follows_its_formula():
    true, other = logits(50), logits(50) * 0.5
    p, q = softmax(true, 4), softmax(other, 4)
    assert signal_lost(true, other, 4) == pytest.approx((p * (p / q).log()).sum() / (p * (p / p.mean(0)).log()).sum())


@pytest.mark.parametrize(
    ("name", "most_lost"), [("fp32", 0), ("fp16", 1e-6), ("int8", 1e-3), ("topk", 0.9), ("pca", 0.05)]
)
def test_each_codec_takes_the_bits_it_says_and_decodes_from_its_file(name, most_lost):
    chosen, views = fitted(codec=name), logits(101, seed=1)
    data = chosen.codec.encode(views)
    decoded = unpack_codec(chosen.pack()).codec.decode(data, 101)
    assert len(data) == -(-101 * chosen.codec.bits // 8) and decoded.dtype == np.float32
    assert signal_lost(views, decoded, 20) <= most_lost


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("spread", [True, False])
def test_topk_gives_fkds_labels(k, spread):
    views = logits(20)
    kept, columns = softmax(views, 2).topk(k)
    rest = (1 - kept.sum(1, keepdim=True)) / (200 - k) * spread
    expected = rest.repeat(1, 200).scatter(1, columns, kept if spread else kept / kept.sum(1, keepdim=True))
    torch.testing.assert_close(softmax(TopK(200, k, spread, 2).round_trip(views), 2), expected, rtol=0.01, atol=1e-9)


def test_at_equal_bytes_pca_loses_far_less_than_topk_and_reports_it_truly():
    pca, topk = (fitted(codec=name, bytes_per_view=20) for name in ("pca", "topk"))
    assert pca.codec.bits == 160 >= topk.codec.bits > 160 - 16
    assert pca.signal_lost < topk.signal_lost / 20
    fresh = logits(2000, seed=1)
    assert signal_lost(fresh, pca.codec.round_trip(fresh), 20) == pytest.approx(pca.signal_lost, rel=0.3)


def test_pca_keeps_the_top_logits_exact_when_the_temperature_is_low():
    peaked = partial(logits, peak=10)
    codec, views = fitted(peaked, bytes_per_view=20, temperature=1).codec, peaked(100, seed=1)
    assert codec.exact >= 1 and fitted(bytes_per_view=8, temperature=20).codec.exact == 0
    np.testing.assert_array_equal(codec.round_trip(views).argmax(1), views.argmax(1))


LARGER = {"relabel.epochs": 30, "relabel.batch_size": 6, "relabel.shard_views": 100, "train.epochs": 1}


@pytest.fixture
def relabel(config, finished):
    reused = {"squeeze.dir": finished / "teacher", "recover.dir": finished / "images"}
    return ["relabel", "--config", config, "--run-dir", "run", *sets({**reused, **LARGER})]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("budget", ["bytes_per_view", "max_mb"])
def test_the_least_budget_is_named_and_kept(cli, refused, relabel, tmp_path, codec, budget):
    message = refused(*relabel, f"relabel.codec={codec}", f"relabel.{budget}=0.0001")
    least = float(message.split("can meet here is ")[1].split(". ")[0])
    cli(*relabel, f"relabel.codec={codec}", f"relabel.{budget}={least}")
    files = contents(tmp_path / "run/labels")
    lines = sum(len(line) + 1 for line in files["manifest.json"].splitlines() if b'"batches-' in line)
    growing = lines + sum(len(data) for name, data in files.items() if name.startswith("batches"))
    used = growing / 270 if budget == "bytes_per_view" else sum(map(len, files.values())) / 1e6
    assert 0.6 * least < used <= least


@pytest.mark.parametrize("codec", ["int8", "topk", "pca"])
def test_a_lossy_store_verifies_repairs_extends_and_trains(cli, relabel, tmp_path, codec):
    assert "of the signal lost" in cli(*relabel, f"relabel.codec={codec}", "relabel.topk=2")
    before = contents(tmp_path / "run/labels")
    for victim in (min(before), "codec.safetensors"):
        flip_byte(tmp_path / "run/labels" / victim)
        with pytest.raises(RedistillError, match=victim):
            list(LabelStore(tmp_path / "run/labels"))
        cli("relabel", "--run-dir", "run")
        assert contents(tmp_path / "run/labels") == before
    cli("relabel", "--run-dir", "run", "--set", "relabel.epochs=31")
    assert contents(tmp_path / "run/labels")[min(before)] == before[min(before)]
    assert "agree" in cli("verify", "run", "--teacher") and "student accuracy" in cli("run", "--run-dir", "run")


def test_pca_does_not_depend_on_the_number_of_ranks(cli, relabel, tmp_path):
    wait(torchrun(2, "-m", "redistill", *relabel, "relabel.codec=pca"))
    shutil.move("run", "two")
    cli(*relabel, "relabel.codec=pca")
    assert contents(tmp_path / "run/labels") == contents(tmp_path / "two/labels")


def test_compress_keeps_the_batches_and_needs_no_teacher(cli, refused, run_dir):
    shutil.rmtree(run_dir / "teacher")
    source, before = run_dir / "labels", contents(run_dir / "labels")
    cli("compress", source, "--out", "small", "--set", "relabel.codec=int8")
    for old, new in zip(*(redistill.replay(run_dir / "images", labels) for labels in (source, "small")), strict=True):
        assert torch.equal(old.images, new.images)
        torch.testing.assert_close(old.logits, new.logits, atol=0.05, rtol=0)
    assert "relabel.codec was" in refused("compress", source, "--out", "small", "--set", "relabel.codec=pca")
    cli("compress", source, "--out", "small", "--set", "relabel.codec=pca", "--overwrite")
    assert json.loads(cli("inspect", "small", "--json"))["labels"]["codec"] == "pca"
    assert "student accuracy" in cli("run", "--run-dir", run_dir, "--set", "relabel.dir=small", "train.dir=second")
    assert "only how logits are stored" in refused("compress", source, "--out", "other", "--set", "relabel.mix=none")
    assert "outside" in refused("compress", source, "--out", source, "--set", "relabel.codec=pca", "--overwrite")
    assert contents(source) == before
