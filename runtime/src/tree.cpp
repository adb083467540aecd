#include "tree.h"

#include <utility>

namespace tw {
namespace {

std::atomic<uint64_t> graft_count{0};

Reads reads_of(const Guard& guard) {
  if (guard.kind >= Guard::kCall) return {};
  if (guard.result < guard.inputs) return {input_bit(guard.result), input_bit(guard.result)};
  return tw::reads_of(guard.program, guard.inputs)[guard.result - guard.inputs];
}

}  // namespace

void DeadEnd::take(const DeadEnd& other) {
  if (!refusal) refusal = other.refusal;
  if (other.unsuited) unsuited = other.unsuited;
  if (other.question && other.depth >= depth)
    question = other.question, value = other.value, depth = other.depth;
}

const Guard* Tree::keep(const Guard& guard, Arena& arena) {
  std::vector<uint64_t> key{guard.kind, guard.inputs, guard.result,
                            reinterpret_cast<uintptr_t>(guard.callee)};
  for (const Instruction& step : guard.program)
    key.insert(key.end(), {uint64_t(step.operation) << 32 | step.a, uint64_t(step.b) << 32 | step.c});
  key.insert(key.end(), guard.arguments.begin(), guard.arguments.end());
  const Guard*& kept = guards_[std::move(key)];
  if (!kept) {
    Guard copy = guard;
    copy.text = arena.keep(guard.text), copy.origin = arena.keep(guard.origin);
    copy.arguments = {arena.copy(guard.arguments.begin(), guard.arguments.size()), guard.arguments.size()};
    copy.program = {arena.copy(guard.program.begin(), guard.program.size()), guard.program.size()};
    copy.reads = reads_of(guard);
    kept = arena.copy(&copy, 1);
  }
  return kept;
}

Question& Tree::question_at(Node& node, const Guard& guard) {
  Question* first = node.question.load();
  if (first && first->guard == &guard) return *first;
  if (const auto known = later_questions_.find({&node, &guard}); known != later_questions_.end())
    return *known->second;
  Question& fresh = questions_.emplace_back();
  fresh.guard = &guard, fresh.node = &node, fresh.reads = guard.reads;
  fresh.reads_so_far = node.above ? guard.reads | node.above->reads_so_far : guard.reads;
  fresh.program = guard.program, fresh.inputs = guard.inputs, fresh.result = guard.result,
  fresh.kind = guard.kind;
  if (first) later_questions_[{&node, &guard}] = &fresh;
  (first ? std::exchange(first->last, &fresh)->next : node.question).store(&fresh, std::memory_order_release);
  return fresh;
}

void Tree::graft(const Path& path, Arena& arena) {
  Node* node = &root;
  std::vector<const void*> trail;
  for (const Path::Step& step : path.steps) {
    if (step.guard->kind == Guard::kCall && !recent_) {
      recent_ = std::make_unique<RecentCalls>();
      recent.store(recent_.get(), std::memory_order_release);
    }
    Question& question = question_at(*node, *step.guard);
    trail.insert(trail.end(), {node, &question, question.program.begin()});
    node = step.value ? question.edge(*step.value) : question.otherwise.load();
    if (node) continue;
    node = arena.make<Node>();
    node->above = &question;
    if (step.value) {
      const auto value = uint64_t(*step.value);
      question.edges.insert(value, node);
      if (value < 2) question.truth[value].store(node, std::memory_order_release);
    } else {
      question.otherwise.store(node, std::memory_order_release);
    }
  }
  Leaf* leaf = arena.make<Leaf>();  // first, so that it lies close to its plan
  *leaf = {path.plan, path.refusal, node->leaf.load(), arena.keep(trail)};
  node->leaf.store(leaf, std::memory_order_release);
  ++graft_count;
}

uint64_t Tree::grafts() { return graft_count.load(); }

std::string wanted_by(const Question& question, int64_t value) {
  const Guard& guard = *question.guard;
  if (guard.kind == Guard::kCall)
    return join(guard.text, " to have a plan, and results of a form that its caller has one for (",
                guard.origin, ")");
  if (guard.kind == Guard::kCondition || guard.kind == Guard::kRequiresGrad)
    return join(value ? "not (" : "", guard.text, value ? ")" : "", " (", guard.origin, ")");
  const auto show = [&](int64_t bits) {
    return guard.kind == Guard::kReal ? join(bit_cast<double>(bits)) : join(bits);
  };
  std::vector<int64_t> known;
  question.edges.for_each([&](uint64_t edge, const Node*) { known.push_back(int64_t(edge)); });
  std::sort(known.begin(), known.end());
  std::string list;
  for (size_t index = 0; index < known.size(); ++index) {
    if (index < 4 || index + 2 >= known.size()) {
      list += (index ? ", " : "") + show(known[index]);
    } else if (index == 4) {
      list += ", ...";
    }
  }
  return join(guard.text, " to be ", known.size() > 1 ? "one of " : "", list, " but it is ", show(value),
              " (", guard.origin, ")");
}

}  // namespace tw
