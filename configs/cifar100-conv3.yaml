# CIFAR-100 at IPC 10 with our method regression, and Conv3 as teacher and student
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: none; these are our own settings
# ours: see docs/results.md
base: cifar10
data:
  name: cifar100
  holdout: 0.04 # 2,000 training images that no stage sees, to tune on
  always_hold_out: true
squeeze:
  epochs: 7
  batch_size: 256
recover:
  method: regression
  iterations: 100
relabel:
  batch_size: 50
