"""The recipe's teacher: one that squeeze trains, a hub's, or the user's file."""

from functools import cached_property

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import nn

from redistill.errors import RedistillError
from redistill.models import weights
from redistill.models.card import Card, Classes, Preprocessing
from redistill.models.registry import build_model, family, input_channels, try_model
from redistill.recipe.schema import Network, Recipe
from redistill.sources.split import Split
from redistill.store.files import digest_of_file, digest_of_json, read_notes
from redistill.store.manifest import MANIFEST, Manifest, Spec, read_manifest, require_manifest

MODEL = "model.safetensors"
_LARGEST_FROM_SCRATCH = 64


class TeacherDetails(BaseModel):
    card: Card
    top1: float | None = None
    top5: float | None = None
    val_images: int = 0


def choose_preprocessing(recipe: Recipe, data: Split, model: str, known: Preprocessing | None) -> Preprocessing:
    """What the recipe states, then what is `known` of the weights, then what the training images show."""
    settings = recipe.data

    def measured(key: str) -> Split:
        if data.listed_train is None:
            raise RedistillError(f"{key} is auto, but neither the weights nor any data.train say what it is. Set it.")
        return data

    channels = 0 if settings.channels == "auto" else int(settings.channels)
    if not channels:
        stated = [len(values) for values in (settings.mean, settings.std) if values != "auto"]
        channels = (
            known.channels
            if known
            else 1
            if stated == [1, 1]
            else 3
            if 3 in stated
            else measured("data.mean").channels()
        )
    count = input_channels(model, channels)
    size = settings.image_size
    if size == "auto":
        size = known.image_size if known else min(measured("data.image_size").typical_side(), _LARGEST_FROM_SCRATCH)
    values = {}
    for place, (name, stated_values) in enumerate((("mean", settings.mean), ("std", settings.std))):
        if stated_values != "auto":
            values[name] = stated_values
        else:
            values[name] = getattr(known, name) if known else measured(f"data.{name}").mean_and_std(count)[place]
        if len(values[name]) not in (1, count):
            raise RedistillError(f"data.{name} has {len(values[name])} values, but {model} takes {count} channels")
    return Preprocessing(image_size=size, **{name: tuple(v) * (count // len(v)) for name, v in values.items()})


def known_of(network: Network) -> tuple[Preprocessing | None, Classes | None]:
    """What the weights say of themselves, or else the conventions of their model's family."""
    if (path := weights.weights_file(network.weights)) is None:
        hub = weights.published(network.model, network.weights)
        classes = Classes.imagenet() if hub.num_classes == 1000 else Classes.numbered(max(hub.num_classes, 1))
        return Preprocessing(image_size=hub.image_size, mean=hub.mean, std=hub.std), classes
    try:
        card = Card.model_validate(read_notes(path))
        return card.preprocessing, card.classes
    except ValidationError:
        if family(network.model) == "registered":
            return None, None
        hub = weights.published(network.model)
        return Preprocessing(image_size=hub.image_size, mean=hub.mean, std=hub.std), None


def weights_identity(name: str) -> str:
    path = weights.weights_file(name)
    return name.lower() if path is None else digest_of_file(path)


class Teachers:
    """The teacher and any ensemble. `expect` stands in for a teacher that squeeze has yet to train."""

    def __init__(self, recipe: Recipe, data: Split) -> None:
        self._recipe, self._data, self._folder = recipe, data, recipe.folder("squeeze")
        given = recipe.teacher.weights
        self.given = None if given is None else Network(model=recipe.teacher.model, weights=given)
        self._expected: tuple[Spec, Card] | None = None
        self._states: dict[Network, weights.State] = {}

    def expect(self, spec: Spec, card: Card) -> None:
        self._expected = spec, card

    @property
    def available(self) -> bool:
        return bool(self.given or self._expected or read_manifest(self._folder / MANIFEST))

    @cached_property
    def _manifest(self) -> Manifest:
        return require_manifest(self._folder, "teacher", "squeeze")

    @cached_property
    def identity(self) -> str:
        if self.given:
            main = digest_of_json(
                [self.given.model, weights_identity(self.given.weights), self.card.preprocessing.model_dump()]
            )
        else:
            main = (self._expected[0] if self._expected else self._manifest.spec).identity
        others = [[network.model, weights_identity(network.weights)] for network in self._recipe.teacher.ensemble]
        return digest_of_json([main, others]) if others else main

    @cached_property
    def card(self) -> Card:
        if self.given is None:
            return self._expected[1] if self._expected else self._manifest.details_as(TeacherDetails, self._folder).card
        name = self.given.model
        known, classes = known_of(self.given)
        preprocessing = choose_preprocessing(self._recipe, self._data, name, known)
        if classes is None:
            state = self._state(self.given, preprocessing)
            heads = weights.head_tensors(name, preprocessing.channels, preprocessing.image_size)
            # Weights that lack the head are refused, with the likely model, when they are loaded.
            classes = Classes.numbered(next((len(state[key]) for key in reversed(heads) if key in state), 1))
        if not classes.named and (train := self._data.listed_train) is not None:
            classes = classes.adopt(train.classes)
        return Card(model=name, classes=classes, preprocessing=preprocessing)

    def _state(self, network: Network, preprocessing: Preprocessing) -> weights.State:
        if network not in self._states:
            self._states[network] = weights.fetch_state(network.model, network.weights, preprocessing.image_size)
        return self._states[network]

    def load(self) -> list[nn.Module]:
        """New copies, on the CPU. A teacher that is only expected has random weights, which is enough for checks."""
        card, preprocessing = self.card, self.card.preprocessing
        shape = (len(card.classes.names), preprocessing.channels, preprocessing.image_size)
        models = [build_model(card.model, *shape)]
        if self.given:
            weights.load_state(card.model, models[0], self._state(self.given, preprocessing), self.given.weights)
        elif not self._expected:
            state = safetensors.torch.load(self._manifest.read_file(self._folder, MODEL))
            weights.load_state(card.model, models[0], state, str(self._folder / MODEL))
        for network in self._recipe.teacher.ensemble:
            own = known_of(network)[0] or preprocessing
            if (own.mean, own.std) != (preprocessing.mean, preprocessing.std):
                raise RedistillError(
                    f"teacher.ensemble: {network.model} takes mean {own.mean} and std {own.std}, "
                    f"but {card.model} takes "
                    f"{preprocessing.mean} and {preprocessing.std}. All teachers see the same normalised images."
                )
            models.append(build_model(network.model, *shape))
            weights.load_state(network.model, models[-1], self._state(network, preprocessing), network.weights)
        return models

    def try_out(self) -> tuple[list[nn.Module], list[float]]:
        """The teachers, once they have been seen to run, with the FLOPs of each for one image."""
        card, models = self.card, self.load()
        names = [card.model, *(network.model for network in self._recipe.teacher.ensemble)]
        shape = (len(card.classes.names), card.preprocessing.channels, card.preprocessing.image_size)
        return models, [try_model(name, model, *shape) for name, model in zip(names, models, strict=True)]
