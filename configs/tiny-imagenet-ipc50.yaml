# Tiny-ImageNet at IPC 50. Not yet measured by us.
base: tiny-imagenet
recover:
  ipc: 50
