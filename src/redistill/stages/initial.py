"""The network that squeeze or train starts from: random, or given weights under a new head."""

from torch import nn

from redistill.models import weights
from redistill.models.registry import build_model
from redistill.recipe.schema import Network, Squeeze, Train


def initial_weights(settings: Squeeze | Train) -> str | None:
    """A backbone with random weights is not worth freezing, so `freeze` implies `pretrained`."""
    if settings.init is None and settings.freeze:
        return "pretrained"
    return settings.init


def initial_model(name: str, init: str | None, classes: int, channels: int, side: int) -> nn.Module:
    model = build_model(name, classes, channels, side)
    if init:
        head = weights.head_tensors(name, channels, side)
        weights.load_state(name, model, weights.fetch_state(name, init, side), init, fresh=head)
    return model


def model_for_checks(
    name: str, init: str | None, classes: int, channels: int, side: int
) -> tuple[nn.Module, list[Network]]:
    """The same with nothing downloaded, and the weights that were left out for that reason."""
    if init and weights.is_download(name, init):
        return build_model(name, classes, channels, side), [Network(model=name, weights=init)]
    return initial_model(name, init, classes, channels, side), []
