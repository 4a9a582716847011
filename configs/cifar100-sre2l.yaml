# CIFAR-100 at IPC 50, with the normalisation that the teachers of SRe2L's scripts need
# data: set data.download=true, data.root, or data.train and data.val
# paper: SRe2L, 2023: its CIFAR-100 scripts
# ours: not measured
base: cifar100
data:
  image_size: 32
  val_crop: 1.0
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
recover: { ipc: 50 }
