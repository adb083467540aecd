#include "function.h"

#include "intern.h"

namespace tw {
namespace {

constexpr size_t kMaxEqualHashes = 16;

std::atomic<MissHandler> installed_handler{nullptr};

std::string trim(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

// Sorts the settings by name and drops the spaces around them. Commas inside brackets belong to a value.
std::string canonical(const std::string& text) {
  std::map<std::string, std::string> settings;
  int depth = 0;
  for (size_t start = 0, end = 0; end <= text.size(); ++end) {
    const char next = text.c_str()[end];
    depth += (next == '(' || next == '[') - (next == ')' || next == ']');
    if (end < text.size() && (next != ',' || depth > 0)) continue;
    const std::string setting = trim(text.substr(start, end - start));
    start = end + 1;
    if (setting.empty()) continue;
    const size_t equals = setting.find('=');
    if (equals == 0 || equals == std::string::npos ||
        !settings.emplace(trim(setting.substr(0, equals)), trim(setting.substr(equals + 1))).second)
      fail(TW_ERROR_ARGUMENT, "a configuration sets each name once, as in 'block=512, warps=4'; got '", text,
           "'");
  }
  std::string result;
  for (const auto& [name, value] : settings) result += (result.empty() ? "" : ",") + name + "=" + value;
  return result;
}

template <class Map>
std::string keys_of(const Map& map) {
  std::string list;
  for (const auto& entry : map) list += (list.empty() ? "'" : ", '") + entry.first + "'";
  return list.empty() ? "none" : list;
}

}  // namespace

void set_miss_handler(MissHandler handler) { installed_handler = handler; }
MissHandler miss_handler() { return installed_handler.load(std::memory_order_acquire); }

}  // namespace tw

void tw_function::graft(const std::string& target, const tw::Arguments& like, tw::ValueStore& store,
                        size_t count, const std::function<void(tw::Tree&, tw::Arena&)>& add) {
  const std::string* name = &tw::intern(target);
  std::lock_guard lock(mutex_);
  if (plans_ + count > tw::kMaxPlans)
    tw::fail(TW_ERROR_LIMIT, interface->name, " has reached the limit of ", tw::kMaxPlans, " plans");
  auto* tree = const_cast<tw::Tree*>(find(name, like));
  if (!tree) {
    // No seed parts equal keys, and only a crafted bundle has many.
    size_t alike = 0;
    trees.find(key_of(name, like), [&](const tw::Tree&) { return ++alike, false; });
    if (alike > tw::kMaxEqualHashes) tw::fail(TW_ERROR_LIMIT, "too many signatures have one hash");
    tree = &owned_trees_.emplace_back();
    tree->target = name;
    tree->inputs = uint32_t(like.registers.size());
    for (const auto& tensor : like.tensors) tree->addresses.push_back(tw::Register(tensor.first_register));
    tree->example = like.values;
    tree->example_store = std::move(store);
    tree->signature = {arena_.copy(like.signature.begin(), like.signature.size()), like.signature.size()};
    trees.insert(key_of(name, like), tree);
  }
  plans_ += count;
  add(*tree, arena_);
  ++generation;
}

tw_function& tw_function::configured(const std::string& text, bool create) {
  const std::string key = tw::canonical(text);
  if (key.empty()) return *this;
  if (!configuration.empty())
    tw::fail(TW_ERROR_ARGUMENT, interface->name, " is already configured with ", configuration);
  std::lock_guard lock(mutex_);
  if (const auto known = configurations_.find(key); known != configurations_.end()) return *known->second;
  if (!create && !owner)
    tw::fail(TW_ERROR_NO_PLAN, interface->name, " was not saved with the configuration '", key,
             "'. It has: ", tw::keys_of(configurations_), ".");
  auto fresh = std::make_unique<tw_function>(interface, callees, owner);
  fresh->configuration = key;
  return *configurations_.emplace(key, std::move(fresh)).first->second;
}

tw_function& tw_bundle::find(const std::string& name) {
  const auto found = functions.find(name);
  if (found == functions.end())
    tw::fail(TW_ERROR_ARGUMENT, "the bundle has no function '", name, "'. It has: ", tw::keys_of(functions),
             ".");
  return *found->second;
}
