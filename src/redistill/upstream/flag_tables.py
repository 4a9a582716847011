"""The flags of upstream's scripts, by the stage that takes them. A key lists one flag's spellings."""

VALUES: dict[str, dict[str, str | None]] = {
    "recover": {
        "--arch-name": "teacher.model",
        "--arch-path": "teacher.weights",
        "--exp-name": None,
        "--syn-data-path": None,
        "--batch-size": "recover.batch_size",
        "--iteration": "recover.iterations",
        "--lr": "recover.lr",
        "--jitter --image_shifting": None,
        "--r-bn": "recover.r_bn",
        "--first-bn-multiplier": "recover.first_bn_multiplier",
        "--tv-l2": "recover.tv_l2",
        "--l2-scale": "recover.l2_scale",
        "--ipc-start": "recover.ipc_start",
        "--ipc-end --ipc": "recover.ipc",
        "--num-classes": None,
        "--easy2hard-mode": None,
        "--milestone": None,
    },
    "relabel": {
        "--data": "recover.dir",
        "-a --arch": "teacher.model",
        "-b --batch-size": "relabel.batch_size",
        "-j --workers": "runtime.workers",
        "--epochs": "relabel.epochs",
        "--fkd-seed": "seed",
        "--input-size": "data.image_size",
        "--min-scale-crops": None,
        "--max-scale-crops": None,
        "--fkd-path": "relabel.dir",
        "--mode": None,
        "--mix-type": "relabel.mix",
        "--mixup": None,
        "--cutmix": None,
    },
    "train": {
        "--train-dir --syn-data-path": "recover.dir",
        "--val-dir": "data.val",
        "--output-dir": "train.dir",
        "--fkd-path": "relabel.dir",
        "--model": "train.model",
        "--teacher-model": "teacher.model",
        "--teacher-path": "teacher.weights",
        "--IPC --ipc --image-per-class": None,
        "--batch-size": None,
        "--gradient-accumulation-steps": "train.accumulation",
        "--epochs": "train.epochs",
        "-j --workers": "runtime.workers",
        "--opt": "train.optimizer",
        "-lr --learning-rate --lr": None,
        "--momentum": "train.momentum",
        "--weight-decay": None,
        "--adamw-lr": None,
        "--adamw-weight-decay": None,
        "--lr-scheduler": None,
        "--lr-warmup-epochs": "train.warmup_epochs",
        "-T --temperature": "train.temperature",
        "--mix-type": None,
        "--mixup": None,
        "--cutmix": None,
        "--fkd_seed --fkd-seed": None,
    },
}
"""Each flag that takes a value, with its recipe key. Those with None are combined or checked by code."""

WHOLE_NUMBERS: dict[str, dict[str, tuple[int, int]]] = {
    "recover": {"--num-classes": (1, 10**6)},
    "relabel": {},
    "train": {
        "--batch-size": (0, 2**63 - 1),
        "--gradient-accumulation-steps": (1, 2**63 - 1),
        "--fkd_seed": (0, 2**63 - 1),
        "--IPC": (1, 2**63 - 1),
    },
}
"""The range of each number that code uses before the recipe has checked it."""

SWITCHES: dict[str, dict[str, dict[str, str]]] = {
    "recover": {},
    "relabel": {"--use-fp16": {"relabel.codec": "fp16"}},
    "train": {"--cos": {"train.schedule": "cosine"}, "--sgd": {"train.optimizer": "sgd"}},
}

_TORCHRUN = "torchrun starts the ranks"
_GPUS = "CUDA_VISIBLE_DEVICES chooses the GPUs"
_TENSORBOARD = "logs go to TensorBoard"
IGNORED: dict[str, dict[str, str]] = {
    "recover": {
        **dict.fromkeys(
            ["--verifier", "--verifier-arch", "--verifier-path", "--verifier-arch-path"], "there is no verifier"
        ),
        **dict.fromkeys(["--store-best-images", "--store-last-images"], "the images are always saved"),
        **dict.fromkeys(["--world-size", "--dist-url", "--dist-backend"], _TORCHRUN),
        **dict.fromkeys(["--wandb-key", "--print_period"], _TENSORBOARD),
        "--G": _GPUS,
    },
    "relabel": {
        "--seed": "--fkd-seed decides every view",
        "--gpu": _GPUS,
        **dict.fromkeys(
            ["--world-size", "--rank", "--dist-url", "--dist-backend", "--multiprocessing-distributed"], _TORCHRUN
        ),
    },
    "train": {
        **dict.fromkeys(["--start-epoch", "--resume"], "the same command resumes by itself"),
        "--keep-topk": "it did nothing upstream either",
        **dict.fromkeys(["--wandb-project", "--wandb-api-key"], _TENSORBOARD),
        **dict.fromkeys(["--lr-warmup-method", "--lr-warmup-decay"], "the warm-up is linear, from 0"),
    },
}
"""Each flag that has no meaning here, with the reason."""

IGNORED_SWITCHES = (
    "--verifier",
    "--store-best-images",
    "--store-last-images",
    "--multiprocessing-distributed",
    "--resume",
)
"""Those of them that take no value."""
