// A function's plans for one target and signature, under the questions that its host code asked.
#pragma once

#include <atomic>
#include <deque>
#include <optional>

#include "arguments.h"
#include "plan.h"
#include "value_store.h"

namespace tw {

struct Guard {
  // A preference selects a tuned plan, and any of its edges leads to right results. For kRequiresGrad, the
  // program gives the number of the tensor argument that is asked about.
  enum Kind : uint8_t { kCondition, kInteger, kReal, kPreference, kRequiresGrad } kind;
  std::vector<Instruction> program;
  Register result;
  std::string text, origin;
};

struct Refusal {
  std::string_view type, message;
};

// One run of the host code. A step with no value is a preference's default.
struct Path {
  struct Step {
    std::shared_ptr<const Guard> guard;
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
};

// Pure host code gives a node one question or leaves. Merged bundles may give it more, which are tried in
// turn.
struct Node {
  std::atomic<const Leaf*> leaf{nullptr};
  std::atomic<Question*> question{nullptr};
};

struct Question {
  Node* edge(int64_t value) const {
    return uint64_t(value) < 2 ? truth[value].load(std::memory_order_acquire) : edges.find(uint64_t(value));
  }
  // These three are the guard's, kept where a walk reads them.
  Program program;
  Register result;
  Guard::Kind kind;
  std::atomic<Node*> truth[2] = {};  // the edges for 0 and 1 once more, which spares a condition the table
  std::atomic<Question*> next{nullptr};
  std::atomic<Node*> otherwise{nullptr};
  Table<Node> edges;
  std::shared_ptr<const Guard> guard;
};

// Where a walk ended, when it found no plan.
struct DeadEnd {
  const Refusal* refusal = nullptr;
  const Question* question = nullptr;  // the deepest that had no edge for its `value`
  int64_t value = 0;
  uint32_t depth = 0;
};

class Tree {
 public:
  // The caller excludes other grafts. Walks may go on meanwhile.
  void graft(const Path& path, Arena& arena);

  // Offers `accept` each plan whose guards hold until it takes one. An `exact` walk treats preferences as it
  // does other guards, so that the JIT gets to tune a new bucket.
  template <class Accept>
  bool walk(Arguments& arguments, bool exact, DeadEnd& end, const Accept& accept) const;

  const std::string* target;  // interned
  Span<uint64_t> signature;
  std::string description;
  const tw_value* example;  // a value with that signature for each parameter
  ValueStore example_store;

 private:
  Node root_;
  std::deque<Question> questions_;
};

template <class Accept>
bool Tree::walk(Arguments& arguments, bool exact, DeadEnd& end, const Accept& accept) const {
  // With `others`, a place stands for the question's edges other than the node.
  struct Place {
    const Node* node;
    const Question* question;
    uint32_t depth;
    bool others;
  };
  Scratch<Place, 16> later;
  for (Place place{&root_, nullptr, 0, false};; place = later.pop()) {
    auto [node, question, depth, others] = place;
    if (others)
      question->edges.for_each([&, taken = node, below = depth](uint64_t, const Node* edge) {
        if (edge != taken) later.push({edge, nullptr, below, false});
      });
    for (; !others; ++depth) {
      if (node) {
        for (const Leaf* leaf = node->leaf.load(std::memory_order_acquire); leaf; leaf = leaf->older) {
          leaf->prefetch_plan();
          if (leaf->plan && accept(*leaf->plan)) return true;
          if (!end.refusal) end.refusal = leaf->refusal;
        }
        question = node->question.load(std::memory_order_acquire);
      }
      if (!question) break;
      if (const Question* next = question->next.load(std::memory_order_acquire))
        later.push({nullptr, next, depth, false});
      int64_t value = evaluate_for(question->program, arguments)[question->result];
      if (question->kind == Guard::kRequiresGrad)
        value = uint64_t(value) < arguments.tensors.size() &&
                arguments.tensors[size_t(value)].value->flags & kRequiresGrad;
      node = question->edge(value);
      if (question->kind == Guard::kPreference && !exact) {
        later.push({node, question, depth + 1, true});
        if (const Node* otherwise = question->otherwise.load(std::memory_order_acquire))
          later.push({otherwise, nullptr, depth + 1, false});
      } else if (!node && depth >= end.depth) {
        end = {end.refusal, question, value, depth};
      }
      if (!node) break;
    }
    if (!later.size()) return false;
  }
}

// "x.shape[1] <= 8192 (kernels.py:14)": what the call lacked to pass the question.
std::string wanted_by(const Question& question, int64_t value);

}  // namespace tw
