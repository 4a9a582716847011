# CIFAR-10 at IPC 50. Not yet measured by us.
base: cifar10
recover:
  ipc: 50
