import torch

from partco_lightning.report.layout import flatten
from partco_lightning.report.plots import error_kinds


def test_kinds_of_error():
    classes = torch.arange(4).repeat_interleave(5)
    clusters = classes.clone()
    clusters[[0, 5, 6, 10, 15]] = torch.tensor([1, 2, 3, 0, 2])
    found = error_kinds(3 - clusters, classes, num_old=2)
    assert [round(share) for share in found.values()] == [5, 10, 5, 5]


def test_the_map_keeps_a_class_together(monkeypatch):
    monkeypatch.setattr("partco_lightning.report.layout._LANDMARKS", 60)
    classes = torch.arange(200) % 4
    places = flatten(
        torch.nn.functional.normalize(torch.eye(4)[classes] + 0.1 * torch.randn(200, 4))
    )
    nearest = torch.cdist(places, places).fill_diagonal_(9).argmin(dim=1)
    assert (classes[nearest] == classes).all()
