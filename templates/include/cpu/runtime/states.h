// A thread's states, as far as they can be handled without the operator.
#pragma once
#include "boxes.h"
#include "problem.h"

namespace gpuscan::cpu {

class States {
  const Kernel& kernel;
  Frame& frame;

  template <class Visit> GPUSCAN_INLINE void for_fields(Visit visit) const {
    char* array = static_cast<char*>(frame.states);
    for (int n = 0; n < kernel.field_count; array += kernel.areas.end * kernel.field_sizes[n++])
      visit(array, Index(kernel.field_sizes[n]));
  }

  template <class T> static void gather_field(char* array, int to, const int* from, int count) {
    T* const values = reinterpret_cast<T*>(array);
    for (int n = 0; n < count; ++n) values[to + n] = values[from[n]];
  }

 public:
  static size_t bytes_of_one(const Kernel& kernel) {
    size_t total = 0;
    for (int n = 0; n < kernel.field_count; ++n) total += kernel.field_sizes[n];
    return total;
  }

  static size_t bytes(const Kernel& kernel) { return bytes_of_one(kernel) * kernel.areas.end; }

  States(const Kernel& kernel, Frame& frame, Arena& arena) : kernel(kernel), frame(frame) {
    frame.states = arena.take<char>(bytes(kernel));
  }

  int rounded(int count) const { return (count + kernel.lanes - 1) & -kernel.lanes; }
  void fill_with_identity(int to, int count) { kernel.fill_with_identity(frame, to, count); }
  void combine(int to, int left, int right, int count) { kernel.combine(frame, to, left, right, count); }
  void copy(int to, int from, int count) { kernel.copy(frame, to, from, count); }

  // From so many runs side by side to runs `stride` apart.
  void spread(int to, int stride, int from, int runs, int width) {
    for_fields([&](char* array, Index size) {
      cpu::copy({array + to * size,
                 array + from * size,
                 size,
                 {{width, size, size}, {runs, stride * size, width * size}, {1}}});
    });
  }

  void gather(int to, const int* from, int count) {
    for_fields([&](char* array, Index size) {
      if (size == 4) return gather_field<uint32_t>(array, to, from, count);
      if (size == 8) return gather_field<Word>(array, to, from, count);
      for (int n = 0; n < count; ++n) memcpy(array + (to + n) * size, array + from[n] * size, size);
    });
  }

  // For another thread.
  void save(char* to, int from, int count) const {
    for_fields([&](char* array, Index size) { memcpy(to, array + from * size, count * size), to += count * size; });
  }

  void restore(int to, const char* from, int count) {
    for_fields([&](char* array, Index size) { memcpy(array + to * size, from, count * size), from += count * size; });
  }
};

}  // namespace gpuscan::cpu
