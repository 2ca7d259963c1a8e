// Reads a call's arguments as users passed them, and gives the keys under which its launch is cached.
#pragma once
#include "torch.h"

namespace gpuscan {

// An operand or an output: a tensor, or a Python number.
struct Item {
  PyObject* object;
  bool is_tensor;
  char* data;
  int rank, itemsize;
  const Index *sizes, *strides;

  Index bytes_spanned() const {
    Index last = 0;
    for (int dim = 0; dim < rank; ++dim) last += (sizes[dim] - 1) * strides[dim];
    return (last + 1) * itemsize;
  }
};

struct Signature {
  static constexpr int kMaxTagBytes = 512, kMaxSequence = 96;
  // A key is a tag for each argument, and then the tensors' sizes and strides. It is hashed at every
  // call, so it is kept short: most tags are one byte.
  char key_bytes[kMaxTagBytes + 1 + 2 * kMaxItems * kMaxDims * sizeof(Index)];
  int tag_bytes = 0;
  Item items[kMaxItems];
  int item_count = 0, operand_count = 0;
  Index wants_gradient = 0;  // a bit for each item
  // Each tensor's sizes and then its strides, with room for what products work out from them.
  Index values[kMaxValues];
  int value_count = 0;

  // From the caller's name, its operands, `out` and its options. False if the call cannot be cached.
  bool read(PyObject* const* given) {
    if (!add_value(given[0]) || !add(given[1], true)) return false;
    operand_count = item_count;
    if (!add(given[2], true) || !add(given[3], false)) return false;
    // What a call saves, and so its kernel, depends on which gradients are wanted.
    if (wants_gradient && !records_gradients()) wants_gradient = 0;
    return push(kInteger, wants_gradient);
  }

  PyObject* exact_key() { return key(kExact, values); }

  // The same for all sizes and strides that Python would arrange alike, and that are within a
  // factor of two of each other: it holds which are 0, 1 or equal, and which dims could merge.
  PyObject* pattern_key() {
    Index pattern[2 * kMaxItems * kMaxDims], *word = pattern;
    for (const Item* item = items; item < items + item_count; ++item) {
      for (int dim = 0; dim < item->rank; ++dim) {
        const Index size = item->sizes[dim], stride = size > 1 ? item->strides[dim] : 0;
        Index continues = 0;
        for (int inner = 0; inner < item->rank; ++inner)
          continues |= Index(item->sizes[inner] > 1 && stride == item->sizes[inner] * item->strides[inner]) << inner;
        *word++ = first_with_size(size) << 8 | (size > 1 ? 64 - __builtin_clzll(size - 1) : 0);
        *word++ = continues << 2 | (stride > INT32_MAX ? 3 : min(stride, 2));
      }
    }
    return key(kPattern, pattern);
  }

 private:
  enum Tag { kNone, kTrue, kFalse, kInteger, kFloat, kTensor, kSequence, kValue, kExact, kPattern };

  bool push(Tag tag) { return tag_bytes < kMaxTagBytes && (key_bytes[tag_bytes++] = tag, true); }

  bool push(Tag tag, Index detail) {
    if (tag_bytes + 1 + sizeof detail > kMaxTagBytes) return false;
    key_bytes[tag_bytes++] = tag;
    memcpy(key_bytes + tag_bytes, &detail, sizeof detail);
    tag_bytes += sizeof detail;
    return true;
  }

  PyObject* key(Tag kind, const Index* measures) {
    key_bytes[tag_bytes] = kind;
    memcpy(key_bytes + tag_bytes + 1, measures, value_count * sizeof(Index));
    return PyBytes_FromStringAndSize(key_bytes, tag_bytes + 1 + value_count * sizeof(Index));
  }

  Index first_with_size(Index size) const {
    for (const Item* item = items;; ++item)
      for (int dim = 0; dim < item->rank; ++dim)
        if (item->sizes[dim] == size) return item->sizes + dim - values;
  }

  bool add(PyObject* object, bool is_operand) {
    PyObject* type = object->type;
    if (object == &_Py_NoneStruct) return push(kNone);
    if (type == &PyBool_Type || type == &PyLong_Type || type == &PyFloat_Type) return add_number(object, is_operand);
    if (const auto flags = PyType_GetFlags(type); flags & (kTupleFlag | kListFlag)) {
      const bool is_tuple = flags & kTupleFlag;
      const int count = min(is_tuple ? PyTuple_Size(object) : PyList_Size(object), kMaxSequence + 1);
      // A list that holds itself fills the key in the end.
      bool is_known = count <= kMaxSequence && push(kSequence, count);
      for (int n = 0; is_known && n < count; ++n)
        is_known = add(is_tuple ? PyTuple_GetItem(object, n) : PyList_GetItem(object, n), is_operand);
      return is_known;
    }
    if (is_among(type, Shared::tensor_types)) return is_operand && add_tensor(object);
    return is_among(type, Shared::value_types) && add_value(object);
  }

  bool add_number(PyObject* number, bool is_operand) {
    const bool is_float = number->type == &PyFloat_Type;
    if (is_operand) {
      if (item_count == kMaxItems) return false;
      items[item_count++] = {number};
      return push(is_float ? kFloat : kInteger);
    }
    if (number->type == &PyBool_Type) return push(number == &_Py_TrueStruct ? kTrue : kFalse);
    int overflow = 0;
    const Index value = is_float ? 0 : PyLong_AsLongLongAndOverflow(number, &overflow);
    return !is_float && !overflow && value == int32_t(value) && push(kInteger, value);
  }

  bool add_tensor(PyObject* tensor) {
    DLTensor found;
    if (item_count == kMaxItems || !describe_memory(tensor, found) || found.rank > kMaxDims) return false;
    Index *sizes = values + value_count, *strides = sizes + found.rank;
    for (int dim = 0; dim < found.rank; ++dim) {
      sizes[dim] = found.sizes[dim], strides[dim] = found.strides[dim];
      if (sizes[dim] == 0) return false;
    }
    value_count += 2 * found.rank;
    wants_gradient |= Index(requires_grad(tensor)) << item_count;
    items[item_count++] = {tensor, true, found.data + found.byte_offset,
                           found.rank, found.type_bits / 8, sizes, strides};
    const Index device = found.device_type << 8 | uint8_t(found.device_index);
    return push(kTensor, device << 24 | found.type_code << 16 | found.type_bits << 8 | found.rank);
  }

  // Equal values get the same number, and no number is given out twice.
  bool add_value(PyObject* value) {
    static Index numbered;
    if (PyObject* known = PyDict_GetItem(shared(Shared::table), value)) return push(kValue, integer(known));
    const Index number = ++numbered;
    const Owned boxed = PyLong_FromLongLong(number);
    if (!boxed || PyDict_SetItem(shared(Shared::table), value, boxed)) return PyErr_Clear(), false;
    return push(kValue, number);
  }
};

}  // namespace gpuscan
