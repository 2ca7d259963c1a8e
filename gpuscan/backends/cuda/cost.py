"""How long a tiling takes. The constants are fitted to 1,700 timings of random calls on an H100.

Three things can limit a kernel: the bytes it moves, the instructions it issues, and how many
tiles can be waiting at once, for memory or for each other. The model only has to rank tilings;
its times are typically 6% off.
"""

from __future__ import annotations

import math

from ..access import CACHE_LINE_BYTES, POSITIONS, VECTOR_BYTES
from .regions import Region, Traffic
from .tiles import WARP, Shape, Tiling

_MULTIPROCESSORS = 132
_BYTES_A_MICROSECOND = 3e6
_INSTRUCTIONS_A_MICROSECOND = 4.3e7
_KEPT_IN_L2_BYTES = 8e6
_OVERLAP = 2.7  # the three limits add as this power
_EACH_DOUBLING_OF_ROWS = 0.0079  # where lines go on into other tiles, and again if they wait

# Each run of memory costs as much as this many more bytes.
_SHORT_RUN_BYTES = 13  # if it is less than a cache line
_MISALIGNED_READ_BYTES = 12
_MISALIGNED_WRITE_BYTES = 44
_PARTED_WRITE_BYTES = 250  # on top, if the rest of its sectors is written after they have left L2
_SCATTERED_BYTES = 37  # if it is one element, far from the next
_MISALIGNED_DIRECT_SHARE = 0.22  # on top, since each warp's store is a run of its own
_POLLED_WORD_BYTES = 1.8

# Instructions, in the units of arithmetic.py. To move a vector:
_ALIGNED_VECTOR = 22
_COVERING_VECTOR = 100
_SLID_VECTOR = 120
# to move an element:
_FLAT_ELEMENT = 2.4
_DIRECT_ELEMENT = 2
_STAGED_ELEMENT = 25
# and to set up:
_A_THREAD = 290
_A_CHUNK = 13
_A_SEGMENT = 58
_A_SEGMENT_READ_DIRECTLY = 220

# The microseconds for which a tile holds its place.
_LOAD_TIME = 0.27
_DIRECT_LOAD_TIME = 0.31  # for each of a thread's chunks
_INSTRUCTION_TIME = 0.00036  # for each of a thread's
_ISSUE_TIME_SHARE = 0.62  # of what its instructions would take with a multiprocessor to itself
_WAITING_TIME = 1.9
_WAITING_TIME_A_LEVEL = 0.39
_CLOSING_TIME = 2  # in a reduction, for each node that it is the last tile of

# The microseconds in which the GPU fills and drains.
_LAUNCH_TIME = 2
_LIFETIMES_TO_DRAIN = 3.7
_DRAINING_TIME_A_LEVEL = 0.96

_MOST_SCRATCH = 0.048  # of the inputs
_EXCESS_SCRATCH_WEIGHT = 1000  # so that nothing outweighs it


class _Estimate:
    def __init__(self, region: Region, tiles: Tiling) -> None:
        self.region, self.tiles, self.shape = region, tiles, tiles.shape
        self.threads, self.size = WARP * tiles.warps, math.prod(tiles.shape)
        self.chunk, counts = self.shape.chunk(self.threads), self.shape.counts(region.extent)
        self.count, self.has_steps = region.batches * math.prod(counts), counts.positions > 1
        # What is read between one tile of a line and the next.
        self.step_bytes = counts.columns * self.size * region.input_bytes
        self.joins = self.chunk < self.shape.positions and region.arithmetic.combine > 0
        self.levels = self.shape.levels(self.threads, counts.positions) * self.joins
        self.looks_back = self.levels > 0 and (region.scans or region.segments > 0)
        # For each real element, how many the tiles have room for, and how many warps work on.
        self.padding = self.count * self.size / region.elements
        self.worked = self._worked_with_early_stops() if tiles.part else self.padding

    def _worked_with_early_stops(self) -> float:
        lanes, extent = min(self.shape.columns, WARP), self.region.extent
        has_groups = self.shape.positions > self.chunk and lanes < WARP
        stop = self.chunk * WARP // lanes if has_groups else self.tiles.part
        warp = Shape(1, min(stop, self.shape.positions), lanes)
        return math.prod(warp.counts(extent)) * math.prod(warp) / math.prod(extent)

    def _bytes_an_element(self, each: Traffic) -> float:
        run = each.run_bytes(self.shape, self.region.extent)
        extra: float = _SHORT_RUN_BYTES * (run < CACHE_LINE_BYTES)
        if not each.run_sides:
            extra = _SCATTERED_BYTES
        elif not each.is_aligned and each.is_written:
            is_direct = each.move == "direct" and self.region.scans
            extra += _MISALIGNED_WRITE_BYTES + is_direct * _MISALIGNED_DIRECT_SHARE * run
            is_parted = each.fastest_side == POSITIONS and self.region.scans and self.has_steps
            extra += _PARTED_WRITE_BYTES * (is_parted and self.step_bytes > _KEPT_IN_L2_BYTES)
        elif not each.is_aligned:
            extra += _MISALIGNED_READ_BYTES
        return each.itemsize * each.share * (1 + extra / run)

    def memory_time(self) -> float:
        moved = self.region.elements * sum(map(self._bytes_an_element, self.region.traffic))
        words = (self.tiles.packed or self.shape.lines) * self.tiles.state_words
        polls = self.looks_back * self.count * self.levels * self.tiles.team
        return (moved + polls * words * _POLLED_WORD_BYTES) / _BYTES_A_MICROSECOND

    def _instructions_to_move(self, each: Traffic) -> float:
        move = each.packed_move if self.tiles.packed else each.move
        run = self.chunk if move == "slid" or self.tiles.packed else self.shape[each.fastest_side]
        is_too_short = move in ("slid", "covering") and run * each.itemsize < each.covered_bytes
        if move == "staged" or is_too_short:
            return each.share * _STAGED_ELEMENT * self.padding
        if move in ("flat", "direct"):
            return each.share * (_FLAT_ELEMENT if move == "flat" else _DIRECT_ELEMENT) * self.worked
        vector = {"vector": _ALIGNED_VECTOR, "covering": _COVERING_VECTOR, "slid": _SLID_VECTOR}
        return each.share * vector[move] * min(each.itemsize / VECTOR_BYTES, 1) * self.worked

    def _instructions_to_join(self) -> float:
        """For a tile: shuffles among each group's lanes, and then among each team's."""
        shape, team, chunks = self.shape, self.tiles.team, self.shape.positions // self.chunk
        group = min(max(WARP // shape.columns, 1), chunks)
        of_a_team = math.log2(chunks // group) + self.looks_back * self.levels * math.log2(team)
        shuffles = self.threads * math.log2(group) + shape.lines * team * of_a_team
        sweeps = 3 if self.region.scans else 1
        return shuffles * sweeps * (self.region.arithmetic.combine + 2 * self.tiles.state_words)

    def _instructions_for_segments(self) -> float:
        pieces = self.region.segments / self.region.extent.positions
        pieces = max(pieces + 2 * self.has_steps / self.shape.positions, self.joins / self.chunk)
        return pieces * (_A_SEGMENT_READ_DIRECTLY if self.region.reads_directly else _A_SEGMENT)

    def instructions_an_element(self) -> float:
        region = self.region
        own: float = region.arithmetic.an_element(region.scans, self.joins, self.tiles.keeps_totals)
        own += self._instructions_for_segments() if region.segments else 0
        a_tile = _A_THREAD * self.threads + (self._instructions_to_join() if self.joins else 0)
        overhead = self.padding * (a_tile / self.size + _A_CHUNK / self.chunk)
        return self.worked * own + overhead + sum(map(self._instructions_to_move, region.traffic))

    def lifetime(self, instructions: float, issue_time: float) -> float:
        """Of a tile, given the instructions an element and the time to issue them all."""
        elements = self.size / self.threads
        time = _LOAD_TIME + _INSTRUCTION_TIME * instructions / self.worked * elements
        time += _ISSUE_TIME_SHARE * issue_time * min(_MULTIPROCESSORS / self.count, 1)
        time += _DIRECT_LOAD_TIME * elements / self.chunk * self.region.reads_directly
        if self.looks_back:
            return time + _WAITING_TIME + _WAITING_TIME_A_LEVEL * self.levels
        return time + (self.levels > 0) * _CLOSING_TIME / max(self.tiles.team - 1, 1)


def microseconds(region: Region, tiles: Tiling) -> float:
    estimate = _Estimate(region, tiles)
    instructions = estimate.instructions_an_element()
    issue_time = region.elements * instructions / _INSTRUCTIONS_A_MICROSECOND
    lifetime = estimate.lifetime(instructions, issue_time)
    waves = estimate.count / (_MULTIPROCESSORS * tiles.blocks_per_sm)
    limits = estimate.memory_time(), issue_time, waves * lifetime
    busy = sum(each**_OVERLAP for each in limits) ** (1 / _OVERLAP)
    doublings = (estimate.has_steps + estimate.looks_back) * math.log2(tiles.shape.rows)
    busy *= 1 + _EACH_DOUBLING_OF_ROWS * doublings
    draining = _LIFETIMES_TO_DRAIN * lifetime + _DRAINING_TIME_A_LEVEL * estimate.levels
    return _LAUNCH_TIME + busy + draining


def copy_microseconds(region: Region) -> float:
    moved = region.elements * sum(each.itemsize * each.share for each in region.traffic)
    return _LAUNCH_TIME + moved / _BYTES_A_MICROSECOND


def scratch_bytes(region: Region, tiles: Tiling) -> int:
    """For its published totals, at most."""
    counts = tiles.shape.counts(region.extent)
    return region.batches * math.prod(counts) * (counts.positions > 1) * tiles.slot_bytes


def cost(region: Region, tiles: Tiling) -> float:
    """The time, and a penalty for needing much scratch."""
    excess = scratch_bytes(region, tiles) / (region.elements * region.input_bytes) - _MOST_SCRATCH
    return microseconds(region, tiles) * (1 + _EXCESS_SCRATCH_WEIGHT * max(excess, 0))
