# CIFAR-100 within 54 kB a class, for images and labels together, with Conv3 as teacher and student
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: none; these are our own settings
# ours: see docs/labels.md
base: cifar100-mosaic
recover:
  ipc: 2
  image_size: 128
  mosaic: 4 # 16 full-size images share one file's header.
  format: webp
  quality: 90
relabel:
  epochs: 500
  codec: pca
  max_mb: 3.2
