// Makes an Export of a user's function. Element types are told by their members, so that none of
// their headers is needed.
#pragma once
#pragma GCC system_header
#include <exception>
#include <type_traits>
#include <utility>

#include "tensor.h"

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct CUstream_st;

namespace gpuscan_exports {

template <class Type> using Plain = std::remove_cv_t<std::remove_reference_t<Type>>;

template <class Type> Type any();
template <class Type> auto real_part(int) -> decltype(any<Type>().imag(), any<Type>().real());
template <class Type> auto first_lane(int) -> decltype(any<Type>().y, any<Type>().x);
template <class Type> auto first_lane(long) -> std::enable_if_t<!std::is_class_v<Type> && !std::is_pointer_v<Type>,
                                                                decltype(any<Type>()[0])>;  // such as __m256
template <class Type> void real_part(...);
template <class Type> void first_lane(...);

template <class Type> constexpr Parameter element() {
  using Part = Plain<decltype(real_part<Type>(0))>;
  using Lane = Plain<decltype(first_lane<Type>(0))>;
  if constexpr (std::is_void_v<Type>) return {kNumber, kAny, 0, 1, 1};
  else if constexpr (std::is_same_v<Type, __half>) return {kNumber, kFloat, 16, 1, 2};
  else if constexpr (std::is_same_v<Type, __nv_bfloat16>) return {kNumber, kBFloat, 16, 1, 2};
  else if constexpr (std::is_same_v<Type, __nv_fp8_e4m3>) return {kNumber, kE4M3, 8, 1, 1};
  else if constexpr (std::is_same_v<Type, __nv_fp8_e5m2>) return {kNumber, kE5M2, 8, 1, 1};
  else if constexpr (std::is_arithmetic_v<Type>) {
    constexpr Code kCode = std::is_same_v<Type, bool>       ? kBool
                           : std::is_floating_point_v<Type> ? kFloat
                           : std::is_signed_v<Type>         ? kInt
                                                            : kUInt;
    return {sizeof(Type) <= 8 ? kNumber : kUnsupported, kCode, 8 * sizeof(Type), 1, alignof(Type)};
  } else if constexpr (std::is_same_v<Part, float> || std::is_same_v<Part, double>) {
    return {kNumber, kComplex, 8 * sizeof(Type), 1, alignof(Type)};
  } else if constexpr (!std::is_void_v<Lane>) {
    constexpr Parameter kLane = element<Lane>();
    return {kLane.lanes == 1 ? kLane.form : kUnsupported, kLane.code, kLane.bits, sizeof(Type) / sizeof(Lane), alignof(Type)};
  } else return {};
}

template <class Element> constexpr Parameter memory(Form form, long rank) {
  Parameter found = element<std::remove_cv_t<Element>>();
  // A Tensor's sizes count whole elements, and float2 and double2 are CUDA's complex numbers.
  if (form == kTensor && found.code == kFloat && found.bits >= 32 && found.lanes == 2)
    found = {kNumber, kComplex, 2 * found.bits, 1, found.alignment};
  const bool is_known = found.form == kNumber && (form == kPointer || found.lanes == 1);
  return {is_known ? form : kUnsupported, found.code, found.bits, found.lanes, found.alignment, rank, !std::is_const_v<Element>};
}

// How a value of each type is passed.
template <class Type> struct Passing {
  static constexpr bool kIsComplex = element<Type>().code == kComplex;
  static constexpr Parameter kParameter = std::is_arithmetic_v<Type> || kIsComplex ? element<Type>() : Parameter{};

  static Type read(const Argument& from) {
    if constexpr (kIsComplex) return Type(from.real, from.imaginary);
    else return std::is_floating_point_v<Type> ? Type(from.real) : Type(from.whole);
  }

  static void write(Type value, Argument& to) {
    if constexpr (kIsComplex) to.real = value.real(), to.imaginary = value.imag();
    else if constexpr (std::is_floating_point_v<Type>) to.real = value;
    else to.whole = value;
  }
};

template <> struct Passing<void> {
  static constexpr Parameter kParameter = {kNothing};
};

template <class Element> struct Passing<Element*> {
  static constexpr Parameter kParameter = std::is_same_v<Element, CUstream_st> ? Parameter{kStream} : memory<Element>(kPointer, 0);
  static Element* read(const Argument& from) { return static_cast<Element*>(from.address); }
};

template <class Element, int kRank> struct Passing<gpuscan::Tensor<Element, kRank>> {
  static constexpr Parameter kParameter = memory<Element>(kTensor, kRank);

  static auto read(const Argument& from) {
    gpuscan::Tensor<Element, kRank> view{static_cast<Element*>(from.address)};
    for (int dim = 0; from.shape && dim < kRank; ++dim) view.shape[dim] = from.shape[dim], view.stride[dim] = from.strides[dim];
    return view;
  }
};

template <class Type> struct Passing<const Type&> : Passing<Type> {};

inline const char* kept(const char* text) {
  static thread_local char copy[512];
  __builtin_snprintf(copy, sizeof copy, "%s", text);
  return copy;
}

template <auto kFunction, class Result, class... Types, std::size_t... kPlaces>
constexpr auto caller(std::index_sequence<kPlaces...>) {
  return [](const Argument* arguments, Argument* result) -> const char* {
    const char* failure = nullptr;
    try {
      if constexpr (std::is_void_v<Result>) kFunction(Passing<Types>::read(arguments[kPlaces])...);
      else Passing<Result>::write(kFunction(Passing<Types>::read(arguments[kPlaces])...), *result);
    } catch (const std::exception& error) {
      failure = kept(error.what());
    } catch (...) {
      failure = "it threw an exception";
    }
#ifdef __CUDACC__
    // Cleared even after an exception, or the next library to call the shared runtime would report it.
    if (const cudaError_t error = cudaGetLastError(); error && !failure) failure = cudaGetErrorString(error);
#endif
    return failure;
  };
}

// A function that cannot be called is still listed, so that Python can say why.
template <auto kFunction, class Result, class... Types> Export exported(const char* name, Result (*)(Types...)) {
  constexpr Parameter kResult = Passing<Plain<Result>>::kParameter;
  static constexpr Parameter kAll[] = {kResult.form <= kNumber ? kResult : Parameter{}, Passing<Types>::kParameter...};
  Export found{name, nullptr, kAll, 1 + sizeof...(Types)};
  if constexpr ((kAll[0].form && ... && Passing<Types>::kParameter.form))
    found.call = caller<kFunction, Plain<Result>, Types...>(std::index_sequence_for<Types...>{});
  return found;
}

template <auto kFunction> Export exported(const char* name, ...) {  // it takes `...`
  static constexpr Parameter kAll[] = {{kNothing}, {kUnsupported}};
  return {name, nullptr, kAll, 2};
}

}  // namespace gpuscan_exports
