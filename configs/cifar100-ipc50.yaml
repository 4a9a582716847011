# CIFAR-100 at IPC 50 with SRe2L's small-image settings
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: SRe2L, 2023: as for cifar100
# ours: not measured
base: cifar100
recover:
  ipc: 50
