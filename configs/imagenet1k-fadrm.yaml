# ImageNet-1K at IPC 10 with FADRM and its student recipe. Set data.train and data.val. Not yet measured by us.
base: imagenet1k-sre2l
recover: { method: fadrm, iterations: 2000 }
relabel: { batch_size: 16, teacher_mode: train, teacher_group: 8 }
train: { slowdown: 2 }
