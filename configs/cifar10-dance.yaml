# CIFAR-10 at IPC 10 with DANCE, in 2 × 2 tiles
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: DANCE, 2024: 70.8 %, the best of its test scores (theirs)
# ours: see docs/reproductions.md
base: cifar10-idc
recover: { method: dance, iterations: 10000 }
relabel: { epochs: 1500 }
