# ImageNet-1K at IPC 10 with the SRe2L paper's settings
# data: image-net.org (ILSVRC 2012), in class folders. Set data.val.
# paper: SRe2L, 2023: 21.3 % (theirs)
# ours: not measured
data:
  train: null # SRe2L needs no real training images
  val: null
  image_size: 224
  val_crop: 0.875
teacher:
  model: resnet18
  weights: IMAGENET1K_V1
recover:
  method: sre2l
  ipc: 10
  iterations: 4000
  batch_size: 100
  lr: 0.25
  r_bn: 0.01
  first_bn_multiplier: 10
  crop_scale: [0.08, 1.0]
  jitter: [0, 32]
relabel:
  epochs: 300
  batch_size: 1024
  crop_scale: [0.08, 1.0]
  mix: cutmix
train:
  model: resnet18
  lr: 0.001
  weight_decay: 0.01
  temperature: 20
