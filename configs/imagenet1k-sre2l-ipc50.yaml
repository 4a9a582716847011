# ImageNet-1K with SRe2L at IPC 50. Not yet measured by us.
base: imagenet1k-sre2l
recover:
  ipc: 50
