# Overlay: SPTNet, with its authors' settings for CIFAR-100.
# Put it after the dataset's config, and give a trained SimGCD as --model.init_from.
format: 1
model:
  class_path: partco_lightning.methods.SPTNet
  init_args:
    prompt_lr: 5
    global_prompt: false
    lr: 0.003
    final_lr_scale: 0.1
    weight_decay: 5.0e-4
    entropy_weight: 1
    teacher_warmup: 0.01
trainer:
  max_epochs: 1000
