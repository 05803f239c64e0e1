# Overlay: the corrected SelEx, with its authors' settings for FGVC-Aircraft.
# Put it after the dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.SelEx
  init_args:
    smoothing: 0.75
    temperature: 0.5
    level_interval: 0.2  # every 10 epochs
    trainable_blocks: 3
    weight_decay: 1.0e-4
trainer:
  max_epochs: 50
