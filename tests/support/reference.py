"""The inputs on which the public implementations of SimGCD and PartCo were run."""

import numpy as np
import pytest
import torch


def inputs():
    rng = np.random.RandomState(0)
    drawn = rng.randn(48, 16), rng.uniform(-1, 1, (48, 4)), rng.randn(24, 16, 8) + 3
    projections, logits, patches = (torch.tensor(values, requires_grad=True) for values in drawn)
    labels = torch.where(torch.arange(24) < 12, torch.arange(24) % 3, -1)
    return projections, logits, patches, torch.tensor(rng.randint(0, 4, (24, 16))), labels


def assert_reference(loss, of, value, gradient_norm):
    assert loss.item() == pytest.approx(value, abs=1e-4)
    assert torch.autograd.grad(loss, of)[0].norm().item() == pytest.approx(gradient_norm, abs=1e-4)


def assert_same_with_gradient(ours, slow, of):
    torch.testing.assert_close(ours, slow, atol=1e-6, rtol=1e-6)
    gradients = (torch.autograd.grad(loss, of, retain_graph=True) for loss in (ours, slow))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)
