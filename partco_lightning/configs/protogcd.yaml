# Overlay: ProtoGCD, with its authors' settings for CUB. Put it after a dataset's config.
format: 1
model:
  class_path: partco_lightning.methods.ProtoGCD
  init_args:
    entropy_weight: 2
    separation_weight: 0.05
    hardening: 0.5  # 100 epochs
