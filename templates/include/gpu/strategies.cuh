// The kernels, and the order in which each strategy launches them.
#pragma once
#include "../unpack.h"
#include "block.cuh"
#include "grid.cuh"

#define GPUSCAN_TILE_KERNEL __global__ __launch_bounds__(Call::Shape::kThreads, Call::kBlocksPerSm)

namespace gpuscan {

// A block waits only for lower-numbered blocks, which the GPU has started before it.
template <class Call, Pass kPass>
GPUSCAN_TILE_KERNEL void block_per_tile(const __grid_constant__ Arguments<Call> args, int) {
  const Tile<Call> tile(args, blockIdx.x);
  const bool only_the_root_is_left = Call::kReduce && !Call::kOffsets && Call::kPasses > 1 && kPass == Pass::whole;
  if (!only_the_root_is_left || tile.is_last()) run_tile<Call, kPass>(tile);
}

template <class Call>
GPUSCAN_TILE_KERNEL void claim_tiles(const __grid_constant__ Arguments<Call> args, int) {
  unsigned& claimed = *reinterpret_cast<unsigned*>(gpuscan_shared + kClaimAt<Call>);
  for (;;) {
    if (threadIdx.x == 0) claimed = atomicAdd(args.claimed_tiles(), 1u);
    __syncthreads();
    const unsigned number = claimed;
    if (number >= args.tiles) return;
    run_tile<Call, Pass::whole>(Tile<Call>(args, number));
    __syncthreads();
  }
}

// One level of the tree over the published totals, so that the last pass never waits.
template <class Call>
GPUSCAN_TILE_KERNEL void join_totals(const __grid_constant__ Arguments<Call> args, int level) {
  const unsigned span = Team<Call>::kSize << level * Team<Call>::kBits, columns = args.column_tiles.value;
  const unsigned steps = args.steps.value, nodes = steps / span, node = blockIdx.x / columns;
  const unsigned last_step = node / nodes * steps + (node % nodes + 1) * span - 1;
  const Tile<Call> tile(args, last_step * columns + blockIdx.x % columns);
  const Team<Call> team(tile);
  if (team.exists()) team.publish(sweep_up<Call, Team<Call>::kSize>(team.await(team.back_to_child(level))));
}

// The third pass: what came before the tile, combined in front of each of its results.
template <class Call, class Output>
GPUSCAN_TILE_KERNEL void add_carry(const __grid_constant__ Arguments<Call> args, int) {
  using E = Elements<Call>;
  const Tile<Call> tile(args, blockIdx.x);
  fetch(tile, tile.view().results.value, List<Output>{});
  const Team<Call> team(tile);
  if (team.exists()) {
    const Span<Call> span = team.template look_back<false>(E::identity());
    if (team.member == 0) group_span<Call>(team.row(), team.column(), 0) = span;
  }
  Chunk<Call> chunk(tile, threadIdx.x);
  await_copies();
  const auto carry = group_span<Call>(chunk.row, chunk.column, 0).begin;
#pragma unroll
  for (int k = 0; k < chunk.kLength; ++k) {
    if (!chunk.has_work()) break;
    const auto place = chunk.cursors.at(k);
    E::store(place, E::combine(carry, {{place.template read<Output>()}}).value);
  }
  flush(tile, List<Output>{});
}

// Remembers the first error, and launches nothing after it.
template <class Call> struct Launcher {
  using Kernel = void (*)(Arguments<Call>, int);
  Arguments<Call> args;
  cudaStream_t stream;
  cudaError_t error = cudaSuccess;
  bool starts_early = false;  // of the next kernel, which then calls await_previous_kernel

  cudaError_t enqueue(const void* address, dim3 blocks, dim3 threads, void** parameters, size_t shared_bytes) {
#if __CUDA_ARCH_LIST__ >= 900
    // Older drivers cannot capture an early start.
    cudaStreamCaptureStatus capture;
    if (starts_early && !cudaStreamIsCapturing(stream, &capture) && capture == cudaStreamCaptureStatusNone) {
      cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
      early.val.programmaticStreamSerializationAllowed = 1;
      const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream, &early, 1};
      return cudaLaunchKernelExC(&config, address, parameters);
    }
#endif
    return cudaLaunchKernel(address, blocks, threads, parameters, shared_bytes, stream);
  }

  void launch(Kernel kernel, Index blocks, int threads, int shared_bytes = 0, int level = 0) {
    const void* address = reinterpret_cast<const void*>(kernel);
    void* parameters[] = {&args, &level};
    if (!error && shared_bytes > 48 * 1024)
      error = cudaFuncSetAttribute(address, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (!error) error = enqueue(address, blocks, threads, parameters, shared_bytes);
    starts_early = false;
  }

  void over_tiles(Kernel kernel) { launch(kernel, args.blocks, Call::Shape::kThreads, kSharedBytes<Call>); }
  void over_gpu(Kernel kernel, int blocks_per_sm) { launch(kernel, args.multiprocessors * blocks_per_sm, 256); }

  void over_totals() {
    const Index steps = args.steps.value;
    int level = 0;
    for (Index nodes = steps / Team<Call>::kSize; nodes > 0; nodes /= Team<Call>::kSize)
      launch(join_totals<Call>, args.tiles / steps * nodes, Call::Shape::kThreads, 0, level++);
  }

  template <class Output> void three_passes(List<Output>) {
    over_tiles(block_per_tile<Call, Pass::local>);
    over_totals();
    over_tiles(add_carry<Call, Output>);
  }

  void run() {
    if (args.tag == 0 && args.scratch_bytes > 0)
      error = cudaMemsetAsync(args.scratch, 0, args.scratch_bytes, stream);
    args.tag = max(args.tag, Word(1));
    if constexpr (Call::kOffsets && !Call::kReduce) {
      const View<Call>& view = args.tensors.view;
      over_gpu(view.length < 16 * view.segments ? mark_segments<Call, 8> : mark_segments<Call, 1>, 8);
    } else if constexpr (Call::kOffsets && Call::kLevels > 0) {
      launch(mark_steps<Call>, min(args.steps.value / 8 + 1, args.multiprocessors * 8), 256);
    }
    starts_early = Call::kOffsets && (!Call::kReduce || Call::kLevels > 0);
    if constexpr (Call::kPersistent) {
      over_tiles(claim_tiles<Call>);
    } else if constexpr (Call::kPasses == 3) {
      three_passes(typename Call::Outputs{});
    } else {
      if constexpr (Call::kPasses == 2) {
        over_tiles(block_per_tile<Call, Pass::totals>);
        over_totals();
      }
      over_tiles(block_per_tile<Call, Pass::whole>);
    }
    starts_early = true;
    if constexpr (Call::kOffsets) over_gpu(finish_segments<Call>, 2);
  }
};

template <class Call> Index scratch_bytes(const void* packed_geometry) {
  const auto geometry = unpacked<typename Call::Geometry>(packed_geometry);
  const Grid grid = grid_of(geometry, view_of<Call>(geometry, typename Call::Operands{}));
  return grid.tiles > 0 ? grid.scratch_bytes : -1;
}

template <class Call> const char* run(const void* packed_geometry, const void* packed_buffers) {
  const auto geometry = unpacked<typename Call::Geometry>(packed_geometry);
  const auto buffers = unpacked<typename Call::Buffers>(packed_buffers);
  const auto tensors = tensors_of<Call>(geometry, buffers);
  Launcher<Call> launcher{{grid_of(geometry, tensors.view), buffers.scratch, buffers.tag, tensors},
                          cudaStream_t(buffers.stream)};
  launcher.run();
  if (!launcher.error) return nullptr;
  cudaGetLastError();  // clears it, or the next library to call the shared runtime would report it
  return cudaGetErrorString(launcher.error);
}

}  // namespace gpuscan
