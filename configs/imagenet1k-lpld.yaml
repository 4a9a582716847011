# ImageNet-1K at IPC 10 with LPLD's class-wise statistics
# data: image-net.org (ILSVRC 2012), in class folders. Set data.train and data.val.
# paper: LPLD, 2024: 20.2 % with labels 40 times smaller than this recipe keeps (theirs)
# ours: not measured
base: imagenet1k-sre2l
recover:
  method: lpld
relabel:
  batch_size: 128
