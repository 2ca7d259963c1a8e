// The kernels, and the order in which each strategy launches them.
#pragma once
#include "../unpack.h"
#include "block.cuh"
#include "grid.cuh"
#include "launcher.cuh"
#include "three_pass.cuh"

namespace gpuscan {

// A block waits only for lower-numbered blocks, which the GPU has started before it.
template <class Spec, Pass kPass>
GPUSCAN_TILE_KERNEL void block_per_tile(const __grid_constant__ Arguments<Spec> args, int) {
  const Tile<Spec> tile(args, blockIdx.x);
  const bool only_the_root_is_left = Spec::kTotals && !Spec::kOffsets && Spec::kPasses > 1 && kPass == Pass::whole;
  if (!only_the_root_is_left || tile.is_last()) run_tile<Spec, kPass>(tile);
}

// A cluster's blocks have consecutive numbers, so here the steps run fastest.
template <class Spec>
GPUSCAN_TILE_KERNEL void cluster_per_line(const __grid_constant__ Arguments<Spec> args, int) {
  unsigned rest = blockIdx.x;
  const unsigned step = args.steps.split(rest), column = args.column_tiles.split(rest);
  run_tile<Spec, Pass::cluster>(Tile<Spec>(args, (rest * args.steps.value + step) * args.column_tiles.value + column));
}

// A transform's second kernel. It goes backwards, since what the first read last is still in L2.
template <class Spec>
GPUSCAN_TILE_KERNEL void finish_tiles(const __grid_constant__ Arguments<Spec> args, int) {
  await_previous_kernel(), let_next_kernel_start();
  if constexpr (Spec::kOffsets) finish_open_segments(args, args.tiles - 1 - blockIdx.x * (Spec::Shape::kThreads / 32));
  else run_tile<Spec, Pass::finish>(Tile<Spec>(args, args.tiles - 1 - blockIdx.x));
}

template <class Spec>
GPUSCAN_TILE_KERNEL void claim_tiles(const __grid_constant__ Arguments<Spec> args, int) {
  unsigned& claimed = *reinterpret_cast<unsigned*>(gpuscan_shared + kClaimAt<Spec>);
  for (;;) {
    if (threadIdx.x == 0) claimed = atomicAdd(args.claimed_tiles(), 1u);
    __syncthreads();
    const unsigned number = claimed;
    if (number >= args.tiles) return;
    run_tile<Spec, Pass::whole>(Tile<Spec>(args, number));
    __syncthreads();
  }
}

// One level of the tree over the published totals, so that the last pass never waits.
template <class Spec>
GPUSCAN_TILE_KERNEL void join_totals(const __grid_constant__ Arguments<Spec> args, int level) {
  const unsigned tiles_per_node = Team<Spec>::kSize << level * Team<Spec>::kBits, columns = args.column_tiles.value;
  const unsigned steps = args.steps.value, nodes = steps / tiles_per_node, node = blockIdx.x / columns;
  const unsigned last_step = node / nodes * steps + (node % nodes + 1) * tiles_per_node - 1;
  const Tile<Spec> tile(args, last_step * columns + blockIdx.x % columns);
  const Team<Spec> team(tile);
  if (team.exists()) team.publish(Team<Spec>::Members::total_in_first(team.await(team.back_to_child(level))));
}

template <class Spec> struct Strategy : Launcher<Arguments<Spec>> {
  using Base = Launcher<Arguments<Spec>>;
  using typename Base::Kernel;
  using Base::args, Base::cluster_size, Base::launch, Base::starts_early;
  static constexpr bool kSpansTiles = Spec::kTransform && Spec::kTotals && Spec::kLevels > 0;

  void over_tiles(Kernel kernel) { launch(kernel, args.blocks, Spec::Shape::kThreads, kSharedBytes<Spec>); }
  void over_gpu(Kernel kernel, int blocks_per_sm) { launch(kernel, args.multiprocessors * blocks_per_sm, 256); }

  void over_totals() {
    const Index steps = args.steps.value;
    int level = 0;
    for (Index nodes = steps / Team<Spec>::kSize; nodes > 0; nodes /= Team<Spec>::kSize)
      launch(join_totals<Spec>, args.tiles / steps * nodes, Spec::Shape::kThreads, 0, level++);
  }

  template <class Output> void three_passes(List<Output>) {
    over_tiles(block_per_tile<Spec, Pass::local>);
    over_totals();
    over_tiles(add_carry<Spec, Output>);
  }

  void run() {
    if constexpr (kSpansTiles && kHasClusters && !Spec::kOffsets && !Spec::kPersistent && Spec::kPasses == 1) {
      if (args.steps.value <= min(kMaxClusterSize, Team<Spec>::kSize)) {
        cluster_size = args.steps.value;
        return over_tiles(cluster_per_line<Spec>);
      }
    }
    if constexpr (Spec::kOffsets && Spec::kScan) {
      const View<Spec>& view = args.tensors.view;
      over_gpu(view.length < 16 * view.segments ? mark_segments<Spec, 8> : mark_segments<Spec, 1>, 8);
    } else if constexpr (Spec::kOffsets && Spec::kLevels > 0) {
      launch(mark_steps<Spec>, min(args.steps.value / 8 + 1, args.multiprocessors * 8), 256);
    }
    starts_early = Spec::kOffsets && (Spec::kScan || Spec::kLevels > 0);
    if constexpr (Spec::kPersistent) {
      over_tiles(claim_tiles<Spec>);
    } else if constexpr (Spec::kPasses == 3) {
      three_passes(typename Spec::Outputs{});
    } else {
      if constexpr (Spec::kPasses == 2) {
        over_tiles(block_per_tile<Spec, Pass::totals>);
        over_totals();
      }
      over_tiles(block_per_tile<Spec, Pass::whole>);
    }
    starts_early = true;
    if constexpr (kSpansTiles) {
      const Index blocks = covering(args.tiles, Spec::kOffsets ? Spec::Shape::kThreads / 32 : 1);
      launch(finish_tiles<Spec>, blocks, Spec::Shape::kThreads, kSharedBytes<Spec>);
    }
    starts_early = true;
    if constexpr (Spec::kOffsets) over_gpu(finish_segments<Spec>, 2);
  }
};

template <class Spec> Index scratch_bytes(const void* packed_geometry) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  const Grid grid = grid_of(geometry, view_of<Spec>(geometry, typename Spec::Operands{}));
  return grid.tiles > 0 ? grid.scratch_bytes : -1;
}

template <class Spec> const char* run(const void* packed_geometry, const void* packed_buffers) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  const auto buffers = unpacked<typename Spec::Buffers>(packed_buffers);
  const auto tensors = tensors_of<Spec>(geometry, buffers);
  Strategy<Spec> strategy{{{grid_of(geometry, tensors.view), nullptr, 0, tensors}, cudaStream_t(buffers.stream)}};
  strategy.use_scratch(buffers.scratch, buffers.tag, strategy.args.numbers_at);
  strategy.run();
  return strategy.outcome();
}

}  // namespace gpuscan
