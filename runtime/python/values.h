// Python objects as the runtime's values, and back.
#pragma once

#include <forward_list>

#include "library.h"
#include "scratch.h"
#include "value_store.h"

namespace tw::python {

struct Array {
  DLTensor tensor;  // first, so that an argument's tensor leads back here
  PyObject* object;
  const Library* library;
  Py_buffer buffer;
  int64_t strides[TW_MAX_RANK];
};

// A value that cannot be an argument. The caller adds the parameter's name.
struct Unusable {
  std::string cause;
};

// Converts the arguments of one call, and keeps alive what they point to.
class Importer {
 public:
  Importer() {}
  ~Importer();
  tw_value convert(PyObject* object, int depth = 0);
  // The array that decides the stream and the type of the results.
  const Array* first() const { return count_ ? inline_ : nullptr; }
  // Takes over a reference until the call ends.
  PyObject* keep(nb::object object) { return *kept_.extend(1) = object.release().ptr(); }
  // Works on any array, not only an argument.
  tw_value convert_array(PyObject* object, const Library& library, bool checked);

 private:
  tw_value convert_items(PyObject* object, int depth);
  bool read_buffer(Array& array, tw_value& value);
  void read_capsule(Array& array, tw_value& value);

  static constexpr size_t kInline = 10;
  Array inline_[kInline];
  size_t count_ = 0, items_ = 0;  // of arrays, and in containers
  std::forward_list<Array> more_;
  Scratch<PyObject*, 24> kept_;
  ValueStore store_;
};

nb::object to_tuple(const int64_t* numbers, int32_t count);
nb::object pack(DLDataType dtype);
// The tracer's view of a tensor.
nb::object describe_tensor(const DLTensor& tensor);
// `tensor` converts the tensors.
nb::object to_python(const tw_value& value, nb::object (*tensor)(const DLTensor&));

}  // namespace tw::python
