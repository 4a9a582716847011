# ImageNet-1K at IPC 10 with random real images: the baseline
# data: image-net.org (ILSVRC 2012), in class folders. Set data.train and data.val.
# paper: DD-Ranking, 2025: about 28 % (theirs)
# ours: not measured
base: imagenet1k-sre2l
recover:
  method: random
