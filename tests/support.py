"""What the tests share. Spawned workers and `--plugin` can import this module."""

import copy
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

from redistill import replay
from redistill.methods.context import RecoverContext
from redistill.methods.group import Group
from redistill.methods.grouping import GroupKey
from redistill.methods.real_images import RealImages
from redistill.methods.views import draw_views, views_of
from redistill.models.info import Preprocessing
from redistill.models.registry import build_model
from redistill.models.whitening import Space
from redistill.recipe.schema import RuntimeSettings
from redistill.runtime.context import Runtime
from redistill.sources.folder import FolderSource
from redistill.stages.recover import Recover
from redistill.stages.train import Train

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
CLASSES = ("ant", "bee", "cat")
PLAIN = Preprocessing(image_size=16, mean=(0.5,) * 3, std=(0.25,) * 3)
TINY = {
    "squeeze.epochs": 4,
    "squeeze.batch_size": 8,
    "squeeze.lr": 0.01,
    "recover.ipc": 3,
    "recover.iterations": 6,
    "recover.batch_size": 3,
    "relabel.epochs": 4,
    "relabel.batch_size": 4,
    "relabel.shard_views": 12,
    "relabel.codec": "fp32",
    "train.temperature": 4,
    "runtime.device": "cpu",
    "runtime.precision": "fp32",
    "runtime.threads": 1,
}

seeded = settings(
    derandomize=True, max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the sample data beside the clone, in shared/data")


def make_images(root, each, classes=CLASSES, size=(16, 16), seed=0):
    """Noise with a colour for each class. `size` may be a function of the image's number."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = random.integers(0, 120, (*(size(number) if callable(size) else size), 3), dtype=np.uint8)
            pixels[:, :, label % 3] += 120
            Image.fromarray(pixels).save(root / name / f"{number:03d}.png")
    return root


def write_recipe(path, values):
    path.write_text("".join(f"{key}: {json.dumps(value, default=str)}\n" for key, value in values.items()))
    return path


def sets(values):
    return ["--set", *(f"{key}={value}" for key, value in values.items())]


def contents(folder, pattern="*"):
    """Each file's bytes, without the locks."""
    files = [path for path in sorted(folder.rglob(pattern)) if path.is_file() and not path.name.startswith(".lock")]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def results(run_dir):
    return {stage: contents(run_dir / stage) for stage in ("teacher", "images", "labels", "student")}


def student(run_dir, folder="student"):
    return safetensors.torch.load_file(run_dir / folder / "model.safetensors")


def plain_teacher(run_dir):
    model = build_model("convnet", len(CLASSES), 3, 16)
    model.load_state_dict(student(run_dir, "teacher"))
    return model.eval()


def flip_byte(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def cpu_runtime(**changes):
    return Runtime.start(RuntimeSettings(**{"device": "cpu", "precision": "fp32", **changes}))


def with_random_statistics(model, seed=0):
    """A frozen model whose BatchNorm layers are far from the identity, with one scale of zero in each."""
    torch.manual_seed(seed)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            module.weight.data.uniform_(0.5, 1.5)[0] = 0
            module.bias.data.normal_(0, 0.3)
    return model.eval().requires_grad_(False)


def environment(**extra):
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])
    return {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in extra.items()}}


def start(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment(**variables), start_new_session=True, **pipes)


def wait(process, status=0):
    try:
        printed = process.communicate(timeout=240)[0]
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    assert process.returncode == status, printed
    return printed


def torchrun(ranks, *arguments, **variables):
    return start("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks, *arguments, **variables)


def replayed(images, labels):
    """The last epoch of a store."""
    loader = replay(images, labels)
    loader.set_epoch(loader.epochs - 1)
    return {
        name: torch.cat([getattr(b, name) for b in loader]).contiguous() for name in ("images", "logits", "targets")
    }


def logged(run_dir, stage, name="loss"):
    rows = [json.loads(line) for line in (run_dir / f"metrics/{stage}.jsonl").read_text().splitlines()]
    return [row[name] for row in rows if name in row]


def pixels_of(files, preprocessing):
    """Image files as a normalised batch, by Pillow alone."""
    pixels = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    return (pixels - mean) / std


def group_of(models, settings, classes=(0, 1, 2), slots=range(2), real=None, runtime=None):
    """A group of 16 px images, as recover would make it for these teachers and the real images in the folder `real`."""
    runtime = runtime or cpu_runtime()
    key = GroupKey(classes, slots)
    space = Space(PLAIN, runtime.device)
    images = real and RealImages(FolderSource(real), [0, 1, 2], space, 0, cache_bytes=10**6)
    loaders = [partial(copy.deepcopy, model) for model in models]
    return Group(key, RecoverContext(settings, 0, loaders, space, 3, images, key.rows, runtime))


def views_at(step, images, group):
    group.begin_step(step)
    return views_of(images, draw_views(images.shape[-1], group))


def recovered(group):
    """Recover's own steps on one group, with nothing stored. Returns the images, and what each step logged."""
    stage = Recover(group)
    scalars = [stage.step(number) for number in range(group.settings.iterations)]
    return stage.result().images.detach(), scalars


def trained(learner, settings, batches):
    """Train's own steps on these batches, as one epoch, with nothing stored. Returns each step's loss."""
    stage = Train(learner, settings, len(batches), 1)
    return [stage.step(number, batch)["loss"] for number, batch in enumerate(batches)]
