"""The Triton kernel: in Triton's interpreter, on a GPU if there is one, and compiled for GPUs that are not here."""

import importlib.util
import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from support import cpu_runtime, make_images, start, wait

from redistill.batches import crops, fused
from redistill.batches.cache import Packed
from redistill.batches.planner import RandomPlanner, centre_crops
from redistill.batches.stream import stream
from redistill.batches.views import Views
from redistill.fetcher import BatchKey
from redistill.labels.plan import Plan
from redistill.models.info import Preprocessing
from redistill.recipe.schema import Augmentation
from redistill.sources.folder import FolderSource

pytest.importorskip("triton", reason="only torch's GPU builds for Linux bring Triton")

CPU = torch.device("cpu")
COLOUR = Preprocessing(image_size=16, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))
GREY = Preprocessing(image_size=16, mean=(0.3,), std=(0.35,))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """On the CPU, a copy of the kernel's module is loaded for the interpreter, and takes the GPU's place."""
    if request.param == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        spec = importlib.util.find_spec("redistill.batches.kernel")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for helper in ("_tap", "_view"):  # Or the interpreter would set itself up again for each call.
            setattr(module, helper, getattr(module, helper).rewrite())
        monkeypatch.setattr(fused, "load_kernel", lambda: module.render)
        monkeypatch.setattr(fused, "KERNEL_DEVICES", ("cpu",))
    return torch.device(request.param)


@pytest.fixture
def unchecked():
    fused.kernel_works.cache_clear()
    yield
    fused.kernel_works.cache_clear()


def with_pillow(images, plan, side):
    """Grey levels [rows, channels, side, side], mixed."""
    views = []
    for row, index in enumerate(plan.indices):
        pixels = images[index]
        for axis in () if plan.tiles is None else (0, 1):
            count = plan.tiles.shape[2]
            tiles = np.split(pixels, np.arange(1, count + 1) * (pixels.shape[axis] // count), axis)
            pixels = np.concatenate([tiles[number] for number in [*plan.tiles[row, axis], count]], axis)
        top, left, height, width = plan.boxes[row].tolist()
        view = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        view = view.crop((left, top, left + width, top + height)).resize((side, side), Image.Resampling.BILINEAR)
        views.append(TF.pil_to_tensor(TF.hflip(view) if plan.flips[row] else view).float())
    views = torch.stack(views)
    if plan.partners is None:
        return views
    if plan.mix_box is None:
        return plan.lam * views + (1 - plan.lam) * views[plan.partners]
    top, left, bottom, right = plan.mix_box
    views[:, :, top:bottom, left:right] = views[plan.partners][:, :, top:bottom, left:right]
    return views


def assert_like_pillow(views, images, plan, preprocessing):
    expected = with_pillow(images, plan, views.shape[-1])[: len(views)]
    error = (preprocessing.to_pixels(views.cpu()) * 255 - expected).abs()
    assert views.shape == expected.shape and error.max() <= 3 and error.mean() <= 0.5


def noise(shapes, channels):
    random = np.random.default_rng(0)
    return [random.integers(0, 256, (*shape, channels), dtype=np.uint8) for shape in shapes]


@pytest.mark.parametrize(
    ("preprocessing", "side", "settings"),
    [
        (COLOUR, 24, {"mix": "cutmix"}),
        (COLOUR, 20, {"mix": "mixup", "crop": "pad", "shuffle_tiles": 3}),
        (GREY, 35, {"mix": "none", "crop": "pad"}),
        (GREY, 35, {"mix": "cutmix", "shuffle_tiles": 2}),
    ],
)
def test_the_kernel_matches_pillow_on_mixed_sizes(device, preprocessing, side, settings):
    shapes = np.array([(side, side), (38, 29), (1, 1), (2, 23)])
    images = noise(shapes, preprocessing.channels)
    plan = RandomPlanner(4, Augmentation(**settings), side, 0, "test").plan(0, 0, shapes.__getitem__)
    if plan.mix_box is not None:
        plan = replace(plan, mix_box=(4, 12, side - 2, 21))  # It misses some blocks, and cuts through others.
    views = fused.render_fused(Packed.of(images).to(device), plan, 4, side, *preprocessing.tensors(device))
    assert views.is_contiguous(memory_format=torch.channels_last)
    assert_like_pillow(views, images, plan, preprocessing)


@pytest.mark.parametrize(("shape", "side"), [((375, 500), 224), ((224, 224), 224), ((55, 50), 10)])
def test_the_kernel_matches_pillow_on_photo_sizes(device, monkeypatch, shape, side):
    if device == CPU:  # The interpreter's time goes by the number of blocks.
        monkeypatch.setattr(fused, "BLOCK", {"LINES": 128, "VALUES": 256})
    images = noise([shape], 3)
    plan = Plan(np.array([0]), centre_crops(np.array([shape]), 0.875), np.array([True]))
    views = fused.render_fused(Packed.of(images).to(device), plan, 1, side, *COLOUR.tensors(device))
    assert_like_pillow(views, images, plan, COLOUR)


def test_offsets_past_two_to_the_31(device):
    images = noise([(20, 30), (20, 30)], 3)
    offsets = np.array([2**31 - 100, 2**32 + 7])
    if device == CPU:  # Pages that are never touched take no memory.
        pixels = torch.frombuffer(mmap.mmap(-1, 2**32 + 2000, mmap.MAP_PRIVATE), dtype=torch.uint8)
    else:
        pixels = torch.zeros(2**32 + 2000, dtype=torch.uint8, device=device)
    for offset, image in zip(offsets, images, strict=True):
        pixels[offset : offset + image.size] = torch.from_numpy(image).flatten()
    plan = Plan(np.array([1, 0]), np.array([[0, 0, 20, 30]] * 2), np.zeros(2, bool))
    packed = Packed(pixels, offsets, np.array([[20, 30]] * 2), 3)
    assert_like_pillow(fused.render_fused(packed, plan, 2, 16, *COLOUR.tensors(device)), images, plan, COLOUR)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return FolderSource(make_images(tmp_path_factory.mktemp("mixed"), 2, size=lambda n: (14 + 9 * n, 21)))


def a_ranks_batch(source, device, capacity):
    """The second rank's rows, whose partners are mostly the first's."""
    planner = RandomPlanner(6, Augmentation(mix="mixup", shuffle_tiles=2), 16, 0, "test")
    views = Views(source, planner, COLOUR, device, capacity, (1, 2))
    (batch,) = stream(views, [BatchKey(0, 0)], replace(cpu_runtime(), device=device))
    assert len(batch) == 3 < len(batch.plan)
    assert_like_pillow(batch.images, list(source.read(np.arange(6), 3)), batch.plan, COLOUR)
    return views


@pytest.mark.parametrize("capacity", [10**6, 0])
def test_views_keep_mixed_sizes_on_the_device_or_send_crops_to_the_kernel(device, source, monkeypatch, capacity):
    monkeypatch.setattr("redistill.batches.views.mix_and_normalise", None)
    assert a_ranks_batch(source, device, capacity).fetch.crops == (capacity == 0)


@pytest.mark.parametrize("fault", ["no Triton", "wrong pixels"])
def test_a_kernel_that_fails_its_check_gives_way_in_one_line(device, source, unchecked, monkeypatch, capsys, fault):
    if fault == "no Triton":
        monkeypatch.setattr(fused, "load_kernel", lambda: importlib.import_module("no_triton"))
    else:
        render = fused.render_fused
        monkeypatch.setattr(fused, "render_fused", lambda images, plan, *rest: render(images, plan.unmixed(), *rest))
    for _ in range(2):
        assert a_ranks_batch(source, device, 10**6).fetch.crops
    (line,) = capsys.readouterr().out.splitlines()
    assert "reference" in line and ("No module named" if fault == "no Triton" else "grey levels") in line


@pytest.mark.parametrize(("workers", "whole_bytes"), [(0, 10**6), (2, 10**6), (2, 0)])
def test_real_crops_come_in_order(device, source, monkeypatch, workers, whole_bytes):
    monkeypatch.setattr(crops, "_MOST_WHOLE_BYTES", whole_bytes)
    if whole_bytes:
        monkeypatch.setattr(crops, "crop_one", None)
    chosen = np.array([[5, 1, 2, 20, 15], [0, 0, 0, 14, 21], [5, 9, 9, 4, 4]])
    monkeypatch.setattr(crops, "_IMAGES_A_PIECE", 1)
    cropper = crops.Cropper(source, COLOUR, device, workers)
    next(cropper.in_batches(chosen[::-1], 8, 1))  # A request that is left unfinished.
    batches = cropper.in_batches(chosen, 10, 2)
    plan = Plan(chosen[:, 0], chosen[:, 1:], np.zeros(3, bool))
    assert_like_pillow(torch.cat(list(batches)), list(source.read(np.arange(6), 3)), plan, COLOUR)


COMPILE = """
import runpy, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

render = runpy.run_path(sys.argv[1])["render"]
types = ["*u8", "*i64", "*fp32", "*fp32", "*fp32", *["i32"] * 6, "fp32", *["constexpr"] * 3]
for capability, channels in ((80, 1), (90, 3)):
    constants = {"CHANNELS": channels, "LINES": int(sys.argv[2]), "VALUES": int(sys.argv[3])}
    source = ASTSource(render, dict(zip(render.arg_names, types, strict=True)), constants)
    code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
    print(code["cubin"][1:4].decode(), code["ptx"].split(".target ")[1][:5])
    # The pointers to an image and to a view must be moved by 64-bit numbers.
    moves = [line for line in code["ttir"].splitlines() if "tt.addptr %pixels," in line or "tt.addptr %views," in line]
    assert len(moves) >= 2 and all(", i64" in line for line in moves), moves
"""


def test_the_kernel_compiles_for_a100_and_h100(tmp_path):
    path = importlib.util.find_spec("redistill.batches.kernel").origin
    printed = wait(start("-c", COMPILE, path, *fused.BLOCK.values(), TRITON_CACHE_DIR=tmp_path))
    assert printed.splitlines()[-2:] == ["ELF sm_80", "ELF sm_90"]
