"""What `--dry-run` says of time and memory."""

import re
from types import SimpleNamespace

import pytest
import torch
from support import cpu_runtime, sets

from redistill.planning import timing
from redistill.planning.timing import TensorMeter
from redistill.runtime.ranks import Ranks


def test_the_meter_counts_live_tensors_once():
    def work():
        first = torch.zeros(1000)
        first.view(10, 100).add_(1)
        for _ in range(3):
            torch.zeros(500)

    with TensorMeter() as meter:
        assert meter.peak_of(work) == 6000
        assert meter.peak_of(lambda: torch.zeros(10)) == 40


@pytest.mark.parametrize(("ranks", "shared", "rows"), [(1, True, 1000), (4, True, 250), (4, False, 1000)])
def test_a_few_rows_predict_the_whole_job(monkeypatch, ranks, shared, rows):
    """The stand-in takes 0.01 s and 40 kB a row, beside 1 MB of weights."""
    now, largest = [0.0], []

    def begin(runtime, count):
        weights = torch.zeros(250_000)

        def step():
            now[0] += 0.01 * count
            largest.append(count)
            return torch.zeros(count, 10_000).add_(weights[0])

        return step

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    runtime = timing.replace(cpu_runtime(), ranks=Ranks(0, ranks))
    seconds, memory = timing.estimate(timing.Trial(begin, 1000, 10**6, 3e9, shared), runtime)
    assert seconds == pytest.approx(10_000 / ranks) and max(largest) == 10
    assert memory == pytest.approx(1e6 + rows * 40_000, rel=0.02)


def test_a_dry_run_says_how_long_and_writes_nothing(cli, config, tmp_path, monkeypatch):
    def seconds(*changes):
        printed = cli("run", "--config", config, "--run-dir", "run", "--dry-run", "--set", *changes)
        found = re.findall(r"time about ([\d,]+) (\w+); memory about [\d.]+ [MG]B", printed)
        assert re.search(r"total +about \d", printed)
        lengths = {"s": 1, "minutes": 60, "hours": 3600, "days": 86400}
        return [int(count.replace(",", "")) * lengths[unit] for count, unit in found]

    def half_a_second(step, wait):
        step()
        return 0.5

    monkeypatch.setattr(timing, "_seconds", half_a_second)
    changes = {"squeeze.epochs": 10, "squeeze.batch_size": 7, "recover.iterations": 30, "relabel.batch_size": 3}
    assert seconds(*sets(changes)[1:]) == [10 * 6 / 2, 3 * 30 / 2, 4 * 3 / 2, 4 * 3 / 2]  # Each stage's steps, halved.
    assert not (tmp_path / "run").exists()
