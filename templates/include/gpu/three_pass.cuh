// The last kernel of the `three_pass` strategy. The first scans each tile alone into the output, and the
// second joins the tiles' totals.
#pragma once
#include "block.cuh"

namespace gpuscan {

// Combines the prefix before the tile in front of each of the tile's results.
template <class Spec, class Output>
GPUSCAN_TILE_KERNEL void add_carry(const __grid_constant__ Arguments<Spec> args, int) {
  using E = Elements<Spec>;
  const Tile<Spec> tile(args, blockIdx.x);
  load_operands(tile, tile.view().results.value, List<Output>{});
  const Team<Spec> team(tile);
  if (team.exists()) {
    const Prefixes<Spec> prefixes = team.template look_back<false>(E::identity());
    if (team.member == 0) group_prefixes<Spec>(team.row(), team.column(), 0) = prefixes;
  }
  Chunk<Spec> chunk(tile, threadIdx.x);
  await_copies();
  const auto carry = group_prefixes<Spec>(chunk.row, chunk.column, 0).before;
#pragma unroll
  for (int k = 0; k < chunk.kLength; ++k) {
    if (!chunk.has_work()) break;
    const auto accessor = chunk.cursors.at(k);
    E::store(accessor, E::combine(carry, {{accessor.template read<Output>()}}).value);
  }
  store_operands(tile, List<Output>{});
}

}  // namespace gpuscan
