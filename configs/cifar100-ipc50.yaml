# CIFAR-100 at IPC 50. Not yet measured by us.
base: cifar100
recover:
  ipc: 50
