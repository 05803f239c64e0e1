"""Collections as they come from the field: lopsided, repetitive, mislabelled."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from partco_lightning import Discoverer, PartCoError
from partco_lightning.clustering.label_issues import find_label_issues
from partco_lightning.descriptors import bursts
from partco_lightning.review.questions import most_instructive

DIM = 128


def images(sizes, noise=0.9, seed=0):
    """Two of a class have a cosine near 0.55, as photographs do, and others near 0."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    centres = np.random.default_rng(0).normal(size=(len(sizes), DIM))
    scatter = np.random.default_rng([1, seed]).normal(size=(len(truth), DIM))
    return centres[truth] + noise * scatter, truth


def first_labelled(truth, known, each):
    rank = np.arange(len(truth)) - np.searchsorted(truth, truth)
    return np.where((truth < known) & (rank < each), truth, -1)


@pytest.mark.parametrize("count", ["auto", 9])
@pytest.mark.parametrize(("dominant", "known"), [(100, 1), (1000, 1), (300, 2)])
def test_rare_classes_are_found_beside_one_of_most_images(count, dominant, known):
    features, truth = images([dominant] + [5] * 8)
    labels = first_labelled(truth, known, 20)
    assert adjusted_rand_score(truth, Discoverer(count).fit(features, labels).labels_) == 1


@pytest.mark.parametrize(("size", "labelled"), [(100, 20), (30, 15), (500, 40)])
def test_no_class_is_forced_where_all_images_are_of_the_known_one(size, labelled):
    features, truth = images([size])
    assert Discoverer().fit(features, first_labelled(truth, 1, labelled)).num_classes_ == 1


@pytest.mark.parametrize("known", [0, 3])
def test_ten_images_may_be_of_ten_classes(known):
    features, truth = images([1] * 10)
    assert len(set(Discoverer().fit(features, first_labelled(truth, known, 1)).labels_)) == 10


def test_a_few_new_images_among_many_labelled_ones_get_their_class():
    features, truth = images([100] * 8 + [6])
    labels = first_labelled(truth, 8, 99)
    assert adjusted_rand_score(truth, Discoverer().fit(features, labels).labels_) == 1


def test_bursts_count_once():
    features, truth = images([12] * 4)
    repeats = np.where(np.arange(48) % 6 == 0, 25, 1)
    groups = np.repeat(np.arange(48), repeats)
    frames = features[groups] + 0.02 * np.random.default_rng(2).normal(size=(len(groups), DIM))
    labels = first_labelled(truth, 2, 3)[groups]
    assert Discoverer().fit(frames, labels).num_classes_ > 4
    found = Discoverer().fit(frames, labels, groups)
    assert adjusted_rand_score(truth[groups], found.labels_) == 1
    with pytest.raises(PartCoError, match="a value for each"):
        Discoverer().fit(frames, labels, groups[1:])


@pytest.mark.parametrize("at_once", [2048, 30])
def test_near_copies_are_alike_in_features_and_in_layout(at_once, monkeypatch):
    monkeypatch.setattr(bursts, "_COMPARED_AT_ONCE", at_once)
    features, layouts = torch.randn(100, 32), F.normalize(torch.randn(100, 64))
    features[[1, 2, 3]] = features[0] + 0.01 * torch.randn(3, 32)
    layouts[[1, 2, 4]] = layouts[0].clone()
    assert bursts.find_bursts(features, layouts).tolist() == [0, 0, 0, *range(3, 100)]


def test_the_range_holds_the_count_and_is_wider_where_classes_overlap():
    ranges = []
    for noise in (0.5, 4):
        features, truth = images([20] * 12, noise)
        found = Discoverer().fit(features, first_labelled(truth, 4, 8))
        fewest, most = found.num_classes_range_
        assert fewest <= found.num_classes_ <= most
        ranges.append(range(fewest, most + 1))
    assert 12 in ranges[0]
    assert len(ranges[0]) < len(ranges[1])


def test_confidence_ranks_right_above_wrong():
    features, truth = images([60] * 6, noise=4)
    labels = first_labelled(truth, 6, 15)
    found = Discoverer(6).fit(features, labels)
    right = (found.labels_ == truth)[labels < 0]
    assert 0.6 < right.mean() < 0.97
    assert roc_auc_score(right, found.confidence_[labels < 0]) > 0.7


def test_labels_that_the_features_have_learnt_would_flatter_the_confidence():
    (features, truth), (learnt, _) = (images([90] * 6, noise) for noise in (4.5, 0.5))
    labels = first_labelled(truth, 6, 45)
    features[labels >= 0] = learnt[labels >= 0]

    def excess(calibrate):
        found = Discoverer(6, calibrate=calibrate).fit(features, labels)
        return (found.confidence_ - (found.labels_ == truth))[labels < 0].mean()

    assert excess(False) < 0.05 < 0.1 < excess(True)


def test_a_kind_never_seen_is_unfamiliar():
    features, truth = images([40] * 6)
    found = Discoverer(5).fit(features[truth < 5], first_labelled(truth, 2, 10)[truth < 5])
    unfamiliar = found.is_unfamiliar(images([40] * 6, seed=1)[0])
    assert unfamiliar[truth == 5].all()
    assert unfamiliar[truth < 5].mean() < 0.1


def test_wrong_labels_are_found_with_their_true_class():
    features, truth = images([15] * 4)
    given = truth.copy()
    given[[0, 20]] = [2, 3]
    is_labelled = torch.arange(60) % 5 < 3
    points = torch.tensor(features).float()
    assert find_label_issues(points, torch.tensor(given), is_labelled) == {0: 0, 20: 1}


def test_questions_go_to_each_unexplained_group_and_not_to_outliers():
    features, truth = images([30, 30, 20, 10, 1, 1], noise=0.3)
    points = F.normalize(torch.tensor(features).float()).numpy()
    confidence = np.where(truth > 3, 0.1, 0.7)
    is_decided = first_labelled(truth, 1, 3) >= 0
    assert truth[most_instructive(points, confidence, is_decided, 3)].tolist() == [1, 2, 3]
    everything = most_instructive(points, confidence, is_decided, 500)
    assert sorted(everything) == np.flatnonzero(~is_decided).tolist()
