# ImageNet-1K at IPC 10 with our own method
# data: image-net.org (ILSVRC 2012), in class folders. Set data.train and data.val.
# paper: none; docs/best.md describes the method
# ours: not measured
base: imagenet1k-sre2l
recover: { method: best, iterations: 100, own_crop_scale: [0.08, 1.0] }
relabel: { batch_size: 100 }
train: { slowdown: 2 }
