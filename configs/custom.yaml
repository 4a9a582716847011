# Your own image folders, with small networks trained from scratch at up to 64 px
# data: --set data.train=DIR, a folder of class folders. Sizes, mean, std and a validation split are chosen for you.
# paper: none; docs/methods.md describes the method
# ours: depends on the images; `redistill evaluate` compares them with random ones
data:
  train: null # a folder of class folders
  val: null # left out, a tenth of data.train is held out
teacher:
  model: convnet
recover:
  method: best
  ipc: 10
  iterations: 300
  candidates: 1000
  crop_scale: null # for the other methods
relabel:
  epochs: 300
  batch_size: 50
  crop_scale: [0.5, 1.0]
train:
  model: convnet
  optimizer: muon
  lr: 0.012
  momentum: 0.85
  weight_decay: 0.1
  schedule: linear
  schedule_unit: step
  temperature: 4
