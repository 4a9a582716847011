# CIFAR-100 at IPC 10 with our method best, and small networks from scratch on hard labels, sized for a CPU
# data: cs.toronto.edu/~kriz/cifar.html. Set data.download=true, data.root, or data.train and data.val.
# paper: none; docs/methods.md describes the method
# ours: see docs/results.md
base: imagenette-fast
data:
  name: cifar100
  image_size: auto
teacher:
  model: convnet
squeeze: { freeze: false, epochs: 6, optimizer: muon, lr: 0.012, schedule: linear, crop: pad, padding: 2 }
relabel:
  epochs: 30
train:
  image_size: null
