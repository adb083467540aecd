#include "values.h"

#include <utility>

#include "arguments.h"

namespace tw::python {
namespace {

constexpr size_t kArenaBytes = 48 << 10;  // enough for the weights of a small model

tw_value convert_integer(PyObject* object) {
  int overflow = 0;
  tw_value value = tw_int(PyLong_AsLongLongAndOverflow(object, &overflow));
  if (!overflow) return value;
  value.kind = TW_UINT;
  value.as.integer = int64_t(PyLong_AsUnsignedLongLong(object));
  if (!PyErr_Occurred()) return value;
  PyErr_Clear();
  throw Unusable{"is an integer that does not fit in 64 bits"};
}

tw_value convert_string(PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw nb::python_error();
  if (std::strlen(text) != size_t(size)) throw Unusable{"is a string with a null character"};
  return tw_string(text);
}

bool dtype_of_format(const Py_buffer& buffer, DLDataType& dtype) {
  const char* format = buffer.format + (buffer.format[0] == '=' || buffer.format[0] == '<');
  if (!format[0] || format[1]) return false;
  // clang-format off
  switch (format[0]) {
    case 'e': case 'f': case 'd': dtype.code = kDLFloat; break;
    case 'b': case 'h': case 'i': case 'l': case 'q': dtype.code = kDLInt; break;
    case 'B': case 'H': case 'I': case 'L': case 'Q': dtype.code = kDLUInt; break;
    case '?': dtype.code = kDLBool; break;
    default: return false;
  }
  // clang-format on
  dtype.bits = uint8_t(8 * buffer.itemsize);
  dtype.lanes = 1;
  return true;
}

[[noreturn]] void refuse_unreadable() {
  const nb::python_error error;
  if (!error.matches(PyExc_Exception)) throw error;
  const std::string cause = text_of(error.value());
  throw Unusable{"is not a dense tensor in a device's memory: " + cause.substr(0, cause.find('\n'))};
}

// Returns whether the tensor requires gradients.
bool check_tensor(PyObject* object, const Library& library) {
  const nb::object verdict = call_python(library.check, object);
  if (PyUnicode_Check(verdict.ptr())) throw Unusable{text_of(verdict)};
  return verdict.ptr() == Py_True;
}

}  // namespace

Importer::~Importer() {
  for (size_t index = 0; const Array* array = at(index); ++index)
    if (array->buffer.obj) PyBuffer_Release(const_cast<Py_buffer*>(&array->buffer));
  for (PyObject* object : kept_) Py_DECREF(object);
}

const Array* Importer::at(size_t index) const {
  return index >= count_ ? nullptr : index < kInline ? &inline_[index] : more_[index - kInline];
}

Arena& Importer::arena() { return arena_ ? *arena_ : arena_.emplace(kArenaBytes); }

nb::list Importer::arrays() const {
  nb::list objects;
  for (size_t index = 0; index < count_; ++index) objects.append(nb::handle(at(index)->object));
  return objects;
}

nb::list Importer::member_list() const {
  nb::list pairs;
  for (const Member& member : members)
    pairs.append(nb::make_tuple(member.position, nb::handle(member.object)));
  return pairs;
}

bool Importer::is_autocast() const {
  const Library* library = count_ ? first()->library : nullptr;
  return library && library->is_autocast && library->shortcut.may_autocast() &&
         call_python(library->is_autocast).ptr() == Py_True;
}

void Importer::count_writes() const {
  for (size_t index = 0; index < count_; ++index) {
    const Array& array = *at(index);
    if (std::exchange(array.written, false) && array.library->count_write &&
        !array.library->shortcut.count_write(array.object))
      call_python(array.library->count_write, array.object);
  }
}

[[gnu::noinline]] void Importer::note_subclass(PyObject* object) {
  static PyObject* enumeration = nullptr;
  if (!enumeration) enumeration = nb::object(nb::module_::import_("enum").attr("Enum")).release().ptr();
  if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(enumeration)))
    members.push({scalars_, object});
}

tw_value Importer::convert(PyObject* object, int depth) {
  if (PyBool_Check(object)) return tw_bool(object == Py_True);
  if (PyLong_Check(object) || PyUnicode_Check(object)) {
    if (!PyLong_CheckExact(object) && !PyUnicode_CheckExact(object)) note_subclass(object);
    ++scalars_;
    return PyLong_Check(object) ? convert_integer(object) : convert_string(object);
  }
  if (PyFloat_CheckExact(object)) return ++scalars_, tw_float(PyFloat_AS_DOUBLE(object));
  if (object == Py_None) return tw_of_kind(TW_NONE);
  if (PyTuple_Check(object) || PyList_Check(object) || PyDict_Check(object))
    return convert_items(object, depth);
  if (const Library* library = library_of(object)) return convert_array(object, *library, true);

  static PyObject* simplify = nullptr;
  if (!simplify) simplify = arrays_attribute("simplify").release().ptr();
  const nb::object simple = call_python(simplify, object);
  if (PyUnicode_Check(simple.ptr())) throw Unusable{text_of(simple)};
  if (PyFloat_Check(object)) note_subclass(object);
  if (!PyTuple_Check(simple.ptr())) return convert(simple.ptr(), depth);
  return tw_dtype(bit_cast<DLDataType>(nb::cast<uint32_t>(simple[0])));
}

tw_value Importer::convert_items(PyObject* object, int depth) {
  if (depth >= kMaxNesting) throw Unusable{join("nests more than ", kMaxNesting, " deep")};
  if (PyTuple_Check(object) && !PyTuple_CheckExact(object) && nb::hasattr(object, "_fields"))
    throw Unusable{"is a named tuple, whose names would be lost. Pass a dict or a plain tuple."};
  const tw_kind kind = PyDict_Check(object) ? TW_DICT : PyList_Check(object) ? TW_LIST : TW_TUPLE;
  if (kind != TW_DICT && !PyList_CheckExact(object) && !PyTuple_CheckExact(object))
    object = keep(steal(PySequence_Tuple(object)));  // a subclass may iterate in its own way
  const auto size = size_t(kind == TW_DICT ? PyDict_GET_SIZE(object) : PySequence_Fast_GET_SIZE(object));
  if ((items_ += size) > kMaxValues) throw Unusable{join("has more than ", kMaxValues, " values")};
  // The items are all held first, since converting one may run Python, and other threads run during the call.
  const size_t first = kept_.size(), count = kind == TW_DICT ? 2 * size : size;
  PyObject** held = kept_.extend(count);
  if (kind == TW_DICT) {
    for (Py_ssize_t position = 0; held != kept_.end(); held += 2)
      PyDict_Next(object, &position, held, held + 1);
  } else {
    std::copy_n(PySequence_Fast_ITEMS(object), count, held);
  }
  for (size_t index = 0; index < count; ++index) Py_INCREF(kept_[first + index]);
  tw_value* items = arena().room_for<tw_value>(count);
  for (size_t index = 0; index < count; ++index) items[index] = convert(kept_[first + index], depth + 1);
  return tw_items(kind, items, uint32_t(count));
}

tw_value Importer::convert_array(PyObject* object, const Library& library, bool checked) {
  if (count_ >= kInline) more_.push(arena().room_for<Array>(1));
  Array& array = count_ < kInline ? inline_[count_] : *more_[count_ - kInline];
  ++count_;
  array.object = object;
  array.library = &library;
  array.written = false;
  array.buffer.obj = nullptr;
  tw_value value = tw_tensor(&array.tensor);
  if (library.check && torch_mode_ == kUnasked) torch_mode_ = library.shortcut.is_eager() ? kEager : kOther;
  bool needs_gradients = false;
  if (torch_mode_ != kEager || !library.shortcut.read(object, array.tensor, needs_gradients)) {
    if (has_gradient && needs_gradients && library.shortcut.gradients_enabled())
      return needs_autograd = true, tw_of_kind(TW_NONE);
    if (checked && library.check) needs_gradients = check_tensor(object, library);
    if (library.exchange) {
      if (library.exchange->dltensor_from_py_object_no_sync(object, &array.tensor) != 0) refuse_unreadable();
    } else if (!library.buffer || !read_buffer(array, value)) {
      read_capsule(array, value);
    }
  }
  if (needs_gradients) value.flags |= kRequiresGrad;
  DLDevice& device = array.tensor.device;
  if (device.device_type == kDLCUDAManaged) device.device_type = kDLCUDA;
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost || device.device_type == kDLROCMHost)
    device = {kDLCPU, 0};
  // PyTorch gives this type to vendors' devices too, where only an empty tensor has no address.
  if (device.device_type == kDLExtDev && !array.tensor.data &&
      !std::count(array.tensor.shape, array.tensor.shape + array.tensor.ndim, 0))
    throw Unusable{"is a meta tensor, which has no data"};
  return value;
}

tw_value Importer::convert_captured(PyObject* object) {
  const size_t before = count_;
  try {
    if (const Library* library = before ? library_of(keep(nb::borrow(object))) : nullptr) {
      const tw_value value = convert_array(object, *library, true);
      if (!std::memcmp(&value.as.tensor->device, &first()->tensor.device, sizeof(DLDevice))) return value;
    }
  } catch (const Unusable&) {
  }
  if (count_ > before) {
    PyBuffer_Release(const_cast<Py_buffer*>(&at(before)->buffer));
    if (--count_ >= kInline) more_.pop();
  }
  return tw_of_kind(TW_NONE);
}

tw_value Importer::tuple_of(const std::vector<tw_value>& items) {
  return tw_items(TW_TUPLE, arena().copy(items.data(), items.size()), uint32_t(items.size()));
}

bool Importer::read_buffer(Array& array, tw_value& value) {
  static_assert(sizeof(Py_ssize_t) == sizeof(int64_t));
  Py_buffer& buffer = array.buffer;
  DLDataType dtype;
  if (PyObject_GetBuffer(array.object, &buffer, PyBUF_RECORDS_RO) != 0) return PyErr_Clear(), false;
  if (!dtype_of_format(buffer, dtype) || buffer.ndim > TW_MAX_RANK) return false;
  const int shift = __builtin_ctzll(uint64_t(buffer.itemsize));
  for (int dim = 0; dim < buffer.ndim; ++dim) {
    if (buffer.strides[dim] & (buffer.itemsize - 1))
      throw Unusable{"has a stride that is not a whole number of elements"};
    array.strides[dim] = buffer.strides[dim] >> shift;
  }
  array.tensor = {
      buffer.buf, {kDLCPU, 0}, buffer.ndim, dtype, reinterpret_cast<int64_t*>(buffer.shape), array.strides,
      0};
  value.flags = buffer.readonly ? TW_READ_ONLY : 0;
  return true;
}

// The capsule is left unconsumed, so that dropping it frees its tensor.
void Importer::read_capsule(Array& array, tw_value& value) {
  PyObject* exported =
      or_sleep([&] { return PyObject_CallMethod(array.library->adapter, "export", "(O)", array.object); });
  if (!exported) refuse_unreadable();
  const nb::handle fields = keep(nb::steal(exported));  // an `Export` of tilewright/arrays/adapter.py
  const nb::object capsule = fields[0], dtype = fields[1], read_only = fields[2], device = fields[3];
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* managed =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION)
      throw Unusable{"uses another major version of DLPack"};
    array.tensor = managed->dl_tensor;
    value.flags =
        managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED) ? TW_READ_ONLY : 0;
  } else if (const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor")) {
    array.tensor = static_cast<const DLManagedTensor*>(managed)->dl_tensor;
  } else {
    refuse_unreadable();
  }
  if (!dtype.is_none()) array.tensor.dtype = bit_cast<DLDataType>(nb::cast<uint32_t>(dtype));
  if (nb::cast<bool>(read_only)) value.flags |= TW_READ_ONLY;
  if (!device.is_none()) array.tensor.device.device_id = nb::cast<int32_t>(device);
}

nb::object to_tuple(const int64_t* numbers, int32_t count) {
  nb::object tuple = steal(PyTuple_New(count));
  for (int32_t index = 0; index < count; ++index)
    PyTuple_SET_ITEM(tuple.ptr(), index, steal(PyLong_FromLongLong(numbers[index])).release().ptr());
  return tuple;
}

nb::object pack(DLDataType dtype) { return steal(PyLong_FromUnsignedLong(bit_cast<uint32_t>(dtype))); }

nb::object describe_tensor(const DLTensor& tensor) {
  return call_python(arrays_attribute("describe_tensor"), pack(tensor.dtype),
                     to_tuple(tensor.shape, tensor.ndim),
                     tensor.strides ? to_tuple(tensor.strides, tensor.ndim) : nb::none(),
                     nb::int_(int64_t(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset)));
}

nb::object to_python(const tw_value& value, nb::object (*tensor)(const DLTensor&)) {
  if (value.flags & kConstant) fail(TW_ERROR_BUNDLE, "a result is one of the bundle's own tensors");
  // clang-format off
  switch (value.kind) {
    case TW_TENSOR: return tensor(*value.as.tensor);
    case TW_NONE: return nb::none();
    case TW_BOOL: return nb::bool_(value.as.integer != 0);
    case TW_INT: return nb::int_(value.as.integer);
    case TW_UINT: return nb::int_(uint64_t(value.as.integer));
    case TW_FLOAT: return nb::float_(value.as.real);
    case TW_STRING: return steal(PyUnicode_FromString(value.as.string));
    case TW_DTYPE: return call_python(arrays_attribute("unpack_dtype"), pack(value.as.dtype));
  }
  // clang-format on
  if (value.kind == TW_DICT) {
    nb::dict dict;
    for (uint32_t index = 0; index < value.count; index += 2)
      dict[to_python(value.as.items[index], tensor)] = to_python(value.as.items[index + 1], tensor);
    return std::move(dict);
  }
  nb::list list;
  for (uint32_t index = 0; index < value.count; ++index)
    list.append(to_python(value.as.items[index], tensor));
  return value.kind == TW_LIST ? nb::object(list) : steal(PyList_AsTuple(list.ptr()));
}

}  // namespace tw::python
