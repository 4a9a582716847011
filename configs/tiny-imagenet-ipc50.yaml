# Tiny-ImageNet at IPC 50, with our own student. tiny-imagenet-sre2l has the student of SRe2L. Not yet measured by us.
base: tiny-imagenet
recover:
  ipc: 50
