# CIFAR-100 with Conv3, aiming at 54 kB a class for images and labels together
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: none; these are our own settings
# ours: not measured, in accuracy or in size; benchmarks/bytes.py measures both
base: cifar100-conv3
recover:
  method: random
  ipc: 75
  format: webp
  quality: 80
relabel:
  epochs: 8
  crop: pad
  padding: 2
  codec: pca
  max_mb: 1.85
