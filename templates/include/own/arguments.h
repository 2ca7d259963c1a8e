// How a user's function is described and called. gpuscan/jit/own/parameters.py mirrors it.
#pragma once
#pragma GCC system_header

namespace gpuscan_exports {

enum Form : long { kUnsupported, kNothing, kNumber, kPointer, kTensor, kStream };

// DLPack's codes.
enum Code : long { kInt = 0, kUInt = 1, kFloat = 2, kAny = 3, kBFloat = 4, kComplex = 5, kBool = 6, kE4M3 = 10, kE5M2 = 12 };

// Of a function, or its result.
struct Parameter {
  Form form;
  Code code;
  long bits, lanes;  // a float4 has 4 lanes of 32 bits
  long alignment, rank, is_written;
};

// A value for any Parameter.
struct Argument {
  void* address;
  const long *shape, *strides;
  long whole;
  double real, imaginary;
};

struct Export {
  const char* name;
  const char* (*call)(const Argument* arguments, Argument* result);  // null, or what went wrong
  const Parameter* parameters;                                       // the result first
  long count;
};

}  // namespace gpuscan_exports
