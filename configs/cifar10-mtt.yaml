# CIFAR-10 at IPC 10 with MTT, which matches training trajectories, in the whitened space
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: MTT, 2022: 65.3 % (theirs)
# ours: see docs/reproductions.md
base: cifar10-dsa
data: { whiten: zca }
recover: { method: mtt, iterations: 5000 }
train: { lr: own }
