// Shares a call among threads, which claim its tasks in order. A task is some whole bundles; where
// those are too few, it is a partition of one, which is a node of the tree that fits in the cache.
#pragma once
#include <sched.h>

#include "threads.h"
#include "worker.h"

namespace gpuscan::cpu {

class Tasks {
  static constexpr int kElementsAPiece = 1 << 17, kTasksAThread = 8;
  // Lines are split if whole bundles would keep less than this share of the threads busy.
  static constexpr double kBusyEnoughToScan = 0.7, kBusyEnough = 0.9;

  const Problem& problem;
  const int threads;
  Tiling tiling{problem, threads};
  const bool looks_back = problem.scans && !problem.kernel.is_elementwise;
  Index bundles_per_task = tiling.bundles, partitions = 1, steps_per_partition = 0;  // partitions: of each bundle
  // For each partition, its lines' totals, and then a byte that says they are there.
  char* published = nullptr;
  size_t slot_bytes = 0;
  void (Tasks::*job)(Worker&) = nullptr;
  alignas(kCacheLine) Index claimed = 0;

  Index claim() { return __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED); }
  char* slot(Index partition) const { return published + partition * slot_bytes; }
  Tile first_tile(Index partition) const {
    return tiling.tile(partition / partitions, partition % partitions * steps_per_partition);
  }
  Index steps_of(Index partition) const {
    return min(tiling.steps - partition % partitions * steps_per_partition, steps_per_partition);
  }

  void take_bundles(Worker& worker) {
    for (Index first; (first = claim() * bundles_per_task) < tiling.bundles;) {
      Tile tile = first ? tiling.tile(first, 0) : tiling.whole;
      for (Index left = min(bundles_per_task, tiling.bundles - first); left > 0; --left) {
        Stack stack = worker.new_stack(tile);
        const Tile next = worker.take(tile, problem.covered, stack);
        if (!problem.scans) worker.finish_lines(tile, stack);
        tile = next;
      }
    }
  }

  void publish(Worker& worker, Index partition, Stack& stack, int columns) {
    worker.states.save(slot(partition), stack.folded(), columns);
    __atomic_store_n(slot(partition + 1) - 1, 1, __ATOMIC_RELEASE);
  }

  GPUSCAN_OUTLINED void push_published(Worker& worker, Stack& stack, Index first, Index last, int columns) const {
    for (Index partition = first; partition < last; ++partition) {
      while (!__atomic_load_n(slot(partition + 1) - 1, __ATOMIC_ACQUIRE)) sched_yield();
      worker.states.restore(problem.kernel.areas.first, slot(partition), columns);
      stack.push(problem.kernel.areas.first, steps_per_partition * tiling.whole.positions);
    }
  }

  // Those that need nothing of each other.
  void take_partitions(Worker& worker) {
    for (Index partition; (partition = claim()) < tiling.bundles * partitions;) {
      const Tile tile = first_tile(partition);
      Stack stack = worker.new_stack(tile);
      worker.take(tile, min(steps_per_partition * tiling.whole.positions, problem.covered - tile.start), stack);
      if (!problem.scans) publish(worker, partition, stack, tile.columns);
    }
  }

  // Each publishes its totals before it waits for those in front, so no chain of waits runs along a line.
  void scan_partitions(Worker& worker) {
    for (Index partition = claim(); partition < tiling.bundles * partitions;) {
      Index pushed = partition / partitions * partitions;
      const Index end = pushed + partitions;
      Worker::Outlook outlook{first_tile(partition)};
      for (Stack line = worker.new_stack(first_tile(partition)); partition < end;) {
        const Tile tile = first_tile(partition);
        outlook.written = tile;
        Stack own(worker.states, line.first_free(), tile.columns, false);
        worker.take_half(true, tile, steps_of(partition), own, outlook);
        publish(worker, partition, own, tile.columns);
        push_published(worker, line, pushed, partition, tile.columns);
        const Index next = claim();
        outlook.read = first_tile(next);
        worker.take_half(false, tile, steps_of(partition), line, outlook);
        pushed = partition + 1, partition = next;
      }
    }
  }

  void join_partitions(Worker& worker) {
    for (Index bundle = 0; bundle < tiling.bundles; ++bundle) {
      const Tile tile = tiling.tile(bundle, 0);
      Stack stack = worker.new_stack(tile);
      push_published(worker, stack, bundle * partitions, (bundle + 1) * partitions, tile.columns);
      worker.finish_lines(tile, stack);
    }
  }

  static GPUSCAN_OUTLINED void work(void* given) {
    Tasks& tasks = *static_cast<Tasks*>(given);
    [[maybe_unused]] const DefaultArithmetic arithmetic;
    char* const memory = thread_memory(Worker::bytes(tasks.problem.kernel));
    if (!memory) return;  // it leaves the tasks to other threads
    Worker worker(tasks.problem, tasks.tiling, {memory});
    (tasks.*tasks.job)(worker);
  }

  void split_if_need_be() {
    const Areas& areas = problem.kernel.areas;
    steps_per_partition =
        power_of_two_below(looks_back ? (areas.stack - areas.kept) / Worker::kept_by(problem.kernel, tiling.whole)
                                      : kElementsAPiece / tiling.whole.size());
    const Index count = covering(tiling.steps, steps_per_partition),
                capacity = covering(tiling.bundles, threads) * threads;
    if (count == 1 || tiling.bundles >= (looks_back ? kBusyEnoughToScan : kBusyEnough) * capacity) return;
    slot_bytes = Arena::room_for(tiling.whole.columns * States::bytes_of_one(problem.kernel) + 1);
    // Without the memory, fewer threads have work.
    if ((published = static_cast<char*>(calloc(tiling.bundles * count, slot_bytes)))) partitions = count, tiling.cuts_remainders = false;
  }

 public:
  Tasks(const Problem& problem, int threads) : problem(problem), threads(threads) {}

  bool run(const Runtime& runtime) {
    if (!thread_memory(Worker::bytes(problem.kernel))) return false;
    if (threads > 1) bundles_per_task = max(tiling.bundles / (kTasksAThread * threads), 1), split_if_need_be();
    job = partitions == 1 ? &Tasks::take_bundles : looks_back ? &Tasks::scan_partitions : &Tasks::take_partitions;
    run_on_threads(runtime, work, this, threads);
    if (partitions > 1 && !problem.scans) job = &Tasks::join_partitions, work(this);
    free(published);
    return claimed > 0;
  }
};

inline bool run(const Runtime& runtime, const Kernel& kernel, Index results, Index segments, const Index* sizes,
                Argument* operands) {
  // With an address, a number is an operand like any other.
  for (int n = 0; n < kernel.operand_count; ++n)
    operands[n].data = operands[n].data ? operands[n].data : &operands[n].number;
  const Problem problem{kernel, results, segments, sizes, operands};
  return Tasks(problem, threads_for(runtime, problem.batch.size * problem.rows * problem.covered * problem.columns))
      .run(runtime);
}

}  // namespace gpuscan::cpu
