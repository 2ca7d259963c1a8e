// Shares a call among threads, which claim its tasks in order. A task is some whole bundles; where
// those are too few, it is a piece of one, which is a node of the tree that fits in the cache.
#pragma once
#include <sched.h>

#include "threads.h"
#include "worker.h"

namespace gpuscan::cpu {

class Tasks {
  static constexpr int kElementsAPiece = 1 << 17, kTasksAThread = 8;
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
  void (Tasks::*job)(Worker&) = nullptr;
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
        const Tile next = worker.take(tile, tiling.steps, stack);
        if (!call.scans) worker.finish_lines(tile, stack);
        tile = next;
      }
    }
  }

  void publish(Worker& worker, Index piece, Stack& stack, int columns) {
    worker.states.save(slot(piece), stack.folded(), columns);
    __atomic_store_n(slot(piece + 1) - 1, 1, __ATOMIC_RELEASE);
  }

  GPUSCAN_OUTLINED void push_published(Worker& worker, Stack& stack, Index first, Index last, int columns) const {
    for (Index piece = first; piece < last; ++piece) {
      while (!__atomic_load_n(slot(piece + 1) - 1, __ATOMIC_ACQUIRE)) sched_yield();
      worker.states.restore(call.kernel.areas.first, slot(piece), columns);
      stack.push(call.kernel.areas.first, steps_a_piece * tiling.whole.positions);
    }
  }

  // Those that need nothing of each other.
  void take_pieces(Worker& worker) {
    for (Index piece; (piece = claim()) < tiling.bundles * pieces;) {
      const Tile tile = first_tile(piece);
      Stack stack = worker.new_stack(tile);
      worker.take(tile, steps_of(piece), stack);
      if (!call.scans) publish(worker, piece, stack, tile.columns);
    }
  }

  // Each publishes its totals before it waits for those in front, so no chain of waits runs along a line.
  void scan_pieces(Worker& worker) {
    for (Index piece = claim(); piece < tiling.bundles * pieces;) {
      Index pushed = piece / pieces * pieces;
      const Index end = pushed + pieces;
      Worker::Outlook outlook{first_tile(piece)};
      for (Stack line = worker.new_stack(first_tile(piece)); piece < end;) {
        const Tile tile = first_tile(piece);
        outlook.written = tile;
        Stack own(worker.states, line.first_free(), tile.columns, false);
        worker.take_half(true, tile, steps_of(piece), own, outlook);
        publish(worker, piece, own, tile.columns);
        push_published(worker, line, pushed, piece, tile.columns);
        const Index next = claim();
        outlook.read = first_tile(next);
        worker.take_half(false, tile, steps_of(piece), line, outlook);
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

  static GPUSCAN_OUTLINED void work(void* given) {
    Tasks& tasks = *static_cast<Tasks*>(given);
    [[maybe_unused]] const DefaultArithmetic arithmetic;
    char* const memory = thread_memory(Worker::bytes(tasks.call.kernel));
    if (!memory) return;  // it leaves the tasks to other threads
    Worker worker(tasks.call, tasks.tiling, {memory});
    (tasks.*tasks.job)(worker);
  }

  void split_if_need_be() {
    const Areas& areas = call.kernel.areas;
    steps_a_piece = power_of_two_below(looks_back ? (areas.stack - areas.kept) / Worker::kept_by(call.kernel, tiling.whole)
                                                  : kElementsAPiece / tiling.whole.size());
    const Index count = covering(tiling.steps, steps_a_piece), capacity = covering(tiling.bundles, threads) * threads;
    if (count == 1 || tiling.bundles >= (looks_back ? kBusyEnoughToScan : kBusyEnough) * capacity) return;
    slot_bytes = Arena::room_for(tiling.whole.columns * States::bytes_of_one(call.kernel) + 1);
    // Without the memory, fewer threads have work.
    if ((published = static_cast<char*>(calloc(tiling.bundles * count, slot_bytes)))) pieces = count;
  }

 public:
  Tasks(const Call& call, int threads) : call(call), threads(threads) {}

  bool run(const Runtime& runtime) {
    if (!thread_memory(Worker::bytes(call.kernel))) return false;
    if (threads > 1) bundles_a_task = max(tiling.bundles / (kTasksAThread * threads), 1), split_if_need_be();
    job = pieces == 1 ? &Tasks::take_bundles : looks_back ? &Tasks::scan_pieces : &Tasks::take_pieces;
    run_on_threads(runtime, work, this, threads);
    if (pieces > 1 && !call.scans) job = &Tasks::join_pieces, work(this);
    free(published);
    return claimed > 0;
  }
};

inline bool run(const Runtime& runtime, const Kernel& kernel, Index results, Index segments, const Index* sizes,
                Argument* operands) {
  // With an address, a number is an operand like any other.
  for (int n = 0; n < kernel.operand_count; ++n) operands[n].data = operands[n].data ? operands[n].data : &operands[n].number;
  const Call call{kernel, results, segments, sizes, operands};
  return Tasks(call, threads_for(runtime, call.batch.size * call.rows * call.covered * call.columns)).run(runtime);
}

}  // namespace gpuscan::cpu
