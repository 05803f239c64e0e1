# The recipe `anchor` in three published hosts on cub50, each against itself without it.
#
#     partco sweep --config benchmarks/anchor.yaml --out anchor -- --data.root CUB50
format: 1
seeds: [0, 1, 2, 3, 4, 5]
flags: >-
  --config cub.yaml --model.backbone facebook/dinov2-small --model.trainable_blocks 1
  --partco.recipe anchor --trainer.max_epochs 20 --trainer.precision 32-true
rows:
  SelEx: --config selex.yaml --model.head_width 8192 --partco.weight 0
  SelEx with anchor:
    flags: --config selex.yaml --model.head_width 8192
    control: SelEx
  SimGCD: --partco.weight 0
  SimGCD with anchor:
    control: SimGCD
  GCD: --config gcd.yaml --model.head_width 8192 --partco.weight 0
  GCD with anchor:
    flags: --config gcd.yaml --model.head_width 8192
    control: GCD
