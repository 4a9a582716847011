# Imagenette at IPC 50, with SRe2L on ten classes of the ImageNet teacher
# data: github.com/fastai/imagenette. Set data.val to its val folder.
# paper: SRe2L, 2023: its ImageNet settings
# ours: not measured
base: imagenette
recover:
  ipc: 50
