# Your own photos, on a frozen DINOv2-small: one image a class, and a classifier to deploy
# data: --set data.train=DIR, a folder of class folders. It needs the extra `hf`, and downloads 88 MB of weights.
# paper: none; docs/methods.md describes the method
# ours: see docs/results.md
data:
  train: null # a folder of class folders
  val: null # left out, a tenth of data.train is held out
  image_size: 112 # sized for a CPU; with a GPU, set auto for the model's own 224
teacher:
  model: hf/facebook/dinov2-small
squeeze:
  init: pretrained
  freeze: true
  batch_size: 256
recover:
  method: centroid
  ipc: 1
  iterations: 100
  batch_size: 20
  candidates: 1000
relabel:
  epochs: 10
  crop_scale: [0.5, 1.0]
  mix: none
train:
  model: hf/facebook/dinov2-small
  init: pretrained
  freeze: true
  epochs: 200
  reuse_epochs: true
  optimizer: sgd
  lr: 0.05
  weight_decay: 0
  loss: kl_t2
  temperature: 4
