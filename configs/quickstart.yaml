# Fashion-MNIST, 6,000 embedded images, distilled to 100: a few minutes on a laptop, with no download.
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
  temperature: 4
train:
  model: convnet
  lr: 0.005
  temperature: 4
