"""Fails when torch changes the names under which `_torch/ops.py` finds its functions."""

import pytest
import torch

from gradsurgery._torch.ops import Spelling, spelling_of


@pytest.mark.parametrize(
    ("function", "spelling"),
    [
        (torch.multiply, Spelling("mul")),
        (torch.ops.aten.round.default, Spelling("round")),
        (torch.special.expit, Spelling("sigmoid")),
        (torch.nn.functional.max_pool1d_with_indices, Spelling("max_pool1d")),
        (torch.Tensor.mul_, Spelling("mul", in_place=True)),
        (torch.Tensor.__rpow__, Spelling("pow", reflected=True)),
    ],
)
def test_a_function_is_known_by_its_op(function, spelling):
    assert spelling_of(function) == spelling
