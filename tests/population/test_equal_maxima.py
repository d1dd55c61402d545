"""What is inseparable at one of two equally good maxima is inseparable in the result, whichever is the better."""

import numpy as np

from monro.population.estimation.inference import Inference


def create_inference(*groups):
    zeros, limits = np.zeros(6), np.outer([-2.0, 2.0], np.ones(6))
    masks = [np.isin(np.arange(6), group) for group in groups]
    return Inference(zeros, np.eye(6), np.ones(6), limits, zeros, zeros, zeros > 0, masks, None)


def test_overlapping_groups_are_merged_in_either_order():
    first, second = create_inference([0, 1], [3, 4]), create_inference([1, 2])
    for result in (first.include_maximum(second, 0.2), second.include_maximum(first, 0.2)):
        assert sorted(np.flatnonzero(group).tolist() for group in result.inseparable_groups) == [[0, 1, 2], [3, 4]]
        assert np.isnan(result.standard_errors[1]) and result.standard_errors[5] == 1


def test_a_clearly_worse_maximum_adds_no_group():
    assert len(create_inference([0, 1]).include_maximum(create_inference([3, 4]), 2.0).inseparable_groups) == 1
