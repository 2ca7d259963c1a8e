"""Tree order in plain torch. A state is a tuple of tensors, scanned along their last dim."""

import torch


def _at(state, index):
    return tuple(field[..., index] for field in state)


def _where(condition, yes, no):
    return tuple(torch.where(condition, *pair) for pair in zip(yes, no))


def prefixes(elements, combine, start):
    """P(0) to P(n): combine neighbours, scan the pairs, fill in the rest."""
    n = elements[0].shape[-1]
    if n == 0:
        return start
    pairs = combine(_at(elements, slice(0, n - 1, 2)), _at(elements, slice(1, n, 2)))
    even = prefixes(pairs, combine, start)
    odd = combine(_at(even, slice((n + 1) // 2)), _at(elements, slice(0, n, 2)))
    result = tuple(field.new_empty(*field.shape[:-1], n + 1) for field in odd)
    for whole, evens, odds in zip(result, even, odd):
        whole[..., ::2], whole[..., 1::2] = evens, odds
    return result


def total(elements, combine, identity):
    while (n := elements[0].shape[-1]) != 1:
        if n % 2 or n == 0:
            elements = tuple(torch.cat(pair, -1) for pair in zip(elements, identity))
        else:
            elements = combine(_at(elements, slice(0, n, 2)), _at(elements, slice(1, n, 2)))
    return _at(combine(identity, elements), 0)


def _extreme(sign, last_wins):
    def beats(x, y):
        return (x >= y if sign > 0 else x <= y) | (x != x)

    def combine(a, b):
        wins = (b[1] >= 0) & beats(b[0], a[0]) if last_wins else (a[1] < 0) | ~beats(a[0], b[0])
        return _where(wins, b, a)

    return combine, (-sign * torch.inf, -1)


# combine, identity
OPERATORS = {
    "sum": (lambda a, b: (a[0] + b[0],), (0,)),
    "prod": (lambda a, b: (a[0] * b[0],), (1,)),
    "logsumexp": (lambda a, b: (torch.logaddexp(a[0], b[0]),), (-torch.inf,)),
    "recurrence": (lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1, 0)),
    "cummax": _extreme(1, True),
    "cummin": _extreme(-1, True),
    "argmax": _extreme(1, False),
    "argmin": _extreme(-1, False),
}


def _filled(like, value):
    if not like.is_floating_point() and abs(value) == torch.inf:
        limits = None if like.dtype == torch.bool else torch.iinfo(like.dtype)
        value = value > 0 if limits is None else limits.max if value > 0 else limits.min
    return like.new_full((*like.shape[:-1], 1), value)


def _lines(tensor, shape, dims):
    last = tuple(range(-len(dims), 0))
    return tensor.cpu().expand(shape).movedim(dims, last).flatten(last[0])


def _elements(operator, inputs, dims, mask, state):
    shape = torch.broadcast_shapes(*(input.shape for input in inputs))
    elements = tuple(_lines(input, shape, dims).to(state) for input in inputs)
    if operator[:3] in ("cum", "arg"):
        elements += (torch.arange(elements[0].shape[-1]).expand(elements[0].shape),)
    identity = tuple(map(_filled, elements, OPERATORS[operator][1]))
    if mask is not None:
        elements = _where(_lines(mask, shape, dims) != 0, elements, identity)
    return shape, elements, identity


def scan(
    operator, inputs, dim, state, *, exclusive=False, reverse=False, initial=None,
    include_initial=False, mask=None, resets=None, offsets=None,
):  # fmt: skip
    """Every field of the running state, in the dtype `state`."""
    combine = OPERATORS[operator][0]
    shape, elements, start = _elements(operator, inputs, (dim,), mask, state)
    n = shape[dim]
    if initial is not None:
        value = torch.as_tensor(initial, dtype=state).cpu()[..., None].expand(start[0].shape)
        start = (start[0], value) if operator == "recurrence" else (value, *start[1:])
    flags = torch.zeros(elements[0].shape, dtype=torch.bool)
    if resets is not None:
        flags |= _lines(resets, shape, (dim,)) != 0
    if offsets is not None:
        flags[..., [at - reverse for at in offsets.tolist() if 0 < at < n]] = True
    if reverse:
        flags, *elements = (tensor.flip(-1) for tensor in (flags, *elements))
    flags[..., :1] = False
    if initial is not None:
        elements = _where(flags, combine(start, elements), elements)

    def segmented(a, b):
        return (*_where(b[-1], b[:-1], combine(a[:-1], b[:-1])), a[-1] | b[-1])

    *found, _ = prefixes((*elements, flags), segmented, (*start, _filled(flags, 0)))
    if exclusive:
        found = _where(flags, start, _at(found, slice(n)))
    elif not include_initial:
        found = _at(found, slice(1, None))
    return tuple((field.flip(-1) if reverse else field).movedim(-1, dim) for field in found)


def reduce(operator, inputs, dims, state, *, mask=None, offsets=None):
    _, elements, identity = _elements(operator, inputs, dims, mask, state)
    if offsets is None:
        return total(elements, OPERATORS[operator][0], identity)
    scanned = scan(operator, inputs, dims[0], state, mask=mask, offsets=offsets)
    padded = [torch.cat([i, field.movedim(dims[0], -1)], -1) for i, field in zip(identity, scanned)]
    ends = (offsets[1:] * (offsets.diff() > 0)).cpu().long()
    return tuple(field[..., ends].movedim(-1, dims[0]) for field in padded)


def cumsum(x, dim=-1, **options):
    """With torch's promotion, and float32 accumulation of 16-bit floats."""
    result = x.dtype if x.is_floating_point() else torch.int64
    state = torch.float32 if result.itemsize == 2 else result
    return scan("sum", (x,), dim, state, **options)[0].to(result)


def assert_same(actual, expected):
    """Equal in shape, dtype and bits, except that any NaN equals any other."""
    expected = torch.as_tensor(expected, dtype=None if torch.is_tensor(expected) else actual.dtype)
    actual, expected = actual.cpu(), expected.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        differs = (actual.signbit() != expected.signbit()) & ~actual.isnan()
        assert not differs.any(), f"zeros differ in sign, first at {differs.nonzero()[0].tolist()}"
