#include "selection.h"

namespace tw {
namespace {

// No plan that Python writes comes near these. They bound what a damaged one can ask for.
constexpr uint32_t kMaxCallDepth = 32, kMaxCalls = 1 << 20, kMaxTotalOperands = 1 << 26;
constexpr size_t kMostWalksKept = 64;

uint64_t properties_of(int64_t value) {
  return (value % 16 == 0) * kMultipleOf16 + (value == 1) * kOne + (value == int32_t(value)) * kFits32Bits;
}

const Binary* suitable(const Launch& launch, Span<uint64_t> properties, bool exact) {
  for (const Variant& variant : launch.variants) {
    const uint64_t strict = exact && !variant.prepared ? ~uint64_t(0) : 0, *needs = variant.needs;
    uint64_t differences = 0;
    for (const uint64_t word : properties) differences |= (*needs ^ word) & (*needs | strict), ++needs;
    if (!differences) return variant.binary;
  }
  return nullptr;
}

void pass_label(const Call& call, Step* step, const Step* end) {
  for (; call.label && step != end; ++step)
    if (!step->label) step->label = call.label;
}

[[noreturn, gnu::cold, gnu::noinline]] void mismatch() {
  fail(TW_ERROR_BUNDLE, "the bundle is damaged: a plan does not fit the function that it calls");
}

}  // namespace

inline Selection::Mark Selection::mark() const {
  return {uint32_t(arguments_.registers.size()), uint32_t(steps.size()), uint32_t(operands.size()),
          uint32_t(calls_.size())};
}

inline void Selection::rewind(const Mark& to) {
  arguments_.registers.shrink(to.registers);
  steps.shrink(to.steps);
  operands.shrink(to.operands);
  calls_.shrink(to.calls);
}

// Returns the frame's registers. Those that the program fills lie past the end of the list.
inline int64_t* Selection::evaluate(const Program& program, size_t inputs, const Frame& frame) {
  auto& all = arguments_.registers;
  if (all.size() != frame.first_register + inputs) mismatch();
  all.reserve(all.size() + program.size());
  int64_t* registers = all.begin() + frame.first_register;
  if (const char* problem = tw::evaluate(program, registers, inputs))
    fail(TW_ERROR_LIMIT, problem, " (", arguments_.describe(), ")");
  return registers;
}

inline bool Selection::add_launch(const Launch& launch, const int64_t* registers, DeadEnd& end) {
  const int64_t x = registers[launch.grid[0]], y = registers[launch.grid[1]], z = registers[launch.grid[2]];
  const auto within = [&](int64_t size, int axis) {
    if (uint64_t(size) > uint64_t(device_.info.max_grid[axis]))
      fail(TW_ERROR_LIMIT, "the grid of ", launch.kernel, " is (", x, ", ", y, ", ", z, "), but dimension ",
           axis, " must be 0 to ", device_.info.max_grid[axis], " (", arguments_.describe(), ")");
  };
  within(x, 0), within(y, 1), within(z, 2);
  if (!x || !y || !z) return true;

  const size_t first = operands.size();
  int64_t* value = operands.extend(launch.operands.size());
  memories.resize(operands.size());
  Memory* memory = memories.begin() + first;
  uint64_t properties[kMaxOperands / kOperandsInWord];
  size_t words = 0;
  for (const Operand *operand = launch.operands.begin(), *last = launch.operands.end(); operand != last;) {
    uint64_t word = 0;
    for (size_t shift = 0; shift < 64 && operand != last; shift += kPropertyBits, ++operand) {
      auto bits = uint64_t(registers[operand->value]);
      if (operand->base) bits += uint64_t(registers[operand->base]);
      *value++ = int64_t(bits);
      *memory++ = operand->memory;
      word |= (properties_of(int64_t(bits)) & operand->watched) << shift;
    }
    properties[words++] = word;
  }
  const Binary* binary = suitable(launch, {properties, words}, exact_);
  if (!binary) return end.unsuited = &launch, false;
  Step& step = *steps.extend(1);
  step.launch = &launch;
  step.binary = binary;
  step.label = launch.label;
  step.first_operand = uint32_t(first);
  step.info = {&binary->image->info(), nullptr, {uint32_t(x), uint32_t(y), uint32_t(z)}, 0, nullptr};
  return true;
}

// Puts the plan's own launches among those of its callees, whose pointers it then moves to its own memories.
[[gnu::noinline]] bool Selection::add_with_calls(const Plan& plan, const int64_t* registers,
                                                 const Frame& frame, DeadEnd& end) {
  const Called* called = calls_.begin() + frame.first_call;
  for (size_t index = 0; index < plan.calls.size(); ++index) {
    if (plan.calls[index].memories.size() != called[index].plan->memory_count) mismatch();
    if (called[index].plan->exclusive && !plan.exclusive) return false;
  }
  if (plan.launches.empty()) {
    for (size_t index = 0; index < plan.calls.size(); ++index)
      pass_label(plan.calls[index], steps.begin() + called[index].first_step,
                 steps.begin() + called[index].end_step);
  } else {
    const size_t first_copy = steps.size();
    size_t launched = 0;
    for (size_t index = 0; index <= plan.calls.size(); ++index) {
      const bool is_call = index < plan.calls.size();
      while (launched < (is_call ? plan.calls[index].position : plan.launches.size()))
        if (!add_launch(plan.launches[launched++], registers, end)) return false;
      if (!is_call) break;
      const size_t count = called[index].end_step - called[index].first_step;
      Step* copies = steps.extend(count);
      std::copy_n(steps.begin() + called[index].first_step, count, copies);
      pass_label(plan.calls[index], copies, copies + count);
    }
    const size_t count = steps.size() - first_copy;
    std::memmove(steps.begin() + frame.first_step, steps.begin() + first_copy, count * sizeof(Step));
    steps.shrink(frame.first_step + count);
  }
  for (const Call& call : plan.calls) {
    for (uint32_t at = called->first_operand; at < called->end_operand; ++at) {
      if (memories[at] == kNoMemory) continue;
      const Operand& place = call.memories[memories[at]];
      operands[at] = int64_t(uint64_t(operands[at]) + uint64_t(registers[place.value]));
      memories[at] = place.memory;
    }
    ++called;
  }
  return true;
}

// `known` has the results of the plan's program, if an earlier call has worked them out.
inline bool Selection::accept(const Plan& plan, const Frame& frame, DeadEnd& end, const int64_t* known) {
  if (exact_ && plan.provisional) {
    follows_inputs_ = false;
    if (!Scope(device_, stream_).capturing()) return false;
  }
  if (frame.caller && (plan.read_count || !frame.caller->edge(plan.form))) return false;
  if (calls_.size() != frame.first_call + plan.calls.size()) mismatch();
  auto& all = arguments_.registers;
  if (known) {
    all.reserve(all.size() + plan.program.size());
    std::copy_n(known, plan.program.size(), all.end());
  }
  const int64_t* registers = evaluate(known ? Program() : plan.program, plan.inputs, frame);
  const Mark before = mark();
  const auto add = [&](const Launch& launch) { return add_launch(launch, registers, end); };
  if (plan.calls.empty() ? std::all_of(plan.launches.begin(), plan.launches.end(), add)
                         : add_with_calls(plan, registers, frame, end))
    return true;
  return rewind(before), false;
}

inline const Plan* Selection::walk(const Node* node, const Frame& frame, uint32_t first_depth, DeadEnd& end) {
  // With `others`, a place stands for the question's edges other than the node.
  struct Place {
    const Node* node;
    const Question* question;
    uint32_t depth;
    bool others;
    Mark state;
  };
  Scratch<Place, 16> later;
  const Question* question = nullptr;
  for (uint32_t depth = first_depth;;) {
    for (;; ++depth) {
      if (node) {
        for (const Leaf* leaf = node->leaf.load(std::memory_order_acquire); leaf; leaf = leaf->older) {
          leaf->prefetch_plan();
          if (leaf->plan && accept(*leaf->plan, frame, end)) return reached_ = node, leaf->plan;
          if (!end.refusal) end.refusal = leaf->refusal;
        }
        question = node->question.load(std::memory_order_acquire);
      }
      if (!question) break;
      if (const Question* next = question->next.load(std::memory_order_acquire))
        later.push({nullptr, next, depth, false, mark()});
      if (question->kind >= Guard::kCall) {
        if (question->kind == Guard::kRead || !(node = call(*question, frame, depth, end))) break;
        continue;
      }
      int64_t value = evaluate(question->program, question->inputs, frame)[question->result];
      if (question->kind == Guard::kRequiresGrad) {
        follows_inputs_ = false;
        value = uint64_t(value) < arguments_.tensors.size() &&
                arguments_.tensors[size_t(value)].value->flags & kRequiresGrad;
      }
      node = question->edge(value);
      if (question->kind == Guard::kPreference && !exact_) {
        later.push({node, question, depth + 1, true, mark()});
        if (const Node* otherwise = question->otherwise.load(std::memory_order_acquire))
          later.push({otherwise, nullptr, depth + 1, false, mark()});
      } else if (!node && depth >= end.depth) {
        end.question = question, end.value = value, end.depth = depth;
      }
      if (!node) break;
    }
    Place place;
    do {
      if (!later.size()) return nullptr;
      place = later.pop();
      if (place.others)
        place.question->edges.for_each([&](uint64_t, const Node* edge) {
          if (edge != place.node) later.push({edge, nullptr, place.depth, false, place.state});
        });
    } while (place.others);
    rewind(place.state);
    node = place.node, question = place.question, depth = place.depth;
  }
}

// Does `walk`, for a tree that is one of many in a call, and so out of the processor's cache. A walk waits
// for one line after another. This first asks for all those of the latest, which it will mostly follow.
inline const Plan* Selection::walk_from_root(const Tree& tree, const Frame& frame, uint32_t depth,
                                             DeadEnd& end) {
  const Leaf* latest = tree.latest.load(std::memory_order_acquire);
  for (const void* place : latest ? latest->trail : Span<const void*>()) {
    __builtin_prefetch(place);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + 63));
  }
  const Plan* plan = walk(&tree.root, frame, depth, end);
  if (const Leaf* leaf = plan ? reached_->leaf.load(std::memory_order_acquire) : latest; leaf != latest)
    tree.latest.store(leaf, std::memory_order_release);
  return plan;
}

// Whether a walk that reached the node would do so again, now that some inputs have changed. `spared` counts
// the questions that did not have to be asked, less those that did.
inline bool Selection::still_leads_to(const Node* node, Changes changes, const Frame& frame, int& spared) {
  if (!node->above || !node->above->reads_so_far.sees(changes)) return true;
  auto& all = arguments_.registers;
  for (; const Question* question = node->above; node = question->node) {
    ++spared;
    if (!question->reads.sees(changes)) continue;
    spared -= 2;
    all.reserve(all.size() + question->program.size());
    int64_t* registers = all.begin() + frame.first_register;
    // An earlier question may be what keeps this one from dividing by zero, so a problem is no error here.
    if (question->kind > Guard::kPreference || tw::evaluate(question->program, registers, question->inputs) ||
        question->edge(registers[question->result]) != node)
      return false;
  }
  return true;
}

// Does `walk`, but first tries where the tree's walk with the most similar inputs has ended.
inline const Plan* Selection::walk_callee(const Tree& tree, const Frame& frame, uint32_t depth,
                                          DeadEnd& end) {
  const auto& all = arguments_.registers;
  const size_t count = all.size() - frame.first_register;
  if (count != tree.inputs) mismatch();
  const Walked* nearest = nullptr;
  Changes changes{};
  size_t fewest = SIZE_MAX;
  for (const Walked& walked : walked_) {
    if (walked.tree != &tree) continue;
    Changes found{};
    size_t differences = 0;
    for (size_t input = 0; input < count; ++input) {
      const int64_t flipped =
          all[frame.first_register + input] ^ walked_registers_[walked.first_register + input];
      if (flipped) found.any |= input_bit(input), ++differences;
      if (flipped & 15) found.in_low_bits |= input_bit(input);
    }
    if (differences < fewest) nearest = &walked, changes = found, fewest = differences;
  }
  int spared = 0;
  const Plan* plan;
  const bool is_known = nearest && !nearest->plan->reads.sees(changes);
  const int64_t* known = is_known ? walked_registers_.begin() + nearest->first_register + count : nullptr;
  if (nearest && still_leads_to(nearest->node, changes, frame, spared) &&
      accept(*nearest->plan, frame, end, known)) {
    if (spared >= 0) return nearest->plan;
    reached_ = nearest->node, plan = nearest->plan;
  } else {
    plan = walk_from_root(tree, frame, depth, end);
  }
  if (plan && plan->calls.empty() && walked_.size() < kMostWalksKept) {
    walked_.push({&tree, reached_, plan, walked_registers_.size()});
    const size_t registers = count + plan->program.size();
    std::copy_n(all.begin() + frame.first_register, registers, walked_registers_.extend(registers));
  }
  return plan;
}

// Selects a plan of the callee, appends the numbers of its results to the caller's registers, and returns the
// caller's node for their form.
[[gnu::noinline]] const Node* Selection::call(const Question& question, const Frame& frame, uint32_t depth,
                                              DeadEnd& end) {
  if (nesting_ == kMaxCallDepth || ++call_count_ > kMaxCalls || operands.size() > kMaxTotalOperands ||
      steps.size() > kMaxCalls)
    fail(TW_ERROR_LIMIT, "its nested calls are too many or too deep");
  const Guard& guard = *question.guard;
  const Mark before = mark();
  auto& all = arguments_.registers;
  evaluate(question.program, question.inputs, frame);
  all.extend(question.program.size());
  const Frame inner{&question, uint32_t(all.size()), before.steps, before.calls};
  int64_t* input = all.extend(kDeviceInputs + guard.arguments.size());
  input = std::copy_n(all.begin(), size_t(kDeviceInputs), input);
  for (const Register argument : guard.arguments) *input++ = all[frame.first_register + argument];

  DeadEnd inner_end;
  ++nesting_;
  const Plan* plan = walk_callee(*guard.callee, inner, depth + 1, inner_end);
  --nesting_;
  if (!plan) {
    if (!inner_end.question) inner_end.question = &question, inner_end.depth = depth;
    end.take(inner_end);
    return rewind(before), nullptr;
  }
  all.extend(plan->program.size());
  int64_t* output = all.extend(plan->outputs.size());
  for (const Register result : plan->outputs) *output++ = all[inner.first_register + result];
  std::memmove(all.begin() + before.registers, output - plan->outputs.size(),
               plan->outputs.size() * sizeof *output);
  all.shrink(before.registers + plan->outputs.size());
  calls_.shrink(before.calls);
  calls_.push({plan, before.steps, uint32_t(steps.size()), before.operands, uint32_t(operands.size())});
  return question.edge(plan->form);
}

inline void Selection::reset(bool exact) {
  exact_ = exact;
  walked_.shrink(0), walked_registers_.shrink(0);
  rewind({uint32_t(inputs_), 0, 0, 0});
}

inline const Plan* Selection::start(const Node* node, bool exact, DeadEnd& end) {
  return reset(exact), walk(node, {nullptr, 0, 0, 0}, 0, end);
}

[[gnu::noinline]] const Plan* Selection::recall_or_start(const Tree& tree, bool exact, DeadEnd& end) {
  auto& all = arguments_.registers;
  Selected::Key key{exact, Tree::grafts(), inputs_, exact};
  for (size_t input = 0; input < inputs_; ++input) key.hash = mix(key.hash, uint64_t(all[input]));
  bool is_repeat = false;
  if ((recalled = recent_->find(key, all.begin(), is_repeat))) {
    const auto copy = [](const auto& from, auto& to) {
      to.shrink(0);
      std::copy(from.begin(), from.end(), to.extend(from.size()));
    };
    copy(recalled->registers, all), copy(recalled->operands, operands);
    copy(recalled->memories, memories), copy(recalled->steps, steps);
    all.shrink(recalled->plan->inputs);
    return recalled->plan;
  }
  follows_inputs_ = true;
  reset(exact);
  // Room for a small model, which spares each list some doublings.
  all.reserve(4096), operands.reserve(4096), memories.reserve(4096), walked_registers_.reserve(2048);
  steps.reserve(128), calls_.reserve(128);
  const Plan* plan = walk_from_root(tree, {nullptr, 0, 0, 0}, 0, end);
  if (plan && is_repeat && follows_inputs_ && !plan->read_count) {
    unfinished.reset(new Selected{key,
                                  plan,
                                  {all.begin(), all.end() + plan->program.size()},
                                  {operands.begin(), operands.end()},
                                  {memories.begin(), memories.begin() + operands.size()},
                                  {steps.begin(), steps.end()},
                                  {},
                                  {}});
  }
  return plan;
}

const Plan* Selection::find(const Tree& tree, bool exact, DeadEnd& end) {
  recent_ = tree.recent.load(std::memory_order_acquire);
  return recent_ ? recall_or_start(tree, exact, end) : start(&tree.root, exact, end);
}

[[gnu::noinline]] void Selection::remember(Span<TensorMap> maps, Span<int64_t> addresses) {
  if (!unfinished) unfinished = std::make_shared<Selected>(*recalled);
  unfinished->maps.assign(maps.begin(), maps.end());
  unfinished->map_addresses.assign(addresses.begin(), addresses.end());
  recent_->keep(std::move(unfinished));
}

void Selection::add_values(const Plan& plan, Span<int64_t> values) {
  std::copy(values.begin(), values.end(), arguments_.registers.extend(values.size()));
  inputs_ = arguments_.registers.size();
  read_at_ = reached_, read_form_ = plan.form;
}

const Plan* Selection::find_next(bool exact, DeadEnd& end) {
  const Question* question = read_at_->question.load(std::memory_order_acquire);
  for (; question; question = question->next.load(std::memory_order_acquire))
    if (const Node* node = question->kind == Guard::kRead ? question->edge(read_form_) : nullptr)
      if (const Plan* plan = start(node, exact, end)) return plan;
  return nullptr;
}

}  // namespace tw
