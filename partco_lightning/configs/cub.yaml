# PartCo-SimGCD on CUB-200-2011, with the published settings (arXiv 2509.22769).
format: 1
seed_everything: 0
data:
  dataset: cub
  batch_size: 128
model:
  class_path: partco_lightning.methods.SimGCD
  init_args:
    backbone: facebook/dinov2-base
    lr: 0.1
    entropy_weight: 2
partco:
  order: first
trainer:
  max_epochs: 200
