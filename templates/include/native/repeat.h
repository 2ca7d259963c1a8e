// Repeats a call that Python has checked and planned. Whatever is in doubt it declines, by
// returning None before it has changed anything.
#pragma once
#include "../interface.h"
#include "signature.h"

namespace gpuscan {

// The plain numbers of a CachedLaunch. A set of items has one bit for each operand.
struct LaunchParams {
  Run* run;
  ScratchBytes* scratch_bytes_for;
  Index scratch_bytes;  // at the sizes that Python saw
  Index gpu;            // -1 for the CPU
  Index lowest_integer, highest_integer;  // of `initial`; Python clamps or refuses any other
  Word as_float32, as_float64;            // numbers that become such; the rest become int64
  Word by_value;                          // numbers, and 0-d tensors on the host
  Word may_be_overwritten;                // by an output that is the very same view
  Word alignments[kMaxItems];             // of each item's address, in bytes; powers of two
  // Null, unless the kernel is a fallback. Then Python must see a call once this many have been made.
  Index* fallback_calls;
  Index max_fallback_calls;
};

inline bool is_any_yes(PyObject* questions) {
  for (int n = 0, count = PyTuple_Size(questions); n < count; ++n)
    if (is_yes(call(PyTuple_GetItem(questions, n)))) return true;
  return false;
}

inline bool is_same_view(const Item& a, const Item& b) {
  return a.data == b.data && a.itemsize == b.itemsize && a.rank == b.rank &&
         memcmp(a.sizes, b.sizes, 2 * a.rank * sizeof(Index)) == 0;
}

class Repetition {
  Signature& signature;
  PyObject* const cached;
  const LaunchParams params;
  const bool has_out;
  Buffers<2 * kMaxItems> buffers{};
  const Index* result_sizes = nullptr;  // each result's sizes and strides, unless Python saw these very ones
  const void* geometry;

  PyObject* get(CachedLaunch name) const { return field(cached, name); }

  bool pack_number(int n) {
    PyObject* number = signature.items[n].object;
    Word& bits = buffers.operands[n].number;
    const bool is_float = number->type == &PyFloat_Type;
    int overflow = 0;
    const Index whole = is_float ? 0 : PyLong_AsLongLongAndOverflow(number, &overflow);
    const double real = is_float ? PyFloat_AsDouble(number) : double(whole);
    if (params.as_float64 >> n & 1) bits = bit_cast<Word>(real);
    else if (params.as_float32 >> n & 1) bits = bit_cast<uint32_t>(is_float ? float(real) : float(whole));
    else bits = whole;
    const bool is_too_large = (params.as_float32 >> n & 1) && __builtin_fabs(real) > __FLT_MAX__;
    return !overflow && !is_too_large && params.lowest_integer <= whole && whole <= params.highest_integer;
  }

  bool pack_items() {
    for (int n = 0; n < signature.item_count; ++n) {
      const Item& item = signature.items[n];
      if (Word(item.data) & (params.alignments[n] - 1)) return false;
      if (item.is_tensor && (params.by_value >> n & 1)) memcpy(&buffers.operands[n].number, item.data, item.itemsize);
      else if (item.is_tensor) buffers.operands[n].data = item.data;
      else if (!pack_number(n)) return false;
    }
    return true;
  }

  bool may_write_to_out() const {
    for (int n = signature.operand_count; n < signature.item_count; ++n) {
      const Item& out = signature.items[n];
      if (is_yes(call(shared(Shared::is_inference), out.object)) && !is_yes(call(shared(Shared::is_inference_mode))))
        return false;
      for (int m = 0; m < n; ++m) {
        const Item& other = signature.items[m];
        const bool overlaps = other.is_tensor && out.data < other.data + other.bytes_spanned() &&
                              other.data < out.data + out.bytes_spanned();
        if (overlaps && !((params.may_be_overwritten >> m & 1) && is_same_view(out, other))) return false;
      }
    }
    return true;
  }

  // gpuscan/native/resizing.py describes the words. False if the trailing dims are not as Python saw them.
  bool evaluate_products() {
    const auto* word = reinterpret_cast<const Index*>(PyBytes_AsString(get(CachedLaunch::products)));
    const Index* end = word + PyBytes_Size(get(CachedLaunch::products)) / sizeof(Index);
    for (Index required = *word++; required > 0; --required, word += 2)
      if (signature.values[word[0]] != word[1]) return false;
    Index* next = signature.values + signature.value_count;
    result_sizes = next, geometry = next + *word++;
    while (word < end) {
      const Index constant = *word++, divisor = *word++, count = *word++;
      Index product = count > 0;
      for (int n = 0; n < count; ++n) product *= signature.values[*word++];
      if (divisor > 1 && product % divisor) return false;
      *next++ = constant + (divisor > 1 ? product / divisor : product);
    }
    return true;
  }

  PyObject* given_outputs() const {
    const Item* first = signature.items + signature.operand_count;
    Owned outputs = tuple_of(signature.item_count - signature.operand_count,
                             [&](int n) { return shared_with_caller(first[n].object); });
    return outputs && Owned(call(shared(Shared::increment_version), outputs.object)) ? outputs.release() : nullptr;
  }

  PyObject* new_outputs() {
    const Index* next = result_sizes;
    auto next_tuple = [&](int rank) { return tuple_of(rank, [&](int) { return PyLong_FromLongLong(*next++); }); };
    return tuple_of(PyTuple_Size(get(CachedLaunch::results)), [&](int n) -> PyObject* {
      PyObject* seen = PyTuple_GetItem(get(CachedLaunch::results), n);  // shape, strides and dtype
      const int rank = next ? PyTuple_Size(PyTuple_GetItem(seen, 0)) : 0;
      const Owned sizes = next ? next_tuple(rank) : none();
      const Owned strides = next ? next_tuple(rank) : none();
      if (!sizes || !strides) return nullptr;
      Owned tensor = next ? call(get(CachedLaunch::allocate), sizes.object, strides.object, PyTuple_GetItem(seen, 2))
                          : PyObject_CallObject(get(CachedLaunch::allocate), seen);
      DLTensor found;
      if (!tensor || dlpack->describe(tensor, &found)) return nullptr;
      buffers.operands[signature.operand_count + n].data = found.data + found.byte_offset;
      return tensor.release();
    });
  }

  PyObject* take_scratch(Index bytes) const {
    const Owned size = PyLong_FromLongLong(bytes), stream = PyLong_FromLongLong(Index(buffers.stream));
    return size && stream ? call(get(CachedLaunch::take_scratch), size.object, stream.object) : nullptr;
  }

  bool launch(Index scratch_bytes) {
    if (params.gpu >= 0 && dlpack->current_stream(kDLCUDA, params.gpu, &buffers.stream)) return false;
    const Owned scratch = scratch_bytes ? take_scratch(scratch_bytes) : none();
    if (!scratch) return false;
    if (scratch_bytes) {
      buffers.scratch = reinterpret_cast<char*>(integer(PyTuple_GetItem(scratch, 1)));
      buffers.tag = integer(PyTuple_GetItem(scratch, 2));
    }
    void* thread = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
    const char* error = params.run(geometry, &buffers);
    PyEval_RestoreThread(thread);
    if (!error) return true;
    if (const Owned message = PyBytes_FromStringAndSize(error, strlen(error)))
      Py_DecRef(call(shared(Shared::raise_launch_error), message.object));
    return false;
  }

  PyObject* with_gradient(PyObject* outputs) const {
    const Owned arguments = tuple_of(1 + signature.operand_count, [&](int n) {
      return shared_with_caller(n ? signature.items[n - 1].object : outputs);
    });
    return arguments ? PyObject_CallObject(get(CachedLaunch::attach_gradient), arguments) : nullptr;
  }

 public:
  Repetition(Signature& signature, PyObject* cached)
      : signature(signature),
        cached(cached),
        params(unpacked<LaunchParams>(PyBytes_AsString(field(cached, CachedLaunch::params)))),
        has_out(signature.item_count > signature.operand_count) {}

  PyObject* run(bool resizes) {
    if (is_any_yes(get(CachedLaunch::reasons_to_decline)) || !pack_items() || !may_write_to_out()) return none();
    if (resizes && !evaluate_products()) return none();
    if (!resizes) geometry = PyBytes_AsString(get(CachedLaunch::geometry));
    const Index scratch_bytes = resizes ? params.scratch_bytes_for(geometry) : params.scratch_bytes;
    if (scratch_bytes < 0) return none();
    if (params.fallback_calls && *params.fallback_calls >= params.max_fallback_calls) return none();
    if (params.fallback_calls) ++*params.fallback_calls;

    Owned outputs = has_out ? given_outputs() : new_outputs();
    if (!outputs || !launch(scratch_bytes)) return nullptr;
    return get(CachedLaunch::attach_gradient) == &_Py_NoneStruct ? outputs.release() : with_gradient(outputs);
  }
};

// Forward mode leaves no mark on a tensor, so only Python can tell whether a call has tangents.
inline bool is_in_forward_mode() {
  const Owned level = call(shared(Shared::forward_mode_level));
  return level ? integer(level) >= 0 : (PyErr_Clear(), true);
}

// Held, since another thread may empty the table.
inline PyObject* look_up(Owned key) {
  if (!key) PyErr_Clear();
  return key ? shared_with_caller(PyDict_GetItem(shared(Shared::table), key)) : nullptr;
}

// repeat(caller, operands, out, options) -> results, or None
inline PyObject* repeat(PyObject*, PyObject* const* given, intptr_t) {
  Signature signature;
  if (is_watched() || is_in_forward_mode() || !signature.read(given)) return none();
  PyObject* exact = look_up(signature.exact_key());
  const Owned cached = exact ? exact : look_up(signature.pattern_key());
  return cached ? Repetition(signature, cached).run(!exact) : none();
}

// identify(caller, operands, out, options) -> (exact key, pattern key, operands and outputs), or None
inline PyObject* identify(PyObject*, PyObject* const* given, intptr_t) {
  Signature signature;
  if (!signature.read(given)) return none();
  PyObject* items =
      tuple_of(signature.item_count, [&](int n) { return shared_with_caller(signature.items[n].object); });
  return Py_BuildValue("(NNN)", signature.exact_key(), signature.pattern_key(), items);
}

inline PyMethodDef functions[] = {{"repeat", repeat}, {"identify", identify}};

}  // namespace gpuscan
