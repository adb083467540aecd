#include "invocation.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "state.h"

namespace tw::python {
namespace {

// The state behind a call's allocator. Memory is given back when this ends, with the GIL held again.
struct Invocation {
  ~Invocation() {
    if (blocked) take_gil(blocked);
    release_workspace();
  }
  void release_workspace() {
    if (workspace && workspace->deleter) workspace->deleter(workspace);
    workspace = nullptr;
  }
  Importer importer;
  nb::object state;  // keeps the plans alive, should another thread evict them
  PyThreadState* blocked = nullptr;
  DLManagedTensorVersioned* workspace = nullptr;
};

void* address_of(const DLTensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

bool is_row_major(const DLTensor& tensor) {
  uint64_t dense = 1;  // the other sizes of an empty tensor may overflow it
  for (int dim = tensor.ndim - 1; dim >= 0; dense *= uint64_t(tensor.shape[dim--]))
    if (uint64_t(tensor.strides[dim]) != dense) return false;
  return true;
}

DLManagedTensorVersioned* allocate_managed(const DLPackExchangeAPI& api, const DLTensor& wanted) {
  DLManagedTensorVersioned* managed = nullptr;
  // It is raised afterwards, since the allocator may report without the GIL.
  std::string problem;
  const auto report = [](void* to, const char*, const char* message) {
    *static_cast<std::string*>(to) = message;
  };
  if (!api.managed_tensor_allocator(const_cast<DLTensor*>(&wanted), &managed, &problem, report))
    return managed;
  PyErr_Format(PyExc_MemoryError, "%s", problem.c_str());
  throw nb::python_error();
}

nb::object allocate_array(const Array& like, const DLTensor& wanted) {
  const Library& library = *like.library;
  if (!library.empty) {
    if (!is_row_major(wanted))
      nb::raise_type_error("this array type cannot hold a result that is not row-major");
    void* object = nullptr;
    library.exchange->managed_tensor_to_py_object_no_sync(allocate_managed(*library.exchange, wanted),
                                                          &object);
    return steal(static_cast<PyObject*>(object));
  }
  const nb::object shape = to_tuple(wanted.shape, wanted.ndim), dtype = pack(wanted.dtype);
  const nb::object strides = to_tuple(wanted.strides, wanted.ndim);
  if (library.empty_on_gpu && wanted.device.device_type == kDLCUDA &&
      PyLong_AsLong(call_python(library.current_gpu).ptr()) == wanted.device.device_id)
    if (PyObject* known = PyDict_GetItem(library.dtypes, dtype.ptr()))
      return call_python(library.empty_on_gpu, shape, strides, known);
  PyObject* row_major = is_row_major(wanted) ? Py_True : Py_False;
  return call_python(library.empty, like.object, shape, strides, dtype, row_major);
}

int allocate(void* context, const DLTensor* wanted, int is_result, void*, void** data, void** handle) {
  Invocation& invocation = *static_cast<Invocation*>(context);
  const Array& like = *invocation.importer.first();
  try {
    if (!is_result && like.library->exchange) {
      invocation.workspace = allocate_managed(*like.library->exchange, *wanted);
      *data = address_of(invocation.workspace->dl_tensor);
      return 0;
    }
    PyObject* array = invocation.importer.keep(allocate_array(like, *wanted));
    const Library* library = library_of(array);
    if (!library) nb::raise_type_error("the array library did not return an array");
    *data = address_of(*invocation.importer.convert_array(array, *library, false).as.tensor);
    *handle = array;
    return 0;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Unusable& unusable) {
    PyErr_Format(PyExc_TypeError, "a new result %s", unusable.cause.c_str());
  }
  return 1;
}

void release_gil(void* context) {
  PyThreadState*& blocked = static_cast<Invocation*>(context)->blocked;
  if (!blocked) blocked = PyEval_SaveThread();
}

// The rest of the call may yet be refused, so the writes so far are counted now.
void after_read(void* context) {
  Invocation& invocation = *static_cast<Invocation*>(context);
  take_gil(std::exchange(invocation.blocked, nullptr));
  invocation.release_workspace();
  invocation.importer.count_writes();
}

void mark_written(const DLTensor* tensor) { reinterpret_cast<const Array*>(tensor)->written = true; }

nb::object export_tensor(const DLTensor& tensor) {
  const auto& result = reinterpret_cast<const ResultTensor&>(tensor);
  PyObject* base = result.argument ? reinterpret_cast<const Array*>(result.argument)->object
                                   : static_cast<PyObject*>(result.buffer->handle);
  if (!result.view) return nb::borrow(base);
  return call_method(library_of(base)->adapter, "view", base, to_tuple(tensor.shape, tensor.ndim),
                     to_tuple(tensor.strides, tensor.ndim), nb::int_(result.offset), pack(tensor.dtype));
}

// Whether a library may have work on a stream other than the one that the call runs on.
bool has_other_streams(const Importer& importer) {
  const Array* first = importer.first();
  if (!first || first->tensor.device.device_type == kDLCPU) return false;
  for (size_t index = 1; const Array* array = importer.at(index); ++index)
    if (array->library->family != first->library->family) return true;
  return first->library->hides_its_streams;
}

[[gnu::noinline]] void synchronize(DLDevice device, void* stream) {
  const WithoutGil released;
  const Scope scope(device_at(device), stream);
  check(scope.driver.synchronize(&scope));
}

// Waits for the work that other libraries have queued. Returns whether they must wait for the call in turn.
// The host does the waiting, since a driver's table has no events, and a stream that is hidden could take
// none.
[[gnu::noinline]] bool wait_for_other_streams(const Importer& importer, void* own) {
  const DLDevice device = importer.first()->tensor.device;
  if (Scope(device_at(device), own).capturing()) return false;  // nothing runs until the graph is launched
  bool hidden = false;
  std::vector<void*> waited;
  for (size_t index = 0; const Array* array = importer.at(index); ++index) {
    if (std::memcmp(&array->tensor.device, &device, sizeof device) != 0) return false;  // the call refuses it
    hidden |= array->library->hides_its_streams;
    void* stream = current_stream(array);
    if (stream == own || std::count(waited.begin(), waited.end(), stream)) continue;
    if (Scope(device_at(device), stream).capturing())
      fail(TW_ERROR_ARGUMENT, "the stream of a ", Py_TYPE(array->object)->tp_name,
           " is being captured, but the call runs on that of its first array. Give both libraries one "
           "stream.");
    synchronize(device, stream);
    waited.push_back(stream);
  }
  return hidden || !waited.empty();
}

}  // namespace

void* current_stream(const Array* array) {
  if (!array || array->tensor.device.device_type == kDLCPU) return nullptr;
  const DLDevice device = array->tensor.device;
  void* stream = nullptr;
  if (const DLPackExchangeAPI* api = array->library->exchange) {
    if (api->current_work_stream(device.device_type, device.device_id, &stream)) throw nb::python_error();
    return stream;
  }
  const nb::object found = call_method(array->library->adapter, "stream", array->object);
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(found));
}

tw_value convert_argument(Importer& importer, const Interface& interface, size_t index, PyObject* object) {
  try {
    return object ? importer.convert_parameter(index, object) : interface.defaults.at(index);
  } catch (const Unusable& unusable) {
    fail(TW_ERROR_ARGUMENT, interface.name, ": ", interface.parameters.at(index), " ", unusable.cause);
  }
}

bool called_from_python(const Host& host) { return host.before_blocking == release_gil; }

nb::object state_and_arrays(const Host& host) {
  const Invocation& invocation = *static_cast<Invocation*>(host.allocator->context);
  return nb::make_tuple(invocation.state, invocation.importer.arrays());
}

nb::object invoke(tw_function& function, PyObject* owner, PyObject* states, Diversions diversions,
                  PyObject* const* objects, size_t count) {
  Invocation invocation;
  Scratch<tw_value, 16> values(count);
  invocation.importer.has_gradient = diversions.gradients;
  for (size_t index = 0; index < count; ++index) {
    values[index] = convert_argument(invocation.importer, *function.interface, index, objects[index]);
    if (invocation.importer.needs_autograd) return {};
  }
  invocation.importer.has_gradient = false;  // captured tensors get none
  if (diversions.autocast && invocation.importer.is_autocast()) return {};
  tw_function* plans = &function;
  if (states) {
    invocation.state = select_state(owner, states, invocation.importer);
    const State& state = *nb::inst_ptr<State>(invocation.state);
    plans = state.plans;
    if (state.serves_c && function.current.load(std::memory_order_relaxed) != plans) function.current = plans;
    if (state.captures) values.push(state.captured(invocation.importer));
  }
  const tw_allocator allocator{&invocation, allocate, [](void*, void*, void*, void*) {}};
  void* stream = current_stream(invocation.importer.first());
  const bool wait =
      has_other_streams(invocation.importer) && wait_for_other_streams(invocation.importer, stream);
  tw_results results;
  call(*plans, values.begin(), values.size(), {stream, &allocator, release_gil, after_read, mark_written},
       &results);
  if (invocation.blocked) take_gil(std::exchange(invocation.blocked, nullptr));
  invocation.importer.count_writes();
  if (wait) synchronize(invocation.importer.first()->tensor.device, stream);
  return to_python(results.values[0], export_tensor);
}

}  // namespace tw::python
