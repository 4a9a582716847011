# Your own photos, all of them: a large teacher labels their views once, and a small pretrained model learns from the store
# data: --set data.train=DIR, a folder of class folders. It needs the extra `hf`, and downloads 98 MB of weights.
# paper: FKD, 2022, without its ImageNet settings
# ours: see docs/results.md
data:
  train: null # a folder of class folders
  val: null # left out, a tenth of data.train is held out
  image_size: 168 # sized for a CPU; with a GPU, set auto for the model's own 224
teacher:
  model: hf/facebook/dinov2-small
squeeze:
  init: pretrained
  freeze: true
  batch_size: 256
recover:
  dir: data.train
relabel:
  epochs: 8 # The time follows this, times the number of photos.
  batch_size: 32
  crop_scale: [0.25, 1.0]
  mix: mixup
train:
  model: timm/mobilenetv3_small_100.lamb_in1k
  freeze: true # With thousands of photos that are unlike ImageNet's, try freeze=false lr=0.0002.
  init: pretrained
  epochs: 24
  reuse_epochs: true
  lr: 0.005
  schedule_unit: step
  warmup_epochs: 1
  loss: kl_t2
  temperature: 4
