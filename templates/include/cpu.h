// Tree order in sequence. After m elements a stack holds one finished subtree for each set bit
// of m, with the prefix through it; a new element merges with the subtrees of its own size.
#pragma once
#include "elements.h"
#include "unpack.h"

namespace gpuscan {

// Neighbouring columns advance together, so that they share cache lines. Wide states have fewer,
// which keeps the stack within 256 KB.
template <class Call> constexpr int kColumnsAtOnce = min(16, max(2000 / int(sizeof(StateOf<Call>)), 1));

// IEEE arithmetic for as long as it lives, whatever torch.set_flush_denormal has asked for.
struct DefaultArithmetic {
#if defined(__x86_64__)
  const unsigned before = __builtin_ia32_stmxcsr();
  DefaultArithmetic() { __builtin_ia32_ldmxcsr(0x1f80); }
  ~DefaultArithmetic() { __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
  Word before;
  DefaultArithmetic() { asm volatile("mrs %0, fpcr; msr fpcr, xzr" : "=r"(before)::"memory"); }
  ~DefaultArithmetic() { asm volatile("msr fpcr, %0" ::"r"(before) : "memory"); }
#endif
};

template <class Call> void run_columns(const Tensors<Call>& tensors, LineIndex first, int columns) {
  using E = Elements<Call>;
  using State = typename E::State;
  struct Subtree {
    State total, prefix;
  } stack[65][kColumnsAtOnce<Call>];  // stack[0] holds the initial value
  const Index length = tensors.view.length, segments = tensors.view.segments;
  const Index results = tensors.view.results.value;
  auto cell = [&](int column, Index position) {
    return Cell<Call>{tensors, {first.batch, first.row, first.column + column}, position};
  };
  auto in_memory = [](Index m, Index count) { return Call::kReverse ? count - 1 - m : m; };
  auto boundary = [&](Index j) -> Index {  // counted in the direction of the scan
    return Call::kReverse ? length - tensors.offsets()[segments - j] : tensors.offsets()[j];
  };

  for (int c = 0; c < columns; ++c) stack[0][c].prefix = {E::initial(cell(c, 0))};
  int top = 0;
  Index segment = 0;
  for (Index m = 0;; ++m) {
    bool at_offset = false;
    for (; Call::kOffsets && segment < segments && boundary(segment + 1) <= m; ++segment) {
      for (int c = 0; Call::kReduce && c < columns; ++c)
        E::store(cell(c, segment), stack[at_offset ? 0 : top][c].prefix.value);
      at_offset = true;
    }
    if (m == length) break;

    const Index position = in_memory(m, length);
    const bool closes = m + 1 == length || (Call::kOffsets && boundary(segment + 1) == m + 1);
    const Position at = E::position(position, m == 0 || at_offset, closes);
    const int next = top + 1 - __builtin_ctzll(m + 1);
    for (int c = 0; c < columns; ++c) {
      const auto initial = stack[0][c].prefix.value;
      State total = E::load(cell(c, position), at, m == 0, at_offset, initial);
      const auto exclusive = E::before(stack[top][c].prefix, total, initial);
      for (int level = top; level >= next; --level) total = E::combine(stack[level][c].total, total);
      stack[next][c] = {total, E::combine(stack[next - 1][c].prefix, total)};
      if (!Call::kReduce)
        E::store(cell(c, in_memory(m, results)),
                 Call::kExclusive ? exclusive : stack[next][c].prefix.value, at);
    }
    top = next;
  }

  for (int c = 0; c < columns; ++c) {
    if (Call::kReduce && !Call::kOffsets) {
      State total = E::identity();  // the padding
      for (int level = top; level > 0; --level) total = E::combine(stack[level][c].total, total);
      E::store(cell(c, 0), E::combine(stack[0][c].prefix, total).value);
    } else if (!Call::kReduce && results > length) {
      E::store(cell(c, in_memory(length, results)), stack[top][c].prefix.value);
    }
  }
}

template <class Call> Index scratch_bytes(const void*) { return 0; }

template <class Call> const char* run(const void* geometry, const void* buffers) {
  const auto tensors = tensors_of<Call>(unpacked<typename Call::Geometry>(geometry),
                                        unpacked<typename Call::Buffers>(buffers));
  const View<Call>& view = tensors.view;
  [[maybe_unused]] const DefaultArithmetic arithmetic;
  for (Index batch = 0; batch < view.batches; ++batch)
    for (Index row = 0; row < view.rows.value; ++row)
      for (Index column = 0; column < view.columns.value; column += kColumnsAtOnce<Call>)
        run_columns(tensors, {batch, row, column}, min(view.columns.value - column, kColumnsAtOnce<Call>));
  return nullptr;
}

}  // namespace gpuscan
