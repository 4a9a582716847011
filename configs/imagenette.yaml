# Imagenette at IPC 10, with SRe2L on ten classes of the ImageNet teacher
# data: github.com/fastai/imagenette. Set data.val to its val folder.
# paper: SRe2L, 2023: its ImageNet settings. Others report 29.4 ± 3.0 % for it here (theirs, second-hand)
# ours: see docs/reproductions.md
base: imagenet1k-sre2l
teacher:
  model: timm/resnet18.tv_in1k # torchvision's IMAGENET1K_V1, from the Hub
  weights: pretrained
recover:
  classes: [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]
relabel:
  batch_size: 20
