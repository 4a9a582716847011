# ImageNet-1K at IPC 10 with RDED's selected patches
# data: image-net.org (ILSVRC 2012), in class folders. Set data.train and data.val.
# paper: RDED, 2024: 42.0 % (theirs)
# ours: not measured
base: imagenet1k-sre2l
recover: { method: rded, tiles: 2 }
relabel: { batch_size: 100, shuffle_tiles: 2, crop_scale: [0.5, 1.0] }
train: { slowdown: 2 }
