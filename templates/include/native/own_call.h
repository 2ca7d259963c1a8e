// Calls a user's function if every argument is plainly right. Otherwise it declines, before it has
// changed anything, and Python converts the argument or says what is wrong with it.
#pragma once
#include "../own/arguments.h"
#include "torch.h"

namespace gpuscan {

using namespace gpuscan_exports;

constexpr int kMaxArguments = 64;

inline bool read_number(const Parameter& wanted, PyObject* given, Argument& to) {
  const bool is_float = given->type == &PyFloat_Type;
  if (!is_float && given->type != &PyLong_Type && given->type != &PyBool_Type) return false;
  int overflow = 0;
  to.whole = is_float ? 0 : PyLong_AsLongLongAndOverflow(given, &overflow);
  to.real = is_float ? PyFloat_AsDouble(given) : double(to.whole);
  if (wanted.code == kFloat || wanted.code == kComplex) return !overflow;
  const Index excess = to.whole >> min(wanted.code == kBool ? 1 : wanted.bits - (wanted.code == kInt), 63);
  return !is_float && !overflow && (excess == 0 || (excess == -1 && wanted.code == kInt));
}

inline bool read_tensor(const Parameter& wanted, PyObject* given, Index gpu, Argument& to) {
  DLTensor found;
  if (!is_among(given->type, Shared::tensor_types) || !describe_memory(given, found)) return false;
  if (gpu < 0 ? found.device_type != kDLCPU : found.device_type != kDLCUDA || found.device_index != gpu) return false;
  if (wanted.lanes > 1 && found.type_code == kComplex) found.type_code = kFloat, found.type_bits /= 2;  // as cuComplex
  if (wanted.code != kAny && (found.type_code != wanted.code || found.type_bits != wanted.bits)) return false;
  if (wanted.form == kTensor && found.rank != wanted.rank) return false;
  for (Index dim = found.rank - 1, inner = 1; dim >= 0; inner *= found.sizes[dim--]) {
    const Index stride = found.strides[dim];
    if (found.sizes[dim] > 1 && (wanted.form == kPointer ? stride != inner : wanted.is_written && !stride)) return false;
  }
  to = {found.data + found.byte_offset, found.sizes, found.strides};
  return Word(to.address) % wanted.alignment == 0 && !(requires_grad(given) && records_gradients());
}

inline PyObject* boxed(const Parameter& kind, const Argument& result) {
  if (kind.form == kNothing) return none();
  if (kind.code == kComplex) return PyComplex_FromDoubles(result.real, result.imaginary);
  if (kind.code == kFloat) return PyFloat_FromDouble(result.real);
  if (kind.code == kBool) return PyBool_FromLong(result.whole);
  return kind.code == kUInt ? PyLong_FromUnsignedLongLong(result.whole) : PyLong_FromLongLong(result.whole);
}

// own_call(the address of an Export, its GPU or -1, arguments) -> the result, or NotImplemented
inline PyObject* own_call(PyObject*, PyObject* const* given, intptr_t) {
  const Export& function = *reinterpret_cast<const Export*>(integer(given[0]));
  const Index gpu = integer(given[1]), count = PyTuple_Size(given[2]);
  const auto decline = [] { return shared_with_caller(&_Py_NotImplementedStruct); };
  if (function.count > kMaxArguments || !watcher_count || is_watched()) return decline();
  if (gpu >= 0) {
    const Owned current = call(shared(Shared::current_gpu));
    if (!current) return nullptr;
    if (integer(current) != gpu) return decline();
  }

  Argument arguments[kMaxArguments], result;
  PyObject* written[kMaxArguments];
  int taken = 0, written_count = 0;
  for (int n = 1; n < function.count; ++n) {
    const Parameter& wanted = function.parameters[n];
    Argument& to = arguments[n - 1] = {};
    if (wanted.form == kStream) {
      if (gpu < 0) return decline();
      if (dlpack->current_stream(kDLCUDA, gpu, &to.address)) return nullptr;
      continue;
    }
    if (taken == count) return decline();
    PyObject* each = PyTuple_GetItem(given[2], taken++);
    if (wanted.form != kNumber && each == &_Py_NoneStruct) continue;
    if (!(wanted.form == kNumber ? read_number(wanted, each, to) : read_tensor(wanted, each, gpu, to))) return decline();
    if (wanted.is_written) written[written_count++] = each;
  }
  if (taken < count) return decline();

  if (written_count) {
    const Owned tensors = tuple_of(written_count, [&](int n) { return shared_with_caller(written[n]); });
    if (!tensors || !Owned(call(shared(Shared::increment_version), tensors.object))) return nullptr;
  }
  void* thread = PyEval_SaveThread();
  const char* error = function.call(arguments, &result);
  PyEval_RestoreThread(thread);
  if (!error) return boxed(function.parameters[0], result);
  const Owned texts = Py_BuildValue("(yy)", function.name, error);
  return texts ? PyObject_CallObject(shared(Shared::raise_failure), texts) : nullptr;
}

inline PyMethodDef functions[] = {{"own_call", own_call}};

}  // namespace gpuscan
