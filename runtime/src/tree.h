// A function's plans for one target and signature, under the questions that its host code asked.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory_resource>
#include <optional>

#include "arguments.h"
#include "plan.h"

namespace tw {

struct Guard {
  // A preference selects a tuned plan, and any of its edges leads to right results.
  enum Kind : uint8_t { kCondition, kInteger, kReal, kPreference } kind;
  Program program;
  Register result;
  std::string text, origin;
};

struct Refusal {
  std::string type, message;
};

// One run of the host code. A step with no value is a preference's default.
struct Path {
  struct Step {
    std::shared_ptr<const Guard> guard;
    std::optional<int64_t> value;
  };
  std::vector<Step> steps;
  std::unique_ptr<const Plan> plan;
  std::optional<Refusal> refusal;
};

struct Question;

struct Leaf {
  // Where the parts of the plan lie. A plan that has left the cache is then fetched all at once, and not
  // pointer by pointer.
  std::array<const void*, 8> parts;
  std::unique_ptr<const Plan> plan;
  std::optional<Refusal> refusal;
  const Leaf* older;
};

// Pure host code gives a node one question or leaves. Merged bundles may give it more, which are tried in
// turn.
struct Node {
  std::atomic<const Leaf*> leaf{nullptr};
  std::atomic<Question*> question{nullptr};
};

struct Question {
  std::shared_ptr<const Guard> guard;
  Table<Node> edges;
  std::atomic<Node*> otherwise{nullptr};
  std::atomic<Question*> next{nullptr};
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
  void graft(Path path);

  // Offers `accept` each plan whose guards hold until it takes one. An `exact` walk treats preferences as it
  // does other guards, so that the JIT gets to tune a new bucket.
  template <class Accept>
  bool walk(Arguments& arguments, bool exact, DeadEnd& end, Accept accept) const;

  std::string target, description;
  std::vector<uint64_t> signature;

 private:
  Node root_;
  std::pmr::monotonic_buffer_resource arena_;  // keeps what a walk reads on few pages
  std::pmr::deque<Node> nodes_{&arena_};
  std::pmr::deque<Question> questions_{&arena_};
  std::pmr::deque<Leaf> leaves_{&arena_};
};

template <class Accept>
bool Tree::walk(Arguments& arguments, bool exact, DeadEnd& end, Accept accept) const {
  // With `others`, a place stands for the question's edges other than the node.
  struct Place {
    const Node* node;
    const Question* question;
    uint32_t depth;
    bool others;
  };
  Scratch<Place, 16> later;
  for (later.push({&root_, nullptr, 0, false}); later.size();) {
    auto [node, question, depth, others] = later.pop();
    if (others) {
      question->edges.for_each([&, taken = node, below = depth](uint64_t, const Node* edge) {
        if (edge != taken) later.push({edge, nullptr, below, false});
      });
      continue;
    }
    for (;; ++depth) {
      if (node) {
        for (const Leaf* leaf = node->leaf.load(std::memory_order_acquire); leaf; leaf = leaf->older) {
          for (const void* part : leaf->parts) __builtin_prefetch(part);
          if (leaf->plan && accept(*leaf->plan)) return true;
          if (leaf->refusal && !end.refusal) end.refusal = &*leaf->refusal;
        }
        question = node->question.load(std::memory_order_acquire);
      }
      if (!question) break;
      if (const Question* next = question->next.load(std::memory_order_acquire))
        later.push({nullptr, next, depth, false});
      const Guard& guard = *question->guard;
      const int64_t value = evaluate_for(guard.program, arguments)[guard.result];
      node = question->edges.find(uint64_t(value));
      if (guard.kind == Guard::kPreference && !exact) {
        later.push({node, question, depth + 1, true});
        if (const Node* otherwise = question->otherwise.load(std::memory_order_acquire))
          later.push({otherwise, nullptr, depth + 1, false});
      } else if (!node && depth >= end.depth) {
        end = {end.refusal, question, value, depth};
      }
      if (!node) break;
    }
  }
  return false;
}

// "x.shape[1] <= 8192 (kernels.py:14)": what the call lacked to pass the question.
std::string wanted_by(const Question& question, int64_t value);

}  // namespace tw
