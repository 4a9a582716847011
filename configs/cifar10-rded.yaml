# CIFAR-10 at IPC 10 under RDED's protocol, with Conv3 as teacher and student
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: RDED, 2024: 50.2 %, with a teacher of 82.2 (theirs)
# ours: see docs/reproductions.md
data:
  name: cifar10
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  val_crop: 0.889 # 32 px of 36
teacher:
  model: conv3
squeeze: # The paper's crops, which are torchvision's for ImageNet. Muon reaches its accuracy in far fewer epochs than SGD.
  epochs: 4
  batch_size: 128
  crop_scale: [0.08, 1.0]
  optimizer: muon
  lr: 0.012
  schedule: linear
  warmup_epochs: 0.1
recover:
  method: rded
  ipc: 10
  format: jpeg
  quality: 75
relabel:
  epochs: 300
  batch_size: 50
  crop: none
train:
  model: conv3
  lr: 0.001
  slowdown: 2
  temperature: 20
