#include "state.h"

#include "module.h"

namespace tw::python {
namespace {

PyObject* missing;

// Whether host code cannot tell two values apart, though they may be different objects.
bool are_alike(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a))
    return bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) == bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  if (PyTuple_CheckExact(a))
    return std::equal(&PyTuple_GET_ITEM(a, 0), &PyTuple_GET_ITEM(a, 0) + PyTuple_GET_SIZE(a),
                      &PyTuple_GET_ITEM(b, 0), &PyTuple_GET_ITEM(b, 0) + PyTuple_GET_SIZE(b), are_alike);
  return (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a) ||
          PyFrozenSet_CheckExact(a)) &&
         PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// An entry of a dict seldom moves, and reading it by position is several times quicker than a lookup.
PyObject* item_of(const Check& check) {
  PyObject *key, *value;
  Py_ssize_t position = check.position;
  if (position >= 0 && PyDict_Next(check.subject, &position, &key, &value) && key == check.key) return value;
  check.position = -1;
  value = PyDict_GetItemWithError(check.subject, check.key);
  return value ? value : missing;
}

PyObject* value_at(const Check& place) {
  if (place.kind <= Check::kItemType) return item_of(place);
  return PyCell_GET(place.subject) ? PyCell_GET(place.subject) : missing;
}

bool is_expected(const Check& check, PyObject* found) {
  return found == check.expected || are_alike(found, check.expected);
}

// Takes a new reference, or null after an exception.
bool is_expected_result(const Check& check, PyObject* result) {
  return result && is_expected(check, nb::steal(result).ptr());
}

bool passes(const Check& check, const Importer* arguments) {
  PyObject* const subject = check.subject;
  if (check.kind == Check::kItem) return is_expected(check, item_of(check));
  switch (check.kind) {
    case Check::kItemType:
    case Check::kCellType:
      return reinterpret_cast<PyObject*>(Py_TYPE(value_at(check))) == check.expected;
    case Check::kCell:
      return is_expected(check, value_at(check));
    case Check::kSize:
      return PyDict_GET_SIZE(subject) == check.position;
    case Check::kList: {
      PyObject **items = PySequence_Fast_ITEMS(subject), **expected = PySequence_Fast_ITEMS(check.expected);
      return std::equal(items, items + PyList_GET_SIZE(subject), expected,
                        expected + PyTuple_GET_SIZE(check.expected),
                        [](PyObject* a, PyObject* b) { return a == b || are_alike(a, b); });
    }
    case Check::kFunction: {
      PyObject* defaults = PyFunction_GET_DEFAULTS(subject);
      return PyFunction_GET_CODE(subject) == check.expected && (defaults ? defaults : Py_None) == check.key;
    }
    case Check::kInstance:
      return reinterpret_cast<PyObject*>(Py_TYPE(subject)) == check.key &&
             is_expected_result(check, PyObject_GenericGetDict(subject, nullptr));
    case Check::kCall:
      return is_expected_result(check, or_sleep([&] { return PyObject_CallNoArgs(subject); }));
    default: {
      const Array* array = arguments ? arguments->at(size_t(check.position)) : nullptr;
      if (!array) return true;
      PyObject* found = or_sleep([&] { return PyObject_GetAttr(array->object, check.key); });
      if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return is_expected_result(check, found);
      PyErr_Clear();
      return check.expected == missing;
    }
  }
}

Check read_check(nb::handle given) {
  static constexpr std::string_view kNames[] = {"item", "item type", "cell",     "cell type", "size",
                                                "list", "function",  "instance", "call",      "argument"};
  const auto* name = std::find(std::begin(kNames), std::end(kNames), nb::cast<const char*>(given[0]));
  if (name == std::end(kNames)) nb::raise_type_error("there is no such kind of check");
  Check check{Check::Kind(name - kNames), -1, given[1].ptr(), given[2].ptr(), given[3].ptr()};
  if (check.kind == Check::kSize) check.position = nb::cast<Py_ssize_t>(given[3]);
  if (check.kind == Check::kArgument) check.position = nb::cast<Py_ssize_t>(given[1]);
  return check;
}

// Finds the position of each item, with one pass over each dict.
void locate(std::vector<Check>& checks) {
  std::map<PyObject*, std::map<PyObject*, Py_ssize_t>> positions;
  for (Check& check : checks) {
    if (check.kind > Check::kItemType) continue;
    const auto [table, is_new] = positions.try_emplace(check.subject);
    PyObject* key;
    for (Py_ssize_t next = 0; is_new && PyDict_Next(check.subject, &next, &key, nullptr);)
      table->second[key] = next - 1;
    if (const auto found = table->second.find(check.key); found != table->second.end())
      check.position = found->second;
  }
}

}  // namespace

State::State(nb::tuple checks, nb::tuple members, tw_function* function, bool for_c, nb::handle tensors)
    : plans(function), serves_c(for_c), captures(!tensors.is_none()) {
  for (nb::handle check : checks) checks_.push_back(read_check(check));
  locate(checks_);
  for (nb::handle member : members) members_.push_back({nb::cast<size_t>(member[0]), member[1].ptr()});
  if (!captures) return;
  for (nb::handle places : tensors) {
    places_.push_back(read_check(places[0]));
    for (size_t other = 1; other < nb::len(places); ++other)
      ties_.emplace_back(places_.back(), read_check(places[other]));
  }
  locate(places_);
}

[[gnu::noinline]] tw_value State::captured(Importer& importer) const {
  std::vector<tw_value> items;
  items.reserve(places_.size());
  for (const Check& place : places_) items.push_back(importer.convert_captured(value_at(place)));
  return importer.tuple_of(items);
}

bool State::holds(const Importer* arguments) const {
  if (arguments &&
      !std::equal(members_.begin(), members_.end(), arguments->members.begin(), arguments->members.end()))
    return false;
  for (const Check& check : checks_) {
    if (passes(check, arguments)) continue;
    // A getter that fails is left for the host code to meet.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
    return false;
  }
  for (const auto& [one, other] : ties_)
    if (value_at(one) != value_at(other)) return false;
  return true;
}

nb::object select_state(PyObject* owner, PyObject* states, const Importer& arguments) {
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(states); ++index) {
    nb::object state = nb::borrow(PyList_GET_ITEM(states, index));
    if (!nb::inst_ptr<State>(state)->holds(&arguments)) continue;
    // A check may have run Python, and so another thread may have changed the list.
    PyObject** items = PySequence_Fast_ITEMS(states);
    if (index && index < PyList_GET_SIZE(states)) std::rotate(items, items + index, items + index + 1);
    return state;
  }
  return call_method(owner, "_select", arguments.member_list(), arguments.arrays());
}

void add_state(nb::module_& module) {
  missing = call_python(reinterpret_cast<PyObject*>(&PyBaseObject_Type)).release().ptr();
  module.attr("MISSING") = nb::handle(missing);
  module.def(
      "are_alike", [](nb::handle a, nb::handle b) { return are_alike(a.ptr(), b.ptr()); }, nb::arg().none(),
      nb::arg().none());
  nb::class_<State>(module, "State")
      .def(nb::init<nb::tuple, nb::tuple, tw_function*, bool, nb::handle>(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg().none() = nb::none())
      .def("holds", [](const State& self) { return self.holds(nullptr); });
}

}  // namespace tw::python
