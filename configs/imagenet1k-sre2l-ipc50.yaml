# ImageNet-1K with SRe2L at IPC 50, with labels 35 times smaller than the paper's. Not yet measured by us.
base: imagenet1k-sre2l
recover:
  ipc: 50
relabel:
  bytes_per_view: 58 # null gives the paper's fp16 labels, which take 30 GB
