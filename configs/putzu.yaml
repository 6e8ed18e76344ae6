# tta build, predict or test: Putzu et al. 2025. The 14 augmentations, FOODS and SEC.
data:
  image_size: 224
  detail: 1.25
  held_out: 0.2
translation:
  steps: 0
training:
  backbone: densenet121.ra_in1k
  augmentation: putzu
  freeze_depthwise: false
  stochastic_depth: 0
  optimizer: sgd
  learning_rate: 0.001
  schedule: constant
  weight_decay: 0
  label_smoothing: 0
  epochs: 100
  patience: 10
bank:
  augmented: putzu
  dimensions: null
  standardised: true
  thresholds: training
ensemble:
  views: putzu
  score: knn
  neighbours: 5
  filter: threshold
  weights: inverse
  voting: soft
  stop_margin: null
