// Guards on Python state. tilewright/trace/state/ says what to check, and jit/versions.py keeps the plans
// of each state. These checks run before every call from Python, so each takes a few nanoseconds.
#pragma once

#include <vector>

#include "function.h"
#include "values.h"

namespace tw::python {

// Compares a value with `expected`, which is `MISSING` where there must be none.
struct Check {
  enum Kind : uint8_t {
    kItem,      // subject[key], of a dict
    kItemType,  // the type of that item
    kCell,      // the contents of a closure's cell
    kCellType,  // their type
    kSize,      // the length of a dict
    kList,      // the items of a list, against a tuple
    kFunction,  // a function's code; `key` is its defaults
    kInstance,  // an object's __dict__; `key` is its type
    kCall,      // subject()
    kArgument,  // the attribute `key` of the tensor argument at position `subject`
  };
  Kind kind;
  mutable Py_ssize_t position;  // where the dict last had the item; or the size, or the argument's position
  PyObject *subject, *key, *expected;
};

// The checks under which some plans are valid. It borrows its objects: the Python subclass keeps them alive,
// where the garbage collector can see them.
class State {
 public:
  // `tensors` is None, or has for each captured tensor the checks of the places that hold it.
  State(nb::tuple checks, nb::tuple members, tw_function* plans, bool serves_c, nb::handle tensors);
  // `arguments` is null outside a call, where the checks on arguments are taken to hold.
  bool holds(const Importer* arguments) const;
  // The tensors that are in those places now, as the plans' last argument.
  tw_value captured(Importer& importer) const;

  tw_function* const plans;
  const bool serves_c;  // the plans depend on nothing that only a Python caller can pass
  const bool captures;

 private:
  std::vector<Check> checks_, places_;
  std::vector<std::pair<Check, Check>> ties_;  // places that must hold one tensor
  std::vector<Importer::Member> members_;
};

// Returns the State of a list that holds for this call, and moves it to the front. Asks `owner` if none does.
nb::object select_state(PyObject* owner, PyObject* states, const Importer& arguments);

}  // namespace tw::python
