# tta build: a small network from random weights, for the synthetic demo. Not for real data.
data:
  image_size: 48
translation:
  steps: 400
training:
  backbone: resnet10t
  pretrained: false
  learning_rate: 0.002
  steps: 200
