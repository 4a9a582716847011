# CIFAR-100 at IPC 50 with the normalisation of SRe2L's scripts, which its teachers need. Not yet measured by us.
base: cifar100
data:
  image_size: 32
  val_crop: 1.0
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
recover: { ipc: 50 }
