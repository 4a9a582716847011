# CIFAR-100 at IPC 10 with our method regression from random images, and Conv3 as teacher and student
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: RDED, 2024: 48.1 % with a Conv3 (theirs)
# ours: see docs/results.md
base: cifar100-conv3
recover:
  method: regression
  start: real
  iterations: 20
  candidates: 200
train:
  schedule_unit: step
