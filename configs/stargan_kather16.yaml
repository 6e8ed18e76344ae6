# tta fit: StarGANv2 with the Kather16 settings of Scalbert et al.
out: runs/stargan_kather16
model:
  class_path: StarGANModule
  init_args:
    micro_batch: 4
data:
  dataset: kather16
  root: data
  image_size: 256
  detail: 1
  batch_size: 64
  sampling: domains
  workers: 2
trainer:
  max_steps: 40000
