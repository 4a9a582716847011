# Imagenette at IPC 10 with our method best, and a small student from scratch on hard labels, sized for a CPU
# data: github.com/fastai/imagenette. Set data.train and data.val.
# paper: none; docs/methods.md describes the method
# ours: see docs/results.md
data:
  image_size: 64
teacher: # It gives `evaluate` its coreset and its soft labels.
  model: timm/resnet18.tv_in1k
squeeze:
  freeze: true
  batch_size: 256
recover:
  method: best
  ipc: 10
  iterations: 300
  candidates: 1000 # for the coreset
relabel:
  epochs: 150
  batch_size: 50
  crop_scale: [0.5, 1.0]
train:
  model: convnet
  labels: hard
  image_size: 48
  optimizer: muon
  lr: 0.012
  momentum: 0.85
  weight_decay: 0.1
  schedule: linear
  schedule_unit: step
  temperature: 4
