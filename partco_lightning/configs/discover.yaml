# Overlay: what `partco discover` runs. It is the host `Tuned`, for photographs from the field.
format: 1
model:
  class_path: partco_lightning.methods.Tuned
  init_args:
    lr: 0.1
    backbone_lr_scale: 0.3
    supervised_weight: 0.1
    entropy_weight: 1
    clustering: tree
data:
  zoom: both
  spare_labels: 0.2
partco:
  unsupervised: false
