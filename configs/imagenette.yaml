# Imagenette at IPC 10, from ten classes of the ImageNet teacher. Set data.val. Not yet measured by us.
base: imagenet1k-sre2l
recover:
  classes: [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]
relabel:
  batch_size: 20
