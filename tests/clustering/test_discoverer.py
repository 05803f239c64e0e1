import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from partco_lightning import Discoverer, PartCoError

TRUTH = np.arange(180) % 6
LABELLED = (TRUTH < 3) & (np.arange(180) < 90)
LABELS = np.where(LABELLED, TRUTH, -1)


def blobs(noise=0.15, seed=0):
    centres = np.random.default_rng(0).normal(size=(6, 16))
    return centres[TRUTH] + noise * np.random.default_rng([1, seed]).normal(size=(180, 16))


@parametrize_with_checks([Discoverer(restarts=2, rounds=1)])
def test_scikit_learns_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("clustering", ["tree", "refined", "balanced", "semi_supervised", "plain"])
def test_it_finds_known_and_new_classes_and_sorts_more(clustering):
    found = Discoverer(6, clustering=clustering).fit(blobs(), LABELS)
    assert adjusted_rand_score(TRUTH, found.labels_) == 1
    assert (found.labels_[TRUTH < 3] == TRUTH[TRUTH < 3]).all()
    assert (found.predict(blobs(seed=1)) == found.labels_).all()


@pytest.mark.parametrize("labels", [LABELS, None])
def test_it_counts_the_classes(labels):
    assert Discoverer().fit(blobs(), labels).num_classes_ == 6


@pytest.mark.parametrize(
    ("classes", "none", "new"),
    [
        ([40, 7, 1000], -1, {1001, 1002, 1003}),
        ([2.0, 0.0, 5.0], float("nan"), {6, 7, 8}),
        (["wren", "new_004", "Größe"], None, {"new_003", "new_004_", "new_005"}),
        (["c", "b", "a"], "", {"new_003", "new_004", "new_005"}),
    ],
)
def test_known_classes_keep_their_labels_and_new_ones_get_others(classes, none, new):
    labels = [classes[label] if label >= 0 else none for label in LABELS]
    found = Discoverer(6).fit(blobs(), labels).labels_
    assert found[TRUTH < 3].tolist() == [classes[label] for label in TRUTH[TRUTH < 3]]
    assert set(found[TRUTH >= 3]) == new


def test_a_wrong_label_stays_as_it_was_given():
    labels = LABELS.copy()
    labels[0] = 1
    found = Discoverer(6).fit(blobs(), labels)
    assert (found.labels_[0], found.confidence_[0]) == (1, 1)
    assert found.predict(blobs()[:1]) == 0


def test_tensors_give_what_arrays_give_and_stay_as_they_were():
    features = torch.tensor(blobs(), requires_grad=True)
    found = Discoverer(6).fit(features, torch.tensor(LABELS))
    assert (found.labels_ == clone(found).fit_predict(blobs(), LABELS)).all()
    assert (features.detach().numpy() == blobs()).all()


def test_it_gets_the_labels_in_a_pipeline():
    labels = np.where(LABELLED, 10 * TRUTH, -1)
    found = make_pipeline(StandardScaler(), Discoverer(6)).fit_predict(blobs(), labels)
    assert set(found) == {0, 10, 20, 21, 22, 23}


def test_whitening_sees_past_what_varies_within_the_known_classes():
    nuisance = np.random.default_rng(2).choice([-6, 6], size=(180, 1))
    features = np.hstack([blobs(), nuisance])
    hidden = ~LABELLED
    with_it, without = (
        Discoverer(6, whiten=w).fit(features, LABELS).labels_ for w in (True, False)
    )
    assert adjusted_rand_score(TRUTH[hidden], with_it[hidden]) == 1
    assert adjusted_rand_score(TRUTH[hidden], without[hidden]) < 0.7


def test_confidence_ranks_right_above_wrong():
    found = Discoverer(6).fit(blobs(noise=1.4), LABELS)
    rows = (TRUTH < 3) & ~LABELLED
    assert roc_auc_score(found.labels_[rows] == TRUTH[rows], found.confidence_[rows]) > 0.8


@pytest.mark.parametrize(
    ("options", "features", "labels", "message"),
    [
        ({"clustering": "refind"}, blobs(), LABELS, "Choose one of plain"),
        ({"counting": "elbow"}, blobs(), LABELS, "Choose one of auto"),
        ({"num_classes": "Auto"}, blobs(), LABELS, "num_classes is 'Auto'"),
        ({"num_classes": 2.5}, blobs(), LABELS, "Give an integer"),
        ({"num_classes": 2}, blobs(), LABELS, "3 known classes"),
        ({"num_classes": 500}, blobs(), LABELS, "Ask for fewer"),
        ({}, blobs(), LABELS[:10], "180 rows of features and 10 labels"),
        ({}, blobs(), LABELS - 1, "hold -2"),
        ({}, blobs(), np.array(["fox"] + [-1] * 179), "hold '-1'"),
        ({}, blobs(), ["fox", 3] * 90, "mixes"),
        ({}, blobs(), np.eye(6)[TRUTH], "flat list"),
        ({}, blobs() * np.nan, LABELS, "finite"),
        ({}, blobs()[:, 0], LABELS, r"\(images, dim\)"),
    ],
)
def test_bad_input(options, features, labels, message):
    with pytest.raises(PartCoError, match=message):
        Discoverer(**options).fit(features, labels)


@pytest.mark.parametrize(
    ("scale", "labels", "message"),
    [
        (1e30, [0, -1, -1, -1], "Scale them"),
        (1e-20, [0, -1, -1, -1], "Scale them"),
        (1, np.array(["fox", np.nan, np.nan, np.nan]), "hold 'nan'"),
        (1, np.array([0, -1, -1, -1]).astype(np.uint8), "Every row has a label"),
    ],
)
def test_what_numpy_has_garbled_is_refused(scale, labels, message):
    with pytest.raises(PartCoError, match=message):
        Discoverer(3).fit(scale * np.eye(4), labels)
