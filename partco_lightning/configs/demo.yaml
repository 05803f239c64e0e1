# The whole pipeline in a few minutes, on 160 synthetic creatures that are generated on the spot.
format: 1
seed_everything: 0
data:
  dataset: demo
  batch_size: 32
model:
  class_path: partco_lightning.methods.SimGCD
  init_args:
    backbone: facebook/dinov2-small
    lr: 0.1
    backbone_lr_scale: 0.1
    entropy_weight: 2
trainer:
  max_epochs: 20
