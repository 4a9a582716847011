"""Three Hugging Face models through every stage, and how far their stored logits are from transformers' own.

    python benchmarks/hub_models.py --train imagewoof2-160/train --out runs/hub

It takes two ImageNet classes of `--train`, and a few steps of each stage. It downloads 540 MB of weights.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import safetensors.torch
import torch
import transformers

import redistill
from redistill.sources.listing import image_files

SHORT = {"recover.ipc": 1, "recover.iterations": 2, "relabel.epochs": 1, "relabel.codec": "fp32"}
SHORT |= {"runtime.device": "cpu", "runtime.precision": "fp32", "data.holdout": 0.3}
FROZEN = {"squeeze.freeze": True, "squeeze.epochs": 10, "squeeze.val_every": 10, "recover.method": "centroid"}
RUNS = {
    "facebook/dinov2-small": FROZEN,
    "google/vit-base-patch16-224": {"teacher.weights": "pretrained", "recover.method": "random"},
    "microsoft/resnet-50": {"teacher.weights": "pretrained", "recover.method": "sre2l", "recover.r_bn": 0.01},
}


@torch.no_grad()
def their_logits(name, run_dir, images, folders):
    if name == "facebook/dinov2-small":
        state = safetensors.torch.load_file(run_dir / "teacher/model.safetensors")
        features = transformers.AutoModel.from_pretrained(name)(images).pooler_output
        return features @ state["head.weight"].T + state["head.bias"]
    from timm.data import ImageNetInfo

    columns = [ImageNetInfo().label_names().index(folder) for folder in folders]
    return transformers.AutoModelForImageClassification.from_pretrained(name)(images).logits[:, columns]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True, help="class folders named by WordNet id")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    folders = sorted(path.name for path in options.train.iterdir() if path.is_dir())[:2]
    for folder in folders:
        (options.out / "photos" / folder).mkdir(parents=True, exist_ok=True)
        for name in list(image_files(options.train / folder))[:3]:
            (options.out / "photos" / folder / name).write_bytes((options.train / folder / name).read_bytes())

    for name, changes in RUNS.items():
        run_dir = options.out / name.replace("/", "-")
        settings = {"data.train": options.out / "photos", "teacher.model": f"hf/{name}", **SHORT, **changes}
        redistill.run("custom", run_dir, settings)
        batch = next(iter(redistill.replay(run_dir / "images", run_dir / "labels")))
        theirs = their_logits(name, run_dir, batch.images, folders)
        difference = (batch.logits - theirs).abs().max()
        print(f"{name}: logits of up to {theirs.abs().max():.2f} differ by at most {difference:.1e}\n")


if __name__ == "__main__":
    main()
