"""The recipe's teacher, as later stages know it: one that squeeze trains, or one that has weights already."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import safetensors.torch
import torch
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
from redistill.store.manifest import MANIFEST, Manifest, Spec, read_manifest, require_manifest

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


@dataclass(eq=False)
class TeacherInfo:
    """The main teacher and any ensemble. Weights are first opened when a stage asks about them."""

    recipe: Recipe
    split: Split
    spec: Spec | None = None
    """Squeeze's spec, if the main teacher is in squeeze's folder, now or once squeeze has run."""
    squeezed_info: ModelInfo | None = None
    """That teacher's classes and preprocessing."""

    def __post_init__(self) -> None:
        teacher, self._folder = self.recipe.teacher, self.recipe.folder("squeeze")
        self.given = self.spec is None
        """Whether `teacher.weights` gives the main teacher, so that nobody has seen it score on these images."""
        self.is_pretrained = self.spec is None or "initial weights" in self.spec.inputs
        main = [Network(model=teacher.model, weights=str(teacher.weights))] if self.given else []
        self._given = [*main, *teacher.ensemble]
        """The networks that have weights already, with the main teacher first if it is one of them."""

    @cached_property
    def model_info(self) -> ModelInfo:
        return self.squeezed_info or _given_model_info(self._given[0], self.recipe, self.split)

    @cached_property
    def identity(self) -> str:
        networks: list[list[Any]] = [[one.model, weights.identity(one.model, one.weights)] for one in self._given]
        if self.spec:
            main = self.spec.identity
        else:
            stated_classes = [self.recipe.teacher.classes] if self.recipe.teacher.classes else []
            main = digest_of_json([*networks.pop(0), self.model_info.preprocessing.model_dump(), *stated_classes])
        return digest_of_json([main, networks]) if networks else main

    def top1(self) -> float | None:
        """What squeeze measured, if it has trained this teacher."""
        return None if self.given else self._manifest().details_as(TeacherDetails, self._folder).top1

    def origins(self) -> list[Origin]:
        """The real images that the teachers are known to have been trained on."""
        own = [*origins_of(self.spec, self._folder), *origin_of_weights(self.recipe.squeeze.init)] if self.spec else []
        return own + [origin for network in self._given for origin in origin_of_weights(network.weights)]

    def stored_features(self, split: Split) -> StoredFeatures | None:
        """The main teacher's features of these training images, if it keeps them."""
        return None if self.given else StoredFeatures.find(self._folder, training_key(split))

    def downloads(self) -> list[Network]:
        return [network for network in self._given if weights.is_download(network.model, network.weights)]

    def loaders(self) -> list[Callable[[], nn.Module]]:
        """For each network, a function that gives a new copy on the CPU."""
        squeezed = [] if self.given else [self._load_squeezed]
        return [*squeezed, *(partial(self._load, network) for network in self._given)]

    def load(self) -> list[nn.Module]:
        return [load() for load in self.loaders()]

    def try_out(self) -> tuple[list[nn.Module], list[float]]:
        """The networks, once they have been seen to run, with the FLOPs of each for one image.

        Those that are yet to be trained or downloaded have random weights.
        """
        ensemble, name, shape = self.recipe.teacher.ensemble, self.model_info.model, self.model_info.shape
        for network in ensemble:
            self._require_alike(network)
        models = []
        if self.spec:  # A stored Hugging Face teacher is loaded, since its hf/FOLDER may have gone.
            manifest = read_manifest(self._folder / MANIFEST) if family(name) == "hf" else None
            is_stored = manifest and manifest.spec.identity == self.spec.identity
            models.append(self._load_squeezed() if is_stored else build_model(name, *shape))
        absent = self.downloads()
        models += [build_model(one.model, *shape) if one in absent else self._load(one) for one in self._given]
        names = [name, *(network.model for network in ensemble)]
        return models, [try_model(*pair, *shape) for pair in zip(names, models, strict=True)]

    def _manifest(self) -> Manifest:
        return require_manifest(self._folder, "teacher", "squeeze")

    def _load(self, network: Network) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # Building draws first weights, which must not move other draws.
            state = weights.fetch_state(network.model, network.weights, self.model_info.preprocessing.image_size)
            return weights.restore(network.model, state, *self.model_info.shape, network.weights)

    def _load_squeezed(self) -> nn.Module:
        state = safetensors.torch.load(self._manifest().read_file(self._folder, MODEL))
        whitening = Whitening.taken_from(state)
        with torch.random.fork_rng(devices=[]):
            model = weights.restore(self.model_info.model, state, *self.model_info.shape, str(self._folder / MODEL))
        return Whitened(whitening, model) if whitening else model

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


def _given_model_info(network: Network, recipe: Recipe, split: Split) -> ModelInfo:
    """The classes are those of `teacher.classes`, or else of the weights, or else of the training images."""
    model, file = network.model, network.weights
    known, classes = weights.known_of(model, file)
    preprocessing = choose_preprocessing(recipe.data, split, model, known)
    if classes is None:
        classes = Classes.numbered(weights.class_count(model, file, preprocessing))
    if names := recipe.teacher.classes:
        if not len(names) == len(set(names)) == len(classes.names):
            raise RedistillError(
                f"teacher.classes has {len(set(names))} different names in {len(names)} places, but the teacher "
                f"({file}) has {len(classes.names)} outputs. Give each output a name of its own."
            )
        classes = Classes(names=names)
    if not classes.named:
        classes = _classes_in_checkpoint(file, len(classes.names), split) or classes
    if not classes.named and (train := split.listed_train) is not None:
        classes = classes.adopt(train.classes)
    return ModelInfo(model=model, classes=classes, preprocessing=preprocessing)


def _classes_in_checkpoint(file: str, count: int, split: Split) -> Classes | None:
    """None if the checkpoint's names are only the indices, or the real images go by other names."""
    path = weights.weights_file(file)
    names = read_class_names(path) if path else []
    are_indices = all(name.isdecimal() and int(name) == index for index, name in enumerate(names))
    if are_indices or not len(names) == len(set(names)) == count:
        return None
    classes = Classes(names=tuple(names), synonyms=True)
    real = split.listed_train or split.listed_val
    return classes if real is None or classes.knows_any(real.classes) else None
