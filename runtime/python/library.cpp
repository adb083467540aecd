#include "library.h"

#include <cstring>
#include <vector>

namespace tw::python {
namespace {

const DLPackExchangeAPI* exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api && api->dltensor_from_py_object_no_sync ? api : nullptr;
}

PyObject* optional(nb::handle adapter, const char* name) {
  nb::object value = adapter.attr(name);
  return value.is_none() ? nullptr : value.release().ptr();
}

TorchShortcut shortcut_of(nb::handle adapter) {
  TorchShortcut shortcut{};
  nb::bytes found;
  if (nb::try_cast(adapter.attr("shortcut"), found) && found.size() == sizeof shortcut)
    std::memcpy(&shortcut, found.c_str(), sizeof shortcut);
  return shortcut;
}

}  // namespace

nb::object arrays_attribute(const char* name) { return nb::module_::import_("tilewright.arrays").attr(name); }

std::string text_of(nb::handle object) {
  try {
    const nb::object text = steal(PyObject_Str(object.ptr()));
    return PyBytes_AS_STRING(steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace")).ptr());
  } catch (const nb::python_error&) {
    return "(it cannot be shown as text)";
  }
}

const Library* library_of(PyObject* object) {
  struct Known {
    PyTypeObject* type;
    const Library* library;
  };
  static auto& known = *new std::vector<Known>;  // under the GIL
  for (const Known& entry : known)
    if (entry.type == Py_TYPE(object)) return entry.library;

  const nb::handle type(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  nb::object adapter = call_python(arrays_attribute("adapter_for"), type);
  const Library* library = nullptr;
  if (!adapter.is_none()) {
    const bool buffer = nb::cast<bool>(adapter.attr("buffer"));
    const DLPackExchangeAPI* exchange =
        buffer || !nb::cast<bool>(adapter.attr("exchange")) ? nullptr : exchange_api(type);
    PyObject* empty =
        exchange && nb::cast<bool>(adapter.attr("generic")) ? nullptr : optional(adapter, "empty");
    library = new Library{exchange,
                          buffer,
                          optional(adapter, "check"),
                          optional(adapter, "count_write"),
                          optional(adapter, "is_autocast"),
                          shortcut_of(adapter),
                          adapter.inc_ref().ptr(),
                          empty,
                          optional(adapter, "empty_on_gpu"),
                          optional(adapter, "current_gpu"),
                          optional(adapter, "dtypes"),
                          exchange ? static_cast<const void*>(exchange) : Py_TYPE(adapter.ptr()),
                          nb::cast<bool>(adapter.attr("hides_its_streams"))};
  }
  type.inc_ref();
  known.push_back({Py_TYPE(object), library});
  return library;
}

}  // namespace tw::python
