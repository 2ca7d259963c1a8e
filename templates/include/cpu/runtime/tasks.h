// Shares a call among threads, which claim its tasks in order. A task is some whole bundles; where
// those are too few, it is a piece of one, which is a node of the tree that fits in the cache.
#pragma once
#include <sched.h>

#include "threads.h"
#include "worker.h"

namespace gpuscan::cpu {

class Tasks {
  static constexpr int kPieceBytes = 256 << 10, kTasksAThread = 8;
  // Lines are split if whole bundles would keep less than this share of the threads busy.
  static constexpr double kBusyEnoughToScan = 0.7, kBusyEnough = 0.9;

  const Call& call;
  const int threads;
  const Tiling tiling{call, threads};
  const bool looks_back = call.scans && !call.kernel.is_elementwise;
  Index bundles_a_task = tiling.bundles, pieces = 1, steps_a_piece = 0;  // pieces: of each bundle
  // For each piece, its lines' totals, and then a byte that says they are there.
  char* published = nullptr;
  size_t slot_bytes = 0;
  alignas(kCacheLine) Index claimed = 0;

  Index claim() { return __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED); }
  char* slot(Index piece) const { return published + piece * slot_bytes; }
  Tile first_tile(Index piece) const { return tiling.tile(piece / pieces, piece % pieces * steps_a_piece); }
  Index steps_of(Index piece) const { return min(tiling.steps - piece % pieces * steps_a_piece, steps_a_piece); }

  void take_bundles(Worker& worker) {
    for (Index first; (first = claim() * bundles_a_task) < tiling.bundles;) {
      Tile tile = first ? tiling.tile(first, 0) : tiling.whole;
      for (Index left = min(bundles_a_task, tiling.bundles - first); left > 0; --left) {
        Stack stack = worker.new_stack(tile);
        const Tile next = worker.take(tile, tiling.steps, stack, call.scans);
        if (!call.scans) worker.finish_lines(tile, stack);
        tile = next;
      }
    }
  }

  // It waits for nothing, so no chain of waits runs along a line.
  void publish(Worker& worker, Index piece, const Tile& tile, int floor) {
    Stack stack(worker.states, floor, tile.columns, false);
    worker.take(tile, steps_of(piece), stack, false);
    worker.states.save(slot(piece), stack.folded(), tile.columns);
    __atomic_store_n(slot(piece + 1) - 1, 1, __ATOMIC_RELEASE);
  }

  GPUSCAN_OUTLINED void push_published(Worker& worker, Stack& stack, Index first, Index last, int columns) const {
    for (Index piece = first; piece < last; ++piece) {
      while (!__atomic_load_n(slot(piece + 1) - 1, __ATOMIC_ACQUIRE)) sched_yield();
      worker.states.restore(call.kernel.areas.first, slot(piece), columns);
      stack.push(call.kernel.areas.first, steps_a_piece * tiling.whole.positions);
    }
  }

  // A scan reads its piece twice, and meanwhile brings its next one into the cache.
  void take_pieces(Worker& worker) {
    for (Index piece = claim(); piece < tiling.bundles * pieces;) {
      Index pushed = piece / pieces * pieces;
      const Index end = pushed + pieces;
      for (Stack stack = worker.new_stack(first_tile(piece)); piece < end;) {
        const Tile tile = first_tile(piece);
        if (!call.scans || (looks_back && piece + 1 < end)) publish(worker, piece, tile, stack.first_free());
        if (looks_back) push_published(worker, stack, pushed, piece, tile.columns);
        const Index next = claim();
        Tile later = first_tile(next);
        if (call.scans) worker.take(tile, steps_of(piece), stack, true, looks_back ? &later : nullptr);
        pushed = piece + 1, piece = next;
      }
    }
  }

  void join_pieces(Worker& worker) {
    for (Index bundle = 0; bundle < tiling.bundles; ++bundle) {
      const Tile tile = tiling.tile(bundle, 0);
      Stack stack = worker.new_stack(tile);
      push_published(worker, stack, bundle * pieces, (bundle + 1) * pieces, tile.columns);
      worker.finish_lines(tile, stack);
    }
  }

  template <void (Tasks::*kJob)(Worker&)> static void work(void* given) { static_cast<Tasks*>(given)->with_a_worker(kJob); }

  GPUSCAN_OUTLINED void with_a_worker(void (Tasks::*job)(Worker&)) {
    [[maybe_unused]] const DefaultArithmetic arithmetic;
    void* memory = __builtin_alloca_with_align(Worker::bytes(call.kernel), 8 * kCacheLine);
    Worker worker(call, tiling, {static_cast<char*>(memory)});
    (this->*job)(worker);
  }

  void split_if_need_be() {
    int element_bytes = 0;
    for (int n = 0; call.kernel.operands[n].role == Role::inputs; ++n) element_bytes += call.kernel.operands[n].size;
    steps_a_piece = power_of_two_below(max(kPieceBytes / (max(element_bytes, 4) * tiling.whole.size()), 1));
    const Index count = covering(tiling.steps, steps_a_piece), capacity = covering(tiling.bundles, threads) * threads;
    if (count == 1 || tiling.bundles >= (looks_back ? kBusyEnoughToScan : kBusyEnough) * capacity) return;
    slot_bytes = Arena::room_for(tiling.whole.columns * States::bytes_of_one(call.kernel) + 1);
    // Without the memory, fewer threads have work.
    if ((published = static_cast<char*>(__builtin_calloc(tiling.bundles * count, slot_bytes)))) pieces = count;
  }

 public:
  Tasks(const Call& call, int threads) : call(call), threads(threads) {}

  void run(const Runtime& runtime) {
    if (threads > 1) bundles_a_task = max(tiling.bundles / (kTasksAThread * threads), 1), split_if_need_be();
    run_on_threads(runtime, pieces > 1 ? work<&Tasks::take_pieces> : work<&Tasks::take_bundles>, this, threads);
    if (pieces > 1 && !call.scans) with_a_worker(&Tasks::join_pieces);
    __builtin_free(published);
  }
};

inline void run(const Runtime& runtime, const Kernel& kernel, Index results, Index segments, const Index* sizes,
                Argument* operands) {
  // With an address, a number is an operand like any other.
  for (int n = 0; n < kernel.operand_count; ++n) operands[n].data = operands[n].data ? operands[n].data : &operands[n].number;
  const Call call{kernel, results, segments, sizes, operands};
  Tasks(call, threads_for(runtime, call.batch.size * call.rows * call.covered * call.columns)).run(runtime);
}

}  // namespace gpuscan::cpu
