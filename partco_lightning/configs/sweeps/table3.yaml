# Table 3 of the PartCo paper (arXiv 2509.22769): the output size of the part head.
format: 1
datasets:
  cub: --config cub.yaml
  cars: --config cars.yaml
control: 128
rows:
  64: --partco.dim 64
  128: --partco.dim 128
  256: --partco.dim 256
  512: --partco.dim 512
