# A small SPTNet on cub50, beside the SimGCD that it starts from.
#
#     partco sweep --config benchmarks/sptnet.yaml --out sptnet -- --data.root CUB50
format: 1
seeds: [0]
flags: >-
  --config cub.yaml --model.backbone facebook/dinov2-small --model.backbone_lr_scale 0.1
  --data.image_size 112 --data.first_view crop --partco.weight 0 --trainer.precision bf16-mixed
rows:
  SimGCD: --trainer.max_epochs 20
  SPTNet:
    flags: >-
      --config sptnet.yaml --trainer.max_epochs 24 --data.batch_size 32
    starts_from: SimGCD
