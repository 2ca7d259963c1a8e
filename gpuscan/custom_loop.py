"""`Loop`, a user's own step over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .operators import loop_tracing, texts
from .operators.structure import Structure


class Loop:
    """The body of a `for` loop over a sequence, for `scan` and `reduce`.

    `step(state, *inputs)` returns `(state, output)`. It is written for one line, as under `vmap`,
    and need not be associative. The state has the form of `initial`: numbers and small tensors,
    alone or nested in tuples, namedtuples and dicts, with at most 256 real numbers in all. A last
    dim of 8 to 256 counts as one, and is spread over threads, if the step touches it only
    elementwise and by reductions such as `sum`; a state may then hold 4,096. The
    output is nested in any such way, or None if only `reduce` will run the loop.
    `shapes` gives each input its trailing dims, such as `((), (9, 9))`. The dims in front of those
    broadcast, and an input of size 1 along `dim` is the same at every step.

    The step runs once, here, on symbols. What it does becomes a kernel, and its gradient is
    derived. It may call all that `help(gpuscan.Operator)` lists.

    >>> def leaky(v, x):
    ...     v = 0.5 * v + x
    ...     spike = v >= 1
    ...     return torch.where(spike, 0, v), spike
    >>> neuron = gpuscan.Loop(leaky, 0.0)
    >>> gpuscan.scan(torch.tensor([0.75, 0.75, 0.75]), neuron).tolist()
    [False, True, False]
    >>> gpuscan.reduce(torch.tensor([0.75, 0.75, 0.75]), neuron).item()
    0.75
    """

    runs_in_order = True
    has_lift = True  # its inputs are not its state

    def __init__(
        self,
        step: Callable[..., Any],
        initial: Any,
        *,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not {type(step).__name__}")
        self.name = getattr(step, "__name__", type(step).__name__)
        # By the number of inputs and whether the call reduces: the text and the results' structure,
        # or else what is wrong. The step itself is not kept, so a Loop can always be pickled.
        self.forms: dict[tuple[int, bool], tuple[str, Structure] | str] = {
            key: form if isinstance(form, str) else (texts.of_definition(form[0]), form[1])
            for key, form in loop_tracing.forms(step, initial, shapes).items()
        }
        self.text = next(form[0] for form in self.forms.values() if not isinstance(form, str))
        self.state = Structure(initial)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loop) and (self.forms, self.state) == (other.forms, other.state)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Loop({self.name}, state={self.state!r})"
