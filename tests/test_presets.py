"""Each preset's loss, as a whole run logs it, beside a formula written plainly and beside stored references."""

import faults  # noqa: F401 (registers the samples' model)
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, ROOT, logged, pixels_of, plain_teacher, sets
from test_recover import batchnorm_inputs
from test_regression import plain_errors

import redistill
from redistill.labels.store import LabelStore
from redistill.runtime.context import random_state

# What release 2bbbfc8 logged at every fourth step, and at the last. `centroid` is from 1a0c9c8, `probe` from 367f4ea.
REFERENCES = {
    "sre2l": [12.4674, 11.7744, 11.8258],
    "cda": [9.6399, 12.1871, 11.459],
    "lpld": [15.059, 12.6317, 6.2747, 5.5234, 13.6651, 7.7259, 8.6898],
    "fadrm": [8.2772, 7.7764, 8.3886],
    "regression": [0.1019, 0.0893, 0.1091],
    "centroid": [0.0566, 0.0515, 0.0689],
    "probe": [0.006846, 0.005624, 0.004958],
}
WHOLE_VIEWS = {"recover.flip": False, "recover.jitter": [0, 0], "recover.own_crop_scale": [1, 1]}


@pytest.mark.parametrize("method", REFERENCES)
def test_the_losses_are_those_that_a_release_logged(tmp_path, method):
    sample = ROOT / "tests/samples/v1"
    (tmp_path / "empty.yaml").write_text("seed: 0\n")
    changes = {"data.train": sample / "real", "data.holdout": 0, "runtime.precision": "fp32", "runtime.device": "cpu"}
    changes |= {"teacher.model": "with-dropout", "teacher.weights": sample / "run/teacher/model.safetensors"}
    changes |= {"recover.method": method, "recover.ipc": 2, "recover.iterations": 8, "recover.lr": 0.05}
    redistill.run(
        "empty.yaml", "run", changes | {"recover.r_bn": 1, "relabel.epochs": 1, "train.model": "with-dropout"}
    )
    losses = logged(tmp_path / "run", "recover")
    assert losses[::4] + losses[-1:] == pytest.approx(
        REFERENCES[method], rel=2e-3, abs=1e-5 if method == "probe" else 1e-4
    )


@pytest.fixture
def first_losses(cli, config, finished, tmp_path):
    """Runs recover for one step of each group, on whole views, and returns the losses."""

    def recover(run, **settings):
        changes = {"squeeze.dir": finished / "teacher", "recover.iterations": 1, "recover.ipc": 2, **WHOLE_VIEWS}
        changes |= {"recover.crop_scale": None, "recover.batch_size": 6, "recover.r_bn": 0.5}
        cli(
            "recover",
            "--config",
            config,
            "--run-dir",
            run,
            *sets(changes | {f"recover.{k}": v for k, v in settings.items()}),
        )
        return logged(tmp_path / run, "recover")

    return recover


@pytest.fixture
def preprocessing(finished):
    return LabelStore(finished / "labels").layout.model_info.preprocessing


def noise(members):
    return torch.from_numpy(
        np.stack([random_state(0, "noise", *m).standard_normal((3, 16, 16)) for m in members])
    ).float()


def inversion_loss(model, images, targets, real=None):
    logits, layers = batchnorm_inputs(model, images)
    wanted = [(norm.running_mean, norm.running_var) for norm, _ in layers]
    if real is not None:
        wanted = [(values.mean(1), values.var(1, unbiased=False)) for _, values in batchnorm_inputs(model, real)[1]]
    distances = [
        (values.mean(1) - mean).norm() + (values.var(1, unbiased=False) - variance).norm()
        for (_, values), (mean, variance) in zip(layers, wanted, strict=True)
    ]
    return (F.cross_entropy(logits, torch.tensor(targets)) + 0.5 * (9 * distances[0] + sum(distances))).item()


def saved(folder, preprocessing):
    """In the order of a group's rows."""
    files = [
        folder / f"{name}/class{index:03d}_id{slot:03d}.png" for slot in (0, 1) for index, name in enumerate(CLASSES)
    ]
    return pixels_of(files, preprocessing)


@pytest.mark.parametrize("settings", [{"method": "sre2l"}, {"method": "cda", "crop_scale": [0.08, 1]}])
def test_sre2l_and_cdas_first_whole_crop(first_losses, finished, settings):
    start = noise([(index, slot) for slot in (0, 1) for index in range(3)])
    expected = inversion_loss(plain_teacher(finished), start, [0, 1, 2] * 2)
    assert first_losses("run", **settings) == pytest.approx([expected], rel=1e-4)


def test_lpld_matches_each_classs_own_statistics(first_losses, finished, data, preprocessing):
    expected = []
    for index, name in enumerate(CLASSES):
        real = pixels_of(sorted((data / "train" / name).iterdir()), preprocessing)
        expected.append(inversion_loss(plain_teacher(finished), noise([(index, 0), (index, 1)]), [index] * 2, real))
    assert first_losses("run", method="lpld") == pytest.approx(expected, rel=1e-4)


def test_fadrm_starts_from_rdeds_images(first_losses, finished, preprocessing, tmp_path):
    first_losses("rded", method="rded")
    expected = inversion_loss(plain_teacher(finished), saved(tmp_path / "rded/images", preprocessing), [0, 1, 2] * 2)
    assert first_losses("run", method="fadrm") == pytest.approx([expected], rel=1e-4)


def test_regression_is_fitted_to_on_all_the_groups_candidates(first_losses, finished, data, preprocessing, tmp_path):
    first_losses("start", method="regression", optimise=False)
    real = pixels_of(sorted((data / "train").rglob("*.png")), preprocessing)
    expected = plain_errors(plain_teacher(finished), saved(tmp_path / "start/images", preprocessing), real).sum().item()
    assert first_losses("run", method="regression") == pytest.approx([expected], rel=1e-3)


def test_sre2ls_images_teach_a_student_their_own_classes(cli, config, finished, tmp_path):
    """With hard labels, so that the teacher cannot make up for images of the wrong class."""
    changes = {"squeeze.dir": finished / "teacher", "recover.iterations": 60, "recover.batch_size": 9}
    changes |= {"recover.r_bn": 0.1, "relabel.epochs": 25, "train.lr": 0.005, "train.labels": "hard"}
    printed = cli("run", "--config", config, "--run-dir", "run", *sets(changes))
    assert "the teacher gets 9 of 9 images right" in printed and "warning" not in printed
    assert logged(tmp_path / "run", "train", "top1")[-1] >= 85


def test_images_that_the_teacher_gets_wrong_bring_a_warning(cli, config, finished):
    changes = {"squeeze.dir": finished / "teacher", "recover.r_bn": 1e6, "recover.iterations": 1, "recover.lr": 0.001}
    assert "recover.r_bn (1000000.0) must suit" in cli("recover", "--config", config, *sets(changes))
