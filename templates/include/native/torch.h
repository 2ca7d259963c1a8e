// What a native library knows of torch. Its template declares Shared, the objects that Python lends it.
#pragma once
#include "python.h"

namespace gpuscan {

inline PyObject* shared_objects[int(Shared::kCount)];
inline const DLPackExchangeAPI* dlpack;
inline Index watchers[8], watcher_count;  // see watchers_in_cxx in gpuscan/_torch.py

inline PyObject* shared(Shared name) { return shared_objects[int(name)]; }

inline bool is_among(PyObject* type, Shared types) {
  for (int n = 0, count = PyTuple_Size(shared(types)); n < count; ++n)
    if (PyTuple_GetItem(shared(types), n) == type) return true;
  return false;
}

inline bool is_watched() {
  for (int n = 1; n < watcher_count; ++n)
    if (reinterpret_cast<bool (*)(uint16_t)>(watchers[0])(watchers[n])) return true;
  return false;
}

// A freed storage has a null pointer, so a view's data pointer equals its byte offset. No offset
// reaches a terabyte and most allocations lie above that, so most tensors skip the call into Python.
inline bool is_freed(PyObject* tensor, const DLTensor& found) {
  if (Word(found.data) >> 40) return false;
  const Owned offset = call(shared(Shared::storage_offset), tensor);
  if (!offset) return PyErr_Clear(), true;
  return !found.data || Index(found.data) == integer(offset) * (found.type_bits / 8);
}

// False for what is sparse, nested, wrapped, meta, empty, freed, or a lazy view or zero.
inline bool describe_memory(PyObject* tensor, DLTensor& found) {
  if (dlpack->describe(tensor, &found)) return PyErr_Clear(), false;
  return !is_freed(tensor, found) && !is_yes(call(shared(Shared::is_neg), tensor)) &&
         !(found.type_code == kDLComplex && is_yes(call(shared(Shared::is_conj), tensor)));
}

inline bool requires_grad(PyObject* tensor) { return is_yes(PyObject_GetAttr(tensor, shared(Shared::requires_grad))); }

// As in gpuscan/context.py.
inline bool records_gradients() {
  return is_yes(call(shared(Shared::is_grad_enabled))) && !is_yes(call(shared(Shared::is_inference_mode)));
}

// Returns the functions, or None if this torch speaks another major version of DLPack.
template <int kCount> PyObject* start(PyObject* objects, PyMethodDef (&functions)[kCount]) {
  for (int n = 0; n < int(Shared::kCount); ++n) shared_objects[n] = shared_with_caller(PyTuple_GetItem(objects, n));
  watcher_count = min(PyTuple_Size(shared(Shared::watchers)), 8);
  for (int n = 0; n < watcher_count; ++n) watchers[n] = integer(PyTuple_GetItem(shared(Shared::watchers), n));
  dlpack = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(shared(Shared::dlpack), "dlpack_exchange_api"));
  if (!dlpack) return nullptr;
  if (dlpack->major != 1 || !dlpack->describe) return none();
  return tuple_of(kCount, [&](int n) { return PyCFunction_NewEx(functions + n, nullptr, nullptr); });
}

}  // namespace gpuscan
