// Functions, and the bundles that hold them.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "tree.h"
#include "value_store.h"

namespace tw {

constexpr size_t kMaxPlans = 1 << 14;  // in one function; refusals count too

class Captured;

struct Interface {
  std::string name, doc;
  std::vector<std::string> parameters, kinds;  // only Python has a use for the doc and the kinds
  std::vector<tw_value> defaults;              // TW_DEFAULT where there is none
  ValueStore store;
  std::shared_ptr<Captured> captured;  // if set, it is the last parameter, which callers do not see
  size_t visible() const { return parameters.size() - bool(captured); }
};

// The trees of nested functions, by name. The functions of a bundle share them.
struct Callees {
  std::mutex mutex;  // for readers of manifests; walks hold pointers to the trees
  Arena arena;
  std::map<std::string, Tree, std::less<>> trees;
};

struct Host;

struct Miss {
  tw_function& function;  // whose trees were walked
  const Arguments& arguments;
  const Device& device;
  const Host& host;
  uint64_t generation;  // of the function, before the walk that missed
  Span<int64_t> read;   // the values that the call has read so far
};

// Makes and grafts a plan, or throws. It runs with no lock held.
using MissHandler = void (*)(const Miss&);
TW_API void set_miss_handler(MissHandler handler);
MissHandler miss_handler();

}  // namespace tw

struct TW_API tw_function {
  tw_function(std::shared_ptr<const tw::Interface> declared, std::shared_ptr<tw::Callees> nested,
              void* traced_by = nullptr)
      : interface(std::move(declared)), callees(std::move(nested)), owner(traced_by) {}

  // Has `add` graft `count` paths on to the tree with the signature of `like`, in the arena that it is given.
  // A new tree takes over `store`, which holds the values of `like`.
  void graft(const std::string& target, const tw::Arguments& like, tw::ValueStore& store, size_t count,
             const std::function<void(tw::Tree&, tw::Arena&)>& add);
  const tw::Tree* find(const std::string* target, const tw::Arguments& arguments) const {
    return trees.find(key_of(target, arguments), [&](const tw::Tree& tree) {
      if (tree.target != target || tree.signature.size() != arguments.signature.size()) return false;
      const uint64_t* given = arguments.signature.begin();
      for (const uint64_t word : tree.signature)
        if (word != *given++) return false;
      return true;
    });
  }
  // Fails for a configuration that has no plans, unless `create` is set or the JIT can make them.
  tw_function& configured(const std::string& text, bool create);

  const std::shared_ptr<const tw::Interface> interface;
  const std::shared_ptr<tw::Callees> callees;
  void* const owner;          // the Python function that can trace it, or null
  std::string configuration;  // "block=512,warps=4"; empty for the function as written
  tw::Table<tw::Tree> trees;
  std::atomic<uint64_t> generation{0};
  // A Python function keeps its plans in one tw_function for each state of its globals. Its handle has no
  // plans of its own, and names here the one that C callers get.
  std::atomic<tw_function*> current{nullptr};
  tw_function& holder() {
    tw_function* other = current.load(std::memory_order_acquire);
    return other ? *other : *this;
  }
  // The function that has the specs. For those that hold a Python function's plans, it is that one's handle.
  const tw_function* front = this;
  std::atomic<bool> is_strict{false};       // of the front: a call must fit the specs
  std::atomic<bool> is_tuned_ahead{false};  // of a holder: it has the plans of the front's tuned ranges

 private:
  static uint64_t key_of(const std::string* target, const tw::Arguments& arguments) {
    return reinterpret_cast<uintptr_t>(target) ^ arguments.hash;
  }

  std::mutex mutex_;
  size_t plans_ = 0;
  tw::Arena arena_;
  std::deque<tw::Tree> owned_trees_;
  std::map<std::string, std::unique_ptr<tw_function>> configurations_;
};

struct TW_API tw_bundle {
  tw_bundle() = default;
  tw_bundle(const tw_bundle&) = delete;
  tw_function& find(const std::string& name);
  std::map<std::string, std::unique_ptr<tw_function>> functions;
  std::vector<std::shared_ptr<const tw::Interface>> interfaces;  // in the order of the file
};
