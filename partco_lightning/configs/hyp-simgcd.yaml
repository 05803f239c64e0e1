# Overlay: Hyp-SimGCD, with its authors' settings for CUB and DINOv2.
# Put it after a dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.HypSimGCD
  init_args:
    curvature: 0.1
    clip_radius: 1.2
    angle_temperature_scale: 0.4
    classifier_lr_scale: 0.1  # Adam at 0.01
    entropy_weight: 1
