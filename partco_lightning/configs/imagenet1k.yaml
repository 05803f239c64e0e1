# PartCo-SimGCD on ImageNet-1K. The PartCo paper has no such run, so the settings are SimGCD's.
format: 1
seed_everything: 0
data:
  dataset: imagenet1k
  batch_size: 128
model:
  class_path: partco_lightning.methods.SimGCD
  init_args:
    backbone: facebook/dinov2-base
    lr: 0.1
    entropy_weight: 1
partco:
  order: second
trainer:
  max_epochs: 200
