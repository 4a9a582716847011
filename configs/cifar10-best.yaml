# CIFAR-10 at IPC 10 with regression, our best method for a label on each view
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: none; docs/methods.md describes the method
# ours: see docs/results.md
base: cifar10
recover: { method: regression, iterations: 100 }
