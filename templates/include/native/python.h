// Conveniences over the stable ABI. A null Owned means that Python has an exception set.
#pragma once
#include "../numbers.h"
#include "abi.h"

namespace gpuscan {

struct Owned {
  PyObject* object;

  Owned(PyObject* object) : object(object) {}
  Owned(const Owned&) = delete;
  ~Owned() { Py_DecRef(object); }
  operator PyObject*() const { return object; }

  PyObject* release() {
    PyObject* released = object;
    object = nullptr;
    return released;
  }
};

inline PyObject* shared_with_caller(PyObject* object) { return Py_IncRef(object), object; }
inline PyObject* none() { return shared_with_caller(&_Py_NoneStruct); }

// A field of a NamedTuple, by the enum that mirrors it.
template <class Field> PyObject* field(PyObject* tuple, Field name) { return PyTuple_GetItem(tuple, int(name)); }

template <class... Arguments> PyObject* call(PyObject* function, Arguments... arguments) {
  return PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr);
}

// An exception counts as yes. Every yes sends the call to Python, which will meet it again.
inline bool is_yes(Owned answer) {
  if (!answer) PyErr_Clear();
  return !answer || PyObject_IsTrue(answer);
}

inline Index integer(PyObject* number) {
  int overflow;
  return PyLong_AsLongLongAndOverflow(number, &overflow);
}

// `item` returns a new reference.
template <class Item> PyObject* tuple_of(int count, Item item) {
  Owned tuple = PyTuple_New(count);
  for (int n = 0; tuple && n < count; ++n) {
    PyObject* each = item(n);
    if (!each) return nullptr;
    PyTuple_SetItem(tuple, n, each);
  }
  return tuple.release();
}

}  // namespace gpuscan
