"""The recipe's teacher, as later stages know it: one that squeeze trains, or one that has weights already."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from redistill.errors import RedistillError
from redistill.jobs.networks import choose_preprocessing
from redistill.jobs.origins import Origin, origin_of_weights, origins_of
from redistill.models import weights
from redistill.models.classes import Classes
from redistill.models.files import read_class_names
from redistill.models.info import ModelInfo
from redistill.models.registry import build_model, family, try_model
from redistill.models.whitening import Whitened, Whitening
from redistill.recipe.schema import Network, Recipe
from redistill.sources.split import Split
from redistill.store.features import StoredFeatures
from redistill.store.files import digest_of_json
from redistill.store.manifest import MANIFEST, Spec, read_manifest, require_manifest

MODEL = "model.safetensors"


def training_key(split: Split) -> str:
    """Under which a teacher keeps its features of these training images."""
    return digest_of_json([split.train_identity("the teacher's features", split.seed), split.seed, len(split.train)])


class TeacherDetails(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    model_info: ModelInfo = Field(alias="card")
    top1: float | None = None
    top5: float | None = None
    val_images: int = 0


class TeacherInfo(ABC):
    """The main teacher and any ensemble."""

    model_info: ModelInfo
    given = False
    """Whether its weights come from elsewhere, so that nobody has seen it score on these images."""
    is_pretrained = True
    """Unless squeeze trains it from scratch."""

    def __init__(self, recipe: Recipe) -> None:
        self.ensemble = recipe.teacher.ensemble
        self._given = self.ensemble
        """The networks that have weights already, with the main teacher first if it is one of them."""

    @abstractmethod
    def _main_identity(self) -> str: ...

    @cached_property
    def identity(self) -> str:
        others = [[network.model, weights.identity(network.model, network.weights)] for network in self.ensemble]
        return digest_of_json([self._main_identity(), others]) if others else self._main_identity()

    def top1(self) -> float | None:
        """What squeeze measured, if it has trained this teacher."""
        return None

    def validation_transform(self, val_crop: float | str) -> Callable[[Image.Image], torch.Tensor] | None:
        """Its own library's resize and crop, if it has one."""
        return None

    def origins(self) -> list[Origin]:
        """The real images that it is known to have been trained on."""
        return [origin for network in self._given for origin in origin_of_weights(network.weights)]

    def stored_features(self, split: Split) -> StoredFeatures | None:
        """The main teacher's features of these training images, if it keeps them."""
        return None

    def downloads(self) -> list[Network]:
        return [network for network in self._given if weights.is_download(network.model, network.weights)]

    def loaders(self) -> list[Callable[[], nn.Module]]:
        """For each network, a function that gives a new copy on the CPU."""
        return [partial(self._load, network) for network in self._given]

    def load(self) -> list[nn.Module]:
        return [load() for load in self.loaders()]

    def try_out(self) -> tuple[list[nn.Module], list[float]]:
        """The networks, once they have been seen to run, with the FLOPs of each for one image.

        Those that are yet to be trained or downloaded have random weights.
        """
        for network in self.ensemble:
            self._require_alike(network)
        models, names = self._for_checks(), [self.model_info.model, *(network.model for network in self.ensemble)]
        return models, [try_model(*pair, *self.model_info.shape) for pair in zip(names, models, strict=True)]

    def _load(self, network: Network) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not move other draws.
            state = weights.fetch_state(network.model, network.weights, self.model_info.preprocessing.image_size)
            return weights.restore(network.model, state, *self.model_info.shape, network.weights)

    def _for_checks(self) -> list[nn.Module]:
        absent, shape = self.downloads(), self.model_info.shape
        return [build_model(one.model, *shape) if one in absent else self._load(one) for one in self._given]

    def _require_alike(self, network: Network) -> None:
        model_info, ours = self.model_info, self.model_info.preprocessing
        theirs, classes = weights.known_of(network.model, network.weights)
        if theirs and (theirs.mean, theirs.std) != (ours.mean, ours.std):
            raise RedistillError(
                f"teacher.ensemble: {network.model} takes mean {theirs.mean} and std {theirs.std}, but "
                f"{model_info.model} takes {ours.mean} and {ours.std}. All teachers see the same normalised images."
            )
        if classes and (conflict := model_info.classes.conflict(classes)):
            raise RedistillError(
                f"teacher.ensemble: {network.weights} has other classes than the teacher: {conflict}. "
                "Their logits are averaged, so they need the same classes in the same order."
            )


class SqueezedTeacher(TeacherInfo):
    """In squeeze's folder, now or once squeeze has run."""

    def __init__(self, recipe: Recipe, spec: Spec, model_info: ModelInfo) -> None:
        super().__init__(recipe)
        self.model_info = model_info
        self._folder: Path = recipe.folder("squeeze")
        self._init = recipe.squeeze.init
        self.is_pretrained = "initial weights" in spec.inputs
        self._spec = spec

    def _main_identity(self) -> str:
        return self._spec.identity

    def top1(self) -> float | None:
        return require_manifest(self._folder, "teacher", "squeeze").details_as(TeacherDetails, self._folder).top1

    def origins(self) -> list[Origin]:
        return [*origins_of(self._spec, self._folder), *origin_of_weights(self._init), *super().origins()]

    def stored_features(self, split: Split) -> StoredFeatures | None:
        return StoredFeatures.find(self._folder, training_key(split))

    def loaders(self) -> list[Callable[[], nn.Module]]:
        return [self._load_trained, *super().loaders()]

    def _load_trained(self) -> nn.Module:
        data = require_manifest(self._folder, "teacher", "squeeze").read_file(self._folder, MODEL)
        state, origin = safetensors.torch.load(data), str(self._folder / MODEL)
        whitening = Whitening.taken_from(state)
        with torch.random.fork_rng(devices=[]):
            model = weights.restore(self.model_info.model, state, *self.model_info.shape, origin)
        return Whitened(whitening, model) if whitening else model

    def _for_checks(self) -> list[nn.Module]:
        manifest = read_manifest(self._folder / MANIFEST) if family(self.model_info.model) == "hf" else None
        if manifest and manifest.spec.identity == self._spec.identity:  # It is stored, and its hf/FOLDER may have gone.
            return [self._load_trained(), *super()._for_checks()]
        return [build_model(self.model_info.model, *self.model_info.shape), *super()._for_checks()]


def _renamed(classes: Classes, names: tuple[str, ...], file: str) -> Classes:
    if not len(names) == len(set(names)) == len(classes.names):
        raise RedistillError(
            f"teacher.classes has {len(set(names))} different names in {len(names)} places, but the teacher "
            f"({file}) has {len(classes.names)} outputs. Give each output a name of its own."
        )
    return Classes(names=names)


class GivenTeacher(TeacherInfo):
    """A hub's or the user's weights. They are first opened when a stage asks about them."""

    given = True

    def __init__(self, recipe: Recipe, network: Network, split: Split) -> None:
        super().__init__(recipe)
        self._data = recipe.data
        self._stated_classes = recipe.teacher.classes
        self._network = network
        self._given = (network, *self.ensemble)
        self._split = split

    @cached_property
    def model_info(self) -> ModelInfo:  # type: ignore[override]
        model, file = self._network.model, self._network.weights
        known, classes = weights.known_of(model, file)
        preprocessing = choose_preprocessing(self._data, self._split, model, known)
        if classes is None:
            classes = Classes.numbered(weights.class_count(model, file, preprocessing))
        if self._stated_classes:
            classes = _renamed(classes, self._stated_classes, file)
        if not classes.named:
            classes = self._carried(classes)
        if not classes.named and (train := self._split.listed_train) is not None:
            classes = classes.adopt(train.classes)
        return ModelInfo(model=model, classes=classes, preprocessing=preprocessing)

    def _carried(self, numbered: Classes) -> Classes:
        """The names in the checkpoint, unless they are only the indices, or the real images go by other names."""
        path = weights.weights_file(self._network.weights)
        names = read_class_names(path) if path else []
        are_indices = all(name.isdecimal() and int(name) == index for index, name in enumerate(names))
        if are_indices or not len(names) == len(set(names)) == len(numbered.names):
            return numbered
        carried = Classes(names=tuple(names), synonyms=True)
        real = self._split.listed_train or self._split.listed_val
        return carried if real is None or carried.knows_any(real.classes) else numbered

    def validation_transform(self, val_crop: float | str) -> Callable[[Image.Image], torch.Tensor] | None:
        network = self._network
        return weights.validation_transform(network.model, network.weights, self.model_info.preprocessing, val_crop)

    def _main_identity(self) -> str:
        of_weights = weights.identity(self._network.model, self._network.weights)
        parts = [self._network.model, of_weights, self.model_info.preprocessing.model_dump()]
        return digest_of_json([*parts, self._stated_classes] if self._stated_classes else parts)
