# DATM's released CIFAR-10 set at IPC 10, trained as its paper trains it. Import it with --zca, and set recover.dir.
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: DATM, 2024: 66.8 % (theirs)
# ours: see docs/reproductions.md
base: cifar10-dsa
relabel: { epochs: 1001, batch_size: 128 }
train: { lr: 0.018357 } # The rate that was learnt with this set
