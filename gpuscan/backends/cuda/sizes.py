"""How many elements and warps a tile has: from the card's table, or as the call asks."""

from __future__ import annotations

import math

from ...calls.problem import Problem
from ...operators import texts
from ..view import View
from . import cards
from .cards import KB, Card, Settings
from .footprint import Footprint
from .regions import Region
from .shapes import MOST_PACKED_COLUMNS
from .tiles import WARP, Shape

FEWEST_A_THREAD, MOST_A_THREAD = 4, 64  # elements, where the tile allows
_MOST_HELD_WORDS = 32  # of direct inputs, by a thread
_SMALLEST_TILE = 32

# How the table's tile is adapted; fitted on Hopper.
_TILE_SLACK = 1.5  # a block size is a power of two, and may pass the table's bytes by so much
_NARROWEST_BYTES = 2  # narrower elements get no more to a tile
_NARROWEST_MISALIGNED_BYTES = 4  # these leave a row one by one, where short chunks serve better
_WIDE_ELEMENT_BYTES = 6
_NARROW_ELEMENT_BYTES = 8
_NARROWEST_DOUBLED_BYTES, _MOST_DOUBLED_BYTES = 4, 12
_TALL_POSITIONS = 4096
_SHORT_LINES_A_TILE = 3
_TINY_LINE, _TINY_SEGMENT = 8, 24
_WIDE_STATE_FIELDS, _WIDE_STATE_TILE = 4, 4096
_LONG_ROW = 2**18


def size_class(problem: Problem) -> str:
    return cards.size_class(math.prod(problem.shape) * max(p.words for p in problem.formula.inputs))


def settings(problem: Problem, view: View, region: Region, card: Card) -> Settings:
    """Segments spare a scan most of its waiting, and wide states get larger tiles anyway."""
    is_segmented = view.has("offsets") or view.has("resets")
    is_plain_scan = region.scans and not is_segmented and len(problem.formula.fields) <= 2
    _, positions, columns = region.extent
    has_long_rows = columns == 1 and positions >= _LONG_ROW and region.is_aligned
    return cards.settings_for(card, size_class(problem), is_plain_scan and has_long_rows)


def longest_chunk(region: Region, needs: Footprint) -> int:
    in_registers = _MOST_HELD_WORDS // needs.held_words if needs.held_words else MOST_A_THREAD
    return min(region.arithmetic.longest_chunk(region.scans), max(in_registers, FEWEST_A_THREAD))


def _adapted(
    problem: Problem, region: Region, needs: Footprint, table: Settings
) -> tuple[int, int]:
    """The table is for plain float32 scans; this adapts it."""
    is_total = problem.request.reduce and not needs.node_bytes
    _, positions, columns = region.extent
    moves_by_vectors = region.is_aligned or problem.request.reduce or columns > 1
    narrowest = _NARROWEST_BYTES if moves_by_vectors else _NARROWEST_MISALIGNED_BYTES
    room = int(
        _TILE_SLACK * table.tile_bytes / max(needs.element_bytes + needs.node_bytes, narrowest)
    )
    block_size = 1 << max(room, _SMALLEST_TILE).bit_length() - 1
    if size_class(problem) == "small":
        return block_size, table.warps
    # Totals of several fields are slow to exchange, so tiles that wait for many should be fewer.
    if len(problem.formula.fields) in (3, 4) and not is_total and region.is_aligned:
        if region.extent.rows == columns == 1 and needs.element_bytes <= _MOST_DOUBLED_BYTES:
            return 2 * block_size, 2 * table.warps
        if columns > 1 and positions > WARP and needs.element_bytes <= _NARROW_ELEMENT_BYTES:
            return 2 * block_size, table.warps
    # A thread waits for memory at each of its lines or segments, so tiny ones need more threads.
    if columns == 1 and positions <= _TINY_LINE and (needs.node_bytes or region.reads_directly):
        return block_size // 2, 2 * table.warps
    if columns == 1 and positions <= _TINY_SEGMENT * region.segments:
        return block_size, 2 * table.warps
    if region.is_flat:
        return block_size, table.warps
    # Joining a wide state takes many instructions, and short chunks keep them in the cache.
    if is_total and columns == 1 and len(problem.formula.fields) >= _WIDE_STATE_FIELDS:
        most = _WIDE_STATE_TILE * (2 if needs.element_bytes <= _NARROWEST_BYTES else 1)
        return min(block_size, most), table.warps
    if region.is_aligned:
        is_doubled = (
            is_total and _NARROWEST_DOUBLED_BYTES <= needs.element_bytes <= _NARROW_ELEMENT_BYTES
        )
        return block_size * (2 if is_doubled else 1), table.warps

    # Misaligned runs must be long, and a tile that spans all the columns must not be flat.
    spans_columns = region.can_pack and WARP < columns <= MOST_PACKED_COLUMNS
    if (spans_columns and positions > _TALL_POSITIONS) or needs.element_bytes > _WIDE_ELEMENT_BYTES:
        block_size *= 2
    # Short lines wait for no other tile, so they can spare bytes for more threads.
    line_elements = positions * min(columns, MOST_PACKED_COLUMNS)
    if not is_total and region.itemsize >= 4 and _SHORT_LINES_A_TILE * line_elements <= block_size:
        return block_size // 2, 2 * table.warps
    return block_size, table.warps * (2 if columns > WARP else 1)


def from_table(
    problem: Problem, region: Region, needs: Footprint, table: Settings
) -> tuple[int, int]:
    """Block size and warps."""
    block_size, warps = _adapted(problem, region, needs, table)
    longest = longest_chunk(region, needs)
    while longest < MOST_A_THREAD and block_size > WARP * warps * longest:
        block_size //= 2
    return block_size, warps


def as_asked(
    problem: Problem, needs: Footprint, card: Card, block_size: int, warps: int
) -> tuple[int, int]:
    """Block size and warps that obey the call's Config and fit the card."""
    asked = problem.request

    def needed(block_size: int, warps: int) -> int:
        unskewed, warps = needs._replace(skewed_sides=()), min(warps, block_size // WARP)
        return unskewed.most_shared_bytes(Shape(1, block_size, 1), warps)

    while block_size > _SMALLEST_TILE and needed(block_size, warps) > card.shared_bytes:
        block_size //= 2
    if asked.warps:
        warps, threads = asked.warps, WARP * asked.warps
        block_size = asked.block_size or min(max(block_size, threads), MOST_A_THREAD * threads)
    else:
        block_size = asked.block_size or block_size
        warps = min(warps, block_size // (WARP * FEWEST_A_THREAD))
        warps = max(warps, block_size // (WARP * MOST_A_THREAD), 1)
    # A backward pass, or a reduction by offsets, needs more room than the plain call that the
    # Config was meant for.
    may_shrink = texts.is_formula(asked.operator) or needs.node_bytes
    while (size := needed(block_size, warps)) > card.shared_bytes:
        if not may_shrink or block_size == _SMALLEST_TILE:
            raise ValueError(
                f"block_size={block_size} needs up to {size // KB} KB of shared memory here, and "
                f"this GPU has {card.shared_bytes // KB}; choose a smaller one"
            )
        block_size //= 2
        warps = min(warps, block_size // WARP)
    return block_size, warps
