#include "reader.h"

#include <set>

#include "container.h"
#include "dtypes.h"
#include "manifest.h"
#include "read_plan.h"

namespace tw {
namespace {

constexpr std::string_view kCapabilities[] = {"clusters",      "cooperative", "dependent",
                                              "requires-grad", "scratch",     "tensor-maps"};
constexpr size_t kMaxGuards = 1 << 16, kMaxParameters = 1 << 10, kMaxNameBytes = 1 << 10;

// A default, or an example of a signature: there, numbers have no value and tensors no elements.
tw_value read_value(const Json& json, ValueStore& store) {
  static int64_t no_elements[TW_MAX_RANK];
  tw_value value = tw_of_kind(kind_of(json));
  if (value.kind == TW_BOOL) value.as.integer = flag_at(json, "value");
  if (value.kind >= TW_INT && value.kind <= TW_FLOAT)
    value.as.integer = json.find("value") ? integer(json.at("value"), "a number's bits") : -1;
  if (value.kind == TW_STRING) value.as.string = store.keep(text_at(json, "value"));
  if (value.kind == TW_DTYPE) value.as.dtype = dtype_named(text_at(json, "value"));
  if (value.kind == TW_TENSOR)
    value.as.tensor = store.keep(DLTensor{no_elements,
                                          {kDLCPU, 0},
                                          int32_t(integer_at(json, "rank", 0, TW_MAX_RANK)),
                                          dtype_named(text_at(json, "dtype")),
                                          no_elements,
                                          nullptr,
                                          0});
  if (value.kind >= TW_TUPLE) {
    std::vector<tw_value> items;
    for (const Json& item : list_at(json, "items", kMaxValues)) items.push_back(read_value(item, store));
    value.count = uint32_t(items.size());
    value.as.items = store.keep(std::move(items));
  }
  return value;
}

std::shared_ptr<const Interface> read_interface(const Json& json) {
  auto interface = std::make_shared<Interface>();
  interface->name = text_at(json, "name");
  // Only Python reads the doc and the kinds, and it relies on this check.
  text_at(json, "doc");
  std::set<std::string> names;
  for (const Json& parameter : list_at(json, "parameters", kMaxParameters)) {
    one_of(parameter.at("kind"),
           {"positional_only", "positional_or_keyword", "var_positional", "keyword_only", "var_keyword"});
    const std::string name = text_at(parameter, "name");
    // Each tree's description repeats the names.
    expect(name.size() <= kMaxNameBytes, "a parameter's name is longer than ", kMaxNameBytes, " bytes");
    expect(names.insert(name).second, "two parameters are named '", name, "'");
    interface->parameters.push_back(name);
    interface->defaults.push_back(read_value(parameter.at("default"), interface->store));
  }
  expect(interface->store.tensors.empty(), "a default is a tensor");
  return interface;
}

std::shared_ptr<const Guard> read_guard(const Json& json, size_t inputs) {
  Guard guard{
      Guard::Kind(one_of(json.at("kind"), {"condition", "int", "float", "preference", "requires_grad"})),
      read_program(json, inputs), 0, text_at(json, "text"), text_at(json, "origin")};
  guard.result = index_below(json.at("result"), "a register", inputs + guard.program.size());
  return std::make_shared<const Guard>(std::move(guard));
}

void read_tree(const Json& json, const Binaries& binaries, tw_function& function) {
  ValueStore store;
  std::vector<tw_value> examples;
  for (const Json& value : list_at(json, "signature", kMaxParameters))
    examples.push_back(read_value(value, store));
  expect(examples.size() == function.interface->parameters.size(),
         "a signature does not match its parameters");
  const Arguments like(function.interface->parameters, store.keep(std::move(examples)));
  const std::string target = text_at(json, "target");

  std::vector<std::shared_ptr<const Guard>> guards;
  for (const Json& guard : list_at(json, "guards"))
    guards.push_back(read_guard(guard, like.registers.size()));
  const Json& paths = list_at(json, "paths", kMaxPlans);
  function.graft(target, like, store, paths.size, [&](size_t index, Arena& arena) {
    const Json& entry = paths.at(index);
    Path path;
    for (const Json& step : list_at(entry, "steps", kMaxGuards)) {
      path.steps.push_back({guards[index_below(step.at(0), "a guard", guards.size())], std::nullopt});
      if (step.at(1).kind != Json::kNull || path.steps.back().guard->kind != Guard::kPreference)
        path.steps.back().value = integer(step.at(1), "an edge");
    }
    if (const Json* plan = entry.find("plan")) {
      path.plan = read_plan(*plan, target, like, binaries, arena);
    } else {
      const Json& refused = entry.at("refusal");
      const Refusal refusal{arena.keep(text_at(refused, "type")), arena.keep(text_at(refused, "message"))};
      path.refusal = arena.copy(&refusal, 1);
    }
    return path;
  });
}

// Values that the reader can tell apart add different text.
void spell(const Json& json, std::string& out) {
  out += std::to_string(json.kind) + ":" +
         std::to_string(json.kind < Json::kString ? json.number : json.size) + ":";
  if (json.kind == Json::kString) out += text(json, "a value");
  if (json.kind < Json::kList) return;
  for (const Json& item : json) spell(item, out);
}

// The JIT grafts one plan at a time. With a copy of the binary each, a large tree would crowd the processor's
// cache. Like images, binaries stay until the process ends.
const Binary* shared_binary(const Json& json, Section& section) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<const Image*, std::string>, Binary>;
  Binary binary = read_binary(json, section);
  std::pair key(binary.image, std::string());
  for (const char* field : {"parameters", "writes", "scratch_bytes", "least_driver", "work"})
    spell(json.at(field), key.second);
  std::lock_guard lock(mutex);
  return &known.try_emplace(std::move(key), std::move(binary)).first->second;
}

// `choose` says which function an entry of the manifest adds to.
template <class Choose>
void read(std::string_view bytes, Choose choose) {
  const Sections sections = open_container(bytes);
  const Manifest parsed(sections.manifest);
  const Json& manifest = parsed.root();
  for (const Json& needed : list_at(manifest, "requires")) {
    const std::string_view name = text(needed, "a capability");
    if (std::find(std::begin(kCapabilities), std::end(kCapabilities), name) == std::end(kCapabilities))
      fail(TW_ERROR_BUNDLE, "the bundle needs the capability '", name,
           "', which this runtime lacks. Use a newer Tilewright.");
  }
  Binaries binaries;
  Section section(sections.binaries);
  const Json& entries = manifest.at("binaries");
  expect(entries.kind == Json::kObject, "binaries is not an object");
  for (const Json* field = entries.begin(); field != entries.end(); field += 2)
    binaries[text(field[0], "an id")] = shared_binary(field[1], section);
  for (const Json& entry : list_at(manifest, "functions")) {
    tw_function& function = choose(entry);
    for (const Json& tree : list_at(entry, "trees"))
      read_tree(tree, binaries, function.configured(text_at(tree, "configuration"), true));
  }
}

}  // namespace

std::unique_ptr<tw_bundle> read_bundle(std::string_view bytes) {
  auto bundle = std::make_unique<tw_bundle>();
  try {
    read(bytes, [&](const Json& entry) -> tw_function& {
      auto& function = bundle->functions[text_at(entry, "name")];
      expect(!function, "two functions are named '", text_at(entry, "name"), "'");
      return *(function = std::make_unique<tw_function>(read_interface(entry)));
    });
  } catch (const Error& error) {
    // The checks that a call shares with the reader blame its arguments or a limit.
    expect(error.status == TW_ERROR_BUNDLE, error.what());
    throw;
  }
  return bundle;
}

std::unique_ptr<tw_bundle> open_bundle(const char* path) {
  try {
    return read_bundle(read_container(path));
  } catch (const Error& error) {
    fail(error.status, path, ": ", error.what());
  }
}

std::unique_ptr<tw_function> declare_function(std::string_view bytes, void* owner) {
  const auto bundle = read_bundle(bytes);
  expect(bundle->functions.size() == 1, "there must be one function");
  return std::make_unique<tw_function>(bundle->functions.begin()->second->interface, owner);
}

void extend_function(tw_function& function, std::string_view bytes) {
  read(bytes, [&](const Json&) -> tw_function& { return function; });
}

}  // namespace tw
