# Overlay: the corrected SelEx, with its authors' settings for ImageNet-100.
# Put it after the dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.SelEx
  init_args:
    smoothing: 0.5
    temperature: 0.15
    level_interval: 0.5  # every 10 epochs
    trainable_blocks: 2
    weight_decay: 1.0e-4
trainer:
  max_epochs: 20
