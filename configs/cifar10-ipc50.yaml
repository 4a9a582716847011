# CIFAR-10 at IPC 50 with SRe2L
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: SRe2L, 2023: 47.5 % with a ResNet-18, in G-VBSM's rerun (theirs)
# ours: not measured
base: cifar10
recover:
  ipc: 50
