"""The parts of `recover.method: probe`, each beside its formula, and the set that it makes."""

import copy
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from support import (
    CLASSES,
    PLAIN,
    contents,
    group_of,
    logged,
    make_images,
    pixels_of,
    recovered,
    sets,
    start,
    torchrun,
    wait,
)

import redistill
from redistill.labels.image_labels import read_image_labels
from redistill.methods.canvases import Smooth
from redistill.methods.grouping import GroupKey, make_groups
from redistill.methods.parts import Objective, starting_images
from redistill.methods.probe import PoolProbe, ridge_outputs
from redistill.methods.starts import covering_order
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import Recover

PROBE = {"recover.method": "probe", "train.labels": "hard"}


def probing(**changes):
    return Recover(**METHODS["probe"] | changes)


@pytest.mark.parametrize("rows", [5, 20])
def test_the_probe_is_a_ridge_regression_with_a_free_bias(rows):
    features, queries = torch.randn(rows, 8).double() + 3, torch.randn(4, 8).double()
    labels = F.one_hot(torch.arange(rows) % 3).double()
    penalty = (0.1 * features.var(0, correction=0).sum()).sqrt() * torch.eye(8, 9).double()
    design = torch.cat([F.pad(features, (0, 1), value=1), penalty])
    weights = torch.linalg.lstsq(design, F.pad(labels, (0, 0, 0, 8))).solution
    expected = F.pad(queries, (0, 1), value=1) @ weights - labels.mean(0)
    torch.testing.assert_close(ridge_outputs(features, labels, queries), expected)


def test_the_whole_loss_its_gradient_and_the_students_step_match_the_formula(tmp_path):
    """A step scores 33 images of each class, so 11 are each drawn three times. The rival's images are all the same."""
    real = make_images(tmp_path / "real", 11)
    for file in sorted((real / "cat").iterdir())[1:]:
        shutil.copy(real / "cat/000.png", file)
    teacher = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    group = group_of([teacher], probing(flip=False), (0, 1), real=real)
    probe, views = PoolProbe(group, teacher_weight=0.3), torch.randn(4, 3, 16, 16, requires_grad=True)
    student, targets = copy.deepcopy(probe.pool[0]), torch.tensor([0, 1, 0, 1])
    ours = probe(views)

    photos, classes = pixels_of(sorted(real.rglob("*.png")), PLAIN).half().float(), torch.arange(33) // 11
    of_views = student.train().body(views)
    with torch.no_grad():
        of_photos = student.eval().body(photos)
    fitted, labels = torch.cat([of_views, of_photos[-2:]]), F.one_hot(torch.tensor([0, 1, 0, 1, 2, 2])).float()
    centred = fitted - fitted.mean(0)
    gram = centred @ centred.T
    inverse = (gram + 0.1 * gram.diagonal().mean() * torch.eye(6)).inverse()
    outputs = (of_photos - fitted.mean(0)) @ centred.T @ inverse @ (labels - labels.mean(0))
    of_probe = (2 * (1 - (8 * outputs).softmax(1)[range(33), classes].sqrt())).mean()
    of_teacher = F.cross_entropy(teacher(views), targets, reduction="none")  # It is shown one of the four views.
    expected = min(of_probe + 0.3 * of_teacher, key=lambda loss: abs(loss - ours))
    torch.testing.assert_close(ours, expected)
    gradients = (torch.autograd.grad(loss, views, retain_graph=True) for loss in (ours, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)

    (gradient,) = torch.autograd.grad(F.cross_entropy(student.head(of_views), targets), student.head.bias)
    torch.testing.assert_close(probe.pool[0].head.bias, student.head.bias - 0.012 * gradient.sign())  # Adam's first.


def test_each_image_of_the_coreset_covers_the_most():
    features = torch.randn(15, 6, dtype=torch.float64, generator=torch.manual_seed(0))

    def covered(rows):
        return sum(max(F.cosine_similarity(feature, features[row], dim=0) for row in rows) for feature in features)

    order = covering_order(features, 4)
    for slot, row in enumerate(order):
        assert row == max(set(range(15)) - set(order[:slot]), key=lambda other: covered([*order[:slot], other]))


@pytest.mark.parametrize("channels", [1, 3])
def test_the_canvas_begins_as_its_start_and_stays_in_range(channels):
    pixels = 0.1 + 0.8 * torch.rand(2, channels, 14, 14)
    canvas = Smooth(pixels)
    torch.testing.assert_close(canvas(), pixels)
    canvas.residuals[0].data[:, 0] = 100  # The coarsest level's brightness.
    assert canvas().min() > 0.99 and canvas().max() <= 1


def test_the_canvas_starts_and_moves_dark_images_as_it_does_bright_ones():
    bright = 0.1 + 0.1 * torch.rand(2, 3, 8, 8)
    for pixels in (bright, bright / 30):
        canvas = Smooth(pixels)
        torch.testing.assert_close(canvas(), pixels)
        canvas.residuals[0].data[:, 0] = 0.1
        assert 1.04 < (canvas() / pixels).mean() < 1.07


def test_an_ensemble_shares_one_pool_and_a_huge_pool_is_refused(refused, config, data):
    teacher = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    assert len(Objective(group_of([teacher] * 2, probing(), real=data / "train")).modules_with_state) == 1
    assert "256" in refused("run", "--config", config, *sets(PROBE | {"recover.options.students": 10**6}))


def test_a_group_has_all_the_images_of_a_few_classes():
    assert make_groups(probing(ipc=50), range(1000), 50, 64)[1] == GroupKey(tuple(range(10, 20)), range(50))
    assert make_groups(probing(ipc=1), range(1000), 1, 64)[1] == GroupKey(tuple(range(100, 200)), range(1))


@pytest.mark.parametrize("classes", [(0, 1, 2), (1,)])
def test_new_students_learn_more_from_the_images_than_from_their_start(tmp_path, classes):
    """The start is noise, so the colour that tells the classes apart must come from the loss."""
    settings = probing(start="noise", iterations=40, lr=1.0)
    group = group_of([], settings, classes, real=make_images(tmp_path / "real", 8))

    def loss_of(images):
        group.reseed("another pool")
        return np.mean([PoolProbe(group)(images.clone().requires_grad_()).item() for _ in range(4)])

    before = loss_of(starting_images(group))
    assert loss_of(recovered(group)[0]) < 0.7 * before


def test_students_take_turns_learn_and_are_replaced(data):
    group = group_of([], probing(), real=data / "train")
    probe, views = PoolProbe(group, students=2, lifetime=4), torch.randn(6, 3, 16, 16, requires_grad=True)
    first = list(probe.pool)
    weights = [student.head.weight.clone() for student in first]
    probe(views).backward()
    assert [student.head.weight.equal(old) for student, old in zip(first, weights, strict=True)] == [False, True]
    kept = []
    for _ in range(8):
        probe(views)
        kept.append([now is then for now, then in zip(probe.pool, first, strict=True)])
    assert kept == [[True, True]] * 4 + [[True, False]] * 3 + [[False, False]]


@pytest.mark.parametrize("instance_norm", [False, True])
def test_with_instance_norm_a_students_features_of_an_image_ignore_the_others(data, instance_norm):
    probe = PoolProbe(group_of([], probing(), real=data / "train"), instance_norm=instance_norm)
    images = torch.randn(6, 3, 16, 16)
    for student in probe.pool:
        assert torch.allclose(student.body(images)[:2], student.body(images[:2]), atol=1e-4) == instance_norm


def test_the_teachers_term_makes_it_read_the_images_as_their_class(data):
    teacher = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
    entropies = []
    for weight in (0, 10):
        settings = probing(iterations=40, lr=1.0, options={"teacher_weight": weight})
        group = group_of([teacher], settings, real=data / "train")
        entropies.append(F.cross_entropy(teacher(recovered(group)[0]), group.targets))
    assert entropies[1] < 0.7 * entropies[0]


@pytest.mark.parametrize("key", [None, "teacher.weights", "squeeze.init"])
@pytest.mark.parametrize("method", ["probe", "best"])
def test_only_a_pretrained_teacher_has_that_term_by_default(config, finished, tmp_path, method, key):
    changes = PROBE | {"recover.method": method, "recover.iterations": 1, "experts.epochs": 1}
    changes |= {key: finished / "teacher/model.safetensors"} if key else {}
    redistill.run(config, "default", changes)
    redistill.run(config, "without", changes | {"recover.options.teacher_weight": 0})
    default, without = (logged(tmp_path / run, "recover") for run in ("default", "without"))
    assert (default == without) == (key is None)


def test_learnt_labels_stay_within_their_group_and_reach_the_student(config, tmp_path, monkeypatch):
    groups = [GroupKey((0,), range(3)), GroupKey((1, 2), range(3))]
    monkeypatch.setattr("redistill.jobs.recover_plan.make_groups", lambda *_: groups)
    changes = PROBE | {"teacher.model": "none", "train.labels": "own", "recover.options.learn_labels": True}
    redistill.run(config, "run", changes)
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["train"]["labels"] == "image"
    logits = read_image_labels(tmp_path / "run/images").logits
    for name, label in logits.items():
        assert CLASSES[label.argmax()] == name.split("/")[0]
    bee = logits["bee/class001_id000.png"][0]
    assert bee[0] == -20 and bee[1] != 4 and bee[2] != 0


def test_a_killed_run_resumed_on_two_ranks_gives_the_same_images(config, finished, tmp_path):
    changes = PROBE | {"squeeze.dir": finished / "teacher", "runtime.checkpoint_seconds": 0, "recover.batch_size": 2}
    changes |= {"recover.options.students": 2, "recover.options.lifetime": 2}
    redistill.run(config, "whole", changes)
    command = ["-m", "redistill", "recover", "--config", config, "--run-dir", "run", "--plugin", "faults"]
    wait(start(*command, *sets(changes), FAULT="recover:10:SIGKILL"), -signal.SIGKILL)
    wait(torchrun(2, *command, *sets(changes)))
    assert contents(tmp_path / "run/images", "*.png") == contents(tmp_path / "whole/images", "*.png")


def test_with_no_teacher_its_tiles_serve_a_plain_loop(cli, refused, config, data, tmp_path):
    changes = PROBE | {"teacher.model": "none", "recover.mosaic": 2}
    redistill.run(config, "run", changes)
    assert not (tmp_path / "run/teacher").exists() and not (tmp_path / "run/labels").exists()
    cli("pack", "run", "--out", "set.zip")
    cli("pull", "set.zip", "--out", "pulled")
    whole = np.array(Image.open(tmp_path / "run/images/bee/class001_id000.png"))
    for folder in ("run", "pulled"):
        tiles = redistill.dataset(folder, transform=np.array)
        assert tiles.classes == list(CLASSES) and [target for _, target in tiles] == [0] * 12 + [1] * 12 + [2] * 12
        np.testing.assert_array_equal(tiles[13][0], whole[:8, 8:])
    assert redistill.dataset("run")[-1][0].mode == "RGB"
    flags = sets(changes | {"train.labels": "stored"})
    assert "teacher.model is none" in refused("run", "--config", config, "--run-dir", "other", *flags)
