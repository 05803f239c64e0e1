# When the published part loss helps SimGCD on cub50, with one difference from the authors' runs
# taken away at a time, and then all three.
#
#     partco sweep --config benchmarks/published.yaml --out published -- --data.root CUB50
format: 1
seeds: [0, 1, 2]
flags: >-
  --config cub.yaml --model.backbone facebook/dinov2-small
  --trainer.max_epochs 20 --trainer.precision 32-true
rows:
  No parts: --partco.weight 0
  Parts:
    control: No parts
  Eight parts:
    flags: --partco.num_parts fine
    control: No parts
  No pseudo-labels:
    flags: --partco.unsupervised false
    control: No parts
  Slow without parts: --model.backbone_lr_scale 0.1 --partco.weight 0
  Slow with parts:
    flags: --model.backbone_lr_scale 0.1
    control: Slow without parts
  All three:
    flags: --model.backbone_lr_scale 0.1 --partco.num_parts fine --partco.unsupervised false
    control: Slow without parts
