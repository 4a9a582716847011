# Imagenette at IPC 10 under RDED's protocol, with ten classes of the ImageNet teacher
# data: github.com/fastai/imagenette. Set data.train and data.val.
# paper: RDED, 2024: 61.4 %, with a teacher that was trained on Imagenette (theirs, second-hand)
# ours: see docs/reproductions.md
base: imagenette
recover: { method: rded, tiles: 2, format: jpeg, quality: 75 }
relabel: { batch_size: 50, shuffle_tiles: 2, crop_scale: [0.5, 1.0] }
train: { slowdown: 2 }
