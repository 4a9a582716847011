import argparse
import copy
import json
import os
import shlex
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from support import CLASSES, SHARED, cpu_runtime, make_images, needs_shared, sets, student, with_random_statistics
from torch import nn

import redistill
from redistill import RedistillError
from redistill.jobs.order import read_products
from redistill.jobs.scoring import better_order, require_above_chance
from redistill.models.folding import fold_norms
from redistill.models.frozen import Labeller
from redistill.models.info import Preprocessing
from redistill.models.registry import build_model
from redistill.models.weights import fetch_state, known_of, published, read_state, validation_transform
from redistill.recipe.loading import load_recipe

HUB_TEACHER = {"teacher.model": "timm/resnet18.a1_in1k", "teacher.weights": "pretrained"}
WRAPPERS = {
    "plain.pth": lambda state: state,
    "parallel.pt": lambda state: {"net": {f"module._orig_mod.{key}": value for key, value in state.items()}},
    "best.pth.tar": lambda state: {"state_dict": state, "acc": np.float64(0.5), "args": argparse.Namespace(lr=1)},
    "nested.pth": lambda state: {"model": state, "epoch": np.int64(3), "history": np.zeros(3, np.float32)},
}


@pytest.fixture(scope="module")
def hub():
    try:
        fetch_state(HUB_TEACHER["teacher.model"], "pretrained", 224)
    except RedistillError as error:
        pytest.skip(f"needs timm's weights: {error}")
    return HUB_TEACHER


def saved(model, path="weights.pth"):
    torch.save(model.state_dict(), path)
    return path


@pytest.mark.parametrize("name", WRAPPERS)
def test_checkpoints_load_however_they_are_wrapped(finished, tmp_path, name):
    state = student(finished, "teacher")
    torch.save(WRAPPERS[name](state), name, _use_new_zipfile_serialization=name != "nested.pth")
    torch.testing.assert_close(read_state(tmp_path / name), state)


@pytest.mark.parametrize("form", ["ours", "plain"])
def test_a_weights_file_gives_the_same_images_as_the_teacher_that_it_holds(cli, config, finished, tmp_path, form):
    weights = finished / "teacher/model.safetensors"
    if form == "plain":
        safetensors.torch.save_file(student(finished, "teacher"), weights := tmp_path / "plain.safetensors")
    assert "teacher check: 100.0 %" in cli(
        "run", "--config", config, "--run-dir", "run", "--set", f"teacher.weights={weights}"
    )
    torch.testing.assert_close(student(tmp_path / "run"), student(finished), rtol=0, atol=0)


class Mkdir:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize("content", [nn.Linear(1, 1), {"state_dict": Mkdir()}])
def test_a_pickled_object_is_refused_and_never_executed(refused, config, tmp_path, content):
    torch.save(content, "whole.pt")
    assert "state_dict()" in refused("run", "--config", config, "--set", "teacher.weights=whole.pt")
    assert not (tmp_path / "executed").exists()


def test_one_logit_stands_for_two_classes(tmp_path):
    sigmoid = build_model("convnet", 1, 3, 16).eval()
    torch.save(sigmoid.state_dict(), "one.pt")
    changes = {"data.train": make_images(tmp_path / "two", 2, classes=["no", "yes"]), "teacher.weights": "one.pt"}
    teacher = read_products(load_recipe("custom", "run", changes), "recover").teacher
    images = torch.randn(4, 3, 16, 16)
    assert teacher.model_info.classes.names == ("no", "yes")
    torch.testing.assert_close(teacher.load()[0].eval()(images), torch.cat([torch.zeros(4, 1), sigmoid(images)], 1))


def test_weights_that_do_not_fit_name_the_tensor_and_the_likely_model(refused, config):
    weights = saved(build_model("resnet18_small", 3, 3, 16))
    message = refused("run", "--config", config, *sets({"teacher.model": "resnet18", "teacher.weights": weights}))
    assert "conv1.weight is [64, 3, 3, 3] there, but [64, 3, 7, 7]" in message and "like resnet18_small" in message
    weights = saved(build_model("convnet", 5, 3, 16))
    assert "The teacher's 5" in refused("run", "--config", config, "--set", f"teacher.weights={weights}")


@pytest.mark.parametrize(
    ("top1", "classes", "images", "is_refused"),
    [(10, 10, 100, True), (0.2, 1000, 5000, True), (51, 2, 400, True), (0, 3, 42, False), (25, 10, 10_000, False)],
)
def test_chance_is_refused_only_on_enough_images(top1, classes, images, is_refused):
    with pytest.raises(RedistillError, match="chance") if is_refused else nullcontext():
        require_above_chance(top1, classes, images)


def test_a_teacher_at_chance_is_refused_whether_given_or_trained(refused, config, finished, tmp_path):
    val = make_images(tmp_path / "val", 30, seed=1)
    state = student(finished, "teacher")
    torch.save(state | {key: 0 * state[key] for key in state if state[key].shape[:1] == (3,)}, "blind.pth")
    given = sets({"data.val": val, "teacher.weights": "blind.pth"})
    assert "33.3 % on 90 real images" in refused("recover", "--config", config, *given)
    for name in CLASSES:  # Each folder gets every colour, so that no network can score.
        for index, path in enumerate(sorted(val.glob("*/0*"))[:30]):
            path.rename(val / CLASSES[index % 3] / f"{name}{index}.png")
    for _ in range(2):  # The first refusal leaves no finished teacher for the second command to go on with.
        assert "chance is 33.3" in refused("run", "--config", config, "--run-dir", "run", "--set", f"data.val={val}")


def with_outputs(finished, order):
    """The finished run's teacher, whose output k is now the class `order[k]`."""
    state = student(finished, "teacher")
    return state | {key: value[list(order)] for key, value in state.items() if value.shape[:1] == (3,)}


@pytest.mark.parametrize(
    ("order", "taken"), [((0, 2, 1), "takes bee for cat, cat for bee."), ((2, 0, 1), "takes ant for bee, bee for cat")]
)
def test_another_class_order_is_named_and_the_offered_setting_mends_it(cli, refused, config, finished, order, taken):
    torch.save(with_outputs(finished, order), "other.pth")
    command = ["recover", "--config", config, "--set", "teacher.weights=other.pth", "recover.method=random"]
    message = refused(*command)
    assert taken in message and "would score 100.0 %" in message
    setting = shlex.split(message.partition("--set ")[2])[0]
    assert json.loads(setting.partition("=")[2]) == [CLASSES[index] for index in order]
    assert cli(*command, setting).count("teacher check: 100.0 %") == 2
    assert "has 3 outputs" in refused(*command, "teacher.classes=[ant, ant, bee]")


@pytest.mark.parametrize(
    "names",
    [
        {"class_to_idx": {"10": 1, "1": 0, "2": 2}},
        {"idx_to_class": {0: "1", 1: "10", 2: "2"}},
        {"classes": np.array(["1", "10", "2"])},
    ],
)
def test_the_class_names_in_a_checkpoint_are_used(cli, config, finished, tmp_path, names):
    make_images(tmp_path / "numbers", 8, classes=["1", "10", "2"])
    torch.save({"state_dict": student(finished, "teacher"), **names}, "named.pth")
    changes = {"teacher.weights": "named.pth", "data.train": "numbers", "data.val": None, "recover.method": "random"}
    assert "teacher check: 100.0 %" in cli("recover", "--config", config, *sets(changes))


def test_swapped_folders_of_the_users_own_images_are_refused_under_any_teacher(refused, config, run_dir, tmp_path):
    make_images(tmp_path / "mine", 2, classes=["bee", "ant", "cat"], seed=2)
    assert "takes ant for bee" in refused("run", "--config", config, "--run-dir", "whole", "--set", "recover.dir=mine")
    for number, teacher in enumerate(
        [{"squeeze.dir": "run/teacher"}, {"teacher.weights": "run/teacher/model.safetensors"}]
    ):
        message = refused(
            "relabel", "--config", config, "--run-dir", f"new{number}", *sets({**teacher, "recover.dir": "mine"})
        )
        assert "takes ant for bee, bee for ant" in message and "Rename those folders" in message


@pytest.mark.parametrize(("classes", "each"), [(10, 26), (100, 16), (1000, 3), (1000, 1)])
def test_a_fallible_teacher_shows_another_order_only_if_it_has_one(classes, each):
    random = np.random.default_rng(0)
    targets = np.arange(classes).repeat(each)
    for accuracy in (0, 0.3, 0.7):
        for _ in range(10):
            errors = (targets + random.integers(1, 8, len(targets))) % classes  # Like classes are confused.
            predictions = np.where(random.random(len(targets)) < accuracy, targets, errors)
            assert better_order(targets, predictions, 7) == {}
    if each > 1:
        order = random.permutation(classes)
        moves = better_order(targets, order[predictions], 7)
        assert np.mean([moves.get(index, index) == order[index] for index in range(classes)]) > 0.8
    if each > 3:
        swapped = np.array([0, 1, 5, 3, 4, 2, *range(6, classes)])
        assert better_order(targets, swapped[predictions], 7) == {2: 5, 5: 2}


def timms_own(name):
    return timm.data.create_transform(**timm.data.resolve_data_config({}, timm.get_pretrained_cfg(name).to_dict()))


def test_a_timm_teacher_is_scored_on_the_pixels_of_timms_own_transform(cli, config, tmp_path, monkeypatch):
    val = make_images(tmp_path / "val", 1, size=lambda _: (190, 301), seed=1)
    seen, call = [], Labeller.__call__
    monkeypatch.setattr(Labeller, "__call__", lambda self, images: seen.append(images) or call(self, images))
    changes = {
        "teacher.model": "timm/test_resnet",
        "teacher.weights": saved(timm.create_model("test_resnet", num_classes=3)),
    }
    changes |= {"data.train": None, "data.val": val, "recover.ipc": 1, "recover.iterations": 1}
    cli("recover", "--config", config, *sets(changes))
    theirs = [timms_own("test_resnet")(Image.open(path)) for path in sorted(val.glob("*/*"))]
    torch.testing.assert_close(seen[0], torch.stack(theirs))


def test_every_kind_of_timms_validation_transform_is_followed():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 131, 3), dtype=np.uint8))
    configs = {name: timm.get_pretrained_cfg(name) for name in timm.list_pretrained()}
    kinds = {(c.crop_pct, c.crop_mode, c.interpolation): name for name, c in configs.items()}
    kinds = {kind: name for kind, name in kinds.items() if len(set(configs[name].input_size[1:])) == 1}
    assert {kind[1] for kind in kinds} == {"center", "squash", "border"}
    for name in kinds.values():
        known = known_of(f"timm/{name}", "pretrained")[0]
        ours = validation_transform(f"timm/{name}", "pretrained", known, "auto")(image)
        torch.testing.assert_close(ours[None] / 255, known.to_pixels(timms_own(name)(image)[None]), msg=name)


@pytest.mark.parametrize("version", ["IMAGENET1K_V1", "IMAGENET1K_V2"])
def test_torchvisions_validation_transform_is_followed(version):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 131, 3), dtype=np.uint8))
    known = known_of("resnet50", version)[0]
    theirs = torchvision.models.ResNet50_Weights[version].transforms()(image)
    ours = validation_transform("resnet50", version, known, "auto")(image)
    torch.testing.assert_close(ours[None] / 255, known.to_pixels(theirs[None]))


def test_no_network_says_how_to_pass_a_file(refused, config, monkeypatch):
    def offline(*arguments, **options):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    message = refused("recover", "--config", "imagenet1k-sre2l")
    assert "cannot download" in message and "give its path" in message


def test_a_teachers_own_normalisation_is_used():
    assert published("timm/vit_base_patch16_224").preprocessing.mean == (0.5, 0.5, 0.5)
    assert published("resnet18", "IMAGENET1K_V1").preprocessing.mean == (0.485, 0.456, 0.406)


def test_a_teacher_without_batchnorm_selects_and_relabels_but_does_not_optimise(refused, config):
    changes = {"teacher.model": "timm/test_vit", "teacher.weights": saved(build_model("timm/test_vit", 3, 3, 16))}
    changes["data.image_size"] = 16
    assert "rded and random" in refused("run", "--config", config, *sets(changes))
    assert redistill.run(config, "run", {**changes, "recover.method": "rded"}).val_images == 15


class SharedOutput(nn.Module):
    """Its convolution feeds a shortcut too, so it must not be folded."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x):
        x = self.conv(x)
        return (self.norm(x) + x).mean((2, 3))


@pytest.mark.parametrize(
    ("make", "left"),
    [(torchvision.models.resnet18, 0), (lambda: timm.create_model("test_efficientnet"), 0), (SharedOutput, 1)],
)
def test_folding_removes_batchnorm_and_keeps_the_logits(make, left):
    model, x = with_random_statistics(make()), torch.randn(3, 3, 32, 32)
    folded = copy.deepcopy(model)
    fold_norms(folded, x)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in folded.modules()) == left
    labeller = Labeller(
        [copy.deepcopy(model)], Preprocessing(image_size=32, mean=(0,) * 3, std=(1,) * 3), cpu_runtime(), [2, 0]
    )
    torch.testing.assert_close(labeller(x), model(x)[:, [2, 0]], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("mobilenet_v3_small", lambda: torchvision.models.mobilenet_v3_small(num_classes=10)),
        ("timm/test_vit", lambda: timm.create_model("test_vit", num_classes=10, img_size=32)),
    ],
)
def test_any_student_of_a_grey_teacher_loads_into_the_plain_model(tmp_path, name, plain):
    short = {
        "squeeze.epochs": 1,
        "recover.iterations": 1,
        "recover.ipc": 1,
        "relabel.epochs": 1,
        "runtime.device": "cpu",
    }
    report = redistill.run("quickstart", "run", {**short, "train.model": name, "data.image_size": 32})
    assert not plain().load_state_dict(student(tmp_path / "run")).missing_keys
    assert (len(report.mean), report.image_size, report.val_images, report.classes[1]) == (3, 32, 2000, "trouser")


def test_a_size_that_a_model_cannot_take_is_refused(refused, config):
    assert "alexnet cannot take 3-channel images of 16 px" in refused(
        "run", "--config", config, "--set", "train.model=alexnet"
    )


def test_squeeze_fine_tunes_given_weights_under_a_new_head(cli, config, tmp_path):
    before = build_model("convnet", 7, 3, 16)
    cli("squeeze", "--config", config, "--run-dir", "run", *sets({"squeeze.init": saved(before), "squeeze.lr": 1e-9}))
    torch.testing.assert_close(student(tmp_path / "run", "teacher")["0.weight"], before[0].weight)


def test_the_stages_run_at_224_px_with_a_hub_teacher(hub, tmp_path):
    make_images(tmp_path / "val", 1, classes=["n01440764", "n02102040", "n01532829"], size=(256, 300))
    changes = {"recover.classes": [0, 217, 482], "recover.ipc": 1, "recover.iterations": 2, "relabel.epochs": 2}
    report = redistill.run("imagenet1k-sre2l", "run", {**hub, **changes, "data.val": "val"})
    assert (report.classes, report.image_size, report.val_images) == (["n01440764", "n02102040", "n02979186"], 224, 2)


@needs_shared
def test_real_photos_are_relabelled_by_a_hub_teacher(cli, hub):
    photos = SHARED / "imagenet-photos"
    changes = {"recover.dir": photos, "relabel.epochs": 1, "train.model": "convnet"}
    printed = cli("run", "--config", "custom", "--run-dir", "run", *sets({**hub, **changes}))
    assert float(printed.split("teacher check: ")[1].split()[0]) >= 70
    assert json.loads(cli("inspect", "run", "--json"))["student"]["classes"] == sorted(os.listdir(photos))
