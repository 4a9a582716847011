# CIFAR-10 at IPC 10 with DM, distribution matching
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: DM, 2023: 48.9 % (theirs)
# ours: see docs/reproductions.md
base: cifar10-dsa
recover: { method: dm, iterations: 20000 }
