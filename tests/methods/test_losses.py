import pytest
import torch
import torch.nn.functional as F

from partco_lightning.methods import losses, selex
from partco_lightning.methods.heads import WideLayer
from tests.support.reference import assert_reference, assert_same_with_gradient, inputs


def test_simgcd_terms_match_the_public_implementation():
    projections, logits, _, _, labels = inputs()
    labels, temperature = labels.repeat(2), losses.teacher_temperature(10, 30)

    def similarity():
        return F.normalize(projections) @ F.normalize(projections).T

    assert_reference(losses.cross_entropy(logits, labels), logits, 6.531247, 2.465721)
    assert_reference(losses.distillation(logits, temperature), logits, 6.556672, 1.614827)
    assert_reference(losses.entropy_gap(logits), logits, 0.013048, 0.068419)
    assert_reference(losses.info_nce(similarity()), projections, 3.916186, 0.073071)
    supervised = losses.supervised_contrastive(similarity(), labels)
    assert_reference(supervised, projections, 6.975459, 0.877540)


def test_without_labels_the_supervised_terms_are_zero():
    hidden = torch.full((4,), -1)
    assert losses.cross_entropy(torch.rand(4, 3), hidden) == 0
    assert losses.supervised_contrastive(torch.rand(4, 4), hidden) == 0


def slow_supcon(similarity, labels):
    views, terms = [a for a in range(len(labels)) if labels[a] >= 0], []
    for a in views:
        below = sum(torch.exp(similarity(a, b)) for b in views if b != a)
        positives = [p for p in views if p != a and labels[p] == labels[a]]
        terms.append(-sum(similarity(a, p) - below.log() for p in positives) / len(positives))
    return sum(terms) / len(terms)


@pytest.fixture
def wide():
    """The layer, its input, and the wide vectors that our losses never form."""
    layer, raw = (
        WideLayer(64).double(),
        torch.randn(12, 256, dtype=torch.double, requires_grad=True),
    )
    h = F.normalize(raw)
    return layer, raw, h, F.normalize(h @ F.normalize(layer.weight).T)


LABELS = torch.tensor([0, 0, 1, -1, -1, -1]).repeat(2)


def test_gcd_loss_matches_its_definition(wide):
    layer, raw, h, z = wide
    (similarity,) = layer.products(h, [64])
    ours = losses.info_nce(similarity) + losses.supervised_contrastive(similarity, LABELS)
    slow = slow_supcon(lambda a, b: z[a] @ z[b], torch.arange(6).repeat(2))
    slow = slow + slow_supcon(lambda a, b: z[a] @ z[b] / 0.07, LABELS)
    assert_same_with_gradient(ours, slow, [raw, layer.weight])


def test_supervised_self_expertise_matches_its_definition(wide):
    layer, raw, h, z = wide
    levels = torch.tensor([[0, 0, 1, 2, 2, 3], [0, 0, 0, 1, 1, 1]]).repeat(1, 2)

    def on_first(width, labels):
        return slow_supcon(lambda a, b: -(z[a] - z[b])[:width].norm() / 0.07, labels)

    slow = (on_first(64, LABELS) + on_first(32, levels[0]) / 2 + on_first(16, levels[1]) / 4) / 2
    distances = [selex._distances(products) for products in layer.products(h, [64, 32, 16])]
    assert_same_with_gradient(selex.supervised_expertise(distances, LABELS, levels), slow, raw)


def test_unsupervised_self_expertise_matches_its_definition(wide):
    layer, raw, h, z = wide
    f, radii, views = F.normalize(torch.randn(12, 3)).double(), 0.5 + torch.rand(2, 12), range(12)
    far = [
        [sum(float((f[a] - f[b]).norm() > radii[k, b]) / 2**k for k in (0, 1)) for b in views]
        for a in views
    ]
    slow = 0
    for a in views:
        scores = {b: -(z[a] - z[b]).norm() / 0.25 for b in views if b != a}
        below = sum(score.exp() for score in scores.values())
        for b, score in scores.items():
            target = 0.25 * (b == (a + 6) % 12) + 0.75 * far[a][b] / sum(far[a])
            slow = slow - target * (score - below.log()) / 12
    distances = selex._distances(layer.products(h, [64])[0])
    ours = selex.unsupervised_expertise(distances, selex.expertise_targets(f, radii, 0.75), 0.25)
    assert_same_with_gradient(ours, slow, raw)


def test_the_hierarchy_halves_nests_and_keeps_the_order_of_the_images():
    truth = torch.randperm(160) % 16
    points = torch.eye(16)[truth] + 0.01 * torch.randn(160, 16)
    labels = truth.where((truth < 8) & (torch.arange(160) < 120), -1)
    levels = selex.build_hierarchy(points, 16, labels, 9, True, 0).clusters
    assert [len(level.unique()) for level in levels] == [16, 8, 4, 2]
    for level in levels:
        assert torch.stack([truth, level]).unique(dim=1).shape[1] == 16
