// What the caller hands to a kernel's library. gpuscan/backends/structs.py describes the same
// structs, and every kernel asserts that the two agree.
#pragma once
#include <stddef.h>

#include "numbers.h"

namespace gpuscan {

// Fixed for a plan. The axes are rows, then those of the columns, of the batch and of the positions.
template <int kOperands, int kAxes> struct Geometry {
  Index results;   // outputs a line
  Index segments;  // if there are offsets
  Index multiprocessors, l2_bytes;  // of a GPU
  const void* runtime;              // on the CPU
  Index sizes[kAxes];
  Index strides[kOperands][kAxes];  // in elements
};

// A 0-d operand may have no address, and then `number` holds its bits.
struct Argument {
  void* data;
  Word number;
};

// New with each call.
template <int kOperands> struct Buffers {
  void* stream;
  char* scratch;
  Word tag;  // marks what this call publishes; 0 asks for the scratch to be cleared first
  Argument operands[kOperands];
};

// The bytes of scratch that a geometry needs, or -1 if the kernel cannot run it.
using ScratchBytes = Index(const void* geometry);
// Returns null, or what went wrong.
using Run = const char*(const void* geometry, const void* buffers);

// The caller's bytes need not be aligned.
template <class T> inline T unpacked(const void* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace gpuscan
