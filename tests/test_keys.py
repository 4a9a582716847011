"""Every recipe key is changed, and must change the result, bring a notice, or be refused."""

import shutil
from pathlib import Path

import pytest
from command_sequences import RECIPE, command
from support import contents, make_images, sets, write_recipe

from redistill.labels.store import LabelStore
from redistill.recipe.schema import DEFAULTS, STAGES

CHANGE_NOTHING = {
    "run_dir": "a place",
    **{f"{stage}.dir": "a place" for stage in STAGES},
    "data.whiten": "test_algorithms.py changes it",
    "data.group_column": "where no images belong together; test_groups.py has some that do",
    **dict.fromkeys(["data.fit", "data.range", "data.draft_size"], "for square 8-bit PNG files; see test_images.py"),
    **dict.fromkeys(["data.unlabelled", "data.listing"], "test_forms.py has data that it changes"),
    "data.memory": "only `add` makes one, as in test_adding.py",
    "data.decided": "a record",
    **{key: "SRe2L has no experts; test_algorithms.py changes them" for key in DEFAULTS if key.startswith("experts.")},
    "data.cache_mb": "what is not cached is read from disk",
    "data.skip_unreadable": "while every image is readable; test_folders.py has one that is not",
    "squeeze.val_every": "only the curves show it",
    "train.val_every": "only the curves show it",
    "relabel.temperature": "with a lossless codec, only the reported loss of signal follows it",
    **dict.fromkeys(["runtime.device", "runtime.compile", "runtime.workers", "runtime.threads"], "how work is done"),
    "runtime.checkpoint_seconds": "how work is done",
}
OF_VIEWS = {"batch_size": 3, "crop": "none", "crop_scale": [0.2, 0.3], "padding": 1, "flip": False, "mix": "mixup"}
OF_VIEWS |= {"mix_alpha": 9, "repetitions": 2, "input_repetition": 1, "shuffle_tiles": 2, "within_tiles": 2}
OF_VIEWS |= {"within_tiles_share": 0.5, "seed": 7, "epochs": 3}
OF_VIEWS |= {"mix_share": 0, "each_tile": True}
OF_TRAINING = {"optimizer": "sgd", "lr": 0.5, "momentum": 0.1, "weight_decay": 5, "schedule": "constant"}
OF_TRAINING |= {"slowdown": 3, "warmup_epochs": 9, "accumulation": 2, "ema": 0.9, "sync_batchnorm": True}
OF_TRAINING |= {"init": "base/teacher/model.safetensors", "freeze": True, "decay_norms": True}
BY_SECTION = {
    "data": {"name": "fashion-mnist", "root": "elsewhere", "download": True, "train": "val", "val": "val"}
    | {"image_column": "a", "label_column": "b", "max_unpack_gb": 1, "holdout": 0.6, "always_hold_out": True}
    | {"split_seed": 7, "image_size": 8, "channels": 1, "mean": [0.1], "std": [0.9], "val_crop": 0.3, "mirror": False},
    "teacher": {"model": "convnet", "weights": "base/student/model.safetensors", "classes": "[cat, ant, bee]"}
    | {"ensemble": "[{model: speck, weights: base/student/model.safetensors}]"},
    "squeeze": OF_VIEWS | OF_TRAINING | {"schedule_unit": "epoch", "balance": False, "label_smoothing": 0.5},
    "recover": {"seed": 7, "method": "rded", "ipc": 3, "ipc_start": 1, "classes": [0, 1], "iterations": 5}
    | {"batch_size": 2, "lr": 0.5, "r_bn": 9, "first_bn_multiplier": 900, "tv_l2": 1, "l2_scale": 1, "flip": False}
    | {"crop_scale": None, "jitter": [1, 2], "format": "jpeg", "quality": 9, "folders": "upstream"}
    | {"start": "real", "optimise": False, "loss": "regression", "options": "{students: 1}", "views": "own"}
    | {"statistics": "class", "curriculum": "step", "rounds": [0.7, 1], "levels": 2, "own_crop_scale": [0.2, 0.3]}
    | {"milestone": 0.5, "residual": 0.1, "tiles": 2, "candidates": 1, "candidate_crops": 1}
    | {"lr_scale": 2, "image_size": 8, "mosaic": 2, "canvas": "smooth"}
    | {"algorithm": "nothing", "student": "{model: conv3}", "score_among": "all"},
    "relabel": OF_VIEWS
    | {"codec": "int8", "bytes_per_view": 1, "max_mb": 0.001, "topk": 1, "topk_rest": "drop", "exact_logits": 1}
    | {"all_logits": True, "teacher_mode": "train", "teacher_group": 2, "shard_views": 4},
    "train": OF_TRAINING
    | {"schedule_unit": "step", "model": "convnet", "seed": 7, "epochs": 1, "image_size": 8, "first_image_size": 4}
    | {
        "labels": "hard",
        "loss": "mse",
        "options": "{temperature: 1}",
        "temperature": 1,
        "hard_weight": 1,
        "reuse_epochs": True,
    }
    | {"augmentation": "dsa", "original": "nothing"},
    "runtime": {"precision": "bf16"},
}
CHANGES = {"seed": 7} | {f"{name}.{key}": value for name, keys in BY_SECTION.items() for key, value in keys.items()}
REFUSED = {"data.name": "cannot find fashion-mnist", "squeeze.freeze": "no pretrained", "train.freeze": "no pretrained"}
REFUSED |= {key: key for key in ("relabel.bytes_per_view", "relabel.max_mb")}  # These budgets are too small.
REFUSED |= {"recover.algorithm": "nothing is registered"}
ACTS_BESIDE = {"train.augmentation": {"train.labels": "hard"}, "recover.options": {"recover.loss": "pool_probe"}}
SHOWN_BY_A_NEW_RUN = ("runtime.precision", "recover.ipc_start")
BASE = RECIPE | {"recover.r_bn": 1}  # Under auto, the only BatchNorm layer of this teacher has the whole weight anyway.
BASE |= {"recover.method": "sre2l", "recover.ipc": 2, "recover.iterations": 4, "squeeze.epochs": 2}
BASE |= {"squeeze.batch_size": 4, "relabel.batch_size": 4, "relabel.epochs": 2}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    root = tmp_path_factory.mktemp("keys")
    make_images(root / "photos", 4, size=(6, 6))
    make_images(root / "val", 3, size=(6, 6), seed=1)
    write_recipe(root / "tiny.yaml", BASE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert command("run", "--config", "tiny.yaml", "--run-dir", "base")[0] == 0
    return root


def result(folder):
    """Without the manifest, which would show a changed key even if it did nothing."""
    if folder.endswith("labels"):  # A shard's digests follow from the settings too.
        store = LabelStore(Path(folder))
        return [store.layout.shard_batches, *((plan.pack(), logits.tobytes()) for plan, logits in store)]
    return {name: data for name, data in contents(Path(folder)).items() if name != "manifest.json"}


def test_every_key_is_changed_here_or_listed_as_changing_nothing():
    assert sorted([*CHANGES, *CHANGE_NOTHING]) == sorted(DEFAULTS)


@pytest.mark.parametrize("key", CHANGES)
def test_a_changed_key_acts_or_the_user_is_told(start, tmp_path, key):
    shutil.copytree(start, tmp_path, dirs_exist_ok=True)
    shutil.copytree("base", "run")
    section = key.split(".")[0]
    stage = section if section in STAGES else {"data.val_crop": "train", "teacher.ensemble": "recover"}.get(key, "run")
    if key in SHOWN_BY_A_NEW_RUN:
        shutil.rmtree("run")
        stage = "run"
    flags, beside = ["--config", "tiny.yaml", "--overwrite"], ACTS_BESIDE.get(key, {})
    if beside:
        assert command(stage, *flags, "--run-dir", "base", *sets(beside))[0] == 0
    status, printed = command(stage, *flags, "--run-dir", "run", *sets(beside | {key: CHANGES[key]}))
    kind = STAGES.get(stage, "student")
    told = any(
        line.startswith("notice: no effect") and key in line.rpartition(": ")[2].split(", ")
        for line in printed.splitlines()
    )
    if key in REFUSED:
        assert status == 2 and REFUSED[key] in printed, printed
    else:
        assert status == 0 and told != (result(f"run/{kind}") != result(f"base/{kind}")), printed
