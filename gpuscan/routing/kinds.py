"""Tensors as plain values that say all that a formula depends on.

torch.compile takes such values as constants, so a formula can be made while it traces a call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import dtypes
from ..calls.problem import formula_of
from ..calls.request import Operands, Request, Results
from ..operators import Formula
from ..operators.built_in import Form

Kinds = tuple[tuple[int, torch.dtype], ...]  # each tensor's rank and dtype


def kinds_of(tensors: Results) -> Kinds:
    return tuple([(tensor.ndim, tensor.dtype) for tensor in tensors])


def flag_dtypes(flags: tuple[Tensor | None, ...]) -> tuple[str | None, ...]:
    return tuple([None if tensor is None else dtypes.name(tensor.dtype) for tensor in flags])


def _meta_tensors(kinds: Kinds) -> Results:
    return tuple([torch.empty((1,) * rank, dtype=dtype, device="meta") for rank, dtype in kinds])


def formula_of_kinds(
    request_fields: tuple[Any, ...], inputs: Kinds, initial: Kinds, *, form: Form = "full"
) -> Formula:
    operands = Operands(_meta_tensors(inputs), initial=_meta_tensors(initial))
    return formula_of(Request(*request_fields), operands, form)
