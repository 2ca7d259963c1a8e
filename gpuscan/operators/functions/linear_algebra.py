"""Factorisations of small matrices, unrolled. Autograd's rules for scalars give their gradients.

A kernel cannot raise. So a singular matrix gives infinities or NaN, as does the Cholesky factor of
one that is not positive definite.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from ..symbols import FUNCTIONS, Untraceable, named, of_constant, symbol
from .elementwise import of_one_dtype, stop_gradient, to, where, with_gradient_of


def _square(matrix: Any) -> Any:
    matrix = symbol(matrix)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise Untraceable(f"a square matrix is needed here, not shape {tuple(matrix.shape)}")
    return matrix


def _eliminated(matrix: Any, is_singular_allowed: bool = False) -> tuple[list[Any], Any]:
    """Gaussian elimination with partial pivoting: the upper triangle's rows, and the swaps' sign.

    Each row starts at its pivot. The choice of pivots is detached: it does not change the result,
    so a scan's gradient may still treat `combine` as smooth.
    """
    rows, upper, is_odd = list(of_one_dtype(matrix).unbind(-2)), [], of_constant(False)
    while rows:
        top, *rows = rows
        for n, row in enumerate(rows):
            swaps = abs(stop_gradient(row[..., :1])) > abs(stop_gradient(top[..., :1]))
            top, rows[n] = where(swaps, row, top), where(swaps, top, row)
            is_odd = is_odd ^ swaps[..., 0]
        upper.append(top)
        inverse = 1 / top[..., :1]
        if is_singular_allowed:  # under a pivot of 0 there is nothing left to eliminate
            inverse = where(stop_gradient(top[..., :1]) == 0, 0, inverse)
        rows = [row[..., 1:] - row[..., :1] * inverse * top[..., 1:] for row in rows]
    return upper, where(is_odd, -1, 1)


def _substituted_back(upper: list[Any]) -> Any:
    """Each row starts at the diagonal, and ends with its right-hand sides."""
    solved: list[Any] = []
    for row in reversed(upper):
        rest = row[..., 1 + len(solved) :]
        for n, known in enumerate(solved, start=1):
            rest = rest - row[..., n : n + 1] * known
        solved.insert(0, rest * (1 / row[..., :1]))
    return torch.stack(solved, -2)


def _side_by_side(matrix: Any, sides: Any) -> Any:
    if sides.ndim < 2 or sides.shape[-2] != matrix.shape[-1]:
        raise Untraceable(
            f"shapes {tuple(matrix.shape)} and {tuple(sides.shape)} do not form a linear system"
        )
    batch = (matrix[..., 0, 0] == sides[..., 0, 0]).shape
    return torch.cat([x.expand(*batch, *x.shape[-2:]) for x in (matrix, sides)], -1)


@named("linalg_solve")
def _solve(A: Any, B: Any, *, left: bool = True) -> Any:
    A, B = _square(A), symbol(B)
    if not left:
        return _solve(A.mT, B.mT).mT
    if B.ndim == 1 or B.shape == A.shape[:-1]:  # torch's rule for telling vectors from matrices
        return _substituted_back(_eliminated(_side_by_side(A, B[..., None]))[0])[..., 0]
    return _substituted_back(_eliminated(_side_by_side(A, B))[0])


@named("linalg_inv", "inverse")
def _inverse(A: Any) -> Any:
    A = _square(A)
    unit = to(of_constant(torch.eye(A.shape[-1], device="cpu")), A)
    return _substituted_back(_eliminated(_side_by_side(A, unit))[0])


@named("linalg_solve_triangular")
def _solve_triangular(
    A: Any, B: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    A, B = _square(A), symbol(B)
    if not left:
        return _solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    if not upper:
        flipped = A.flip(-2, -1), B.flip(-2)
        return _solve_triangular(*flipped, upper=True, unitriangular=unitriangular).flip(-2)
    if unitriangular:
        A = A.triu(1) + of_constant(torch.eye(A.shape[-1], device="cpu"))
    return _substituted_back([row[..., n:] for n, row in enumerate(_side_by_side(A, B).unbind(-2))])


def _expansion_by_minors(A: Any) -> Any:
    """The determinant without a division, so that its derivative holds at singular matrices."""
    rows = [row.unbind(-1) for row in A.unbind(-2)]

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Any:
        """Of these columns, and as many of the last rows."""
        row, total = rows[-len(columns)], 0
        if len(columns) == 1:
            return row[columns[0]]
        for n, column in enumerate(columns):
            term = row[column] * minor(columns[:n] + columns[n + 1 :])
            total = term if n == 0 else total - term if n % 2 else total + term
        return total

    return minor(tuple(range(len(rows))))


def _pivots(A: Any) -> tuple[list[Any], Any]:
    upper, sign = _eliminated(_square(A), is_singular_allowed=True)
    return [row[..., 0] for row in upper], sign


@named("linalg_det", "det")
def _determinant(A: Any) -> Any:
    pivots, sign = _pivots(A)
    value = functools.reduce(operator.mul, pivots) * sign
    return with_gradient_of(value, _expansion_by_minors(symbol(A)))


def _unit(x: Any) -> Any:
    return where(stop_gradient(x) == 0, 0, x / abs(x))


def _log_of_size(pivots: list[Any]) -> Any:
    """The sum of log|pivot|, without abs, whose derivative a scan would take to be discontinuous.

    For complex pivots its imaginary part is 0, and has the derivative of their angles.
    """
    logs = [(pivot * stop_gradient(_unit(pivot)).conj()).log() for pivot in pivots]
    return functools.reduce(operator.add, logs)


@named("linalg_slogdet", "slogdet")
def _sign_and_log_of_determinant(A: Any) -> Any:
    pivots, sign = _pivots(A)
    pair = functools.reduce(operator.mul, map(_unit, pivots), sign), _log_of_size(pivots).real
    return torch.return_types.linalg_slogdet(pair)  # type: ignore[attr-defined]


@named("logdet")
def _log_of_determinant(A: Any) -> Any:
    pivots, sign = _pivots(A)
    sign = functools.reduce(operator.mul, map(_unit, pivots), sign)
    return _log_of_size(pivots) + stop_gradient(sign).log()


@named("linalg_cholesky", "cholesky")
def _cholesky(A: Any, upper: bool = False) -> Any:
    """As in torch, it reads one triangle, and its gradient is that of a Hermitian matrix."""
    A = _square(A)
    if upper:
        return _cholesky(A.mH).mH
    rest, columns = with_gradient_of(A, (A + A.mH) / 2), list[Any]()
    while True:
        root = rest[..., :1, 0].real.sqrt()
        if rest.shape[-1] == 1:
            return torch.stack([*columns, FUNCTIONS["pad"](to(root, A), (len(columns), 0))], -1)
        below = rest[..., 1:, 0] * (1 / root)
        columns.append(FUNCTIONS["pad"](torch.cat([to(root, A), below], -1), (len(columns), 0)))
        rest = rest[..., 1:, 1:] - below[..., None] * below[..., None, :].conj()


@named("cholesky_solve")
def _cholesky_solve(B: Any, L: Any, upper: bool = False) -> Any:
    lower = symbol(L).mH if upper else symbol(L)
    return _solve_triangular(lower.mH, _solve_triangular(lower, B, upper=False), upper=True)
