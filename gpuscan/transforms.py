"""`transform`: a result for each element, from that element and the total of its line."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .config import Config
from .custom_loop import Loop
from .custom_operator import Operator, operator_form
from .groups import Groups
from .routing.arguments import Mask
from .routing.entry import call


# fmt: off
def transform(
    input: Any, op: Operator, dim: int = -1, *, mask: Mask = None, offsets: Tensor | None = None,
    groups: Groups | None = None, accumulate: torch.dtype | None = None,
    config: Config | None = None,
) -> Any:
    """`y[i] = finish(total, x[i])`, where `total` is the state of all of `i`'s line or segment.

    The total has the bits that `reduce` gives it. On a GPU the input is read once wherever a line
    or segment fits on chip. `input` is a tensor or a tuple of them, as in `scan`.

    - `mask`: a broadcastable tensor (nonzero keeps) or a `StaticMask`. What it drops is left out
      of the total, and gives 0.
    - `offsets`: 1-D segment boundaries along `dim`. Elements past the last give 0.
    - `groups`: a `Groups`, in place of `offsets` where the elements are not sorted.
    - `accumulate`: the dtype of the state; float32 for 16-bit floats unless given.
    - `config`: a `Config` that overrides the per-GPU choice.

    >>> centred = gpuscan.Operator(
    ...     lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0),
    ...     lift=lambda x: (x, 1.0), finish=lambda total, x: x - total[0] / total[1])
    >>> x = torch.tensor([1.0, 3.0, 10.0, 20.0])
    >>> gpuscan.transform(x, centred, offsets=torch.tensor([0, 2, 4])).tolist()
    [-1.0, 1.0, -5.0, 5.0]
    """
    if isinstance(op, Loop):
        raise TypeError(
            "transform takes an Operator, not a Loop; call reduce with keepdim=True, and "
            "finish the elements in torch"
        )
    operator, input, structure = operator_form(op, input, reduce=False)
    results = call(
        operator, input, dim, groups=groups, transform=True, mask=mask, offsets=offsets,
        accumulate=accumulate, config=config,
    )
    return structure.unflatten(results)
