"""The weighted sum gives identical results on NumPy arrays, on tensors and as a module."""

import numpy as np
import torch
from torch import nn

from oddmill.detectors.weighted_sum import WeightedSum, compute_weighted_sum

WEIGHTS = [0.35, 1.0, 0.0, 0.7]


def test_terms_are_added_from_left_to_right():
    scores = np.random.default_rng(0).normal(size=(4, 100)).astype(np.float32)
    expected = 0.35 * scores[0] + scores[1] + 0.7 * scores[3]
    for terms in (scores, torch.from_numpy(scores)):
        result = np.asarray(compute_weighted_sum(zip(terms, WEIGHTS, strict=True)))
        np.testing.assert_array_equal(result, expected, strict=True)


def test_module_applies_every_member_to_the_input():
    x = torch.linspace(-2, 2, 50)
    module = WeightedSum([nn.ReLU(), nn.Identity(), nn.Sigmoid(), nn.Tanh()], WEIGHTS)
    assert torch.equal(module(x), 0.35 * x.relu() + x + 0.7 * x.tanh())
