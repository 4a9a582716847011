"""Other people's checkpoints and class names."""

import argparse
import copy
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support import with_random_statistics
from timm.data import ImageNetInfo
from torch import nn

from redistill import RedistillError, register_model
from redistill.jobs.networks import initial_model
from redistill.models import registry, weights
from redistill.models.classes import Classes
from redistill.models.info import Preprocessing
from redistill.models.registry import build_model

PLAIN = Preprocessing(image_size=32, mean=(0,) * 3, std=(1,) * 3)


def loaded(name, file):
    """The way in which a teacher is loaded."""
    count = weights.class_count(name, file, PLAIN)
    return weights.restore(name, weights.fetch_state(name, file, 32), count, 3, 32, file).eval()


def assert_same_logits(one, other):
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(one(images), other(images), rtol=0, atol=0)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def with_head(state, body, head):
    return {
        (head + key.removeprefix("classifier.") if key.startswith("classifier.") else body + key): value
        for key, value in state.items()
    }


@pytest.fixture
def network():
    return build_model("conv3_in", 5, 3, 32).eval()


def test_the_papers_convnet_gives_what_their_group_norm_does(network):
    theirs = copy.deepcopy(network)
    for at in (1, 5, 9):
        nn.init.normal_(network.features[at].weight)
        nn.init.normal_(network.features[at].bias)
        theirs.features[at] = nn.GroupNorm(128, 128)
    theirs.load_state_dict(network.state_dict())
    images = torch.randn(3, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    results = []
    for model in (network, theirs):
        logits = model.double()(images.double())  # In fp32, rounding can put a value on the other side of a ReLU.
        results.append([logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))])
    torch.testing.assert_close(*results)


LAYOUTS = {
    "lightning": lambda s: {"state_dict": {**prefixed("model.", s), "loss.weight": torch.ones(5)}, "epoch": 3},
    "mmpretrain": lambda s: {"state_dict": with_head(s, "backbone.", "head.fc."), "meta": {}},
    "head after dropout": lambda s: with_head(s, "", "classifier.1."),
    "wrapped, with another head": lambda s: with_head(s, "net.encoder.", "net.linear."),
    "averaged": lambda s: {**prefixed("module.", s), "n_averaged": torch.tensor(4)},
    "class names beside": lambda s: {"model": s, "classes": np.array(["ant", "bee"]), "tag": np.bytes_(b"a")},
    "unusual key": lambda s: {"weights": s, "best": torch.tensor(0.5), "args": argparse.Namespace()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_libraries_checkpoints_give_the_same_logits(network, layout):
    torch.save(LAYOUTS[layout](network.state_dict()), "file.pt")
    assert_same_logits(loaded("conv3_in", "file.pt"), network)


@pytest.mark.parametrize(
    "extra", [{"classifier.0.weight": torch.ones(2048, 2048)}, {"classifier.0.running_mean": torch.ones(2048)}]
)
def test_a_head_of_several_layers_does_not_fit_but_can_be_replaced(network, extra):
    torch.save(with_head(network.state_dict(), "", "classifier.2.") | extra, "file.pt")
    with pytest.raises(RedistillError, match="does not fit conv3_in: the model has no classifier"):
        loaded("conv3_in", "file.pt")
    new = build_model("conv3_in", 2, 3, 32)
    state = weights.fetch_state("conv3_in", "file.pt", 32)
    weights.load_state("conv3_in", new, state, "file.pt", weights.head_tensors("conv3_in", 3, 32))
    assert_same_logits(new.features, network.features)


def test_a_backbone_is_refused_as_a_teacher_with_the_way_to_train_a_head(network):
    torch.save(prefixed("features.", network.features.state_dict()), "file.pt")
    towers = ("vit_small_patch14_dinov2", "vit_base_patch16_clip_224.openai", "vit_pe_core_tiny_patch16_384")
    for model, given in (("conv3_in", "file.pt"), *((f"timm/{name}", "pretrained") for name in towers)):
        assert weights.known_of(model, given)[1] is None
        with pytest.raises(RedistillError, match=f"no classifier.*squeeze.init={given}"):
            weights.class_count(model, given, PLAIN)


@pytest.mark.parametrize(
    ("layout", "other"),
    [
        (lambda a, b: {"state_dict_ema": b, "state_dict": a}, "state_dict_ema"),
        (lambda a, b: {"state_dict": prefixed("model.", a) | prefixed("ema.module.", b)}, "ema.module"),
    ],
)
def test_of_two_networks_the_one_taken_is_named_and_the_other_can_be_chosen(network, capsys, layout, other):
    average = build_model("conv3_in", 5, 3, 32).eval()
    torch.save(layout(network.state_dict(), average.state_dict()), "file.pt")
    assert_same_logits(loaded("conv3_in", "file.pt"), network)
    assert f"file.pt#{other}" in capsys.readouterr().err
    assert_same_logits(loaded("conv3_in", f"file.pt#{other}"), average)
    assert capsys.readouterr().err == ""
    assert weights.identity("conv3_in", f"file.pt#{other}") != weights.identity("conv3_in", "file.pt")
    with pytest.raises(RedistillError, match=r"no tensors under best.*state_dict"):
        loaded("conv3_in", "file.pt#best")


def test_an_optimisers_state_is_not_taken_for_a_network(network, capsys):
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.randn(1, 3, 32, 32)).sum().backward()
    optimizer.step()
    torch.save({"optimizer": optimizer.state_dict(), "model": network.state_dict()}, "file.pt")
    assert_same_logits(loaded("conv3_in", "file.pt"), network)
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda n: torch.save(n.state_dict(), "file.pt", pickle_protocol=4), "pickle_protocol 4"),
        (lambda n: torch.save({"model": n.state_dict(), "x": np.array([None])}, "file.pt"), "ObjectDType"),
        (lambda n: torch.jit.script(nn.ReLU()).save("file.pt"), "TorchScript"),
    ],
)
def test_a_sound_file_that_cannot_be_loaded_safely_is_not_called_damaged(network, write, cause):
    write(network)
    with pytest.raises(RedistillError, match=f"{cause}.*torch.save") as refusal:
        loaded("conv3_in", "file.pt")
    assert "damaged" not in str(refusal.value)


@pytest.mark.parametrize(
    ("make", "spellings"),
    [
        (
            lambda num_classes: torchvision.models.DenseNet(4, (1, 1), 8, num_classes=num_classes),
            {"layer1.norm1": "layer1.norm.1", "layer1.conv2": "layer1.conv.2"},
        ),
        (
            lambda num_classes: torchvision.models.VisionTransformer(32, 16, 1, 1, 8, 8, num_classes=num_classes),
            {"mlp.0": "mlp.linear_1", "mlp.3": "mlp.linear_2"},
        ),
        (lambda num_classes: torchvision.models.MNASNet(0.1, num_classes), {}),
    ],
)
def test_torchvisions_own_files_load_by_path(monkeypatch, make, spellings):
    monkeypatch.setitem(registry._FACTORIES, "shrunk", make)
    model = make(4).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    state = dict(model.state_dict())
    for new, old in spellings.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    torch.save(state, "file.pt")
    assert_same_logits(loaded("shrunk", "file.pt"), model)


def test_a_resnet_with_a_small_stem_names_a_model_that_fits():
    with torch.device("meta"):
        model = torchvision.models.resnet50(num_classes=4)
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        with pytest.raises(RedistillError, match="looks like resnet50_small"):
            weights.load_state("resnet50", build_model("resnet50", 4, 3, 32), model.state_dict(), "file")
        weights.load_state("resnet50_small", build_model("resnet50_small", 4, 3, 32), model.state_dict(), "file")


def test_googlenet_transforms_its_input_whenever_its_weights_are_torchvisions(monkeypatch):
    def quickly(num_classes=1000):
        return torchvision.models.GoogLeNet(num_classes, init_weights=False)

    source = with_random_statistics(quickly())
    for module in source.modules():  # Enough gain for the input to reach the logits.
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    state = source.state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: OrderedDict(state))
    library = torchvision.models.googlenet(weights="IMAGENET1K_V1").eval()
    images = torch.randn(1, 3, 32, 32)
    assert not torch.allclose(library(images), source(images), atol=1e-3)

    def load(given):
        model = quickly()
        weights.load_state("googlenet", model, weights.fetch_state("googlenet", given, 32), given)
        return model.eval()

    safetensors.torch.save_file(weights.plain_state(load("pretrained")), "stored.safetensors")
    torch.save(state, "googlenet-1378be20.pth")
    for given in ("pretrained", "googlenet-1378be20.pth", "stored.safetensors"):
        assert_same_logits(load(given), library)
    torch.save(state, "own.pth")
    assert_same_logits(load("own.pth"), source)


@pytest.mark.parametrize(("depth", "side", "parameters"), [(3, 32, 320_010), (4, 64, 467_850), (5, 128, 615_690)])
def test_the_instance_norm_convnet_is_the_papers(depth, side, parameters):
    model = build_model(f"conv{depth}_in", 10, 3, side)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    images = torch.randn(2, 3, side, side)
    torch.testing.assert_close(model.features[:2](images), nn.functional.instance_norm(model.features[0](images)))
    assert build_model(f"conv{depth}_in", 10, 1, 28)(torch.zeros(1, 1, 28, 28)).shape == (1, 10)
    with pytest.raises(RedistillError, match=f"{2**depth} px"):
        build_model(f"conv{depth}_in", 10, 3, 2**depth - 1)


def test_a_users_model_wins_over_a_built_in_one(monkeypatch):
    monkeypatch.setattr(registry, "_FACTORIES", dict(registry._FACTORIES))
    register_model("conv4_in", lambda num_classes: nn.Linear(1, num_classes))
    assert isinstance(build_model("conv4_in", 2, 3, 32), nn.Linear)


@pytest.mark.parametrize(("depth", "size"), [(3, 32), (4, 64), (5, 32), (6, 224)])
def test_rdeds_released_convnets_give_the_same_logits(depth, size):
    convs = nn.ModuleList(nn.Conv2d(128 if block else 3, 128, 3, padding=1) for block in range(depth))
    norms = nn.ModuleList(nn.BatchNorm2d(128) for _ in range(depth))
    layers, classifier = nn.ModuleDict({"conv": convs, "norm": norms}), nn.Linear(128 * (size >> depth) ** 2, 4)
    theirs = with_random_statistics(nn.ModuleDict({"layers": layers, "classifier": classifier}))
    torch.save({"model": theirs.state_dict()}, "file.pt")
    name = f"conv{depth}"
    known = weights.known_of(name, "file.pt")[0]
    assert (known.image_size, known.mean) == (size, (0.485, 0.456, 0.406))
    ours = weights.restore(name, weights.fetch_state(name, "file.pt"), 4, 3, size, "file.pt").eval()
    hidden = images = torch.randn(1, 3, size, size)
    for conv, norm in zip(convs, norms, strict=True):
        hidden = nn.functional.avg_pool2d(norm(conv(hidden)).relu(), 2)
    torch.testing.assert_close(ours(images), classifier(hidden.flatten(1)))
    with pytest.raises(RedistillError, match=f"looks like {name}"):
        loaded("convnet", "file.pt")


def test_a_timm_model_of_a_fixed_size_is_fetched_at_that_size(monkeypatch):
    state = timm.create_model("botnet26t_256").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(state))
    torch.testing.assert_close(weights.fetch_state("timm/botnet26t_256", "pretrained"), dict(state))
    with pytest.raises(RedistillError, match="only images of 256 px, not 224"):
        weights.fetch_state("timm/botnet26t_256", "pretrained", 224)


def cached_offline(monkeypatch, repository):
    """The folder for a model's files in the Hub's cache, on a machine with no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    root, commit = Path("hub", "models--" + repository.replace("/", "--")), 40 * "a"
    (root / "refs").mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True)
    return root / "snapshots" / commit


def test_a_cached_timm_model_with_only_bin_weights_loads_offline(monkeypatch):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state, cached_offline(monkeypatch, "timm/test_resnet.r160_in1k") / "pytorch_model.bin")
    torch.testing.assert_close(weights.fetch_state("timm/test_resnet", "pretrained"), dict(state))


def test_a_number_that_is_a_name_is_never_read_as_an_index():
    classes = Classes(names=("1", "10", "2", "other"))
    assert classes.indices(["01"], "val") == [0]
    assert classes.indices(["002", "other"], "val") == [2, 3]
    assert classes.indices(["new001"], "val") == [1]
    assert classes.indices(["00000", "00001", "00002", "00003"], "images") == [0, 1, 2, 3]
    for folders in (["0"], ["03"], ["1", "2", "3", "4"]):
        with pytest.raises(RedistillError, match="classes that the teacher lacks"):
            classes.indices(folders, "val")


def test_folders_that_count_from_one_are_taken_in_order(capsys, tmp_path):
    folders = sorted(str(number) for number in range(1, 13))
    assert Classes.numbered(12).indices(folders, tmp_path) == [int(folder) - 1 for folder in folders]
    assert "1 to 12" in capsys.readouterr().err
    # A validation set that lacks the last class must not fall back to counting from zero.
    assert Classes.numbered(12).adopt(folders).indices(["1", "10"], "val") == [0, 9]


@pytest.mark.parametrize(
    ("model", "release"),
    [("timm/vit_tiny_patch16_224.augreg_in21k", "imagenet-21k-goog"), ("timm/convnext_nano.in12k", "imagenet-12k")],
)
def test_wordnet_folders_find_the_classes_of_larger_imagenets(model, release):
    ids = ImageNetInfo(release).label_names()
    folders = ["n01440764", "n03888257"]
    hub = weights.known_of(model, "pretrained")[1]
    nameless = Classes.numbered(len(ids))
    for classes in (hub, nameless, nameless.adopt(folders)):
        assert classes.indices(folders, "photos") == [ids.index(folder) for folder in folders]


def test_recorded_classes_conflict_unless_they_mean_the_same():
    pets = Classes(names=("cat", "dog"))
    assert "class 0 is cat in one, and dog" in pets.conflict(Classes(names=("dog", "cat")))
    assert "2 classes" in pets.conflict(Classes.numbered(3))
    assert pets.conflict(pets) is None and pets.conflict(Classes.numbered(2)) is None
    assert Classes(names=("n01440764",)).conflict(Classes(names=("tench, Tinca tinca",))) is None


def test_a_new_head_on_pretrained_weights_starts_small(tmp_path):
    name = "timm/mobilenetv3_small_050"  # timm draws a head of two classes from ±0.7.
    torch.save(build_model(name, 5, 3, 32).state_dict(), tmp_path / "weights.pt")
    assert initial_model(name, None, 2, 3, 32).classifier.weight.std() > 0.3
    tuned = initial_model(name, str(tmp_path / "weights.pt"), 2, 3, 32)
    assert tuned.classifier.weight.std().item() == pytest.approx(0.01)
