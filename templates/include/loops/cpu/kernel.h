// A loop on the CPU: cuts the call into bundles of lines, which torch's threads claim.
#pragma once
#include "bundle.h"  // first, for its pragmas

#include "../../cpu/runtime/threads.h"

namespace gpuscan::cpu {

constexpr Index kTileBytes = 96 << 10;  // well within a second-level cache
// The least positions in a tile. Memory is quickest in long runs, so contiguous lines need many.
constexpr Index kLongRun = 512, kShortRun = 4;
constexpr Index kMinVectorisedRows = 3;
constexpr Index kElementsPerClaim = 4096;

template <class Spec, int kLanes> class LoopTasks {
  using Walker = Bundle<Spec, kLanes>;

  const Tensors<Spec>& tensors;
  const View<Spec>& view = tensors.view;
  const Index other_lines = view.columns.value * view.batches * view.segments;
  BundleShape shape;
  Divisor bundles;  // along the rows
  Index claimed = 0, finished = 0;

  template <class... Os> BundleShape shape_for(int threads, List<Os...>) const {
    constexpr Index kMoving = Walker::kMovingBytes, kFixed = Walker::kFixedBytes;
    constexpr Index kLineStep = max(kLanes, Spec::kSummedLines), kPositionStep = max(Spec::kInterval, 1);
    auto rounded_up = [](Index n, Index step) { return covering(max(n, 1), step) * step; };

    const bool has_contiguous_lines = (... || (Os::kLayout == Layout::along_rows && view.strides[Os::kIndex].position[0] == 1));
    const Index run = rounded_up(min(has_contiguous_lines ? kLongRun : kShortRun, view.length), kPositionStep);
    const Index own_share = covering(view.rows.value, covering(threads, other_lines));
    const Index lines = rounded_up(min(power_of_two_below(kTileBytes / (run * kMoving + kFixed)), own_share), kLineStep);
    const Index positions = min(power_of_two_below(kTileBytes / (lines * kMoving)), view.length);
    return {int(lines), int(rounded_up(positions, kPositionStep))};
  }

  void work() {
    const DefaultArithmetic arithmetic;
    const Index bytes = Walker::bytes(shape), count = bundles.value * other_lines;
    char* const memory = static_cast<char*>(aligned_alloc(kCacheLine, bytes));
    if (!memory) return;
    Walker walker(tensors, shape, static_cast<char*>(memset(memory, 0, bytes)));
    const Index each = covering(kElementsPerClaim, shape.lines * (view.length / view.segments + 1));
    for (Index first; (first = __atomic_fetch_add(&claimed, each, __ATOMIC_RELAXED)) < count;) {
      const Index end = min(first + each, count);
      for (Index task = first; task < end; ++task) {
        Index rest = task;
        const Index row = bundles.split(rest) * shape.lines, column = view.columns.split(rest);
        walker.walk({rest % view.batches, row, column}, rest / view.batches);
      }
      __atomic_fetch_add(&finished, end - first, __ATOMIC_RELAXED);
    }
    free(memory);
  }

 public:
  explicit LoopTasks(const Tensors<Spec>& tensors) : tensors(tensors) {}

  // It fails only for lack of memory.
  bool run(const Runtime& runtime) {
    const int threads = threads_for(runtime, view.rows.value * view.columns.value * view.batches * view.length * max(Spec::kWidth, 1));
    shape = shape_for(threads, typename Spec::Operands{});
    bundles = Divisor::of(covering(view.rows.value, shape.lines));
    const Index count = bundles.value * other_lines;
    run_on_threads(runtime, [](void* tasks) { static_cast<LoopTasks*>(tasks)->work(); }, this, min(threads, count));
    return finished == count;
  }
};

}  // namespace gpuscan::cpu

namespace gpuscan {

template <class Spec> Index scratch_bytes(const void*) { return 0; }

template <class Spec> const char* run(const void* packed_geometry, const void* packed_buffers) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  auto tensors = tensors_of<Spec>(geometry, unpacked<typename Spec::Buffers>(packed_buffers));
  for (Argument& operand : tensors.operands) operand.data = operand.data ? operand.data : &operand.number;
  zero_tail(tensors, 0, 1, typename Spec::Outputs{});
  const auto& runtime = *static_cast<const cpu::Runtime*>(geometry.runtime);
  const bool has_run = tensors.view.rows.value < cpu::kMinVectorisedRows ? cpu::LoopTasks<Spec, 1>(tensors).run(runtime)
                                                                         : cpu::LoopTasks<Spec, Spec::kLanes>(tensors).run(runtime);
  return has_run ? nullptr : "out of memory";
}

}  // namespace gpuscan
