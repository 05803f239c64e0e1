# When the published part loss helps SimGCD on cub50: on the paper's backbone, and on the small one
# with one difference from the authors' runs taken away at a time.
#
#     partco sweep --config benchmarks/published.yaml --out published -- --data.root CUB50
format: 1
seeds: [0, 1, 2]
flags: >-
  --config cub.yaml --model.backbone facebook/dinov2-small
  --trainer.max_epochs 20 --trainer.precision bf16-mixed
rows:
  Base: --model.backbone facebook/dinov2-base --partco.weight 0
  Base with parts:
    flags: --model.backbone facebook/dinov2-base
    control: Base
  Small: --partco.weight 0
  Small with parts:
    control: Small
  Eight parts:
    flags: --partco.num_parts fine
    control: Small
  No pseudo-labels:
    flags: --partco.unsupervised false
    control: Small
  Slow: --model.backbone_lr_scale 0.1 --partco.weight 0
  Slow with parts:
    flags: --model.backbone_lr_scale 0.1
    control: Slow
