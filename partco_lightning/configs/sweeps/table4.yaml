# Table 4 of the PartCo paper (arXiv 2509.22769): SimGCD with PartCo, with SPTNet and with both.
format: 1
datasets:
  cub: --config cub.yaml
  cars: --config cars.yaml
control: SimGCD
rows:
  SimGCD: --partco.weight 0 --data.first_view crop
  SPTNet:
    flags: --partco.weight 0 --data.first_view crop
    by_dataset: &sptnet
      cub: --config sptnet.yaml
      cars: --config cars-sptnet.yaml
    starts_from: SimGCD
  PartCo-SimGCD:
  PartCo-SPTNet:
    by_dataset: *sptnet
    starts_from: PartCo-SimGCD
