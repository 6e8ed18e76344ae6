# tta fit: StarGANv2 with the Camelyon17 settings of Scalbert et al. --input trains it on your data instead.
out: runs/stargan
model:
  class_path: StarGANModule
data:
  dataset: camelyon17
  root: data
  image_size: 128
  detail: 1
  batch_size: 96
  sampling: domains
  workers: 2
trainer:
  max_steps: 50000
