"""`recover.method: best`: its step beside its formula, and the set that it makes."""

import copy
import signal

import faults
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    CLASSES,
    PLAIN,
    ROOT,
    contents,
    group_of,
    logged,
    make_images,
    pixels_of,
    sets,
    start,
    wait,
    with_random_statistics,
)
from test_plugins import registries_as_they_were  # noqa: F401 (a fixture)

import redistill
from redistill.batches import crops
from redistill.methods.best import rivals_of
from redistill.methods.real_images import RealImages
from redistill.models.registry import build_model, try_model
from redistill.models.whitening import Space
from redistill.pipeline import execute
from redistill.planning.planner import Planner
from redistill.recipe.loading import load_recipe
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover, Student
from redistill.runtime.metrics import Monitor
from redistill.sources.folder import FolderSource
from redistill.stages.recover import Recover as Stage
from redistill.training.augmentations import Request, crop

BEST = {"recover.method": "best", "train.labels": "hard", "experts.epochs": 4, "experts.batch_size": 14}


def stage_of(tmp_path, model, classes, augmentation, runtime=None, **changes):
    real = make_images(tmp_path / "real", 5)
    group = group_of([], Recover(**METHODS["best"] | changes), classes, real=real, runtime=runtime)
    group.context.student = Student(model=model, augmentation=augmentation)
    group.context.experts = [[with_random_statistics(build_model(model, 3, 3, 16), n).state_dict() for n in range(3)]]
    return Stage(group)


@pytest.mark.parametrize("model", ["conv3_in", "convnet"])
@pytest.mark.parametrize("classes", [(0, 1, 2), (1,)])
def test_each_steps_loss_and_gradient_match_the_formula(tmp_path, model, classes):
    """Each step takes all five real images of a class. The augmentation is a factor that follows the draw's seed."""
    redistill.register_augmentation("dim")(
        lambda x, generator: x / (2 + seed if (seed := generator.initial_seed()) < 9 else 1)
    )
    stage = stage_of(tmp_path, model, classes, "dim", iterations=12, options={"cross_entropy": 0.5, "student_steps": 1})
    photos, (run,) = pixels_of(sorted(tmp_path.rglob("*.png")), PLAIN), stage.group.experts
    network, finest, taken = build_model(model, 3, 3, 16).eval(), stage.algorithm.canvas.residuals[-1], []

    for number, (snapshot, seed) in enumerate([(2, 0), (1, 1), (None, 3), (2, 0)]):
        if number == 3:  # The bank is full, so no real image is needed.
            stage.algorithm.real = None
        canvas = copy.deepcopy(stage.algorithm.canvas)
        hook = finest.register_hook(taken.append)
        ours = stage.step(number)["loss"]
        hook.remove()

        network.load_state_dict(run[snapshot] if snapshot else stage.algorithm.student.model.state_dict())
        views = (canvas() - 0.5) / 0.25 / (2 + seed)
        of_photos, own = network[:-1](photos / (2 + seed)).detach(), network[:-1](views)
        variances = of_photos.var(0, correction=0)
        of_photos, own = (x / (variances + 0.1 * variances.mean()).sqrt() for x in (of_photos, own))
        means = of_photos.view(3, 5, -1).mean(1)
        errors = [(own[at :: len(classes)].mean(0) - means[c]).square().sum() for at, c in enumerate(classes)]
        loss = sum(errors) / len(classes) / (means - means.mean(0)).square().sum(1).mean()
        if snapshot:
            loss = loss + 0.5 * F.cross_entropy(network(views) / 3, stage.group.targets)
        (gradient,) = torch.autograd.grad(loss, canvas.residuals[-1])
        torch.testing.assert_close(ours, loss, rtol=2e-3, atol=0)
        assert (taken[-1] - gradient).norm() < 0.02 * gradient.norm()


def test_the_student_learns_the_images_and_their_rivals_and_is_replaced(tmp_path):
    stage = stage_of(tmp_path, "convnet", (1,), "none", options={"student_steps": 12, "lifetime": 24})
    best, photos, ages = stage.algorithm, pixels_of(sorted(tmp_path.rglob("*.png")), PLAIN), []
    for number in (2, 5, 8):
        stage.step(number)
        ages.append(int(best.student.model[1].num_batches_tracked))
        if number == 5:
            assert best.student(photos).logits.argmax(1).tolist() == [0] * 5 + [1] * 5 + [2] * 5
    assert ages == [12, 24, 12]


def test_the_augmentation_crop_is_a_resized_crop_and_a_flip():
    """Half of the area at an aspect of 1, at the right and the top, mirrored."""
    images, side = torch.randn(2, 3, 12, 12), 0.5**0.5
    change = crop(np.array([[0], [0.5], [1], [0], [0]]), Request(0, True, images.shape, 18, images.device))
    grid = F.affine_grid(torch.tensor([[[-side, 0, 1 - side], [0, side, side - 1]]] * 2), [2, 3, 18, 18], False)
    expected = F.grid_sample(
        F.interpolate(images, 18, mode="bilinear"), grid, padding_mode="border", align_corners=False
    )
    torch.testing.assert_close(change.made(images, 18), expected)


def test_from_noise_its_images_teach_their_classes_with_no_teacher(config, tmp_path):
    changes = BEST | {"recover.start": "noise", "recover.batch_size": 9, "relabel.epochs": 20, "train.lr": 0.005}
    report = redistill.run(config, "run", changes | {"recover.iterations": 30, "recover.options.lr": 0.1})
    losses = logged(tmp_path / "run", "recover")
    assert report.top1 > 75 and np.mean(losses[-5:]) < 0.6 * np.mean(losses[:5])
    assert not (tmp_path / "run/teacher").exists()


def test_a_stopped_run_gives_the_same_bytes(config, tmp_path, monkeypatch):
    changes = BEST | {"recover.iterations": 10, "recover.options.student_steps": 1, "experts.epochs": 1}
    redistill.run(config, "whole", changes)
    for step in (2, 4):
        with monkeypatch.context() as patch, pytest.raises(redistill.Stopped, match=str(signal.SIGTERM.value)):
            patch.setattr(Monitor, "advance", faults.advance_with_fault(f"recover:{step}:SIGTERM"))
            redistill.run(config, "run", changes)
    redistill.run(config, "run", changes)
    assert contents(tmp_path / "run/images") == contents(tmp_path / "whole/images")


def test_it_chooses_tiles_which_a_plain_loop_gets_enlarged_and_a_pack_can_grow(cli, config, data, tmp_path):
    redistill.run(config, "run", BEST | {"data.image_size": 32, "recover.ipc": 1, "recover.iterations": 2})
    cli("pack", "run", "--out", "set.zip")
    cli("add", "set.zip", make_images(tmp_path / "new", 3, ["dog"]), "--out", "more")
    tiles = redistill.dataset("more")
    assert tiles.classes == [*CLASSES, "dog"] and len(tiles) == 16 and tiles[0][0].size == (32, 32)
    assert "top-1 100.0" in wait(start(ROOT / "examples/own_loop.py", "run", data / "val", 30))


@pytest.mark.parametrize(("labels", "later", "samples"), [("stored", "hard", 3), ("hard", "stored", 12)])
def test_images_for_a_teachers_labels_stay_whole_whatever_a_second_student_has(cli, config, labels, later, samples):
    changes = BEST | {"data.image_size": 32, "recover.ipc": 1, "recover.iterations": 1, "experts.epochs": 1}
    redistill.run(config, "run", changes | {"train.labels": labels})
    second = sets(changes | {"train.labels": later, "train.dir": "second"})
    assert "recover  done" in cli("run", "--config", config, "--run-dir", "run", *second)
    assert len(redistill.dataset("run")) == samples
    audit = cli(
        "evaluate", "--config", config, "--run-dir", "new", "--dry-run", *sets(changes | {"train.labels": labels})
    )
    assert audit.count("with best") == 1


@pytest.mark.parametrize("start", ["coreset", "real"])
@pytest.mark.parametrize(("classes", "rows"), [(3, 6), (3, 1), (12, 4)])
def test_a_run_decodes_each_real_image_once(config, tmp_path, monkeypatch, start, classes, rows):
    """The teacher, the student and the tiles each have a size of their own, and small groups have rivals."""
    changes = BEST | {"data.train": make_images(tmp_path / "real", 8, [f"c{number:02}" for number in range(classes)])}
    changes |= {"data.val": tmp_path / "real", "teacher.model": "none", "train.image_size": 12, "experts.epochs": 1}
    changes |= {"recover.start": start, "recover.mosaic": 2, "recover.ipc": 2, "recover.batch_size": rows}
    decoded, decode = [], crops._decode
    monkeypatch.setattr(crops, "_decode", lambda *given: decoded.extend(given[-1][0][:, 0]) or decode(*given))
    monkeypatch.setattr("redistill.engine.preview.SHARE_OF_THE_TIME", 0)
    execute(load_recipe(config, "run", changes | {"recover.iterations": 1}), ["experts", "recover"])
    assert sorted(decoded) == [*range(8 * classes)]


@pytest.mark.parametrize("room", [0, 5 * 3 * 8 * 8, 10**6])
def test_real_images_are_the_same_whatever_the_cache_holds_and_it_stays_within_its_room(tmp_path, room):
    real = RealImages(FolderSource(make_images(tmp_path, 4)), [0, 1, 2], Space(PLAIN, torch.device("cpu")), 0, 0, room)
    random = np.random.default_rng(0)
    for _ in range(20):
        images, size = random.integers(12, size=3), int(random.choice([4, 8]))
        torch.testing.assert_close(real.kept(images, size, {size, 8}), real.cut(real.centres(images), size))
        assert sum(one.nbytes for sizes in real._kept.values() for one in sizes.values()) <= room
        if random.random() < 0.5:
            real.end_group()
    real.end_group()
    real.end_group()
    assert not real._kept and real._room == room


def test_rivals_make_up_ten_classes_from_the_nearest_in_order():
    assert rivals_of([3, 4], range(20)) == [*range(5, 13)]
    assert rivals_of([17, 18], range(20)) == [19, *range(16, 9, -1)]
    assert rivals_of([1], range(3)) == [2, 0] and rivals_of(range(12), range(20)) == []


def test_a_part_holds_as_many_images_as_their_largest_activation_allows(tmp_path):
    sizes = [stage_of(tmp_path, model, (0,), "none").group.part_size for model in ("conv3_in", "convnet")]
    assert sizes == [2**22 // (128 * 16 * 16), 2**22 // (16 * 16 * 16)]


@pytest.mark.parametrize(("model", "is_eager"), [("convnet", True), ("conv3_in", False)])
def test_the_plan_counts_the_students_passes_and_a_cpu_compiles_none_with_batchnorm(config, model, is_eager):
    changes = BEST | {"recover.iterations": 10, "recover.ipc": 2, "teacher.model": "none", "train.model": model}
    jobs = Planner(overwrite=False).plan(load_recipe(config, "run", changes)).jobs
    work = next(job.work for task, job in jobs if task.stage.name == "recover")
    assert work.flops == 10 * 3 * (2 * 2 + 50) * try_model(model, build_model(model, 3, 3, 16), 3, 3, 16)
    assert work.eager_cpu_flops == work.flops * is_eager


def test_whitened_images_stay_whole(config):
    redistill.run(config, "run", BEST | {"data.whiten": "zca", "recover.iterations": 3, "experts.epochs": 1})
    assert load_recipe(None, "run").recover.mosaic == 1


def test_progress_is_estimated_on_held_out_images_and_changes_no_result(config, tmp_path, monkeypatch):
    changes = {"recover.method": "dm", "train.labels": "hard", "recover.batch_size": 9, "recover.iterations": 2}
    monkeypatch.setattr("redistill.engine.preview.SHARE_OF_THE_TIME", 0)
    redistill.run(config, "without", changes)
    monkeypatch.setattr("redistill.engine.preview.SHARE_OF_THE_TIME", 1e9)
    monkeypatch.setattr("redistill.engine.preview._STEPS", 20)
    redistill.run(config, "with", changes)
    assert [logged(tmp_path / run, "recover", "estimated_top1") for run in ("without", "with")] == [[], [100, 100]]
    assert contents(tmp_path / "with/images") == contents(tmp_path / "without/images")


@pytest.mark.parametrize("key", ["recover.canvas=pixels", "recover.loss=pool_probe", "recover.options.students=2"])
def test_a_loss_a_canvas_or_an_option_of_the_probe_chooses_the_default_algorithm(key):
    assert load_recipe("imagenette-fast").recover.algorithm == "best"
    varied = load_recipe("imagenette-fast", None, dict([key.split("=")])).recover
    assert (varied.algorithm, varied.loss) == ("default", "pool_probe")
