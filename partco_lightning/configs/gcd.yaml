# Overlay: GCD (Vaze et al., 2022) as the host. Put it after a dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.GCD
