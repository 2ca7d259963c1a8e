// The parts of Python's stable ABI and of DLPack 1 that the native path uses. Declaring them here
// lets one build serve every Python and torch, on machines that have neither's headers.
#pragma once
#include <stdint.h>

struct PyObject {
  intptr_t references;
  PyObject* type;
};

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, intptr_t);
  int flags = 0x80;  // METH_FASTCALL
  const char* doc = nullptr;
};

constexpr unsigned long kListFlag = 1ul << 25, kTupleFlag = 1ul << 26;

// Weak, so that they link without libpython. The interpreter supplies them.
#define GPUSCAN_PYTHON extern "C" __attribute__((weak, visibility("default")))
GPUSCAN_PYTHON PyObject _Py_NoneStruct, _Py_NotImplementedStruct, _Py_TrueStruct, PyBool_Type, PyLong_Type, PyFloat_Type;
GPUSCAN_PYTHON void Py_IncRef(PyObject*), Py_DecRef(PyObject*), PyErr_Clear();
GPUSCAN_PYTHON unsigned long PyType_GetFlags(PyObject*);
GPUSCAN_PYTHON intptr_t PyTuple_Size(PyObject*), PyList_Size(PyObject*), PyBytes_Size(PyObject*);
GPUSCAN_PYTHON PyObject *PyTuple_New(intptr_t), *PyTuple_GetItem(PyObject*, intptr_t);
GPUSCAN_PYTHON PyObject* PyList_GetItem(PyObject*, intptr_t);
GPUSCAN_PYTHON int PyTuple_SetItem(PyObject*, intptr_t, PyObject*);
GPUSCAN_PYTHON PyObject *PyDict_GetItem(PyObject*, PyObject*), *PyObject_GetAttr(PyObject*, PyObject*);
GPUSCAN_PYTHON int PyDict_SetItem(PyObject*, PyObject*, PyObject*), PyObject_IsTrue(PyObject*);
GPUSCAN_PYTHON PyObject *PyLong_FromLongLong(long long), *PyBytes_FromStringAndSize(const char*, intptr_t);
GPUSCAN_PYTHON PyObject *PyLong_FromUnsignedLongLong(unsigned long long), *PyBool_FromLong(long);
GPUSCAN_PYTHON PyObject *PyFloat_FromDouble(double), *PyComplex_FromDoubles(double, double);
GPUSCAN_PYTHON long long PyLong_AsLongLongAndOverflow(PyObject*, int*);
GPUSCAN_PYTHON double PyFloat_AsDouble(PyObject*);
GPUSCAN_PYTHON char* PyBytes_AsString(PyObject*);
GPUSCAN_PYTHON PyObject *PyObject_CallFunctionObjArgs(PyObject*, ...), *PyObject_CallObject(PyObject*, PyObject*);
GPUSCAN_PYTHON PyObject *PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*), *Py_BuildValue(const char*, ...);
GPUSCAN_PYTHON void *PyCapsule_GetPointer(PyObject*, const char*), *PyEval_SaveThread(), PyEval_RestoreThread(void*);

struct DLTensor {
  char* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

constexpr int kDLCPU = 1, kDLCUDA = 2, kDLComplex = 5;

struct DLPackExchangeAPI {
  uint32_t major, minor;
  void *earlier_version, *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject* tensor, DLTensor*);
  int (*current_stream)(int device_type, int32_t device_index, void** stream);
};
