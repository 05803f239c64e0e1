from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from partco_lightning import GCDAccuracy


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
