"""Every key of a recipe, with its type, default and description. `docs/keys.md` is made from this file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from redistill.recipe.types import (
    Area,
    AreaRange,
    Auto,
    Condition,
    Count,
    Decoding,
    Fit,
    Fraction,
    Index,
    Location,
    Mix,
    Options,
    PartName,
    Positive,
    Section,
    Seed,
    Share,
    ShiftRange,
    Side,
    Text,
    Tiles,
    Unless,
    Weight,
    Window,
)

STAGES = {"squeeze": "teacher", "experts": "experts", "recover": "images", "relabel": "labels", "train": "student"}
"""The stages in order, each with the kind of output that it makes, which is also its default folder."""

NO_TEACHER = "none"
ALL_REAL_IMAGES = Path("data.train")
ScheduleUnit = Annotated[Literal["epoch", "step"], Unless("schedule", "constant")]
_SHOWN_TO_A_TEACHER = Unless("train.labels", "hard", "image", "own")

PLAIN_IMAGES: dict[str, Any] = {"mirror": True, **Decoding()._asdict()}
"""The `data` keys that the training images decide, each with the value that a record or an identity leaves out."""
MIRRORING_STAGES = ("squeeze", "experts", "recover", "relabel")


class Data(Section):
    """The real images."""

    name: Text | None = None
    """A built-in data set, such as `fashion-mnist-subset`, `cifar10` or `cifar100`, or one that you registered."""
    root: Path = Path("data")
    """Where a named data set is kept."""
    download: bool = False
    """Whether a named data set that is missing may be downloaded."""
    train: Location | None = None
    """The training images: a folder of class folders, an archive, shards or a table. It clears a base's `name`."""
    val: Location | None = None
    """The validation images, in any of those forms. Without any, some training images are held out."""
    image_column: Text | None = None
    """The column of a table that holds the images or their paths, where several might."""
    label_column: Text | None = None
    """The column of a table that holds the labels, where several might."""
    group_column: Text | None = "auto"
    """The column of a table that names each image's patient, video or other group. A group is never on both sides of
    the held-out split. auto finds that column, and keeps near copies together too; null groups nothing."""
    unlabelled: tuple[str, ...] | Auto = "auto"
    """The labels and class folders that mean "no label". auto is `NA`, `null`, `-1`, `no_label` and the like, and
    refuses one that may be a class. With `[]`, only a blank cell has no label."""
    listing: Literal[1, 2] = 2
    """The version of the rules by which files and labels are listed. A stored run keeps its own, so that its real
    images stay the same. Version 1 passes over HEIC files, and takes masks and `no_label` for classes."""
    max_unpack_gb: Positive = 500.0
    """An archive that unpacks to more than this is refused."""
    holdout: Fraction = 0.1
    """The share of each class that is held out of training when there are no validation images."""
    memory: Path | None = None
    """The earlier run's images, which `add` keeps in the new run. They stand in for their classes' real images."""
    always_hold_out: bool = False
    """Hold those images out even beside `val`. A run sets it when it gains validation images after it has begun."""
    split_seed: Seed | None = None
    """The seed that chooses the held-out images; by default the recipe's."""
    image_size: Side | Auto = "auto"
    """The side that the teacher sees. auto is its weights' own, or else the median short side, at most 64."""
    channels: Literal[1, 3, "auto"] = "auto"
    """auto is 1 if the images are all grey and the model follows the data, and else 3."""
    mean: tuple[float, ...] | Auto = "auto"
    """Subtracted from each channel. auto is the weights' own, or else measured on 1,000 training images."""
    std: tuple[Positive, ...] | Auto = "auto"
    """Divides each channel. auto is found as for `mean`."""
    whiten: Literal["none", "zca"] = "none"
    """With `zca`, every network sees whitened images, as in MTT and DATM. It suits small images, and networks that
    start from scratch."""
    val_crop: Area | Auto = "auto"
    """The share of the short side that validation keeps, at the centre. auto is 0.875 from 128 px up with `fit: crop`,
    and else 1."""
    mirror: bool | Auto = "auto"
    """Whether an image keeps its class when it is mirrored. With false no stage mirrors, unless its own `flip` is true.
    auto is false for such classes as left and right arrows, letters and digits."""
    fit: Fit | Auto = "auto"
    """How an image becomes square. auto is `crop`, unless a quarter of the images are about twice as long as wide.
    Then it is `pad`, with black, if the classes differ in their proportions, and else `stretch`."""
    range: Window | Auto | None = "auto"
    """`[black, white]` of images with more than 8 bits, in their own units. auto is measured on 1,000 training images.
    null is 0 to 65,535, or for floats 0 to 1 or 255. 8-bit images are never changed."""
    draft_size: Count | Auto | None = "auto"
    """A large JPEG is decoded at a half, a quarter or an eighth of its size, as long as its short side keeps this many
    pixels. auto is 1.5 times the networks' side, and at least 360. null decodes in full."""
    decided: tuple[Literal["mirror", "fit", "range", "draft_size"], ...] = ()
    """The keys whose values a run chose for auto. It sets this, so that they are chosen anew for other images."""
    skip_unreadable: bool = False
    """Skip and count damaged files, rather than refuse them."""
    cache_mb: Annotated[float, Field(ge=0, le=1e9)] | Auto = "auto"
    """Decoded images that each rank keeps; auto is a quarter of its share of memory. The rest is read from disk."""

    @property
    def decoding(self) -> Decoding:
        """A key that is still auto counts as its plain value."""
        values = {name: getattr(self, name) for name in Decoding._fields}
        return Decoding(**{name: value for name, value in values.items() if value != "auto"})


class Network(Section):
    model: Text
    weights: Text


class Teacher(Section):
    """The network whose knowledge is distilled."""

    model: Text = "convnet"
    """`convnet`, `conv3`, `resnet18_small`, a torchvision name, `timm/NAME`, `hf/OWNER/NAME`, or a registered model.
    With `none` there is no teacher, and `coreset` and `best` choose by an untrained network's features."""
    weights: Text | None = None
    """A file, `pretrained` (for torchvision, its first weights), or a torchvision name such as `IMAGENET1K_V2`.
    With null, squeeze trains the teacher."""
    classes: Annotated[tuple[Text, ...], Field(min_length=2)] | None = None
    """The class names in the order of the outputs of `weights`. By default they are those that the weights carry, or
    else the sorted folders."""
    ensemble: tuple[Network, ...] = ()
    """Further teachers, as `{model: …, weights: …}`, with the same classes and normalisation. Recover takes them in
    turn, and relabel averages their logits."""


class Augmentation(Section):
    """How views are drawn from images."""

    batch_size: Annotated[int, Field(gt=0, le=2**20)] = 64
    """Views in a batch, over all ranks. Relabel's batches are the student's."""
    crop: Literal["resized", "pad", "none"] = "resized"
    """A random resized crop; a shift by up to `padding`, with black outside; or the centre square."""
    crop_scale: Annotated[AreaRange, Condition("crop", "resized")] = (0.08, 1.0)
    """The range of a resized crop's area, as a share of the image's."""
    padding: Annotated[int, Field(ge=0, le=1024), Condition("crop", "pad")] = 4
    """The largest shift of `crop: pad`, in pixels."""
    flip: bool | Auto = "auto"
    """Mirror half of the views. auto is `data.mirror`."""
    mix: Mix = "cutmix"
    """How each view is mixed with another of its batch, its partner."""
    mix_alpha: Annotated[Positive | Auto, Unless("mix", "none")] = "auto"
    """The mix's λ is drawn from Beta(α, α). auto is 1 for CutMix and 0.8 for Mixup."""
    mix_share: Annotated[Share, Unless("mix", "none")] = 1.0
    """The share of batches that are mixed."""
    repetitions: Count = 1
    """Views of each image in its batch, for one decode. An epoch has that many times the views."""
    input_repetition: Annotated[Share, Unless("mix", "none")] = 0.0
    """The share of views that are their own partner."""
    shuffle_tiles: Tiles = 1
    """Cut the image into f × f tiles, and shuffle their rows and columns before the crop, as RDED does."""
    within_tiles: Tiles = 1
    """Take the image as a mosaic of f × f tiles, and crop inside one of them. In relabel, 1 follows
    `recover.mosaic`."""
    within_tiles_share: Share = 1.0
    """The share of views that are cropped inside a tile. The others are cropped from the whole mosaic."""
    each_tile: bool = False
    """An epoch shows every tile once, as IDC's does, and not one random tile of each image."""

    @model_validator(mode="after")
    def _repetitions_fit(self) -> Self:
        if self.repetitions > self.batch_size:
            raise ValueError(f"repetitions ({self.repetitions}) must not exceed batch_size ({self.batch_size})")
        return self


class Optimisation(Section):
    """How a network is trained."""

    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
    """`muon` orthogonalises the updates of hidden weights, and leaves the rest to AdamW at the same rate."""
    lr: Positive = 0.001
    """The highest learning rate."""
    momentum: Annotated[Fraction, Unless("optimizer", "adamw")] = 0.9
    """The momentum of `sgd` and `muon`."""
    weight_decay: Weight = 0.01
    """The decay of the weights of convolutions and linear layers."""
    decay_norms: Annotated[bool, Unless("weight_decay", 0)] = False
    """Decay biases and norms too, as SRe2L's scripts for small images do."""
    schedule: Literal["cosine", "linear", "step", "multistep", "constant"] = "cosine"
    """How the learning rate falls: to zero; with `step` to a tenth after half of the epochs; or with `multistep` to a
    fifth after two thirds of them, and again after five sixths."""
    schedule_unit: ScheduleUnit = "epoch"
    """How often the learning rate changes."""
    slowdown: Annotated[float, Field(ge=1), Unless("schedule", "constant")] = 1.0
    """The schedule spans this many times the epochs, and is cut short."""
    warmup_epochs: Weight = 0.0
    """The learning rate rises from zero over this many epochs."""
    accumulation: Count = 1
    """Passes that share a batch, to save memory. There is still one step a batch."""
    ema: Fraction = 0.0
    """If above 0, the result is a moving average of the weights, with this decay."""
    sync_batchnorm: bool | Auto = "auto"
    """Share BatchNorm's statistics across GPUs. auto does so where a GPU gets under 16 images at a time. Without it,
    and on CPUs, only as many ranks train a network with BatchNorm as get 16 images each."""
    val_every: Count | Auto = "auto"
    """Epochs between validations; auto is about five a run. The last epoch is the one that is reported."""


class Supervised(Augmentation, Optimisation):
    """Training a network on the real images."""

    epochs: Count | Auto = "auto"
    """auto aims at 200,000 views (10 to 100 epochs), or at 5,000 when fine-tuning (3 to 30), or at 200,000
    with `freeze` (10 to 300). For an expert, it aims at 80,000 (3 to 50)."""
    balance: bool = True
    """Show every class equally often, however many images it has."""
    label_smoothing: Fraction = 0.0
    """The share of each target that is spread over all classes."""
    crop_scale: Annotated[AreaRange, Condition("crop", "resized")] = (0.5, 1.0)
    mix: Mix = "none"
    lr: Positive = 0.003
    weight_decay: Weight = 0.05
    schedule_unit: ScheduleUnit = "step"
    warmup_epochs: Weight = 0.5


class Squeeze(Supervised):
    """Training the teacher on the real images."""

    dir: Path | None = None
    """Where the teacher is kept; by default `teacher` in the run folder."""
    seed: Seed | None = None
    """The teacher's own seed; by default the recipe's."""
    init: Text | None = None
    """`pretrained` or a file: fine-tune those weights under a new head."""
    freeze: bool = False
    """Train only a new head, on features of each image's centre. The backbone is `init`, by default `pretrained`."""


class Experts(Supervised):
    """Training copies of `recover.student` on the real images, for an algorithm that learns from their snapshots. The
    method gives these keys their defaults."""

    dir: Path | None = None
    """Where the experts are kept; by default `experts` in the run folder."""
    seed: Seed | None = None
    """The experts' own seed; by default the recipe's."""
    runs: Annotated[int, Field(gt=0, le=1000)] = 2
    """How many experts are trained, each from first weights of its own."""
    snapshots: Annotated[int, Field(ge=2, le=1000)] = 11
    """The weights that are kept of each run, evenly spaced from its first to its last."""
    augmentation: PartName = "student"
    """What changes a view after its crop, as `train.augmentation` does. `student` is `recover.student`'s. So is `auto`,
    but for a student with none it is `crop`."""


class Student(Section):
    """The student that images are made for. A member that is auto is copied from `train`."""

    model: Text = "auto"
    augmentation: PartName = "auto"
    options: Options | Auto = "auto"
    image_size: Side | Auto | None = "auto"

    def size_for(self, image_size: int) -> int:
        """The side at which it sees a run's images of that side."""
        return self.image_size if isinstance(self.image_size, int) else image_size


class Recover(Section):
    """Making the distilled images."""

    dir: Path | None = None
    """Where the images are kept; by default `images` in the run folder. A folder of your own images is only read.
    `data.train` stands for that key's folder, so that all the real images are the set."""
    seed: Seed | None = None
    """The images' own seed; by default the recipe's."""
    method: PartName = "sre2l"
    """A preset of the keys that choose parts, such as `start`, `algorithm` and `loss`, and of the `experts`. State one
    of those beside it to vary the method."""
    algorithm: PartName = "default"
    """What takes each step. `default` is SRe2L's loop, in which Adam moves `canvas` against `loss`. The others are
    `best`, `dm`, `dsa`, `mtt`, `dance`, and registered algorithms. Setting `loss` or `canvas` chooses the default."""
    student: Student | Auto = "auto"
    """The `model`, `augmentation`, augmentation's `options` and `image_size` that an algorithm makes the images for,
    as in `recover.student.model=conv3`. auto copies them from `train` when recover first runs."""
    ipc: Annotated[int, Field(gt=0, le=100_000)] = 10
    """Images per class."""
    image_size: Side | None = None
    """The side of the saved images; by default the teacher's."""
    mosaic: Tiles | Auto = 1
    """Each saved image holds f × f tiles, which are made as separate images. Relabel then crops inside a tile. auto
    is the most that leave a tile 56 px, and half of the teacher's side. With an `algorithm` other than the default,
    auto is 2 for an even side of 32 px or more, unless a teacher is to label the student's views."""
    ipc_start: Index | None = None
    """Make only each class's images from this number up to `ipc`, so that several jobs can share a folder."""
    classes: Annotated[tuple[Index, ...], Field(min_length=1)] | None = None
    """Some of the teacher's class indices; by default those of `data.train`, or all."""
    iterations: Count = 1000
    """The steps for each group of images."""
    batch_size: Count = 100
    """Saved images that are optimised together, with all their tiles, as one group. It changes the result."""
    lr: Positive = 0.25
    """Adam's rate on the normalised pixels, times `lr_scale` and a cosine."""
    r_bn: Weight | Auto = "auto"
    """The weight of the BatchNorm statistics in the inversion loss. A number suits one teacher only. auto measures
    each layer's distances against the size of its own statistics, and so suits any. A shipped recipe's number
    holds only with that recipe's teacher."""
    first_bn_multiplier: Weight = 10.0
    """The further weight of the first BatchNorm layer."""
    tv_l2: Weight = 0.0
    """The weight of the total variation prior in the inversion loss."""
    l2_scale: Weight = 0.0
    """The weight of the L2 prior in the inversion loss."""
    crop_scale: AreaRange | None = (0.08, 1.0)
    """The range of area of each step's shared crop; null for no crop."""
    flip: bool | Auto = "auto"
    """Mirror the views half of the time. auto is `data.mirror`."""
    jitter: ShiftRange | Auto = "auto"
    """The range of each step's shared roll, in pixels. auto is 0 to a seventh of the side."""
    format: Literal["png", "jpeg", "webp", "avif", "float"] = "png"
    """How the images are saved. Later stages read the saved pixels. `float` saves PNG files, and also the unclamped
    values, on which a student with `hard` or `image` labels trains."""
    quality: Annotated[Annotated[int, Field(ge=1, le=100)] | Auto, Unless("format", "png", "float")] = "auto"
    """The quality of `jpeg`, `webp` and `avif` images. auto is 95 for `jpeg`, and else 80."""
    folders: Literal["names", "upstream"] = "names"
    """Name each class's folder after it, or as upstream does: `new007`."""
    start: PartName = "noise"
    """Where the images start: `noise`, `real`, `patches`, `coreset`, `spanning`, `herding`, `k-center`, `nearest`,
    or a registered start."""
    optimise: bool = True
    """Whether the start is optimised at all."""
    loss: PartName = "inversion"
    """What is minimised: `inversion`, `pool_probe`, `regression`, `centroid`, or a registered loss."""
    options: Options = Field(default={})
    """The keywords of the start, algorithm, canvas and loss, as in `recover.options.weight=2`."""
    views: Literal["shared", "own"] = "shared"
    """One crop, flip and roll for the whole group at each step, or a crop and flip for each image."""
    lr_scale: Positive = 1.0
    """A factor on `lr`, so that one recipe suits every method."""
    statistics: Literal["global", "class"] = "global"
    """What the inversion loss matches: the teacher's running statistics, or those of each class's real images."""
    curriculum: Literal["none", "cosine", "linear", "step"] = "none"
    """How the smallest crop shrinks from the largest to its own size, as in CDA."""
    rounds: Annotated[tuple[Area, ...], Field(min_length=1)] | Auto = (1.0,)
    """The side of each round of steps, as a share of the image's. auto is FADRM's 200, 224, 200 and 224 of 224, or
    four full-size rounds up to 64 px."""
    canvas: PartName = "pixels"
    """What is optimised: `pixels`; `levels`, a sum of images at several resolutions; `smooth`, such a sum in
    decorrelated colours under a sigmoid; or a registered canvas."""
    levels: Annotated[int, Field(ge=1, le=12)] = 1
    """The resolutions of the canvas `levels`, each half the last. A number above 1 chooses that canvas. Coarse
    changes suit more networks."""
    own_crop_scale: AreaRange = (0.5, 1.0)
    """With `views: own`, this replaces `crop_scale` and `jitter`."""
    milestone: Positive = 1.0
    """The share of the steps over which a curriculum runs."""
    residual: Share = 0.5
    """The weight with which the start is blended back in between rounds."""
    tiles: Tiles | Auto = "auto"
    """Real patches along each side of a mosaic. auto is 2 above 64 px, and else 1."""
    candidates: Count = 300
    """The real images of each class that a start chooses from, or that a loss compares with."""
    candidate_crops: Count = 5
    """The crops of each candidate that the start `patches` scores."""
    score_among: Literal["chosen", "all"] = "chosen"
    """Whether `patches` scores a crop among the classes that are distilled, as RDED does, or all the teacher's."""

    @property
    def file_format(self) -> str:
        return "png" if self.format == "float" else self.format

    @property
    def image_quality(self) -> int:
        if self.quality != "auto":
            return self.quality
        return 95 if self.format == "jpeg" else 80

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ipc_start is not None and self.ipc_start >= self.ipc:
            raise ValueError(f"ipc_start ({self.ipc_start}) must be less than ipc ({self.ipc})")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes names a class twice")
        return self


class Encoding(Section):
    """How logits are stored."""

    codec: Literal["auto", "fp32", "fp16", "int8", "topk", "pca", "predicted"] = "auto"
    """How logits become bytes. auto is `fp16` if that meets the budget, and else `pca`."""
    bytes_per_view: Positive | None = None
    """A budget for all that grows with the views, plans included. `predicted` also counts its table, spread over
    300 epochs."""
    max_mb: Positive | None = None
    """A budget for the whole folder."""
    temperature: Positive | Auto = "auto"
    """The temperature that lossy codecs are tuned and scored at. auto is `train.temperature`."""
    topk: Annotated[Count | Auto, Condition("codec", "topk")] = "auto"
    """The logits that `topk` keeps. auto is what the budget allows, or 10."""
    topk_rest: Annotated[Literal["spread", "drop"], Condition("codec", "topk")] = "spread"
    """Whether `topk` shares the other classes' probability evenly, or drops it."""
    exact_logits: Annotated[Index | Auto, Condition("codec", "auto", "pca", "predicted")] = "auto"
    """The largest logits that `pca` keeps exact. auto tries 0 to 5."""

    @property
    def tuning_temperature(self) -> float:
        """With no recipe to follow, auto is SRe2L's 20."""
        return 20.0 if self.temperature == "auto" else self.temperature

    @property
    def is_tuned(self) -> bool:
        """Whether the stored logits may depend on the temperature."""
        if self.codec == "auto":
            return bool(self.bytes_per_view or self.max_mb)
        return self.codec in ("topk", "pca", "predicted")


ENCODING_KEYS = [f"relabel.{key}" for key in Encoding.model_fields]


class Relabel(Augmentation, Encoding):
    """Drawing the student's batches, and storing the teacher's logits for them."""

    dir: Path | None = None
    """Where the labels are kept; by default `labels` in the run folder."""
    seed: Seed | None = None
    """The views' own seed; by default the recipe's."""
    epochs: Count = 300
    """Passes over the images, each with new views."""
    all_logits: bool = False
    """Keep every class's logit when the images cover only some of the teacher's."""
    teacher_mode: Annotated[Literal["eval", "train"], _SHOWN_TO_A_TEACHER] = "eval"
    """With `train`, the teacher's BatchNorm uses the statistics of the views that it is shown."""
    teacher_group: Annotated[
        Annotated[int, Field(ge=2, le=2**20)] | None, _SHOWN_TO_A_TEACHER, Unless("teacher_mode", "eval")
    ] = None
    """The views that a train-mode teacher sees at once; by default the whole batch."""
    shard_views: Count = 32768
    """The views in a file of labels, which is the unit of work for a rank, and of resuming."""


class Train(Optimisation):
    """Training the student on the distilled images."""

    dir: Path | None = None
    """Where the student is kept; by default `student` in the run folder."""
    model: Text = "convnet"
    """Any name that `teacher.model` takes."""
    seed: Seed | None = None
    """The student's own seed, for its first weights and dropout; by default the recipe's."""
    lr: Positive | Literal["own"] = 0.001  # type: ignore[assignment]
    """The highest learning rate. `own` is the one that an algorithm learnt with the images."""
    init: Text | None = None
    """`pretrained` or a file: start from those weights under a new head, with their own mean and std."""
    freeze: bool = False
    """Train only a new head. The backbone is `init`, by default `pretrained`."""
    epochs: Count | None = None
    """By default, all of relabel's."""
    image_size: Side | None = None
    """The side at which the student sees the labelled crops; by default the labels' own."""
    first_image_size: Side | None = None
    """If set, the side starts here, and grows to `image_size` in four equal parts of the training."""
    labels: Literal["stored", "online", "image", "hard", "own"] = "stored"
    """Relabel's store; the teacher, run on the same views during training; one soft label for each image or tile,
    kept with the images; or the images' own classes. `own` is `image` if the images have such labels or their method
    learns them, and else `hard`."""
    original: Annotated[Auto | Path | None, Unless("labels", "stored", "online")] = "auto"
    """An import's `original.safetensors`. With `hard` or `image` labels, the student trains on its unclipped values,
    and works in its whitening. auto is the one beside the images, if any; null trains on the PNG files."""
    augmentation: PartName = "none"
    """What changes a view after its crop: `none`, `dsa`, `idc`, `crop`, or a registered augmentation. Not for `stored`
    labels, which belong to the views as they were."""
    loss: PartName = "kl"
    """`kl`, KL(teacher ‖ student) at `temperature`; `kl_t2`, that times T²; `mse` on logits; or a registered loss."""
    options: Options = Field(default={})
    """The keywords of a registered loss or augmentation, as in `train.options.weight=2`."""
    temperature: Positive = 20.0
    """Divides both networks' logits in the KL losses."""
    hard_weight: Weight = 0.0
    """The weight of an added cross-entropy with the images' own classes."""
    reuse_epochs: Annotated[bool, Condition("labels", "stored")] = False
    """Allow more epochs than are stored, in a fresh order of batches each time round."""


class RuntimeSettings(Section):
    """How the work is done. None of it is part of a stage's identity, and a stage that resumes on the same hardware
    keeps what auto chose."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto is CUDA when present, and else the CPU."""
    precision: Literal["fp32", "bf16", "fp16"] | Auto = "auto"
    """auto is `bf16` where the hardware has it, `fp16` on older GPUs, and else `fp32`."""
    compile: bool | Auto = "auto"
    """auto compiles a stage long enough to repay it. With no compiler, one line says so, and it runs eagerly."""
    workers: Index | Auto = "auto"
    """Loader processes for each rank."""
    threads: Count | Auto = "auto"
    """torch's threads for each rank."""
    checkpoint_seconds: Weight = 300.0
    """The time between checkpoints."""


class Recipe(Section):
    seed: Seed = 0
    """Every random choice follows from it. Setting it clears a base's `data.split_seed`, and its seeds of squeeze,
    recover and relabel."""
    run_dir: Path = Path("runs/run")
    """The run folder; by default `runs/` and the recipe's name."""
    data: Data = Data()
    teacher: Teacher = Teacher()
    squeeze: Squeeze = Squeeze()
    experts: Experts = Experts()
    recover: Recover = Recover()
    relabel: Relabel = Relabel()
    train: Train = Train()
    runtime: RuntimeSettings = RuntimeSettings()

    def folder(self, stage: str) -> Path:
        """Where a stage writes."""
        chosen: Path | None = getattr(self, stage).dir
        if stage == "recover" and chosen == ALL_REAL_IMAGES and self.data.train:
            return self.data.train
        return chosen or self.run_dir / STAGES[stage]

    def seed_of(self, stage: str) -> int:
        own: int | None = getattr(self, stage).seed
        return self.seed if own is None else own

    @property
    def split_seed(self) -> int:
        return self.seed if self.data.split_seed is None else self.data.split_seed

    @property
    def student(self) -> Student:
        """`recover.student`, with each auto copied from `train`."""
        stated = Student() if self.recover.student == "auto" else self.recover.student
        return Student(**{key: getattr(self.train, key) if value == "auto" else value for key, value in stated})

    @property
    def keeps_values(self) -> bool:
        """Whether recover saves `original.safetensors` beside the image files."""
        return self.recover.format == "float" or self.data.whiten != "none"

    def flat(self) -> dict[str, Any]:
        """Every value, in JSON's types, under its dotted key."""
        return flattened(self.model_dump(mode="json"))

    @property
    def labelling(self) -> Relabel:
        """`relabel`, with a number for its temperature."""
        if self.relabel.temperature != "auto":
            return self.relabel
        return self.relabel.model_copy(update={"temperature": self.train.temperature})

    def settings(self, *names: str, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """The named keys and whole sections, for a stage's identity. Folders are never part of it.

        A stage's section brings along those of `PLAIN_IMAGES` that have another value.
        """
        values = self.flat()
        if STAGES.keys() & names:
            changed = [name for name, plain in PLAIN_IMAGES.items() if getattr(self.data, name) not in ("auto", plain)]
            names += tuple(f"data.{name}" for name in changed + ["whiten"] * (self.data.whiten != "none"))
        for stage in MIRRORING_STAGES:
            if values[f"{stage}.flip"] == "auto":
                values[f"{stage}.flip"] = bool(self.data.mirror)
        return {
            key: value
            for key, value in values.items()
            if (key in names or key.split(".")[0] in names) and key not in without and not key.endswith(".dir")
        }

    def stage_settings(self, stage: str, *others: str, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """A stage's section and the `others`. `seed` is the one that the stage uses, whichever key gave it."""
        settings = self.settings(stage, "seed", *others, without=(*without, f"{stage}.seed"))
        return settings | {"seed": self.seed_of(stage)}


def flattened(sections: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in sections.items():
        values.update({f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value})
    return values


DEFAULTS = Recipe().flat()
