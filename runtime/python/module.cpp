// tilewright._native. src/tilewright/_native.pyi describes it.
#include "module.h"

#include <nanobind/stl/string.h>

#include "container.h"
#include "invocation.h"
#include "reader.h"
#include "state.h"

namespace tw::python {

void set_error(const Error& error) {
  if (PyErr_Occurred() && error.status != TW_ERROR_MEMORY) return;
  try {
    if (PyErr_Occurred()) {  // the array library could not allocate
      const nb::python_error cause;
      call_method(nb::module_::import_("tilewright.errors"), "raise_out_of_memory", nb::bytes(error.what()),
                  cause.value());
    }
    const nb::object exception =
        call_method(nb::module_::import_("tilewright.errors"), "from_status", nb::int_(int(error.status)),
                    nb::bytes(error.what()), nb::str(error.type.c_str()));
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  } catch (nb::python_error& failure) {
    failure.restore();
  }
}

namespace {

std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes copy(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::tuple place_of(DLDevice device, const Importer& importer) {
  const auto stream = reinterpret_cast<uintptr_t>(current_stream(importer.first()));
  return nb::make_tuple(int(device.device_type), device.device_id, stream);
}

// The arguments as a miss describes them, their device and stream, their enum members and their arrays.
nb::tuple describe_call(tw_function& function, nb::list objects, const State* state) {
  const Interface& interface = *function.interface;
  Importer importer;
  std::vector<tw_value> values;
  nb::list described;
  for (nb::handle object : objects)
    values.push_back(convert_argument(importer, interface, values.size(),
                                      object.ptr() == Py_Ellipsis ? nullptr : object.ptr()));
  if (state && state->captures) values.push_back(state->captured(importer));
  if (values.size() != interface.parameters.size())
    nb::raise_type_error("there must be a value for each parameter");
  const DLDevice device = device_of(Arguments(interface.parameters, values.data())).location;
  for (const tw_value& value : values) described.append(to_python(value, describe_tensor));
  return nb::make_tuple(described, place_of(device, importer), importer.member_list(), importer.arrays());
}

// An array's description and place, or why it cannot be an argument.
nb::object describe_array(nb::handle array) {
  Importer importer;
  try {
    const tw_value value = importer.convert_parameter(0, array.ptr());
    if (value.kind != TW_TENSOR) return nb::str("is not a tensor");
    return nb::make_tuple(describe_tensor(*value.as.tensor), place_of(value.as.tensor->device, importer));
  } catch (const Unusable& unusable) {
    return nb::str(unusable.cause.c_str());
  }
}

const char* checked_path(const nb::bytes& path) {
  if (view(path).find('\0') != std::string_view::npos) fail(TW_ERROR_BUNDLE, "the path has a null character");
  return path.c_str();
}

}  // namespace
}  // namespace tw::python

NB_MODULE(_native, module) {
  using namespace tw::python;
  constexpr auto kBorrowed = nb::rv_policy::reference_internal;
  // A function whose handle C code holds is kept for good.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const tw::Error& error) {
      set_error(error);
    }
  });
  module.attr("MAX_PLANS") = tw::kMaxPlans;

  nb::class_<tw_function>(module, "Function")
      .def_static(
          "declare",
          [](nb::bytes bundle, nb::handle owner) {
            return tw::declare_function(view(bundle), owner.is_none() ? nullptr : owner.ptr()).release();
          },
          nb::arg(), nb::arg().none())
      .def("extend", [](tw_function& self, nb::bytes bundle) { tw::extend_function(self, view(bundle)); })
      .def(
          "configured",
          [](tw_function& self, const std::string& text) { return &self.configured(text, false); }, kBorrowed)
      .def(
          "forward_to", [](tw_function& self, tw_function* holder) { self.current = holder; },
          nb::arg().none())
      .def("take_specs_from", [](tw_function& self, const tw_function& front) { self.front = &front; })
      .def_prop_rw(
          "is_tuned_ahead", [](const tw_function& self) { return self.is_tuned_ahead.load(); },
          [](tw_function& self, bool value) { self.is_tuned_ahead = value; })
      .def("describe_call", describe_call, nb::arg(), nb::arg().none())
      .def_ro("configuration", &tw_function::configuration)
      .def("advance", [](tw_function& self) { ++self.generation; })
      .def_prop_ro("generation", [](const tw_function& self) { return self.generation.load(); })
      .def_prop_ro("address", [](const tw_function& self) { return reinterpret_cast<uintptr_t>(&self); });

  nb::class_<tw_bundle>(module, "Bundle")
      .def_static("read", [](nb::bytes bundle) { return tw::read_bundle(view(bundle)).release(); })
      .def_static("open",
                  [](nb::bytes path) {
                    const char* name = checked_path(path);
                    const WithoutGil released;
                    return tw::open_bundle(name).release();
                  })
      .def("interfaces",
           [](const tw_bundle& bundle) {
             nb::list found;
             for (const auto& interface : bundle.interfaces) {
               nb::list parameters;
               for (size_t at = 0; at < interface->visible(); ++at)
                 parameters.append(nb::make_tuple(interface->parameters[at], interface->kinds[at]));
               found.append(nb::make_tuple(interface->name, interface->doc, parameters));
             }
             return found;
           })
      .def("find", &tw_bundle::find, kBorrowed);
  module.def("describe_array", describe_array, nb::arg().none());
  module.def("check_front",
             [](nb::bytes front) { tw::read_bundle(tw::open_container(view(front)), nullptr); });
  module.def("read_container", [](nb::bytes path) {
    const tw::Container container = tw::read_container(checked_path(path));
    tw::read_bundle(tw::open_container(container.front), container.constants);
    return copy(container.front);
  });
  module.def("sections", [](nb::bytes bundle) {
    const tw::Sections sections = tw::open_container(view(bundle));
    return nb::make_tuple(copy(sections.manifest), copy(sections.binaries));
  });

  add_callable(module);
  add_session(module);
  add_state(module);
  start_jit();
}
