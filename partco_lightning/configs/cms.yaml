# Overlay: CMS, with its authors' settings for the fine-grained datasets.
# Put it after a dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.CMS
  init_args:
    neighbours: 8
    shift: 0.5
    temperature: 0.25
    lr: 0.05
    final_lr_scale: 5.0e-3
