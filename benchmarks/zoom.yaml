# `tuned` on cub50 with a second look at the object, and its two controls.
#
#     partco sweep --config benchmarks/zoom.yaml --out zoom -- --data.root CUB50
format: 1
seeds: [0]
flags: >-
  --config cub.yaml --config tuned.yaml --model.backbone facebook/dinov2-small
  --partco.weight 0 --trainer.max_epochs 50 --trainer.precision bf16-mixed
control: No zoom
rows:
  Object: --data.zoom object
  No zoom:
  Centre: --data.zoom centre
