# CIFAR-10 at IPC 10 with SRe2L, and Conv3 as teacher and student
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: SRe2L, 2023: 27.2 % with a ResNet-18, in G-VBSM's rerun (theirs)
# ours: see docs/results.md
data:
  name: cifar10
teacher:
  model: conv3
squeeze:
  epochs: 3
  batch_size: 128
  crop: pad
  padding: 2
  optimizer: muon
  lr: 0.012
  schedule: linear
  warmup_epochs: 0.1
recover:
  ipc: 10
  iterations: 1000
  crop_scale: null
  flip: false
relabel:
  epochs: 300
  batch_size: 20
  crop_scale: [0.5, 1.0]
train:
  model: conv3
  optimizer: muon
  lr: 0.012
  momentum: 0.85
  weight_decay: 0.1
  schedule: linear
  temperature: 20
