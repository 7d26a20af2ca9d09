"""The operators that PyTorch writes out in simpler ones for us."""

from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tensorsched.frontends.torch.operators import lowering_of

# Beyond those that PyTorch takes apart to reach its core set.
_MORE = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist
    _native_batch_norm_legit _native_batch_norm_legit_functional addmv adaptive_max_pool2d
    diagonal_scatter elu grid_sampler_2d hardtanh linalg_vector_norm native_batch_norm
    native_group_norm upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d
"""


@cache
def decompositions() -> dict[Any, Any]:
    """Random operators stay whole, so that a seed gives the numbers that it gives without us."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    return {
        operator: function
        for operator, function in (_core_aten_decompositions_post_autograd() | more).items()
        if lowering_of(operator) is None and torch.Tag.nondeterministic_seeded not in operator.tags
    }
