# Your own photos, with a teacher fine-tuned from ImageNet weights at 224 px
# data: --set data.train=DIR, a folder of class folders. A few hundred photos are enough.
# paper: none; docs/methods.md describes the method
# ours: not measured
base: custom
teacher:
  model: timm/resnet18.a1_in1k
squeeze:
  init: pretrained
  batch_size: 32
  lr: 0.001
recover: { method: probe, iterations: 500 } # best would train an expert ResNet-18 from scratch.
train:
  model: resnet18
  optimizer: adamw
  lr: 0.002
  weight_decay: 0.01
  schedule: cosine
