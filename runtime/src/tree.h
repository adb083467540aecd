// A function's plans for one target and signature, under the questions that its host code asked.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>

#include "arguments.h"
#include "plan.h"
#include "recent_calls.h"
#include "specs.h"
#include "table.h"
#include "value_store.h"

namespace tw {

class Tree;

struct Guard {
  // A preference selects a tuned plan, and any of its edges leads to right results. For kRequiresGrad, the
  // program gives the number of the tensor argument that is asked about. A call asks what form the results of
  // a nested function have. A read is asked only once the plan at its node has run.
  enum Kind : uint8_t { kCondition, kInteger, kReal, kPreference, kRequiresGrad, kCall, kRead } kind;
  uint32_t inputs;  // the registers that are filled before its program runs
  Program program;
  Register result;
  const Tree* callee;
  Span<Register> arguments;  // the callee's inputs, after the device's
  std::string_view text, origin;
  Reads reads;  // set by `Tree::keep`
};

struct Refusal {
  std::string_view type, message;
};

// One run of the host code. A step with no value is a preference's default.
struct Path {
  struct Step {
    const Guard* guard;
    std::optional<int64_t> value;
  };
  std::vector<Step> steps;
  const Plan* plan = nullptr;
  const Refusal* refusal = nullptr;
};

struct Question;

struct Leaf {
  // The plan lies just before its leaf.
  void prefetch_plan() const {
    for (uintptr_t line = 1; line <= 7; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(this) - 64 * line));
  }
  const Plan* plan;
  const Refusal* refusal;
  const Leaf* older;
  Span<const void*> trail;  // what a walk to it reads: each node, its question and that one's program
};

// Pure host code gives a node one question or leaves. Merged bundles may give it more, which are tried in
// turn.
struct Node {
  std::atomic<const Leaf*> leaf{nullptr};
  std::atomic<Question*> question{nullptr};
  const Question* above = nullptr;  // the question that leads here
};

struct Question {
  Node* edge(int64_t value) const {
    return uint64_t(value) < 2 ? truth[value].load(std::memory_order_acquire) : edges.find(uint64_t(value));
  }
  // These four are the guard's, kept where a walk reads them.
  Program program;
  uint32_t inputs;
  Register result;
  Guard::Kind kind;
  std::atomic<Node*> truth[2] = {};  // the edges for 0 and 1 once more, which spares a condition the table
  std::atomic<Question*> next{nullptr};
  std::atomic<Node*> otherwise{nullptr};
  Table<Node> edges;
  const Guard* guard;
  const Node* node;           // where it is asked
  Reads reads, reads_so_far;  // for its answer, and for those of the questions above it too
  Question* last = this;      // of its node's questions, if it is the first
};

// Where a walk ended, when it found no plan.
struct DeadEnd {
  // Keeps the more telling parts of two.
  void take(const DeadEnd& other);

  const Refusal* refusal = nullptr;
  const Launch* unsuited = nullptr;    // it had no binary for the call
  const Question* question = nullptr;  // the deepest that had no edge for its `value`
  int64_t value = 0;
  uint32_t depth = 0;
};

// Its writers exclude each other. Walks (selection.h) may go on meanwhile.
class Tree {
 public:
  // Returns the tree's own copy of a guard. Guards that ask the same have one copy.
  const Guard* keep(const Guard& guard, Arena& arena);
  // The path's guards come from `keep`.
  void graft(const Path& path, Arena& arena);
  // Counts the grafts on all trees, since one on a callee's may change what its callers select.
  static uint64_t grafts();

  Node root;
  std::atomic<RecentCalls*> recent{nullptr};         // only if it has call steps
  const std::string* target;                         // interned
  mutable std::atomic<const Leaf*> latest{nullptr};  // only if it has call steps or is called
  uint32_t inputs;                                   // the registers that the device and the arguments fill
  std::vector<Register> addresses;  // of each memory that it is given; 0 for a buffer of its caller
  // These are not set for a nested function.
  Span<uint64_t> signature;
  const tw_value* example;  // a value with that signature for each parameter
  ValueStore example_store;
  std::atomic<const PreparedRange*> ranges{nullptr};  // the latest first; only for `any_target`

 private:
  Question& question_at(Node& node, const Guard& guard);

  std::unique_ptr<RecentCalls> recent_;
  std::deque<Question> questions_;
  std::map<std::vector<uint64_t>, const Guard*> guards_;
  std::map<std::pair<const Node*, const Guard*>, Question*> later_questions_;  // all but each node's first
};

// "x.shape[1] <= 8192 (kernels.py:14)": what the call lacked to pass the question.
std::string wanted_by(const Question& question, int64_t value);

}  // namespace tw
