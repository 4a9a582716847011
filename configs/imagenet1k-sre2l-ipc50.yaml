# ImageNet-1K with SRe2L at IPC 50, with labels 35 times smaller than the paper's
# data: image-net.org (ILSVRC 2012), in class folders. Set data.val.
# paper: SRe2L, 2023: 46.8 %, with fp16 labels (theirs)
# ours: not measured
base: imagenet1k-sre2l
recover:
  ipc: 50
relabel:
  bytes_per_view: 58 # null gives the paper's fp16 labels, which take 30 GB
