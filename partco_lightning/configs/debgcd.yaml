# Overlay: DebGCD, with its authors' settings for CUB.
# Put it after a dataset's config, whose entropy_weight it keeps.
format: 1
model:
  class_path: partco_lightning.methods.DebGCD
  init_args:
    debiasing_weight: 4
    detection_weight: 0.005
    threshold: 0.65
    trainable_blocks: 2
