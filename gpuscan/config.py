"""How a GPU kernel is launched. It never changes a result, except under `three_pass`."""

from __future__ import annotations

from dataclasses import dataclass

TREE_ORDER_STRATEGIES = ("lookback", "persistent", "two_pass")  # these all give the same bits
STRATEGIES = (*TREE_ORDER_STRATEGIES, "three_pass")


@dataclass(frozen=True)
class Config:
    """Overrides the per-GPU choice; None leaves a field to it. CPU calls ignore it.

    `strategy` is "lookback", "persistent", "two_pass" or "three_pass". `block_size` is the number
    of elements in a tile, and `warps` the warps that share one.

    >>> config = gpuscan.Config("two_pass", block_size=1024)
    >>> gpuscan.cumsum(torch.ones(3), config=config).tolist()
    [1.0, 2.0, 3.0]
    """

    strategy: str | None = None
    block_size: int | None = None
    warps: int | None = None

    def __post_init__(self) -> None:
        if self.strategy is not None and self.strategy not in STRATEGIES:
            raise ValueError(f"strategy {self.strategy!r} is not one of {', '.join(STRATEGIES)}")
        _check_power_of_two("block_size", self.block_size, 32, 65536)
        _check_power_of_two("warps", self.warps, 1, 32)
        if self.block_size and self.warps and not 32 <= self.block_size // self.warps <= 4096:
            raise ValueError(
                f"a thread takes 1 to 128 elements, so with warps={self.warps} block_size must be "
                f"from {32 * self.warps} to {4096 * self.warps}, not {self.block_size}"
            )


def _check_power_of_two(name: str, value: int | None, least: int, most: int) -> None:
    if value is None:
        return
    if type(value) is not int or not least <= value <= most or value & (value - 1):
        raise ValueError(f"{name} must be a power of two from {least} to {most}, not {value!r}")
