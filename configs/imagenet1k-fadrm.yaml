# ImageNet-1K at IPC 10 with FADRM and its student recipe
# data: image-net.org (ILSVRC 2012), in class folders. Set data.train and data.val.
# paper: FADRM, 2025: 47.7 % (theirs)
# ours: not measured
base: imagenet1k-sre2l
recover: { method: fadrm, iterations: 2000 }
relabel: { batch_size: 16, teacher_mode: train, teacher_group: 8 }
train: { slowdown: 2, accumulation: 2 }
