# CIFAR-10 at IPC 10 with our method best, under the student protocol of IDC, DANCE and NCFM, for sets of tiles
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: IDC, 2022: 67.5 % with its own images (theirs)
# ours: see docs/results.md
data:
  name: cifar10
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
teacher:
  model: none
recover:
  method: best
  ipc: 10
  iterations: 2000
  options: { lifetime: 200 } # Its student trains for far longer than most.
relabel:
  epochs: 1000
  each_tile: true
  batch_size: 64
  crop: none
  flip: false # The augmentation flips.
  mix: cutmix
  mix_share: 0.5
train:
  model: conv3_in
  labels: hard
  augmentation: idc
  optimizer: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0005
  decay_norms: true
  schedule: multistep
