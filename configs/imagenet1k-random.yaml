# ImageNet-1K at IPC 10 with random real images: the baseline. Set data.train and data.val. Not yet measured by us.
base: imagenet1k-sre2l
recover:
  method: random
