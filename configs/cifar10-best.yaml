# CIFAR-10 at IPC 10 with our own method
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: none; docs/best.md describes the method
# ours: 74.1 % on a JPEG copy, where random real images score 71.0 (docs/methods.md)
base: cifar10
recover: { method: best, iterations: 100 }
