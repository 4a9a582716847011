# Your own photos, with a teacher fine-tuned from ImageNet weights: a few hundred photos are enough.
base: custom
teacher:
  model: timm/resnet18.a1_in1k
squeeze:
  init: pretrained
  batch_size: 32
  lr: 0.001
recover:
  r_bn: 0.01
train:
  model: resnet18
  lr: 0.002
