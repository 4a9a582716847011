# Fashion-MNIST, distilled to 100 images with SRe2L: a few minutes on a laptop
# data: 6,000 training and 2,000 test images are embedded, so there is no download.
# paper: SRe2L, 2023: the method, which its authors did not run on this data
# ours: see docs/results.md
data:
  name: fashion-mnist-subset
teacher:
  model: convnet
squeeze:
  epochs: 10
  crop_scale: [0.6, 1.0]
recover:
  ipc: 10
  iterations: 300
  lr: 0.1
  r_bn: 1.0
  crop_scale: null
  jitter: [-2, 2]
relabel:
  epochs: 600
  batch_size: 25
  crop_scale: [0.5, 1.0]
train:
  model: convnet
  lr: 0.005
  temperature: 4
