# Overlay: LegoGCD, with its authors' settings for CUB.
# Put it after a dataset's config, whose entropy_weight it keeps.
format: 1
model:
  class_path: partco_lightning.methods.LegoGCD
  init_args:
    threshold: 0.7
    local_entropy_weight: 2
