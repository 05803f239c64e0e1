from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from partco_lightning import GCDAccuracy, PartCoError, PartCoWarning, gcd_accuracy


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=20))
def test_all_is_the_best_of_every_matching(pairs):
    metric = GCDAccuracy(num_old=2)
    for cluster, label in pairs:
        metric.update(torch.tensor([cluster]), torch.tensor([label]))
    best = max(sum(order[c] == label for c, label in pairs) for order in permutations(range(4)))
    assert metric.compute()["all"].item() == pytest.approx(100 * best / len(pairs))


def test_old_and_new_share_one_matching():
    scores = GCDAccuracy(num_old=1)(torch.zeros(5, dtype=torch.long), torch.tensor([0, 0, 0, 1, 1]))
    assert (scores["old"], scores["new"]) == (100, 0)  # matched apart, both would be 100


def test_an_empty_group_is_undefined():
    scores = GCDAccuracy(num_old=2)(torch.tensor([1, 0]), torch.tensor([0, 1]))
    assert scores["all"] == 100
    assert scores["new"].isnan()


@pytest.mark.filterwarnings("ignore:None of old_classes")
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=20),
    st.sampled_from([[5, 900, 2, 31], ["d", "c", "b", "a"]]),
)
def test_arrays_with_any_ids_get_the_best_of_every_matching(pairs, ids):
    predicted, truth = ([ids[number] for number in column] for column in zip(*pairs, strict=True))
    best = max(sum(order[c] == label for c, label in pairs) for order in permutations(range(4)))
    assert gcd_accuracy(predicted, truth, ids[:2])["all"] == pytest.approx(100 * best / len(pairs))


def test_old_classes_need_not_come_first_and_unknown_truth_is_not_scored():
    truth = torch.tensor([4, 4, 4, 4, 1, 1, 0, 0, -1])
    predicted = np.array([9, 9, 9, 7, 7, 7, 9, 8, 8])
    assert gcd_accuracy(predicted, truth, old_classes={0, 4}) == pytest.approx(
        {"all": 75, "old": 100 * 4 / 6, "new": 100}
    )


@pytest.mark.parametrize(
    ("old", "message"), [(2, "List the Old"), (["0"], "one has names"), ([True, False], "a mask")]
)
def test_old_classes_that_would_score_wrongly_are_refused(old, message):
    with pytest.raises(PartCoError, match=message):
        gcd_accuracy([0, 1], [0, 1], old)


def test_balanced_scores_count_each_class_alike_under_the_usual_matching():
    truth = [0] * 8 + [1] * 2 + [2]
    predicted = [0] * 6 + [1] * 2 + [0, 1] + [2]
    expected = {"all": (75 + 50 + 100) / 3, "old": 75, "new": 75}
    assert gcd_accuracy(predicted, truth, [0], balanced=True) == pytest.approx(expected)
    tensors = torch.tensor(predicted), torch.tensor(truth)
    scores = GCDAccuracy(num_old=1, balanced=True)(*tensors)
    assert {name: scores[f"balanced_{name}"].item() for name in expected} == pytest.approx(expected)
    assert set(GCDAccuracy(num_old=1)(*tensors)) == set(expected)


def test_a_domain_is_scored_under_the_matching_of_all_images():
    truth, predicted = [None, 0, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 1, 0]
    at_night = np.arange(7) >= 5  # matched alone, these would be right
    assert gcd_accuracy(predicted, truth, [0], within=at_night) == {"all": 0, "old": 0, "new": 0}
    assert gcd_accuracy(predicted, truth, [0], within=~at_night)["all"] == 100
    with pytest.raises(PartCoError, match="must be a mask"):
        gcd_accuracy(predicted, truth, [0], within=[5, 6])


def test_more_clusters_than_classes_and_no_image_at_all():
    images = np.arange(100_000)
    assert gcd_accuracy(images, images % 2, [0])["all"] == pytest.approx(100 * 2 / 100_000)
    assert np.isnan(list(gcd_accuracy([0], [None], []).values())).all()


def test_old_classes_that_never_occur_are_named():
    with pytest.warns(PartCoWarning, match="None of old_classes"):
        assert gcd_accuracy([0, 1], [1000, 7], old_classes=[0, 1])["new"] == 100


def test_an_empty_selection_is_not_scored_in_silence():
    with pytest.warns(PartCoWarning, match="no image to score"):
        gcd_accuracy([], [], old_classes=["fox"])
