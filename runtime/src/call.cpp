// From arguments to a plan: the walk, the JIT's turn, and the message when there is no plan.
#include "call.h"

#include <set>
#include <utility>

#include "constants.h"
#include "signature.h"

namespace tw {
namespace {

const tw_value* with_defaults(const Interface& interface, const tw_value* values, size_t count,
                              Scratch<tw_value, 16>& completed) {
  const size_t wanted = interface.parameters.size();
  if (count > wanted) fail(TW_ERROR_ARGUMENT, "takes ", wanted, " arguments but was given ", count);
  if (count && !values) fail(TW_ERROR_ARGUMENT, "the arguments are a null pointer");
  const auto is_default = [](const tw_value& value) { return value.kind == TW_DEFAULT; };
  size_t given = 0;
  while (given < count && !is_default(values[given])) ++given;
  if (given == wanted) return values;
  for (size_t index = 0; index < wanted; ++index) {
    completed.push(index < count && !is_default(values[index]) ? values[index] : interface.defaults[index]);
    if (is_default(completed[index])) fail(TW_ERROR_ARGUMENT, interface.parameters[index], " is missing");
  }
  return completed.begin();
}

std::string listing(const std::set<std::string>& entries, const char* separator) {
  std::string text;
  size_t shown = 0;
  for (const std::string& entry : entries) {
    if (shown++ == 6) return join(text, separator, "and ", entries.size() - 6, " more");
    text += (text.empty() ? "" : separator) + entry;
  }
  return text;
}

[[noreturn, gnu::cold, gnu::noinline]] void explain_miss(const tw_function& function,
                                                         const Arguments& arguments, const Device& device,
                                                         const DeadEnd& end) {
  if (end.refusal)
    throw Error(TW_ERROR_REFUSED, join(end.refusal->message, " (", arguments.describe(), ")"),
                std::string(end.refusal->type));
  std::set<std::string> targets, signatures;
  function.trees.for_each([&](uint64_t, const Tree* tree) {
    if (tree->target != any_target()) targets.insert(*tree->target);
    for (const std::string* target : device.targets)
      if (target == tree->target && !end.unsuited && !end.question)
        signatures.insert("(" + Arguments(arguments.names, tree->example).describe(false) + ")");
  });
  std::string cause;
  if (end.unsuited) {
    cause =
        join("No binary of ", end.unsuited->kernel, " suits the alignment and the integers of this call.");
  } else if (end.question) {
    cause = join("The nearest plan needs ", wanted_by(*end.question, end.value), ".");
  } else if (!signatures.empty()) {
    const std::string difference = difference_from_prepared(function, arguments, device.targets);
    cause =
        join(difference, difference.empty() ? "" : ". ", "It has plans for ", listing(signatures, ", "), ".");
  } else if (!targets.empty()) {
    cause = join("It was built for ", listing(targets, ", "), ", and this device runs ", device.info.targets,
                 ".");
  } else {
    cause = "It has no plans.";
  }
  fail(TW_ERROR_NO_PLAN, "no plan for (", arguments.describe(), ") on ", *device.targets[0], ".\n  ", cause,
       " Prepare it for these arguments and save it again.");
}

// Runs a plan that reads values, and then each that follows from them. What has run cannot be taken back, so
// the call keeps to the plans of one `holder`.
[[gnu::noinline]] void run_with_reads(const Plan* plan, Selection& selection, tw_function& holder,
                                      const Arguments& arguments, const Device& device, const Host& host,
                                      tw_results* kept) {
  tw_results discarded;
  tw_results& results = kept ? *kept : discarded;
  Scratch<int64_t, 16> read;
  while (plan->read_count) {
    int64_t* values = read.extend(plan->read_count);
    Execution(*plan, selection, arguments, device).run_and_read(host, results, values);
    selection.add_values(*plan, {values, plan->read_count});
    DeadEnd end;
    plan = nullptr;
    while (const MissHandler handler = holder.owner ? miss_handler() : nullptr) {
      const uint64_t generation = holder.generation.load(std::memory_order_acquire);
      if ((plan = selection.find_next(true, end))) break;
      handler({holder, arguments, device, host, generation, {read.begin(), read.size()}});
      if (holder.generation == generation) break;
    }
    if (!plan && !(plan = selection.find_next(false, end = {}))) explain_miss(holder, arguments, device, end);
    if (plan->buffers.size() < results.buffers.size())
      fail(TW_ERROR_BUNDLE, "the bundle is damaged: a plan lacks the buffers of the one before it");
  }
  Execution(*plan, selection, arguments, device).run(host, &results);
}

void dispatch_again(tw_function& function, const tw_value* values, const Host& host, tw_results* results);

// `is_first` is false for the second attempt at one call, whose specs have been checked.
void dispatch(tw_function& function, const tw_value* values, size_t count, const Host& host,
              tw_results* results, bool is_first = true) {
  Scratch<tw_value, 16> completed;
  Arguments arguments(function.interface->parameters,
                      with_defaults(*function.interface, values, count, completed));
  const Device& device = device_of(arguments);
  arguments.registers[kMultiprocessors] = device.info.multiprocessors;
  arguments.registers[kDeviceModel] = device.model_id;

  Selection selection(arguments, device, host.stream);
  DeadEnd end;
  tw_function* holder = &function.holder();
  const auto search = [&](const std::string* target, bool exact) {
    const Tree* tree = holder->find(target, arguments);
    return tree ? selection.find(*tree, exact, end) : nullptr;
  };
  const auto run = [&](const Plan& plan) {
    if (plan.read_count) return run_with_reads(&plan, selection, *holder, arguments, device, host, results);
    Execution(plan, selection, arguments, device).run(host, results);
  };

  // In a range that was tuned ahead, the JIT takes any plan that a bundle would.
  const bool has_checks = is_first && (function.front->is_strict || holder->is_tuned_ahead);
  const bool is_settled = has_checks && check_specs(*function.front, arguments) && holder->is_tuned_ahead;

  while (const MissHandler handler = function.owner && !is_settled ? miss_handler() : nullptr) {
    const uint64_t generation = holder->generation.load(std::memory_order_acquire);
    if (const Plan* plan = search(device.targets[0], true)) return run(*plan);
    handler({*holder, arguments, device, host, generation, {}});
    const tw_function* walked = std::exchange(holder, &function.holder());
    if (walked == holder && holder->generation == generation) break;
  }
  end = {};
  do {
    for (const std::string* target : device.targets)
      if (const Plan* plan = search(target, false)) return run(*plan);
  } while (!end.refusal && arguments.normalise_strides());
  if (is_settled) return dispatch_again(function, arguments.values, host, results);
  ValueStore store;
  if (const tw_value* reordered = with_keys_as_prepared(*holder, arguments, device.targets, store))
    return dispatch_again(*holder, reordered, host, results);
  explain_miss(*holder, arguments, device, end);
}

[[gnu::cold, gnu::noinline]] void dispatch_again(tw_function& function, const tw_value* values,
                                                 const Host& host, tw_results* results) {
  dispatch(function, values, function.interface->parameters.size(), host, results, false);
}

// Adds the tensors that the bundle holds, on the device of the caller's.
[[gnu::noinline]] void dispatch_with_constants(tw_function& function, const tw_value* values, size_t count,
                                               const Host& host, tw_results* results) {
  const Interface& interface = *function.interface;
  const size_t visible = interface.visible();
  if (count > visible) fail(TW_ERROR_ARGUMENT, "takes ", visible, " arguments but was given ", count);
  Scratch<tw_value, 16> all;
  with_defaults(interface, values, count, all);
  all[visible] = interface.captured->on(device_of(Arguments(interface.parameters, all.begin())), host.stream);
  dispatch(function, all.begin(), all.size(), host, results);
}

}  // namespace

const Device& device_of(const Arguments& arguments) {
  if (!arguments.tensors.size())
    fail(TW_ERROR_ARGUMENT, "no argument is a tensor, so there is no device to run on");
  const tw_value* first = arguments.tensors[0].value;
  for (size_t index = 1; index < arguments.tensors.size(); ++index) {
    const Arguments::Tensor& tensor = arguments.tensors[index];
    const DLDevice& here = tensor.value->as.tensor->device;
    if (std::memcmp(&here, &first->as.tensor->device, sizeof here) != 0)
      fail(TW_ERROR_ARGUMENT, arguments.name_of(tensor.value), " is on ", name_of(here), " but ",
           arguments.name_of(first), " is on ", name_of(first->as.tensor->device),
           ". Put them on one device.");
  }
  return device_at(first->as.tensor->device);
}

// A warm call is one function, which after the driver's code is fetched sooner than many small ones. What it
// seldom needs is marked `noinline`.
[[gnu::flatten]] void call(tw_function& function, const tw_value* values, size_t count, const Host& host,
                           tw_results* results) {
  try {
    if (function.interface->captured) return dispatch_with_constants(function, values, count, host, results);
    dispatch(function, values, count, host, results);
  } catch (const Error& error) {
    throw Error(error.status, join(function.interface->name, ": ", error.what()), error.type);
  }
}

}  // namespace tw
