# Imagenette at IPC 10 with SRe2L cut short: a real start, small early rounds and a twentieth of the steps
# data: github.com/fastai/imagenette. Set data.train and data.val.
# paper: none; it varies SRe2L's ImageNet settings
# ours: see docs/reproductions.md
base: imagenette
recover: { start: real, rounds: [0.5, 0.5, 0.5, 1.0], iterations: 200 }
