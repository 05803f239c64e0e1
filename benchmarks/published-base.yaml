# Whether the published part loss helps SimGCD on cub50 with the paper's size of backbone.
#
#     partco sweep --config benchmarks/published-base.yaml --out published-base -- --data.root CUB50
format: 1
seeds: [0, 1, 2]
flags: >-
  --config cub.yaml --model.backbone facebook/dinov2-base
  --trainer.max_epochs 20 --trainer.precision bf16-mixed
control: No parts
rows:
  No parts: --partco.weight 0
  Parts:
