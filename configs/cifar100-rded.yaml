# CIFAR-100 at IPC 10 under RDED's protocol, with Conv3 as teacher and student
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: RDED, 2024: 48.1 %, with a teacher of 61.3 (theirs)
# ours: see docs/reproductions.md
base: cifar10-rded
data: { name: cifar100 }
squeeze: { epochs: 12 }
relabel: { batch_size: 25 }
train: { lr: 0.002 }
