# Overlay: our own recipe, the same for every dataset. Put it after a dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.Tuned
  init_args:
    lr: 0.1
    backbone_lr_scale: 0.1
    entropy_weight: 1
data:
  zoom: part
partco:
  recipe: anchor
  num_parts: 1  # the foreground: distinct parts added nothing to the anchor
  unsupervised: false  # for a published recipe, whose pseudo-label term did harm on Stanford Cars
trainer:
  max_epochs: 10
