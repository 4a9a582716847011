# ImageNet-1K at IPC 10 with CDA's crop curriculum
# data: image-net.org (ILSVRC 2012), in class folders. Set data.val.
# paper: CDA, 2023: see it for its figures
# ours: not measured
base: imagenet1k-sre2l
recover:
  method: cda
