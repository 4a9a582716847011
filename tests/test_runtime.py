"""What a cluster or a GPU does to a run, on stand-ins: signals, limits, locks, memory and the compiler."""

import copy
import errno
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import timm
import torch
from support import contents, cpu_runtime, start, wait, with_random_statistics
from torch import nn

from redistill import RedistillError
from redistill.batches.stream import _VIEWS_A_SECOND, stream
from redistill.cli.main import main
from redistill.models.info import Preprocessing
from redistill.planning.planner import Planner
from redistill.recipe.loading import load_recipe
from redistill.recipe.schema import Train
from redistill.runtime import compiling, console, hardware, quick_imports
from redistill.runtime.compiling import Compiled
from redistill.runtime.failures import explained
from redistill.runtime.metrics import Monitor
from redistill.runtime.ranks import Ranks
from redistill.runtime.signals import Watch, shield_worker
from redistill.store.files import locked, write_whole
from redistill.training.learner import Learner, with_synced_batchnorm
from redistill.training.optimiser import make_optimizer

SMALL = Preprocessing(image_size=8, mean=(0.5,), std=(0.25,))
GPU = torch.device("cuda", 0)


def test_synced_batchnorm_keeps_timms_activations():
    model = with_random_statistics(timm.create_model("test_efficientnet", num_classes=4))
    synced = with_synced_batchnorm(copy.deepcopy(model)).eval()
    norms = [module for module in synced.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    assert norms and all(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(synced(images), model(images))


def test_a_weight_average_does_not_copy_the_process_group_of_synced_batchnorm(monkeypatch):
    group = threading.Lock()  # Like a process group, it cannot be copied.
    monkeypatch.setattr("redistill.training.learner._syncs_batchnorm", lambda *_: True)
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    learner = Learner(model, 1, Train(ema=0.9), 4, replace(cpu_runtime(), ranks=Ranks(tensors=group)))
    assert learner.model[1].process_group is group


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_a_first_step_that_overflows_leaves_no_trace(name):
    def weights_after(scales):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        optimizer = make_optimizer(model, Train(optimizer=name, lr=0.1), cpu_runtime())
        scaler = torch.amp.GradScaler("cpu")
        for scale in scales:
            scaler.scale(model(torch.ones(3, 4)).sum() * scale).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict()

    torch.use_deterministic_algorithms(True)  # Uninitialised memory is now NaN.
    try:
        torch.testing.assert_close(weights_after([float("inf"), 1, 1]), weights_after([1, 1]))
    finally:
        torch.use_deterministic_algorithms(False)


def shielded_and_waiting(pipe):
    shield_worker(0)
    while True:
        pipe.send("alive")
        pipe.recv()


def test_a_worker_outlives_a_sigterm_to_every_process_but_not_its_loaders():
    context = multiprocessing.get_context("fork")
    mine, its = context.Pipe()
    worker = context.Process(target=shielded_and_waiting, args=(its,), daemon=True)
    worker.start()
    mine.recv()
    stranger = context.Process(target=os.kill, args=(worker.pid, signal.SIGTERM))
    stranger.start()
    stranger.join()
    worker.join(0.3)
    assert worker.is_alive()
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0


def test_a_sigterm_to_every_process_saves_the_run(config, tmp_path, monkeypatch):
    advance = Monitor.advance

    def systemd(monitor, images):
        advance(monitor, images)
        if monitor.step == 2:
            everyone = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            assert len(everyone) > 1
            subprocess.run(["sh", "-c", 'kill "$@"; sleep 0.3', "sh", *map(str, everyone)], check=True)

    monkeypatch.setattr(Monitor, "advance", systemd)
    assert main(["squeeze", "--config", str(config), "--run-dir", "run", "--set", "runtime.workers=1"]) == 143
    assert list((tmp_path / "run/teacher").glob(".checkpoint*"))


def test_ranks_agree_now_and_then_and_stop_at_the_same_step(monkeypatch):
    """Two threads are the ranks. One takes 10 ms a step by its clock, and the other 5."""
    clock, barrier, offers, agreements, stops = threading.local(), threading.Barrier(2, timeout=30), {}, [], {}
    monkeypatch.setattr("redistill.runtime.signals.time", SimpleNamespace(monotonic=lambda: clock.now))

    def rank(number):
        def largest(*numbers):
            offers[number] = numbers
            barrier.wait()
            agreed = [max(pair) for pair in zip(*offers.values(), strict=True)]
            agreements.append(barrier.wait())
            return agreed

        clock.now = 0
        watch = Watch(300)
        for step in range(5000):
            clock.now += 0.01 / (number + 1)
            if (number, step) == (1, 3000):
                watch.signal = signal.SIGUSR1
            if (answer := watch.poll(SimpleNamespace(size=2, largest=largest))) != (False, 0):
                stops[number] = step, answer
                return

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert stops[0] == stops[1] and stops[0][1] == (True, signal.SIGUSR1)
    assert 3000 <= stops[0][0] <= 3050 and len(agreements) / 2 < 120


V2, V1 = "0::/job_7/step_0", "5:pids:/job_8\n4:memory:/job_7/step_0\n3:cpu,cpuacct:/job_7/step_0"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        (V2, {"job_7/memory.max": 4000, "job_7/step_0/memory.max": "max", "job_8/memory.max": 10}, 64, 4000),
        (V2, {"job_7/cpu.max": "250000 100000", "job_7/step_0/cpu.max": "max 100000"}, 3, 10**9),
        (V2, {"cpu.max": "50000 100000"}, 1, 10**9),  # A container's own group is the root of what it sees.
        (V1, {"memory/job_7/memory.limit_in_bytes": 4000, "memory/job_8/memory.limit_in_bytes": 10}, 64, 4000),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4, 10**9),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, 10**9),
    ],
)
def test_the_limits_of_a_container_or_slurm_job_are_found(tmp_path, monkeypatch, groups, files, cores, memory):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**9))
    assert (hardware.cores(), hardware.memory_bytes()) == (cores, memory)


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_a_cuda_librarys_failure_to_allocate_names_the_setting(message, is_memory):
    expected = pytest.raises(RedistillError, match=r"recover\.batch_size") if is_memory else pytest.raises(RuntimeError)
    with expected, explained("recover"):
        raise RuntimeError(message)


@pytest.fixture
def no_flock(request, monkeypatch):
    number = getattr(request, "param", errno.ENOSYS)

    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("redistill.store.files._LEASE_SECONDS", 1.0)


def die_holding(folder):
    with locked(folder):
        os.kill(os.getpid(), signal.SIGKILL)


def test_without_flock_a_killed_runs_lease_is_taken_once_its_term_is_over(no_flock, tmp_path):
    killed = multiprocessing.get_context("fork").Process(target=die_holding, args=(tmp_path,))
    killed.start()
    killed.join()
    (lease,) = tmp_path.iterdir()
    lease.write_text(lease.read_text().replace(socket.gethostname(), "elsewhere"))
    began = time.monotonic()
    with locked(tmp_path):
        assert time.monotonic() - began >= 1  # A run on another machine cannot be seen to be dead any sooner.
    assert list(tmp_path.iterdir()) == []


def test_without_flock_a_live_lease_is_not_taken_by_a_machine_whose_clock_is_ahead(no_flock, tmp_path, monkeypatch):
    with locked(tmp_path):
        monkeypatch.setattr(time, "time", lambda clock=time.time: clock() + 3600)
        with pytest.raises(RedistillError, match="another run"), locked(tmp_path, wait_seconds=0):
            pass


@pytest.mark.parametrize("no_flock", [errno.ENOSYS, errno.ENOLCK], indirect=True)
def test_without_flock_a_run_that_has_lost_its_lease_writes_nothing_more(no_flock, tmp_path):
    with locked(tmp_path):
        (lease,) = tmp_path.iterdir()
        write_whole(tmp_path / "checkpoint", b"before")
        lease.unlink()  # As a second run does, while this one is suspended.
        with locked(tmp_path), pytest.raises(RedistillError, match="lost its lock"):
            write_whole(tmp_path / "checkpoint", b"after")
    assert contents(tmp_path) == {"checkpoint": b"before"}


def test_a_backward_pass_that_cannot_compile_falls_back_too(monkeypatch, capsys):
    from torch._dynamo.backends.common import aot_autograd

    def refuse(graph, inputs):
        raise RuntimeError("no backward today")

    backend, compile_ = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=refuse), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    x = torch.randn(4, requires_grad=True)
    Compiled(lambda x: x.sin().sum(), [4], True)(x).backward()
    torch.testing.assert_close(x.grad, x.cos())
    assert capsys.readouterr().out.count("uncompiled") == 1


def test_only_a_stage_whose_planned_work_is_long_on_each_rank_is_compiled(config, monkeypatch):
    monkeypatch.setattr("redistill.runtime.hardware.describe", lambda device: "H100")
    monkeypatch.setattr("redistill.runtime.compiling.compiler_works", lambda device: True)

    def compiled(changes, ranks):
        runtime = replace(cpu_runtime(), device=GPU, ranks=Ranks(0, ranks))
        works = {
            task.stage.name: job.work for task, job in Planner(False).plan(load_recipe(config, "run", changes)).jobs
        }
        return [name for name, work in works.items() if runtime.for_job(name, work.flops, work.steps, {}).compile]

    assert compiled({}, ranks=1) == []
    long = {"recover.iterations": 100_000, "squeeze.epochs": 100_000}
    assert compiled(long, ranks=1) == ["squeeze", "recover"]
    assert compiled(long, ranks=64) == ["squeeze"]  # Ranks divide recover's steps, but each takes all of squeeze's.


@pytest.mark.parametrize(("model", "is_eager"), [("convnet", True), ("conv3_in", False)])
def test_a_cpu_trains_a_network_with_batchnorm_uncompiled(config, model, is_eager):
    changes = {"recover.method": "best", "teacher.model": model, "train.model": model}
    works = {task.stage.name: job.work for task, job in Planner(False).plan(load_recipe(config, "run", changes)).jobs}
    for name in ("squeeze", "experts", "train"):
        assert works[name].flops > 0 and works[name].eager_cpu_flops == works[name].flops * is_eager
    assert not works["relabel"].eager_cpu_flops


def workers_on_a_gpu(monkeypatch, seconds, cached):
    """How many workers `stream` starts, on 12 cores, for batches of 1,000 views that each take `seconds` to fetch."""
    now, started = [0.0], []

    def fetch(key):
        now[0] += seconds
        return {"rows": 1000, "key": key}

    def loader(views, keys, num_workers, **options):
        started.append(num_workers)
        return map(fetch, keys)

    fetch.cache = SimpleNamespace(complete=cached)
    monkeypatch.setattr("redistill.batches.stream.time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr("redistill.batches.stream.keyed_loader", loader)
    monkeypatch.setattr("redistill.runtime.hardware.cores", lambda: 12)
    views = SimpleNamespace(fetch=fetch, finish=lambda parcel: parcel["key"])
    assert list(stream(views, range(7), replace(cpu_runtime(), device=GPU))) == list(range(7))
    (workers,) = started
    return workers


def test_a_gpu_gets_enough_workers_to_feed_it_and_few_more(monkeypatch):
    for seconds in (0.02, 0.1, 0.25):
        workers, each = workers_on_a_gpu(monkeypatch, seconds, cached=True), 1000 / seconds
        assert (workers - 2) * each < _VIEWS_A_SECOND < workers * each
    assert workers_on_a_gpu(monkeypatch, 0.0003, cached=True) == 0  # Handing a batch over would take longer.
    assert workers_on_a_gpu(monkeypatch, 10, cached=True) == workers_on_a_gpu(monkeypatch, 0.0003, cached=False) == 11


@pytest.mark.parametrize(("bf16", "precision"), [(True, "bf16"), (False, "fp16")])
def test_a_rank_takes_its_own_gpu_and_the_precision_that_it_has(monkeypatch, bf16, precision):
    chosen = []
    answers = {"is_available": True, "device_count": 2, "is_bf16_supported": bf16, "get_device_name": "V100"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer, **options: answer)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr("redistill.runtime.compiling.choose_cache_folder", lambda: None)
    monkeypatch.setenv("LOCAL_RANK", "1")
    runtime = cpu_runtime(device="auto", precision="auto")
    assert (runtime.device, runtime.precision, chosen) == (torch.device("cuda", 1), precision, [1])
    if not bf16:
        with pytest.raises(RedistillError, match="V100 has no bf16"):
            cpu_runtime(device="auto", precision="bf16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(RedistillError, match="3 ranks were started on a machine with 2 GPUs"):
        cpu_runtime(device="cuda")


def test_ranks_keep_compiled_code_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "_USER_CHOSE_CACHE", False)
    folders = set()
    for rank in "01":
        monkeypatch.setattr(os, "environ", {"RANK": rank, "XDG_CACHE_HOME": str(tmp_path)})
        compiling.choose_cache_folder()
        folders |= {os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"]}
    assert len(folders) == 4 and all(folder.startswith(str(tmp_path)) for folder in folders)


def test_the_collector_rests_during_imports_and_runs_again_after_one_that_fails():
    frozen = gc.get_freeze_count()
    with pytest.raises(ImportError), quick_imports():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() and gc.get_freeze_count() <= frozen


def test_openmp_hears_of_the_spin_limit_before_torch_starts_it(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    printed = wait(start("-m", "redistill", "verify", "nowhere", OMP_DISPLAY_ENV="verbose"), 2)
    if "GOMP_SPINCOUNT" not in printed:
        pytest.skip("this torch does not use GNU OpenMP")
    assert "GOMP_SPINCOUNT = '10000'" in printed


def test_the_time_left_leaves_out_a_slow_first_step(monkeypatch, capsys):
    clock = iter([0, 600, 620, 640])  # Ten minutes of compiling, and then 20 s a step.
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = console.Progress("recover", total=100, done=10)
    for _ in range(3):
        progress.advance()
    assert capsys.readouterr().out.splitlines() == [
        "recover: 11/100, 10:00 gone",
        "recover: 12/100, 10:20 gone, 29:20 left, 0.05 step/s",
        "recover: 13/100, 10:40 gone, 29:00 left, 0.05 step/s",
    ]


def test_workers_hand_over_their_batches_under_a_long_tmpdir(config, tmp_path):
    (temporary := tmp_path / ("long" * 30)).mkdir()
    arguments = "squeeze", "--config", config, "--run-dir", "run", "--set", "runtime.workers=1"
    assert "teacher: top-1" in wait(start("-m", "redistill", *arguments, TMPDIR=temporary))
