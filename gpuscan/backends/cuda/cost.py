"""How long a tiling takes, by a model fitted on an H100 to random calls and tilings.

Three things can limit a kernel: the bytes it moves, the instructions it issues, and how many
tiles can be waiting for memory or for each other at once.
"""

from __future__ import annotations

import math

from .regions import Region, Traffic
from .tiles import WARP, Shape, Tiling

_MULTIPROCESSORS = 132
_BYTES_A_MICROSECOND = 3e6
_OVERLAP = 2.9  # the three limits add as this power

# Each run of memory costs as much as this many more bytes.
_SHORT_RUN_BYTES = 8  # if it is less than a cache line
_MISALIGNED_READ_BYTES = 15
_MISALIGNED_WRITE_BYTES = 44
_SCATTERED_BYTES = 54  # if it is one element, far from the next
_POLLED_WORD_BYTES = 4.1

# Instructions, in units of an operator's own.
_INSTRUCTIONS_A_MICROSECOND = 4.3e7
_VECTOR = 15
_COVERING_VECTOR = 99
_SLID_VECTOR = 130
_DIRECT_ELEMENT = 0.69
_STAGED_ELEMENT = 23
_A_THREAD = 240
_A_CHUNK = 10
_A_SEGMENT = 66
_A_SHUFFLE = 0.89  # times those of a combine
_A_TEAM_SHUFFLE = 0.86

# The microseconds for which a tile holds its place.
_LOAD_TIME = 0.28
_INSTRUCTION_TIME = 0.00034  # for each of a thread's
_TEAM_INSTRUCTION_TIME = 0.00015
_WAITING_TIME = 1.8
_WAITING_TIME_A_LEVEL = 0.45
_OWN_MEMORY = 0.041
_OWN_ISSUE = 0.83
_DIRECT_LOAD_TIME = 0.37
_CLOSING_TIME = 1.9
_FLAT_ELEMENT = 3
_MISALIGNED_DIRECT_SHARE = 0.21
_A_DIRECT_SEGMENT = 130
_EACH_DOUBLING_OF_ROWS = 0.011
_TAIL_A_LEVEL = 1.3
_TAIL = 3.7
_FIXED = 2.0

_MOST_SCRATCH = 0.04  # of the inputs
_EXCESS_SCRATCH_WEIGHT = 1000  # so that nothing outweighs it


def _bytes(each: Traffic, region: Region, tiles: Tiling) -> float:
    run = each.run_bytes(tiles.shape, region.extent)
    extra = _SHORT_RUN_BYTES * (run < 128)
    if not each.run_sides:
        extra = _SCATTERED_BYTES
    elif not each.is_aligned:
        extra += _MISALIGNED_WRITE_BYTES if each.is_written else _MISALIGNED_READ_BYTES
    if each.move == "direct" and each.is_written and not each.is_aligned and region.scans:
        extra += _MISALIGNED_DIRECT_SHARE * run
    return each.itemsize * each.share * (1 + extra / run)


def _moves(each: Traffic, tiles: Tiling) -> float:
    """Instructions for an element."""
    how = each.packed_move if tiles.packed else each.move
    vectors = {"vector": _VECTOR, "covering": _COVERING_VECTOR, "slid": _SLID_VECTOR}
    chunk = tiles.shape.chunk(WARP * tiles.warps)
    runs = {"slid": chunk, "covering": chunk if tiles.packed else tiles.shape[each.fastest_side]}
    if how in runs and runs[how] * each.itemsize < each.covered_bytes:
        how = "staged"
    if how == "flat":
        return _FLAT_ELEMENT
    if how in vectors:
        return each.share * vectors[how] * min(each.itemsize / 16, 1)
    return each.share * (_DIRECT_ELEMENT if how == "direct" else _STAGED_ELEMENT)


def _worked(extent: Shape, tiles: Tiling, padding: float) -> float:
    """The elements that warps work on, for each real one."""
    if not tiles.part:
        return padding
    shape, chunk = tiles.shape, tiles.shape.chunk(WARP * tiles.warps)
    lanes = min(shape.columns, WARP)
    has_groups = shape.positions > chunk and lanes < WARP
    stop = min(chunk * WARP // lanes if has_groups else tiles.part, shape.positions)
    return math.prod(Shape(1, stop, lanes).counts(extent)) * stop * lanes / math.prod(extent)


def microseconds(region: Region, tiles: Tiling) -> float:
    shape, threads, words = tiles.shape, WARP * tiles.warps, tiles.state_words
    counts, chunk, size = shape.counts(region.extent), shape.chunk(threads), math.prod(shape)
    count, elements = region.batches * math.prod(counts), region.batches * math.prod(region.extent)
    padding = count * size / elements
    worked = _worked(region.extent, tiles, padding)
    joins = chunk < shape.positions and region.arithmetic.combine > 0
    levels = shape.levels(threads, counts.positions) * joins
    looks_back = levels > 0 and joins and (region.scans or region.segments > 0)

    memory = elements * sum(_bytes(each, region, tiles) for each in region.traffic)
    if looks_back:
        memory += count * levels * tiles.team * (tiles.packed or shape.lines) * words * _POLLED_WORD_BYTES / 2

    each = worked * region.arithmetic.an_element(region.scans, joins, tiles.keeps_totals)
    each += sum(_moves(t, tiles) * (padding if t.move == "staged" else worked) for t in region.traffic)
    each += padding * (_A_THREAD * threads / size + _A_CHUNK / chunk)
    shuffle, teams = (region.arithmetic.combine + 2 * words) * (1 + 2 * region.scans), 0.0
    if joins:
        group = min(max(WARP // shape.columns, 1), shape.positions // chunk)
        each += padding * _A_SHUFFLE * shuffle * math.log2(group) / chunk
        teams = shuffle * (math.log2(shape.positions // chunk // group) + looks_back * levels * math.log2(tiles.team))
        each += padding * _A_TEAM_SHUFFLE * teams * shape.lines * tiles.team / size
    if region.segments:
        each += worked * (_A_SEGMENT + _A_DIRECT_SEGMENT * (region.traffic[0].move == 'direct')) * max(region.segments / region.extent.positions + 2 * (counts.positions > 1) / shape.positions, joins / chunk)

    memory, issue = memory / _BYTES_A_MICROSECOND, elements * each / _INSTRUCTIONS_A_MICROSECOND
    lifetime = _LOAD_TIME
    lifetime += _INSTRUCTION_TIME * each / worked * size / threads + _TEAM_INSTRUCTION_TIME * teams
    if any(t.move == "direct" and not t.is_written for t in region.traffic):
        lifetime += _DIRECT_LOAD_TIME * size / threads / chunk
    lifetime += (levels > 0 and joins and not looks_back) * _CLOSING_TIME / tiles.team
    lifetime += looks_back * (_WAITING_TIME + _WAITING_TIME_A_LEVEL * levels)
    lifetime += (_OWN_MEMORY * memory + _OWN_ISSUE * issue) * _MULTIPROCESSORS / max(count, _MULTIPROCESSORS)
    waves = count / (_MULTIPROCESSORS * tiles.blocks_per_sm)

    busy = sum(limit**_OVERLAP for limit in (memory, issue, waves * lifetime)) ** (1 / _OVERLAP)
    if counts.positions > 1:
        busy *= 1 + _EACH_DOUBLING_OF_ROWS * math.log2(shape.rows)
    return busy + _FIXED + _TAIL * lifetime + _TAIL_A_LEVEL * levels


def copy_microseconds(region: Region) -> float:
    elements = region.batches * math.prod(region.extent)
    return _FIXED + elements * sum(each.itemsize * each.share for each in region.traffic) / _BYTES_A_MICROSECOND


def scratch_bytes(region: Region, tiles: Tiling) -> int:
    """For its published totals, at most."""
    counts = tiles.shape.counts(region.extent)
    return region.batches * math.prod(counts) * (counts.positions > 1) * tiles.slot_bytes


def cost(region: Region, tiles: Tiling) -> float:
    """The time, and a penalty for needing much scratch."""
    share = scratch_bytes(region, tiles) / (region.batches * math.prod(region.extent) * region.input_bytes)
    return microseconds(region, tiles) * (1 + _EXCESS_SCRATCH_WEIGHT * max(share - _MOST_SCRATCH, 0))
