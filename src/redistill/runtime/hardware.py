"""What this machine has."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from redistill.errors import RedistillError
from redistill.runtime.ranks import local_size

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_ROOT = Path("/")


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RedistillError("runtime.device is cuda, but torch sees no GPU. Set runtime.device=auto.")
    if local_size() > torch.cuda.device_count():
        raise RedistillError(
            f"{local_size()} ranks were started on a machine with {torch.cuda.device_count()} GPUs. "
            "Lower --nproc-per-node, or set runtime.device=cpu."
        )
    index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}{', bf16' if has_bf16(device) else ''})"


def cores() -> int:
    """This rank's share of the cores, within the quota of its container."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for quota, period in _cgroup_limits("cpu", "cpu.max", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits.append(math.ceil(quota / period))
    return max(1, min(limits) // local_size())


def memory_bytes() -> int:
    """This rank's share of the memory, within the limit of its container or Slurm job."""
    limits = [limit for (limit,) in _cgroup_limits("memory", "memory.max", ["memory.limit_in_bytes"])]
    return min([psutil.virtual_memory().total, *limits]) // local_size()


def room_for_images(device: torch.device) -> int:
    """The bytes that a cache may take on a GPU, so that most of its memory remains for the networks."""
    if device.type != "cuda":
        return sys.maxsize
    # What an earlier stage freed is still reserved by torch, and so is not free in the driver's eyes.
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + reusable) // 4


def _cgroup_limits(controller: str, v2_file: str, v1_files: list[str]) -> Iterator[list[int]]:
    """The numbers of each limit on this process's control group, or on one that encloses it, as Slurm's do."""
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount, files = (controller, v1_files) if controllers else ("", [v2_file])
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError):  # A container shows only its own part of the tree.
                    words = " ".join((_ROOT / "sys/fs/cgroup" / mount / folder / f).read_text() for f in files).split()
                    if words and all(map(str.isdigit, words)):  # No limit is "max" or -1.
                        yield [int(word) for word in words]


def keep_freed_memory(keep: bool) -> None:
    """glibc unmaps every large tensor when it is freed, so each step would fault all its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if keep else 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if keep else 64 << 20)
        if not keep:  # Any mallopt stops glibc from adapting these thresholds, so leave them where it would end up.
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.malloc_trim(0)
