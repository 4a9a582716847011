# ImageNet-1K at IPC 10 with LPLD's class-wise statistics. Set data.train and data.val. Not yet measured by us.
base: imagenet1k-sre2l
recover:
  method: lpld
