# What it costs `tuned` on cub50 to read two patches of each part, and what its parts give at all.
#
#     partco sweep --config benchmarks/patches.yaml --out patches -- --data.root CUB50
format: 1
seeds: [0, 1, 2, 3]
flags: >-
  --config cub.yaml --config tuned.yaml --model.backbone facebook/dinov2-small
  --trainer.max_epochs 20
control: Every patch
rows:
  Every patch:
  Two patches a part: --partco.patches_per_part 2
  No parts: --partco.weight 0
