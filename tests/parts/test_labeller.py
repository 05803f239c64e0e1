import pytest
import torch
import torch.nn.functional as F

from partco_lightning import PartCoError, PartCoWarning
from partco_lightning.parts import foreground as module
from partco_lightning.parts.labeller import Labeller, LabellerSettings, choose_sample
from partco_lightning.parts.stored import PartMaps


def planted(images=24):
    """Tokens with an object of three parts in the middle, each with two sub-parts."""
    parts = torch.zeros(images, 12, 12, dtype=torch.long)
    parts[:, 3:9, 3:9] = torch.tensor([1, 1, 2, 2, 3, 3])[:, None]
    tokens = 0.05 * torch.randn(images, 12, 12, 16)
    tokens[..., 0] += 20 * (parts > 0)
    tokens[..., 1:5] += 4 * F.one_hot(parts, 4) * (parts > 0)[..., None]
    tokens[..., 5] += (parts > 0) * (torch.arange(12) % 2 - 0.5)
    return tokens, parts


def same_partition(a, b):
    pairs = torch.stack([a.flatten().long(), b.flatten().long()]).unique(dim=1)
    return pairs.shape[1] == len(a.unique()) == len(b.unique())


@pytest.mark.parametrize("library", ["faiss", "torch"])
def test_finds_planted_parts_and_nested_sub_parts(library):
    tokens, parts = planted()
    labeller = Labeller.fit(tokens, LabellerSettings(kmeans=library))
    first, second = labeller(tokens).unbind(1)
    assert labeller.num_parts == (3, 6)
    assert torch.equal(first > 0, parts > 0)
    assert same_partition(first, parts)
    assert same_partition(second, (2 * parts + torch.arange(12) % 2) * (parts > 0))


def test_the_sign_of_the_first_component_does_not_matter(monkeypatch):
    tokens, _ = planted()
    before, axes = Labeller.fit(tokens, LabellerSettings())(tokens), module.principal_axes
    monkeypatch.setattr(module, "principal_axes", lambda *args: -axes(*args))
    assert torch.equal(Labeller.fit(tokens, LabellerSettings())(tokens) > 0, before > 0)


def test_backgrounds_that_differ_more_than_the_object_stay_background():
    tokens, parts = planted()
    tokens[..., 9] += 30 * (parts == 0) * (torch.arange(24) % 2 * 2 - 1)[:, None, None]
    assert module.principal_axes(tokens.flatten(0, 2), 1).abs().argmax() == 9
    assert torch.equal(Labeller.fit(tokens, LabellerSettings())(tokens)[:, 0] > 0, parts > 0)


def test_a_map_does_not_depend_on_its_batch():
    tokens, _ = planted()
    labeller = Labeller.fit(tokens, LabellerSettings())
    assert torch.equal(labeller(tokens[:1]), labeller(torch.cat([tokens[:1], 9 * tokens]))[:1])
    assert not labeller(torch.zeros(1, 12, 12, 16)).any()


@pytest.mark.parametrize("threshold", [0.02, 0.85])
def test_nearly_full_or_empty_masks_warn(threshold):
    with pytest.warns(PartCoWarning, match="preview"):
        Labeller.fit(torch.randn(24, 12, 12, 8), LabellerSettings(threshold))


def test_no_foreground_at_all_is_an_error():
    with pytest.raises(PartCoError, match="foreground_threshold"):
        Labeller.fit(torch.randn(4, 4, 4, 8), LabellerSettings(1.0))


def test_the_sample_has_each_known_class_and_is_topped_up():
    labels = torch.tensor([0, 0, 1, 2] + [-1] * 96)
    rows = choose_sample(labels)
    assert len(rows.unique()) == 24
    assert labels[rows[:3]].sort().values.tolist() == [0, 1, 2]


def test_a_given_number_of_parts_and_the_fine_rule():
    """The second half of the object holds three lesser parts."""
    tokens, _ = planted()
    parts = torch.zeros(24, 12, 12, dtype=torch.long)
    parts[:, 3:9, 3:9] = torch.tensor([1, 1, 1, 2, 3, 4])[:, None]
    places = torch.tensor([[0, 0, 0], [-3, 0, 0], [3, 6, 0], [3, -3, 5], [3, -3, -5]])
    tokens[..., 1:6] = 0.05 * torch.randn(24, 12, 12, 5)
    tokens[..., 1:4] += places[parts]

    def found(count, library="torch"):
        return Labeller.fit(tokens, LabellerSettings(kmeans=library, num_parts=count))(tokens)[:, 0]

    assert found(1).tolist() == found(1, "faiss").tolist() == parts.clamp_max(1).tolist()
    assert same_partition(found(2), parts.clamp_max(2))
    assert same_partition(found(2, "faiss"), parts.clamp_max(2))
    assert same_partition(found("fine"), parts)
    assert same_partition(found(4), parts)


def test_attention_finds_a_small_object_where_the_first_component_finds_the_ground():
    tokens, animal = 0.05 * torch.randn(24, 12, 12, 16), torch.zeros(24, 12, 12, dtype=torch.bool)
    tokens[:, 2:10, 2:10, 0] += 20
    for image in range(24):
        animal[image, image % 8 : image % 8 + 4, :4] = True
    tokens[animal] = 0.05 * torch.randn(int(animal.sum()), 16) + 8 * torch.eye(16)[1]
    attention = (1e-3 * (1 + torch.rand(24, 12, 12)) + animal)[:, None]
    by_component = Labeller.fit(tokens, LabellerSettings())(tokens)[:, 0] > 0
    labeller = Labeller.fit(tokens, LabellerSettings(foreground="attention"), attention)
    assert not (by_component & animal).any()
    assert (labeller(tokens)[:, 0] > 0)[animal].all()
    assert not labeller(tokens)[:, 0][by_component].any()


def test_attention_keeps_a_first_component_that_it_agrees_with():
    tokens, parts = planted()
    attention = (1e-3 * (1 + torch.rand(24, 12, 12)) + (parts == 1))[:, None]
    labeller = Labeller.fit(tokens, LabellerSettings(foreground="attention"), attention)
    assert torch.equal(labeller(tokens)[:, 0] > 0, parts > 0)
    with pytest.raises(PartCoError, match="needs one of our backbones"):
        Labeller.fit(tokens, LabellerSettings(foreground="attention"))


def test_a_reduced_map_takes_the_largest_part_and_a_sub_part_of_that():
    parts = torch.tensor([[1, 1, 1, 0, 0, 0], [1, 1, 2, 0, 0, 2], [2, 2, 2, 0, 2, 2]])
    sub_parts = torch.tensor([[1, 1, 2, 0, 0, 0], [2, 2, 3, 0, 0, 3], [3, 3, 3, 0, 3, 3]])
    maps = PartMaps(torch.stack([parts, sub_parts])[None].byte(), (2, 3))
    assert maps.reduced_to((1, 2)).maps.tolist() == [[[[1, 0]], [[2, 0]]]]
