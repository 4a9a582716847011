"""Hugging Face's Trainer on a distilled set:  python examples/hf_trainer.py RUN VAL_FOLDER [EPOCHS]

It needs transformers and accelerate. The model starts from scratch: for a pretrained one, use `from_pretrained`.
"""

import sys

import torch
from torchvision import datasets, transforms
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments, set_seed

import redistill

to_tensor = [transforms.Lambda(lambda image: image.convert("RGB")), transforms.ToTensor()]
train = redistill.dataset(sys.argv[1], transforms.Compose([transforms.RandomResizedCrop(48, (0.5, 1)), *to_tensor]))
centre = transforms.Compose([transforms.Resize(48), transforms.CenterCrop(48), *to_tensor])
val = datasets.ImageFolder(sys.argv[2], centre)
val.target_transform = lambda target: train.classes.index(val.classes[target])  # The set has its own order of classes.


def collate(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": images, "labels": labels}


def accuracy(result):
    return {"top1": 100 * (result.predictions.argmax(1) == result.label_ids).mean()}


set_seed(0)
config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], id2label=dict(enumerate(train.classes)))
arguments = TrainingArguments(
    output_dir="trainer-output",
    num_train_epochs=int(sys.argv[3]) if len(sys.argv) > 3 else 150,
    per_device_train_batch_size=25,
    learning_rate=0.003,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(ResNetForImageClassification(config), arguments, collate, train, val, compute_metrics=accuracy)
trainer.train()
print(f"top-1 {trainer.evaluate()['eval_top1']:.1f} % on {len(val)} images")
