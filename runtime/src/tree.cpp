#include "tree.h"

namespace tw {

void Tree::graft(const Path& path, Arena& arena) {
  Node* node = &root_;
  for (const Path::Step& step : path.steps) {
    const auto asks_the_same = [&](const Guard& other) {
      return &other == step.guard.get() ||
             (other.kind == step.guard->kind && other.result == step.guard->result &&
              other.program == step.guard->program);
    };
    std::atomic<Question*>* link = &node->question;
    while (link->load() && !asks_the_same(*link->load()->guard)) link = &link->load()->next;
    if (!link->load()) {
      Question& fresh = questions_.emplace_back();
      fresh.guard = step.guard;
      fresh.program = arena.keep(step.guard->program);
      fresh.result = step.guard->result;
      fresh.kind = step.guard->kind;
      link->store(&fresh, std::memory_order_release);
    }
    Question& question = *link->load();
    node = step.value ? question.edge(*step.value) : question.otherwise.load();
    if (node) continue;
    node = arena.make<Node>();
    if (step.value) {
      const auto value = uint64_t(*step.value);
      question.edges.insert(value, node);
      if (value < 2) question.truth[value].store(node, std::memory_order_release);
    } else {
      question.otherwise.store(node, std::memory_order_release);
    }
  }
  const Leaf leaf{path.plan, path.refusal, node->leaf.load()};
  node->leaf.store(arena.copy(&leaf, 1), std::memory_order_release);
}

std::string wanted_by(const Question& question, int64_t value) {
  const Guard& guard = *question.guard;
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
