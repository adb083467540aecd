#include "tree.h"

namespace tw {
namespace {

decltype(Leaf::parts) parts_of(const Plan* plan) {
  if (!plan || plan->launches.empty()) return {};
  const Launch& first = plan->launches[0];
  return {plan,
          &plan->provisional,
          plan->program.data(),
          plan->results.data(),
          first.grid,
          first.operands.data(),
          first.variants.data(),
          first.variants.empty() ? nullptr : first.variants[0].needs.data()};
}

}  // namespace

void Tree::graft(Path path) {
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
      questions_.emplace_back().guard = step.guard;
      link->store(&questions_.back(), std::memory_order_release);
    }
    Question& question = *link->load();
    node = step.value ? question.edges.find(uint64_t(*step.value)) : question.otherwise.load();
    if (node) continue;
    node = &nodes_.emplace_back();
    if (step.value) {
      question.edges.insert(uint64_t(*step.value), node);
    } else {
      question.otherwise.store(node, std::memory_order_release);
    }
  }
  leaves_.push_back(
      {parts_of(path.plan.get()), std::move(path.plan), std::move(path.refusal), node->leaf.load()});
  node->leaf.store(&leaves_.back(), std::memory_order_release);
}

std::string wanted_by(const Question& question, int64_t value) {
  const Guard& guard = *question.guard;
  if (guard.kind == Guard::kCondition)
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
