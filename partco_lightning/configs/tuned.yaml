format: 1
model:
  class_path: partco_lightning.methods.Tuned
  init_args:
    backbone_lr_scale: 0.1
