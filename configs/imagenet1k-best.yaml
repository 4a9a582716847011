# ImageNet-1K at IPC 10 with our own method. Set data.train and data.val. Not yet measured by us.
base: imagenet1k-sre2l
recover: { method: best, iterations: 100, own_crop_scale: [0.08, 1.0] }
relabel: { batch_size: 100 }
train: { slowdown: 2 }
