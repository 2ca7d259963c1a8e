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
_SHORT_RUN_BYTES = 8.5  # if it is less than a cache line
_MISALIGNED_READ_BYTES = 12
_MISALIGNED_WRITE_BYTES = 45
_SCATTERED_BYTES = 53  # if it is one element, far from the next
_SERIAL_ROW_BYTES = 20
_POLLED_WORD_BYTES = 6.2

# Instructions, in units of an operator's own.
_INSTRUCTIONS_A_MICROSECOND = 3.8e7
_VECTOR = 9.6
_COVERING_VECTOR = 95
_SLID_VECTOR = 120
_DIRECT_ELEMENT = 3
_STAGED_ELEMENT = 20
_A_THREAD = 160
_A_CHUNK = 2.5
_A_SEGMENT = 220
_A_SHUFFLE = 0.81  # times those of a combine
_A_TEAM_SHUFFLE = 0.92

# The microseconds for which a tile holds its place.
_LOAD_TIME = 0.33
_INSTRUCTION_TIME = 0.00027  # for each of a thread's
_TEAM_INSTRUCTION_TIME = 0.00013
_WAITING_TIME = 0.65
_WAITING_TIME_A_LEVEL = 0.51
_SERIAL_LOAD_TIME = 1
_OWN_MEMORY = 0.092
_OWN_ISSUE = 0.64
_DIRECT_LOAD_TIME = 0.32
_TAIL_A_LEVEL = 1.7
_TAIL = 4.2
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
    if tiles.serial and each.run_sides[:1] == (1,):
        extra += _SERIAL_ROW_BYTES
    return each.itemsize * each.share * (1 + extra / run)


def _moves(each: Traffic, tiles: Tiling) -> float:
    """Instructions for an element."""
    how = each.packed_move if tiles.packed else each.move
    vectors = {"vector": _VECTOR, "covering": _COVERING_VECTOR, "slid": _SLID_VECTOR}
    if how == "slid" and tiles.shape.chunk(WARP * tiles.warps) * each.itemsize < each.slid_bytes:
        how = "staged"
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
    levels = 0 if tiles.serial else shape.levels(threads, counts.positions)
    joins = chunk < shape.positions and region.arithmetic.combine > 0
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
        each += worked * _A_SEGMENT * max(region.segments / region.extent.positions + 2 * (counts.positions > 1) / shape.positions, joins / chunk)

    memory, issue = memory / _BYTES_A_MICROSECOND, elements * each / _INSTRUCTIONS_A_MICROSECOND
    lifetime = _SERIAL_LOAD_TIME if tiles.serial else _LOAD_TIME
    lifetime += _INSTRUCTION_TIME * each / worked * size / threads + _TEAM_INSTRUCTION_TIME * teams
    if any(t.move == "direct" and not t.is_written for t in region.traffic):
        lifetime += _DIRECT_LOAD_TIME * size / threads / chunk
    lifetime += looks_back * (_WAITING_TIME + _WAITING_TIME_A_LEVEL * levels)
    lifetime += (_OWN_MEMORY * memory + _OWN_ISSUE * issue) * _MULTIPROCESSORS / max(count, _MULTIPROCESSORS)
    waves = count / (_MULTIPROCESSORS * tiles.blocks_per_sm)
    if tiles.serial:
        waves = math.ceil(waves / counts.positions) * counts.positions

    busy = sum(limit**_OVERLAP for limit in (memory, issue, waves * lifetime)) ** (1 / _OVERLAP)
    return busy + _FIXED + _TAIL * lifetime + _TAIL_A_LEVEL * levels


def copy_microseconds(region: Region) -> float:
    elements = region.batches * math.prod(region.extent)
    return _FIXED + elements * sum(each.itemsize * each.share for each in region.traffic) / _BYTES_A_MICROSECOND


def scratch_bytes(region: Region, tiles: Tiling) -> int:
    """For its published totals, at most."""
    counts = tiles.shape.counts(region.extent)
    return region.batches * math.prod(counts) * (counts.positions > 1 and not tiles.serial) * tiles.slot_bytes


def cost(region: Region, tiles: Tiling) -> float:
    """The time, and a penalty for needing much scratch."""
    share = scratch_bytes(region, tiles) / (region.batches * math.prod(region.extent) * region.input_bytes)
    return microseconds(region, tiles) * (1 + _EXCESS_SCRATCH_WEIGHT * max(share - _MOST_SCRATCH, 0))
