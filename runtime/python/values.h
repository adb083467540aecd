// Python objects as the runtime's values, and back.
#pragma once

#include <optional>

#include "arena.h"
#include "library.h"
#include "scratch.h"

namespace tw::python {

struct Array {
  DLTensor tensor;  // first, so that an argument's tensor leads back here
  PyObject* object;
  const Library* library;
  mutable bool written;  // a launch of the call may write to it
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
  tw_value convert_parameter(size_t index, PyObject* object) {
    scalars_ = index << 32;
    return convert(object, 0);
  }
  // The array that decides the stream and the type of the results.
  const Array* first() const { return count_ ? inline_ : nullptr; }
  // The arrays are numbered in the order of the arguments. Returns null past the last.
  const Array* at(size_t index) const;
  nb::list arrays() const;
  // Tells the libraries that keep count of the arrays that were written.
  void count_writes() const;
  // Takes over a reference until the call ends.
  PyObject* keep(nb::object object) { return *kept_.extend(1) = object.release().ptr(); }
  // Works on any array, not only an argument.
  tw_value convert_array(PyObject* object, const Library& library, bool checked);
  // Gives None for a tensor that the call could not use, which matters only if the host code does use it.
  tw_value convert_captured(PyObject* object);
  tw_value tuple_of(const std::vector<tw_value>& items);
  bool is_autocast() const;

  // With `has_gradient`, a tensor that needs gradients sets `needs_autograd`. Refusing it would be slow.
  bool has_gradient = false, needs_autograd = false;

  // An argument that is a member of an enum. The runtime sees its value, and the host code sees the member.
  struct Member {
    size_t position;  // see `Member` in tilewright/trace/caller.py
    PyObject* object;
    bool operator==(const Member& other) const {
      return position == other.position && object == other.object;
    }
  };
  Scratch<Member, 4> members;
  nb::list member_list() const;  // as pairs

 private:
  tw_value convert(PyObject* object, int depth);
  void note_subclass(PyObject* object);
  tw_value convert_items(PyObject* object, int depth);
  Arena& arena();
  bool read_buffer(Array& array, tw_value& value);
  void read_capsule(Array& array, tw_value& value);

  static constexpr size_t kInline = 10;
  Array inline_[kInline];
  size_t count_ = 0, items_ = 0;  // of arrays, and in containers
  size_t scalars_ = 0;
  enum : uint8_t { kUnasked, kEager, kOther } torch_mode_ = kUnasked;
  Scratch<Array*, 1> more_;
  Scratch<PyObject*, 24> kept_;
  std::optional<Arena> arena_;  // made only for a call with containers or many arrays
};

nb::object to_tuple(const int64_t* numbers, int32_t count);
nb::object pack(DLDataType dtype);
// The tracer's view of a tensor.
nb::object describe_tensor(const DLTensor& tensor);
// `tensor` converts the tensors.
nb::object to_python(const tw_value& value, nb::object (*tensor)(const DLTensor&));

}  // namespace tw::python
