"""Agreement, the target and a paper's table, against values that are worked out by hand."""

import json

import numpy as np
import pytest
from PIL import Image
from support import contents, make_images, sets

import redistill
from redistill.comparison import plots, tables, worth


def student(top1, folder, train=1.0, labels="hard", **seconds):
    """The stages before train are in `folder`, and so are shared by the students that name it."""
    found = {"top1": [top1], "mean": top1, "std": None, "scored_on_overlap": False, "scored_classes": None}
    found |= {"labels": labels, "epochs": 30, "views": 1, "bytes": {"total": 1}, "baselines": {}}
    places = {stage: f"{folder}/{stage}" for stage in seconds} | {"train": f"{folder}/{top1}"}
    return found | {"stage_seconds": seconds | {"train": train}, "stage_dirs": places}


def test_spearman_and_regret():
    iq = [106, 100, 86, 101, 99, 103, 97, 113, 112, 110]
    hours = [7, 27, 2, 50, 28, 29, 20, 12, 6, 17]
    assert worth.spearman(iq, hours) == pytest.approx(
        1 - 6 * 194 / (10 * 99)
    )  # The squared rank differences sum to 194.
    # Ranks 1, 2.5, 2.5, 4 against 1, 2, 3, 4: a covariance of 4.5, and variances of 4.5 and 5.
    assert worth.spearman([10, 20, 20, 30], [1, 2, 3, 400]) == pytest.approx(4.5 / (4.5 * 5) ** 0.5)
    assert worth.spearman([5, 5], [1, 2]) is None
    assert worth.regret([1, 3, 2], [70, 72, 78]) == 6 and worth.regret([3, 3, 2], [70, 72, 78]) == 7


def test_agreement_counts_the_set_once_and_says_when_real_images_did_as_well():
    rows = []
    for lr, (distilled, random, full, converged) in enumerate([(50, 42, 60, 70), (55, 41, 69, 78), (62, 40, 65, 75)]):
        baselines = {"random": student(random, "random", train=100, squeeze=300, recover=2)}
        baselines |= {"full": student(full, "real", train=10), "converged": student(converged, "real", train=100)}
        row = student(distilled, "set", train=10, squeeze=300, recover=500)
        rows.append(row | {"settings": {"train.lr": lr}, "baselines": baselines})
    found = worth.agreement(rows)
    figures = {
        name: [one[key] for key in ("spearman", "regret", "seconds", "break_even")] for name, one in found.items()
    }
    assert figures["distilled"] == pytest.approx([0.5, 3, 800 + 3 * 10, 9])  # 800 + 9 × 10 is the first under 9 × 100.
    assert figures["random"] == pytest.approx([-0.5, 8, 2 + 3 * 100, None])
    assert figures["full"] == pytest.approx([1, 0, 30, 1])
    text = tables.as_markdown({"rows": rows, "agreement": found})
    assert "| the distilled set | 0.50 | 3.0 | 830 s | 800 s | 300 s | after 9 trials |" in text and "| never |" in text
    assert text.count("did not help") == 1 and "ranking by all real images at equal views was as good" in text
    assert "the best is train.lr=1." in text and "noise" not in text
    for row in rows:
        row["baselines"]["converged"]["std"] = 4.1
    assert "may be noise" in tables.as_markdown({"rows": rows, "agreement": found})


@pytest.mark.parametrize(("share", "ipc"), [(0.5, 1), (0.9, 10), (0.95, 50), (0.99, None)])
def test_the_target_is_the_smallest_set_that_is_enough(share, ipc):
    ceiling = {"baselines": {"converged": student(80, "real")}}
    rows = [student(top1, n) | ceiling | {"settings": {"recover.ipc": n}} for n, top1 in [(50, 77), (1, 40), (10, 72)]]
    rows.append({"settings": {"recover.ipc": 5}, "top1": [], "error": "out of memory"})
    found = worth.target(rows, share)
    answer = f"recover.ipc={ipc} is the smallest" if ipc else "The best, 50, scores 77.0 against 80.0"
    assert found["ipc"] == ipc and answer in tables.as_markdown({"rows": rows, "target": found})
    curve, *_, goal = plots.curve(rows, share).axes[0].lines
    assert curve.get_xydata().tolist() == [[1, 40], [10, 72], [50, 77]] and goal.get_ydata()[0] == 80 * share


def test_columns_have_their_best_in_bold_and_a_shared_stage_counts_once():
    scores = {("a_b", 1): 30, ("a_b", 10): 60, ("c", 1): 35, ("c", 10): 59}
    rows = [
        student(top1, ipc, train=ipc, squeeze=999, recover=100)
        | {"settings": {"train.model": model, "recover.ipc": ipc}}
        for (model, ipc), top1 in scores.items()
    ]
    assert tables.as_markdown({"rows": rows}, "recover.ipc").splitlines()[:4] == [
        "| train.model | recover.ipc=1 | recover.ipc=10 | time | shared time |",
        "|---|---|---|---|---|",
        "| a_b | 30.0 | **60.0** | 11 s | 200 s |",
        "| c | **35.0** | 59.0 | 11 s |  |",
    ]
    assert r"a\_b & 30.0 & \textbf{60.0} & 11 s & 200 s" in tables.as_latex(rows, "recover.ipc")
    assert r"10 & \textbf{60.0} & \textbf{59.0} & 120 s \\" in tables.as_latex(rows, "train.model")


@pytest.mark.parametrize(("method", "across"), [("coreset", 1), ("random", 2)])
def test_a_coreset_lists_its_files_as_it_grows_and_no_pack_does(cli, config, data, tmp_path, method, across):
    changes = {"recover.method": method, "teacher.model": "none", "train.labels": "hard", "data.val": None}
    changes |= {"recover.mosaic": across, "recover.image_size": 16 * across, "relabel.epochs": 1}
    cli("recover", "--config", config, "--run-dir", "run", *sets(changes | {"recover.ipc": 1}))
    redistill.run(config, "run", changes | {"recover.ipc": 2})
    chosen = json.loads((tmp_path / "run/images/chosen.json").read_text())
    assert len(chosen) == 6
    for name, files in chosen.items():
        photos = np.stack([Image.open(file) for file in files]).reshape(across, across, 16, 16, 3)
        np.testing.assert_array_equal(Image.open(tmp_path / "run/images" / name), np.hstack(np.hstack(photos)))
    cli("pack", "run", "--out", "set.zip")
    packed = (tmp_path / "set.zip").read_bytes()
    assert b"chosen.json" not in packed and bytes(data) not in packed
    cli("pull", "set.zip", "--out", "pulled")
    cli("verify", "pulled")


def test_fkd_labels_all_the_training_photos_and_no_held_out_one(cli, refused, data, finished, tmp_path):
    weights = finished / "teacher/model.safetensors"
    small = {"teacher.model": "convnet", "squeeze.init": weights, "train.model": "convnet", "train.init": weights}
    small |= {"data.image_size": 16, "train.image_size": 12, "relabel.epochs": 2, "runtime.precision": "fp32"}
    photos = make_images(tmp_path / "photos", 10, seed=5)
    before = contents(photos)
    printed = cli("run", "--config", "fkd", *sets(small | {"data.train": photos}))
    assert "(2 epochs of 27 images)" in printed and "on 3 validation images" in printed
    assert "will run" not in cli("run", "--run-dir", "runs/fkd") and contents(photos) == before
    cli("verify", "runs/fkd", "--teacher")
    cli("pack", "runs/fkd", "--out", "set.zip")
    assert f"Set data.train={data / 'train'}" in refused("run", "--config", "fkd", *sets(small | {"data.train": data}))
    assert "needs real images" in refused("run", "--config", "fkd", "--run-dir", "other")


@pytest.mark.parametrize(
    ("ceiling", "random", "labels", "doubts"),
    [(80, 71, "hard", []), (70, 50, "hard", ["--full-epochs"]), (80, 72, "stored", ["enough too", "a teacher"])],
)
def test_the_target_says_what_would_mislead(ceiling, random, labels, doubts):
    baselines = {"converged": student(ceiling, "real"), "random": student(random, "random")}
    rows = [student(75, "set", labels=labels) | {"settings": {"recover.ipc": 1}, "baselines": baselines}]
    (note,) = worth.target_notes(rows, worth.target(rows, 0.9))
    assert [doubt for doubt in ("--full-epochs", "enough too", "a teacher") if doubt in note] == doubts
