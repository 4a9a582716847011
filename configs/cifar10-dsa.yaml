# CIFAR-10 at IPC 10 with DSA, under the student protocol that DC, DM, MTT and DATM share. It suits their sets too.
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: DSA, 2021: 52.1 %, and 28.8 at IPC 1 (theirs)
# ours: see docs/reproductions.md
data:
  name: cifar10
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
recover:
  method: dsa
  ipc: 10
  iterations: 10000 # 1,000 networks, with a step for each image of a class: at IPC 1, set 1000.
relabel:
  epochs: 1000
  batch_size: 256
  crop: none
  flip: false
  mix: none
train:
  model: conv3_in
  labels: own
  temperature: 1
  augmentation: dsa
  optimizer: sgd
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0005
  decay_norms: true
  schedule: step
