#include "signature.h"

namespace tw {
namespace {

// The items of a dict, by their keys.
std::map<std::string_view, const tw_value*> items_by_key(const tw_value& dict) {
  std::map<std::string_view, const tw_value*> items;
  for (uint32_t index = 0; index < dict.count; index += 2)
    items[dict.as.items[index].as.string] = dict.as.items + index;
  return items;
}

// Compares values with a signature's examples. It goes on past a difference, to count them.
struct Comparison {
  ValueStore& store;
  size_t differences = 0;
  std::string first = "";

  template <class... Parts>
  void differ(const Parts&... parts) {
    if (!differences++) first = join(parts...);
  }

  // Returns the value with its dicts in the order of the example.
  tw_value compare(const tw_value& value, const tw_value& example, const std::string& name) {
    if (value.kind != example.kind || value.kind < TW_TUPLE) {
      const std::string given = signature_text(value), wanted = signature_text(example);
      if (given != wanted) differ(name, " is ", given, ", but was prepared as ", wanted);
      return value;
    }
    std::vector<tw_value> items;
    if (value.kind == TW_DICT) {
      auto given = items_by_key(value);
      if (2 * given.size() != value.count) differ(name, " has a key twice");
      for (uint32_t index = 0; index < example.count; index += 2) {
        const char* key = example.as.items[index].as.string;
        if (const auto item = given.extract(key)) {
          items.push_back(item.mapped()[0]);
          items.push_back(
              compare(item.mapped()[1], example.as.items[index + 1], join(name, "['", key, "']")));
        } else {
          differ(name, " lacks the key '", key, "'");
        }
      }
      for (const auto& item : given) differ(name, " has the key '", item.first, "', which was not prepared");
    } else {
      if (value.count != example.count)
        differ(name, " has ", value.count, " items, but was prepared with ", example.count);
      for (uint32_t index = 0; index < std::min(value.count, example.count); ++index)
        items.push_back(compare(value.as.items[index], example.as.items[index], join(name, "[", index, "]")));
    }
    const auto count = uint32_t(items.size());
    return tw_items(tw_kind(value.kind), store.keep(std::move(items)), count);
  }
};

struct Nearest {
  size_t differences = SIZE_MAX;
  std::string first;
  const tw_value* values = nullptr;
};

// Finds nothing if the arguments have a tree as they are.
Nearest nearest_signature(const tw_function& function, const Arguments& arguments, const Targets& targets,
                          ValueStore& store) {
  Nearest nearest;
  for (const std::string* target : targets)
    if (function.find(target, arguments)) return nearest;
  function.trees.for_each([&](uint64_t, const Tree* tree) {
    if (!nearest.differences || !std::count(targets.begin(), targets.end(), tree->target)) return;
    ValueStore own;
    Comparison comparison{own};
    std::vector<tw_value> values;
    for (size_t index = 0; index < arguments.names.size(); ++index)
      values.push_back(
          comparison.compare(arguments.values[index], tree->example[index], arguments.names[index]));
    if (std::tie(comparison.differences, comparison.first) >= std::tie(nearest.differences, nearest.first))
      return;
    nearest = {comparison.differences, comparison.first, own.keep(std::move(values))};
    store = std::move(own);
  });
  return nearest;
}

}  // namespace

[[gnu::cold, gnu::noinline]] const tw_value* with_keys_as_prepared(const tw_function& function,
                                                                   const Arguments& arguments,
                                                                   const Targets& targets,
                                                                   ValueStore& store) {
  const Nearest nearest = nearest_signature(function, arguments, targets, store);
  if (nearest.differences) return nullptr;
  // Equal texts need not be equal signatures, and a second search must not come here again.
  const Arguments reordered(arguments.names, nearest.values);
  for (const std::string* target : targets)
    if (function.find(target, reordered)) return nearest.values;
  return nullptr;
}

std::string difference_from_prepared(const tw_function& function, const Arguments& arguments,
                                     const Targets& targets) {
  ValueStore store;
  return nearest_signature(function, arguments, targets, store).first;
}

}  // namespace tw
