// Shares a call among threads, which claim its tasks in order. A task is some whole bundles; where
// those are too few, it is a piece of one, which is a node of the tree that fits in the cache.
#pragma once
#include "../unpack.h"
#include "threads.h"
#include "worker.h"

namespace gpuscan {

template <class Call> class Tasks {
  using State = StateOf<Call>;
  static constexpr int kPieceBytes = 256 << 10, kTasksAThread = 8;
  // Lines are split if whole bundles would keep less than this share of the threads busy.
  static constexpr double kBusyEnough = kScans<Call> && !Call::kElementwise ? 0.7 : 0.9;

  const Tensors<Call>& tensors;
  const int threads;
  const Tiling<Call> tiling{tensors.view, threads};
  Index pieces = 1, steps_a_piece = 0, bundles_a_task = tiling.bundles;
  Index claimed = 0;
  // For each piece, whether its totals have been published, and those totals.
  bool* is_ready = nullptr;
  State* totals = nullptr;

  bool claim(Index& task, Index count) { return (task = __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED)) < count; }

  void take_bundles(Worker<Call>& worker) {
    for (Index task; claim(task, covering(tiling.bundles, bundles_a_task));) {
      const Index first = task * bundles_a_task;
      Tile tile = tiling.tile(first, 0);
      for (Index left = min(bundles_a_task, tiling.bundles - first); left > 0; --left) {
        Stack<Call> stack = worker.new_stack(tile);
        const Tile next = worker.take(tile, tiling.steps, stack, kScans<Call>);
        if constexpr (!kScans<Call>) worker.finish_lines(tile, stack);
        tile = next;
      }
    }
  }

  Tile first_tile(Index piece) const { return tiling.tile(piece / pieces, piece % pieces * steps_a_piece); }
  Index steps_of(Index piece) const { return min(tiling.steps - piece % pieces * steps_a_piece, steps_a_piece); }

  // It waits for nothing, so no chain of waits runs along a line.
  void publish(Worker<Call>& worker, Index piece, const Tile& tile, int floor) {
    Stack<Call> stack(worker.states, floor, tile.columns, false);
    worker.take(tile, steps_of(piece), stack, false);
    const int at = stack.folded();
    for (int n = 0; n < tile.columns; ++n) totals[piece * tiling.columns + n] = worker.states.get(at + n);
    __atomic_store_n(is_ready + piece, true, __ATOMIC_RELEASE);
  }

  void push_published(Worker<Call>& worker, Stack<Call>& stack, Index first, Index last, int columns) const {
    for (Index piece = first; piece < last; ++piece) {
      while (!__atomic_load_n(is_ready + piece, __ATOMIC_ACQUIRE)) sched_yield();
      for (int n = 0; n < columns; ++n) worker.states.set(n, totals[piece * tiling.columns + n]);
      stack.push(0, steps_a_piece * tiling.positions);
    }
  }

  // A scan reads its piece twice, the second time from the cache.
  void take_pieces(Worker<Call>& worker) {
    const Index count = tiling.bundles * pieces;
    for (Index piece = 0, has_one = claim(piece, count); has_one;) {
      Index pushed = piece / pieces * pieces;
      const Index end = pushed + pieces;
      Stack<Call> stack = worker.new_stack(first_tile(piece));
      for (; has_one && piece < end; pushed = piece + 1, has_one = claim(piece, count)) {
        const Tile tile = first_tile(piece);
        if (!Call::kElementwise && (!kScans<Call> || piece + 1 < end)) publish(worker, piece, tile, stack.first_free());
        if (!Call::kElementwise && kScans<Call>) push_published(worker, stack, pushed, piece, tile.columns);
        if (kScans<Call>) worker.take(tile, steps_of(piece), stack, true);
      }
    }
  }

  void join_pieces(Worker<Call>& worker) const {
    for (Index bundle = 0; bundle < tiling.bundles; ++bundle) {
      const Tile tile = tiling.tile(bundle, 0);
      Stack<Call> stack = worker.new_stack(tile);
      push_published(worker, stack, bundle * pieces, (bundle + 1) * pieces, tile.columns);
      worker.finish_lines(tile, stack);
    }
  }

  Index finished = 0;  // pieces of a reduction

  static void work(void* given) {
    Tasks& tasks = *static_cast<Tasks*>(given);
    [[maybe_unused]] const DefaultArithmetic arithmetic;
    Worker<Call> worker(tasks.tensors, tasks.tiling);
    if (tasks.pieces == 1) tasks.take_bundles(worker);
    else if (tasks.finished) tasks.join_pieces(worker);
    else tasks.take_pieces(worker);
  }

  void split_if_need_be() {
    const int tile_bytes = max(element_bytes(typename Call::Inputs{}), 4) * tiling.whole().size();
    steps_a_piece = power_of_two_below(max(kPieceBytes / tile_bytes, 1));
    const Index count = covering(tiling.steps, steps_a_piece), all = tiling.bundles * count;
    if (count == 1 || tiling.bundles >= kBusyEnough * covering(tiling.bundles, threads) * threads) return;
    // Without the memory, fewer threads have work.
    totals = static_cast<State*>(__builtin_calloc(all, tiling.columns * sizeof(State) + sizeof(bool)));
    if (totals) pieces = count, is_ready = reinterpret_cast<bool*>(totals + all * tiling.columns);
  }

 public:
  Tasks(const Tensors<Call>& tensors, int threads) : tensors(tensors), threads(threads) {}
  ~Tasks() { __builtin_free(totals); }

  void run(const ThreadPool& pool) {
    if (threads > 1) {
      bundles_a_task = max(tiling.bundles / (kTasksAThread * threads), 1);
      split_if_need_be();
    }
    pool.run(work, this, threads);
    if (!kScans<Call> && pieces > 1) finished = 1, work(this);
  }
};

template <class Call> Index scratch_bytes(const void*) { return 0; }

template <class Call> const char* run(const void* packed_geometry, const void* buffers) {
  const auto geometry = unpacked<typename Call::Geometry>(packed_geometry);
  auto tensors = tensors_of<Call>(geometry, unpacked<typename Call::Buffers>(buffers));
  // Numbers and a static mask are given addresses, and are then operands like any other.
  for (Argument& operand : tensors.operands) operand.data = operand.data ? operand.data : &operand.number;
  if constexpr (Call::kStaticMask) tensors.operands[Call::Operands::kSize - 1].data = const_cast<char*>(Call::kMaskBytes);
  const View<Call>& view = tensors.view;
  const ThreadPool& pool = *static_cast<const ThreadPool*>(geometry.thread_pool);
  const Index lines = view.batches * view.rows.value * view.columns.value;
  Tasks<Call>(tensors, pool.threads_for(lines * Tiling<Call>::length_of(view))).run(pool);
  return nullptr;
}

}  // namespace gpuscan
