# CIFAR-10 at IPC 10 with our own method. Set data.download=true, data.root, or data.train and data.val.
base: cifar10
recover: { method: best, iterations: 100 }
