"""The one model of a GPU kernel's time. It chooses tiles, and prices fallback kernels.

Three things can limit a kernel: the bytes that it moves, the instructions that it issues, and the
time for which tiles hold their places on the multiprocessors. The coefficients are in
`coefficients.json`, which `tools/cost_model` fits to measured times.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple

from ..view import POSITIONS
from .cards import KB, Card
from .layouts import CACHE_LINE_BYTES, VECTOR_BYTES
from .scratch import MAX_KEPT_BYTES
from .tiles import MAX_CLUSTER_SIZE, WARP, Shape, Tiling, levels_of
from .workload import Traffic, Workload

COEFFICIENTS_FILE = Path(__file__).with_name("coefficients.json")
_BYTES_KEPT_IN_L2 = 8e6  # a written line is evicted once about this much more has been read


class Coefficients(NamedTuple):
    """Times are in microseconds, and instructions in the units of `arithmetic.py`."""

    bandwidth_share: float  # of the card's peak, that a copy reaches
    instructions_per_microsecond: float  # of one multiprocessor
    overlap: float  # the three limits are combined as a norm of this order
    slowdown_per_doubling_of_rows: float  # where lines span tiles, and again if tiles wait

    # The extra bytes that each contiguous run costs,
    short_run_bytes: float  # if it is shorter than a cache line
    misaligned_read_bytes: float
    misaligned_write_bytes: float
    evicted_write_bytes: float  # if the rest of its end sectors is written after they have left L2
    scattered_bytes: float  # if it is a single element, far from the next
    misaligned_direct_share: float  # of its bytes, since each warp's store is a run of its own
    polled_word_bytes: float  # and for each word that a look-back polls

    # The instructions to copy one vector,
    aligned_vector: float
    covering_vector: float
    slid_vector: float
    # to copy one element,
    flat_element: float
    direct_element: float
    single_element: float
    extra_stride: float  # for each further stride in its address
    # and to set up each of these.
    thread: float
    chunk: float
    segment: float
    segment_read_directly: float

    # The time for which a tile holds its place.
    load_time: float
    direct_load_time: float  # for each of a thread's chunks
    instruction_time: float  # for each of a thread's instructions
    issue_time_share: float  # of what its instructions would take with a multiprocessor to itself
    look_back_time: float
    look_back_time_per_level: float
    closing_time: float  # in a reduction, for each node of the tree that it is the last tile of

    # The time in which the GPU fills and drains.
    launch_time: float
    fill_time_per_kilobyte: float  # of a tile, since one multiprocessor loads the first one alone
    lifetimes_to_drain: float
    drain_time_per_level: float


FITTED = Coefficients(**json.loads(COEFFICIENTS_FILE.read_text())["coefficients"])


class _Estimate:
    def __init__(self, load: Workload, tiling: Tiling, card: Card, fit: Coefficients) -> None:
        self.load, self.tiling, self.card, self.fit = load, tiling, card, fit
        self.shape, self.threads = tiling.shape, WARP * tiling.warps
        self.block_size, self.chunk = math.prod(self.shape), self.shape.chunk(self.threads)
        counts = self.shape.counts(load.extent)
        self.tiles, self.lines_span_tiles = load.batches * math.prod(counts), counts.positions > 1
        # What is read between one tile of a line and the next.
        self.bytes_between_tiles = counts.columns * self.block_size * load.input_bytes
        self.joins_chunks = self.chunk < self.shape.positions and load.arithmetic.combine > 0
        self.levels = levels_of(tiling.team, counts.positions) * self.joins_chunks
        self.looks_back = self.levels > 0 and (
            load.scans or load.segments > 0 or load.transforms_lines
        )
        # For each real element, how many the tiles have room for, and how many threads work on.
        self.padding = self.tiles * self.block_size / load.elements
        self.worked = self._worked_with_early_exit() if tiling.early_exit_step else self.padding

    def _worked_with_early_exit(self) -> float:
        """A warp stops only when all its lanes have."""
        lanes, extent = min(self.shape.columns, WARP), self.load.extent
        spans_chunks = self.shape.positions > self.chunk and lanes < WARP
        step = self.chunk * WARP // lanes if spans_chunks else self.tiling.early_exit_step
        warp = Shape(1, min(step, self.shape.positions), lanes)
        return math.prod(warp.counts(extent)) * math.prod(warp) / math.prod(extent)

    def _bytes_per_element(self, traffic: Traffic) -> float:
        fit, run = self.fit, traffic.run_bytes(self.shape, self.load.extent)
        extra = fit.short_run_bytes * (run < CACHE_LINE_BYTES)
        if not traffic.run_sides:
            extra = fit.scattered_bytes
        elif not traffic.is_aligned and traffic.is_written:
            extra += fit.misaligned_write_bytes
            if self.load.scans and traffic.copy == "direct":
                extra += fit.misaligned_direct_share * run
            next_tile_continues = traffic.fastest_side == POSITIONS and self.lines_span_tiles
            is_late = self.bytes_between_tiles > _BYTES_KEPT_IN_L2
            if self.load.scans and next_tile_continues and is_late:
                extra += fit.evicted_write_bytes
        elif not traffic.is_aligned:
            extra += fit.misaligned_read_bytes
        return traffic.itemsize * traffic.share * (1 + extra / run)

    def memory_time(self) -> float:
        moved = self.load.elements * sum(map(self._bytes_per_element, self.load.traffic))
        words = (self.tiling.packed or self.shape.lines) * self.tiling.state_words
        polls = self.looks_back * self.tiles * self.levels * self.tiling.team
        moved += polls * words * self.fit.polled_word_bytes
        scratch = scratch_bytes(self.load, self.tiling)
        moved += 3 * scratch * (scratch > MAX_KEPT_BYTES)  # it is cleared, written and read
        return moved / _bytes_per_microsecond(self.card, self.fit)

    def _instructions_to_copy(self, traffic: Traffic) -> float:
        """For each element of the call."""
        fit, packed = self.fit, self.tiling.packed
        copy = traffic.copy_if_packed if packed else traffic.copy
        run = self.chunk if copy == "slid" or packed else self.shape[traffic.fastest_side]
        if copy in ("slid", "covering") and run * traffic.itemsize < traffic.min_covered_bytes:
            copy = "single"
        addressing = fit.extra_stride * traffic.extra_strides
        if copy == "single":
            return traffic.share * (fit.single_element + addressing) * self.padding
        if copy in ("flat", "direct"):
            instructions = fit.flat_element if copy == "flat" else fit.direct_element
            return traffic.share * (instructions + addressing) * self.worked
        by_copy = {"vector": fit.aligned_vector, "covering": fit.covering_vector}
        vectors = traffic.share * min(traffic.itemsize / VECTOR_BYTES, 1)
        return vectors * (by_copy.get(copy, fit.slid_vector) + addressing) * self.worked

    def _instructions_to_join(self) -> float:
        """For a tile: shuffles among each group's lanes, and then among each team's."""
        shape, team, chunks = self.shape, self.tiling.team, self.shape.positions // self.chunk
        group = min(max(WARP // shape.columns, 1), chunks)
        per_team_lane = math.log2(chunks // group) + self.looks_back * self.levels * math.log2(team)
        shuffles = self.threads * math.log2(group) + shape.lines * team * per_team_lane
        sweeps = 3 if self.load.scans else 1
        return shuffles * sweeps * (self.load.arithmetic.combine + 2 * self.tiling.state_words)

    def _instructions_for_segments(self) -> float:
        """For each element. A tile's ends cut segments, and every chunk looks for at least one."""
        load, fit = self.load, self.fit
        ranges = load.segments / load.extent.positions
        ranges += 2 * self.lines_span_tiles / self.shape.positions
        ranges = max(ranges, self.joins_chunks / self.chunk)
        return ranges * (fit.segment_read_directly if load.reads_directly else fit.segment)

    def instructions_per_element(self) -> float:
        load, fit = self.load, self.fit
        computing: float = load.arithmetic.per_element(
            load.scans, two_sweeps=self.joins_chunks, keeps_totals=self.tiling.keeps_totals
        )
        if load.segments:
            computing += self._instructions_for_segments()
        per_tile = fit.thread * self.threads
        if self.joins_chunks:
            per_tile += self._instructions_to_join()
        setting_up = self.padding * (per_tile / self.block_size + fit.chunk / self.chunk)
        copying = sum(map(self._instructions_to_copy, load.traffic))
        return self.worked * computing + setting_up + copying

    def lifetime(self, instructions_per_element: float, issue_time: float) -> float:
        """Of one tile. `issue_time` is the whole GPU's, for all the call's instructions."""
        fit, per_thread = self.fit, self.block_size / self.threads
        time = fit.load_time
        time += fit.instruction_time * instructions_per_element / self.worked * per_thread
        time += fit.issue_time_share * issue_time * min(self.card.multiprocessors / self.tiles, 1)
        if self.load.reads_directly:
            time += fit.direct_load_time * per_thread / self.chunk
        if self.looks_back:
            return time + fit.look_back_time + fit.look_back_time_per_level * self.levels
        return time + (self.levels > 0) * fit.closing_time / max(self.tiling.team - 1, 1)

    def total(self) -> float:
        fit, multiprocessors = self.fit, self.card.multiprocessors
        instructions = self.instructions_per_element()
        issue_rate = multiprocessors * fit.instructions_per_microsecond
        issue_time = self.load.elements * instructions / issue_rate
        lifetime = self.lifetime(instructions, issue_time)
        waves = max(self.tiles / (multiprocessors * self.tiling.blocks_per_sm), 1)

        limits = self.memory_time(), issue_time, waves * lifetime
        busy: float = sum(limit**fit.overlap for limit in limits) ** (1 / fit.overlap)
        doublings = (self.lines_span_tiles + self.looks_back) * math.log2(self.shape.rows)
        busy *= 1 + fit.slowdown_per_doubling_of_rows * doublings
        draining = fit.lifetimes_to_drain * lifetime + fit.drain_time_per_level * self.levels
        filling = fit.fill_time_per_kilobyte * self.block_size * self.load.input_bytes / KB
        return fit.launch_time + filling + busy + draining


def _bytes_per_microsecond(card: Card, fit: Coefficients) -> float:
    return 1000 * card.gigabytes_per_second * fit.bandwidth_share


def microseconds(load: Workload, tiling: Tiling, card: Card, fit: Coefficients = FITTED) -> float:
    one_pass = _Estimate(load, tiling, card, fit).total()
    tiles_at_once = min(MAX_CLUSTER_SIZE, tiling.team) if card.has_clusters else 1
    has_long_lines = tiling.shape.counts(load.extent).positions > tiles_at_once
    scans_twice = load.scans and tiling.strategy.endswith("_pass")
    if not (scans_twice or (load.transforms_lines and has_long_lines)):
        return one_pass
    # It goes over the inputs twice, and its first pass costs what a reduction does.
    loads = tuple([traffic for traffic in load.traffic if not traffic.is_written])
    totals = load._replace(scans=False, traffic=loads)
    return one_pass + _Estimate(totals, tiling, card, fit).total()


def copy_microseconds(load: Workload, card: Card, fit: Coefficients = FITTED) -> float:
    """The time of a plain copy of as many bytes."""
    moved = load.elements * sum(traffic.itemsize * traffic.share for traffic in load.traffic)
    return fit.launch_time + moved / _bytes_per_microsecond(card, fit)


def scratch_bytes(load: Workload, tiling: Tiling) -> int:
    """For the tiles' published totals, at most."""
    counts = tiling.shape.counts(load.extent)
    return load.batches * math.prod(counts) * (counts.positions > 1) * tiling.slot_bytes
