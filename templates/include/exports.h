// Wraps a user's function for gpuscan/jit/module.py: one entry point describes its signature, the
// other calls it with arguments packed in 8 bytes each.
#pragma once
#include <stdio.h>
#include <string.h>

#include <exception>
#include <type_traits>
#include <utility>

struct __half;
struct __nv_bfloat16;
struct CUstream_st;

namespace gpuscan_exports {

template <class T> const char* name_of() {
  constexpr int kSize = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
  const char* integers[2][4] = {{"uint8", "uint16", "uint32", "uint64"}, {"int8", "int16", "int32", "int64"}};
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8,
                "an exported function takes numbers, pointers to numbers and a cudaStream_t");
  if (std::is_floating_point_v<T>) return kSize == 2 ? "float32" : "float64";
  return std::is_same_v<T, bool> ? "bool" : integers[std::is_signed_v<T>][kSize];
}
template <> inline const char* name_of<void>() { return "void"; }
template <> inline const char* name_of<__half>() { return "float16"; }
template <> inline const char* name_of<__nv_bfloat16>() { return "bfloat16"; }

template <class T> void describe(char* text) {
  using Element = std::remove_pointer_t<T>;
  text += strlen(text);
  if constexpr (std::is_same_v<T, CUstream_st*>) strcpy(text, ",stream");
  else if constexpr (!std::is_pointer_v<T>) sprintf(text, ",%s", name_of<std::enable_if_t<std::is_arithmetic_v<T>, T>>());
  else sprintf(text, ",%s%s*", std::is_const_v<Element> ? "const " : "", name_of<std::remove_cv_t<Element>>());
}

template <class Result, class... Parameters> const char* signature(Result (*)(Parameters...)) {
  static thread_local char text[20 * (1 + sizeof...(Parameters))];
  strcpy(text, name_of<Result>());
  (describe<Parameters>(text), ...);
  return text;
}

template <class T>
using Packed = std::conditional_t<std::is_floating_point_v<T>, double,
                                  std::conditional_t<std::is_pointer_v<T>, T, long long>>;

template <class T> T unpack(const char* from) {
  Packed<T> value;
  memcpy(&value, from, 8);
  return T(value);
}

template <class Result, class... Parameters, size_t... kPlaces>
void apply(Result (*function)(Parameters...), const char* packed, void* result, std::index_sequence<kPlaces...>) {
  if constexpr (std::is_void_v<Result>) function(unpack<Parameters>(packed + 8 * kPlaces)...);
  else *static_cast<Packed<Result>*>(result) = function(unpack<Parameters>(packed + 8 * kPlaces)...);
}

// Returns null, or what went wrong.
template <class Result, class... Parameters>
const char* call(Result (*function)(Parameters...), const char* packed, void* result) {
  static thread_local char message[512];
  try {
    apply(function, packed, result, std::index_sequence_for<Parameters...>{});
  } catch (const std::exception& error) {
    snprintf(message, sizeof message, "%s", error.what());
    return message;
  } catch (...) {
    return "it threw an exception";
  }
#ifdef __CUDACC__
  if (const cudaError_t error = cudaGetLastError()) return cudaGetErrorString(error);
#endif
  return nullptr;
}

}  // namespace gpuscan_exports

#define GPUSCAN_WRAP(name)                                                                  \
  extern "C" __attribute__((visibility("default"))) const char* gpuscan_signature_##name() { \
    return gpuscan_exports::signature(name);                                                \
  }                                                                                         \
  extern "C" __attribute__((visibility("default"))) const char* gpuscan_call_##name(        \
      const char* packed, void* result) {                                                   \
    return gpuscan_exports::call(name, packed, result);                                     \
  }
