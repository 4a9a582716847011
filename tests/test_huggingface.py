"""Hugging Face models, on tiny ones that the tests build."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import CLASSES, sets
from test_weights import cached_offline
from timm.data import ImageNetInfo

import redistill
from redistill import RedistillError
from redistill.models import weights
from redistill.models.frozen import Embedder
from redistill.models.registry import build_model, try_model
from redistill.tools.student import load_student

transformers = pytest.importorskip("transformers")

TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = {**TOWER, "image_size": 16, "patch_size": 4, "initializer_range": 0.3}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
LABELS = {"id2label": {0: "cat", 1: "emu", 2: "ant", 3: "bee"}}
PROCESSOR = {"size": {"height": 16, "width": 16}, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}


def saved(model, folder="tiny", processor=PROCESSOR, **options):
    model.save_pretrained(folder, **options)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, **LABELS))


def resnet():
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**RESNET, **LABELS))


def dinov2():
    return transformers.Dinov2Model(transformers.Dinov2Config(**VIT))


def clip():
    text = {**TOWER, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
    return transformers.CLIPModel(transformers.CLIPConfig(vision_config=VIT, text_config=text))


def edit_config(**changes):
    path = Path("tiny/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("make", "method", "side"), [(vit, "rded", 16), (vit, "random", 24), (resnet, "sre2l", 16)])
def test_a_classifiers_stored_logits_are_those_of_transformers(config, make, method, side):
    model = saved(make())
    changes = {"teacher.model": "hf/tiny", "teacher.weights": "pretrained", "recover.method": method}
    report = redistill.run(config, "run", changes | ({} if side == 16 else {"data.image_size": side}))
    assert report.classes == ["cat", "ant", "bee"]
    assert (report.image_size, report.mean, report.std) == (side, [0.5, 0.4, 0.3], [0.2, 0.3, 0.4])
    batch = next(iter(redistill.replay("run/images", "run/labels")))
    options = {} if side == 16 else {"interpolate_pos_encoding": True}
    torch.testing.assert_close(batch.logits, model(batch.images, **options).logits[:, [0, 2, 3]], atol=1e-5, rtol=1e-4)


BACKBONES = {
    "dinov2": (dinov2, lambda model, x: model(x).pooler_output),
    "clip": (clip, lambda model, x: model.vision_model(x, interpolate_pos_encoding=True).pooler_output),
    "vit": (
        lambda: transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False),
        lambda model, x: model(x, interpolate_pos_encoding=True).last_hidden_state[:, 0],
    ),
    "resnet": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig(**RESNET)),
        lambda model, x: model(x).pooler_output.flatten(1),
    ),
}


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_bare_backbone_gives_its_own_features_to_a_new_head_at_any_size(kind):
    make, features = BACKBONES[kind]
    original = saved(make(), max_shard_size="4kB")
    model = build_model("hf/tiny", 7, 3, 24)
    state = weights.fetch_state("hf/tiny", "pretrained", 24)
    weights.load_state("hf/tiny", model, state, "pretrained", weights.head_tensors("hf/tiny", 3, 24))
    assert try_model("hf/tiny", model, 7, 3, 24) > 0
    images = torch.randn(2, 3, 24, 24)
    torch.testing.assert_close(Embedder(model, images)(images).features, features(original, images))


def test_a_backbone_needs_a_head_before_it_can_teach(refused, config):
    saved(dinov2())
    changes = {"teacher.model": "hf/tiny", "teacher.weights": "pretrained"}
    assert "squeeze.init=pretrained" in refused("run", "--config", config, *sets(changes))


def test_a_stored_student_outlives_its_folder_and_transformers_names(config, data):
    saved(dinov2())
    changes = {"teacher.model": "hf/tiny", "squeeze.init": "pretrained", "recover.method": "random"}
    redistill.run(config, "run", changes | {"train.model": "hf/tiny"})
    images = torch.randn(2, 3, 16, 16)
    before = load_student("run")
    shutil.rmtree("tiny")
    assert before.classes == list(CLASSES)
    torch.testing.assert_close(load_student("run")(images), before(images))

    # save_pretrained writes the names that older releases of transformers used in memory.
    before.model.network.save_pretrained("older")
    state = safetensors.torch.load_file("run/student/model.safetensors")
    state = {key: value for key, value in state.items() if not key.startswith("network.")}
    state |= {f"network.{key}": value for key, value in safetensors.torch.load_file("older/model.safetensors").items()}
    torch.testing.assert_close(weights.restore("hf/tiny", state, 3, 3, 16, "older").eval()(images), before(images))


def test_weights_that_lack_a_tensor_are_refused_rather_than_filled_at_random():
    saved(vit())
    first = weights.identity("hf/tiny", "pretrained")
    state = safetensors.torch.load_file("tiny/model.safetensors")
    del state["vit.embeddings.cls_token"]
    safetensors.torch.save_file(state, "tiny/model.safetensors")
    assert weights.identity("hf/tiny", "pretrained") != first
    with pytest.raises(RedistillError, match=r"lacks .*cls_token"):
        weights.restore("hf/tiny", weights.fetch_state("hf/tiny", "pretrained", 16), 4, 3, 16, "pretrained")


def test_a_repositorys_code_is_never_run():
    original = saved(vit())
    Path("tiny/own.py").write_text("open('executed', 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    edit_config(auto_map=auto_map, attn_implementation="no such kernel", _attn_implementation="no such kernel")
    model = weights.restore("hf/tiny", weights.fetch_state("hf/tiny", "pretrained", 16), 4, 3, 16, "pretrained")
    images = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(model.eval()(images), original(images).logits)
    edit_config(model_type="own")
    with pytest.raises(RedistillError, match="never run"):
        build_model("hf/tiny", 4, 3, 16)
    assert not Path("executed").exists()


def test_what_is_no_vision_model_is_refused():
    transformers.BertConfig(**TOWER).save_pretrained("text")
    Path("empty").mkdir()
    for name, cause in {
        "text": "not a plain image",
        "empty": "no config.json",
        "./absent": "no folder ./absent",
    }.items():
        with pytest.raises(RedistillError, match=cause):
            build_model(f"hf/{name}", 2, 3, 16)


def test_a_cached_hub_model_is_described_without_weights_and_loads_from_a_bin_file_offline(monkeypatch):
    original = saved(vit(), folder := cached_offline(monkeypatch, "owner/name"))
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    name = "hf/owner/name"
    preprocessing, classes = weights.known_of(name, "pretrained")
    weights.identity(name, "pretrained")
    build_model(name, weights.class_count(name, "pretrained", preprocessing), 3, 16)
    assert classes.names == ("cat", "emu", "ant", "bee")
    with pytest.raises(RedistillError, match=r"cannot load.*hf download"):
        weights.fetch_state(name, "pretrained")
    torch.save(state, folder / "pytorch_model.bin")
    images = torch.randn(1, 3, 16, 16)
    for given in ("pretrained", str(folder / "pytorch_model.bin")):
        model = weights.restore(name, weights.fetch_state(name, given), 4, 3, 16, given)
        torch.testing.assert_close(model.eval()(images), original(images).logits)


def test_a_processor_that_is_damaged_or_out_of_reach_is_not_taken_for_absent(monkeypatch):
    vit().config.save_pretrained(cached_offline(monkeypatch, "owner/partly"))
    saved(vit())
    Path("tiny/preprocessor_config.json").write_text("{")
    for name in ("hf/owner/partly", "hf/tiny"):
        with pytest.raises(RedistillError, match="cannot load"):
            weights.known_of(name, "pretrained")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 20, "width": 20}}),
        ("ViTImageProcessor", {"size": {"height": 20, "width": 20}, "do_normalize": False, "do_rescale": False}),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 24}, "crop_size": {"height": 20, "width": 20}}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 21}, "crop_size": {"height": 20, "width": 20}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 20}}),
        ("EfficientNetImageProcessor", {"size": {"height": 20, "width": 20}}),
    ],
)
def test_size_crop_mean_and_std_do_what_the_models_own_processor_does(name, options):
    vit().config.save_pretrained("tiny")
    processor = getattr(transformers, name)(**options)
    processor.save_pretrained("tiny")
    known = weights.known_of("hf/tiny", "pretrained")[0]
    mean, std = known.tensors(torch.device("cpu"))
    pixels = np.random.default_rng(0).integers(0, 256, (44, 88, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    ours = weights.validation_transform("hf/tiny", "pretrained", known, "auto")(image)
    theirs = processor(image, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(ours / 255, theirs.float() * std + mean, rtol=0, atol=2.5 / 255)


def test_imagenets_labels_are_found_by_wordnet_id_and_by_synonym():
    labels = [label.removesuffix(" bird") for label in ImageNetInfo().label_descriptions()]
    config = transformers.ViTConfig(id2label=dict(enumerate(labels)), architectures=["ViTForImageClassification"])
    config.save_pretrained("tiny")
    classes = weights.known_of("hf/tiny", "pretrained")[1]
    assert classes.indices(ImageNetInfo().label_names(), "photos") == list(range(1000))
    assert classes.indices(["tench", "Carassius auratus"], "photos") == [0, 1]
    with pytest.raises(RedistillError, match="crane"):
        classes.indices(["crane"], "photos")
