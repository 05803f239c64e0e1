# Overlay: no training, only k-means on the pretrained features. Put it after a dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.Frozen
trainer:
  max_epochs: 0
