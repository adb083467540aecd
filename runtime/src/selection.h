// Walks a function's tree, and the trees of the functions that it calls, to the launches of one call.
// Nothing is allocated or launched here.
#pragma once

#include "arguments.h"
#include "device.h"
#include "tree.h"

namespace tw {

class Selection {
 public:
  Selection(Arguments& arguments, const Device& device, void* stream)
      : arguments_(arguments), device_(device), stream_(stream), inputs_(arguments.registers.size()) {}

  // Returns the first plan whose guards hold and whose launches each have a binary, or null. The plan's
  // registers are then those of the arguments. An `exact` search takes no plan or binary that the JIT could
  // improve on: it treats preferences as it does other guards, so that a new bucket gets tuned.
  const Plan* find(const Tree& tree, bool exact, DeadEnd& end);
  // Takes the values that the plan last found has read. `find_next` then does `find` for what follows that
  // plan.
  void add_values(const Plan& plan, Span<int64_t> values);
  const Plan* find_next(bool exact, DeadEnd& end);

  Scratch<Step, 8> steps;         // with those of the callees in their places
  Scratch<int64_t, 64> operands;  // a pointer into new memory holds its offset until that is allocated
  Scratch<Memory, 64> memories;   // of each operand, as the outermost plan numbers them
  // Set by `find`: the recent call that it has copied, or else a record that it wants `remember` to complete.
  std::shared_ptr<const Selected> recalled;
  std::shared_ptr<Selected> unfinished;
  // Keeps this call among the recent ones, with its tensor maps.
  void remember(Span<TensorMap> maps, Span<int64_t> addresses);

 private:
  // How much of each list is in use. A walk goes back to one to try another edge.
  struct Mark {
    uint32_t registers, steps, operands, calls;
  };
  // One function's walk. Its registers and steps are the last in their lists.
  struct Frame {
    const Question* caller;  // null in the outermost
    uint32_t first_register, first_step, first_call;
  };
  // A call whose plan has been selected, while its caller's is not known yet.
  struct Called {
    const Plan* plan;
    uint32_t first_step, end_step, first_operand, end_operand;
  };
  // Where a callee's walk has ended, and for which inputs. A model's later layers mostly end there too.
  struct Walked {
    const Tree* tree;
    const Node* node;
    const Plan* plan;
    size_t first_register;  // of its inputs, and then those of the plan's program
  };

  void reset(bool exact);
  const Plan* start(const Node* node, bool exact, DeadEnd& end);
  const Plan* recall_or_start(const Tree& tree, bool exact, DeadEnd& end);
  Mark mark() const;
  void rewind(const Mark& to);
  int64_t* evaluate(const Program& program, size_t inputs, const Frame& frame);
  const Plan* walk(const Node* node, const Frame& frame, uint32_t depth, DeadEnd& end);
  const Plan* walk_from_root(const Tree& tree, const Frame& frame, uint32_t depth, DeadEnd& end);
  const Plan* walk_callee(const Tree& tree, const Frame& frame, uint32_t depth, DeadEnd& end);
  bool still_leads_to(const Node* node, Changes changes, const Frame& frame, int& spared);
  const Node* call(const Question& question, const Frame& frame, uint32_t depth, DeadEnd& end);
  bool accept(const Plan& plan, const Frame& frame, DeadEnd& end, const int64_t* known = nullptr);
  bool add_launch(const Launch& launch, const int64_t* registers, DeadEnd& end);
  bool add_with_calls(const Plan& plan, const int64_t* registers, const Frame& frame, DeadEnd& end);

  Arguments& arguments_;
  const Device& device_;
  void* stream_;
  size_t inputs_;
  bool exact_ = false;
  bool follows_inputs_;  // the walk has depended on nothing but the registers
  RecentCalls* recent_;
  uint32_t nesting_ = 0, call_count_ = 0;
  Scratch<Called, 8> calls_;
  const Node* reached_;  // by the latest walk that found a plan
  const Node* read_at_;  // that of the latest plan which has read, with its `form`
  int64_t read_form_;
  Scratch<Walked, 16> walked_;
  Scratch<int64_t, 1> walked_registers_;
};

}  // namespace tw
