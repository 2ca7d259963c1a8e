"""How many elements and warps a tile has by default, or as a `Config` asks."""

from __future__ import annotations

from ...calls.problem import Problem
from ...operators import texts
from .. import size_classes
from ..view import View
from .cards import KB, Card
from .footprint import Footprint
from .layouts import SECTOR_BYTES
from .tiles import MAX_CLUSTER_SIZE, WARP, Shape, Size
from .workload import Workload

MIN_PER_THREAD, MAX_PER_THREAD = 4, 64  # elements, where the tile allows
_MAX_DIRECT_WORDS = 32  # registers in which a thread holds its direct inputs
_MAX_NUMBERS = 32  # and those in which it holds its positions' segments
_MIN_BLOCK_SIZE = 32

_WARPS = 4  # for each usual tile's worth of bytes
_SMALL_CALL_TILE, _MIN_TILE, _USUAL_TILE = 8 * KB, 16 * KB, 32 * KB
_MIN_RESIDENT_TILES = 3
_TRANSFORM_ELEMENTS = 8192
_MAX_TILE_FOR_A_LINE, _MAX_WARPS = 80 * KB, 16
_LONG_ROW = 2**18  # positions
_SHORT_SEGMENT, _TINY_LINE = 24, 8  # positions; the first is an average
_WIDE_STATE_FIELDS, _WIDE_STATE_TILE = 4, 16 * KB
_TILE_SLACK = 1.5  # a block size is a power of two, and may exceed the tile's bytes by this factor
# Narrower elements count as this many bytes. Misaligned results take longer to store, which suits
# smaller tiles.
_MIN_ELEMENT_BYTES, _MIN_MISALIGNED_ELEMENT_BYTES = 2, 4


def tile_bytes(card: Card, size_class: str, waits_long: bool) -> int:
    """The least power of two that holds what one multiprocessor moves in a microsecond.

    A tile beyond the usual size pays only in huge calls whose tiles wait long for each other.
    """
    if size_class == "small":
        return _SMALL_CALL_TILE
    most = _USUAL_TILE
    if size_class == "huge" and waits_long:
        most = card.shared_bytes // _MIN_RESIDENT_TILES
    size = _MIN_TILE
    while size < 1000 * card.gigabytes_per_second / card.multiprocessors and 2 * size <= most:
        size *= 2
    return size


def _waits_long(problem: Problem, view: View, load: Workload) -> bool:
    """Segments spare a scan most of its waiting.

    With wide states, log-sums or narrow elements, too few larger tiles would fit in the registers.
    """
    is_segmented = view.has("offsets") or view.has("resets")
    is_plain_scan = load.scans and not is_segmented and len(problem.formula.fields) <= 2
    has_long_rows = load.extent.columns == 1 and load.extent.positions >= _LONG_ROW
    is_quick = load.itemsize >= 4 and not load.arithmetic.combine_has_exponentials
    return is_plain_scan and has_long_rows and load.is_aligned and is_quick


def max_per_thread(load: Workload, needs: Footprint) -> int:
    """The elements that a thread can take before it runs out of registers or instruction cache."""
    # A reduction of direct inputs has little else in its registers, and larger tiles publish less.
    is_direct = load.last_input and load.last_input.copy == "direct" and load.itemsize >= 4
    words = _MAX_DIRECT_WORDS * (2 if is_direct and not load.scans else 1)
    in_registers = words // needs.direct_words if needs.direct_words else MAX_PER_THREAD
    if needs.numbers_positions:
        in_registers = min(in_registers, _MAX_NUMBERS)
    return min(load.arithmetic.max_chunk(load.scans), max(in_registers, MIN_PER_THREAD))


def _corrected(problem: Problem, load: Workload, needs: Footprint, size: Size) -> Size:
    """For effects that the cost model does not see, so that its search would not find these sizes.

    Each figure is the most that a timed call loses without the rule. `tools/cost_model` has the
    timings of all but transforms.
    """
    block_size, warps = size
    _, positions, columns = load.extent
    is_plain_reduction = problem.request.reduce and not needs.node_bytes
    # A thread joins its segments one after another, so short ones need more threads: 26%.
    if load.segments and positions <= _TINY_LINE:
        return Size(max(block_size // 2, _MIN_BLOCK_SIZE), 2 * warps)
    # A transform's block goes through several phases, so many small ones overlap better: 12%.
    if problem.request.transform:
        block_size = min(block_size, _TRANSFORM_ELEMENTS // (2 if problem.has_offsets else 1))
    has_wide_state = len(problem.formula.fields) >= _WIDE_STATE_FIELDS
    if columns == 1 and positions <= _SHORT_SEGMENT * load.segments and not has_wide_state:
        return Size(block_size, 2 * warps)
    if load.is_flat or problem.request.transform:
        return Size(block_size, warps)
    # Down long columns, a state of three or four fields (`linear_recurrence` has three) makes the
    # look-back slow, and larger tiles need fewer look-backs: 18%.
    is_like_a_recurrence = len(problem.formula.fields) in (3, 4) and needs.element_bytes <= 8
    has_long_columns = columns > 1 and positions > WARP and load.is_aligned
    if not is_plain_reduction and is_like_a_recurrence and has_long_columns:
        return Size(2 * block_size, warps)
    # A wide state, such as a variance's, is quicker in shorter chunks: 29%.
    if is_plain_reduction and columns == 1 and has_wide_state:
        is_narrow = needs.element_bytes <= 2
        return Size(min(block_size, _WIDE_STATE_TILE // (2 if is_narrow else 4)), warps)
    # Half as many tiles have half as many totals to publish and to join: 7%.
    if is_plain_reduction and load.is_aligned and 4 <= needs.element_bytes <= 8:
        return Size(2 * block_size, warps)
    # Misaligned columns take many more loads, and more warps hide their latency: 22%.
    if not load.is_aligned and columns > WARP:
        return Size(block_size, 2 * warps)
    return size


def wants_whole_lines(problem: Problem) -> bool:
    """Whether it takes a second pass unless tiles or clusters hold its lines."""
    return problem.request.transform and problem.needs_totals and not problem.has_offsets


def _for_whole_lines(load: Workload, needs: Footprint, card: Card, size: Size) -> Size:
    """The least size, from this one up, with which one pass is enough."""
    _, positions, columns = load.extent
    elements = positions * min(columns, max(SECTOR_BYTES // load.itemsize, 1))
    largest = min(_MAX_TILE_FOR_A_LINE, card.shared_bytes // 2) // max(needs.element_bytes, 1)
    per_thread = 1 << min(max_per_thread(load, needs), MAX_PER_THREAD).bit_length() - 1
    for tiles in (1, MAX_CLUSTER_SIZE) if card.has_clusters else (1,):
        block_size = max(1 << (-(-elements // tiles) - 1).bit_length(), size.block_size)
        warps = max(block_size // (WARP * per_thread), size.warps)
        if block_size <= largest and warps <= _MAX_WARPS:
            return Size(block_size, warps)
    return size


def default(problem: Problem, view: View, load: Workload, *, needs: Footprint, card: Card) -> Size:
    size_class = size_classes.of_problem(problem)
    room = tile_bytes(card, size_class, _waits_long(problem, view, load))
    stores_vectors = load.is_aligned or not load.scans or load.extent.columns > 1
    least = _MIN_ELEMENT_BYTES if stores_vectors else _MIN_MISALIGNED_ELEMENT_BYTES
    elements = int(_TILE_SLACK * room / max(needs.element_bytes + needs.node_bytes, least))
    block_size = 1 << max(elements, _MIN_BLOCK_SIZE).bit_length() - 1
    size = Size(block_size, _WARPS * max(room // _USUAL_TILE, 1))
    block_size, warps = size if size_class == "small" else _corrected(problem, load, needs, size)

    most = max_per_thread(load, needs)
    while most < MAX_PER_THREAD and block_size > WARP * warps * most:
        block_size //= 2
    size = Size(block_size, warps)
    return _for_whole_lines(load, needs, card, size) if wants_whole_lines(problem) else size


def fitted(problem: Problem, needs: Footprint, card: Card, preferred: Size) -> Size:
    """As near to `preferred` as the call's `Config` and the card's shared memory allow."""
    asked, (block_size, warps) = problem.request, preferred

    def shared_bytes(block_size: int, warps: int) -> int:
        aligned, warps = needs._replace(unaligned_sides=()), min(warps, block_size // WARP)
        return aligned.max_shared_bytes(Shape(1, block_size, 1), warps)

    while block_size > _MIN_BLOCK_SIZE and shared_bytes(block_size, warps) > card.shared_bytes:
        block_size //= 2
    if asked.warps:
        warps, threads = asked.warps, WARP * asked.warps
        block_size = asked.block_size or min(max(block_size, threads), MAX_PER_THREAD * threads)
    else:
        block_size = asked.block_size or block_size
        warps = min(warps, block_size // (WARP * MIN_PER_THREAD))
        warps = max(warps, block_size // (WARP * MAX_PER_THREAD), 1)

    # A backward pass, or a reduction by offsets, needs more room than the plain call that the
    # Config was meant for.
    may_shrink = texts.is_formula(asked.operator) or needs.node_bytes or asked.transform
    while (needed := shared_bytes(block_size, warps)) > card.shared_bytes:
        if block_size == _MIN_BLOCK_SIZE:
            raise ValueError(
                f"even the smallest tile of {problem.name} needs up to {needed // KB} KB of shared "
                f"memory, and this GPU has {card.shared_bytes // KB}; use float32, a smaller state "
                "or fewer inputs and results, or run it on the CPU"
            )
        if not may_shrink:
            raise ValueError(
                f"block_size={block_size} needs up to {needed // KB} KB of shared memory here, and "
                f"this GPU has {card.shared_bytes // KB}; choose a smaller one"
            )
        block_size //= 2
        warps = min(warps, block_size // WARP)
    return Size(block_size, warps)
