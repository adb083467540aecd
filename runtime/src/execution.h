// Runs one plan for one call.
#pragma once

#include "results.h"

namespace tw {

// What the embedding program lends to a call.
struct Host {
  void* stream = nullptr;
  const tw_allocator* allocator = nullptr;
  // Is called with the allocator's context before work that may block. No allocation follows it.
  void (*before_blocking)(void* context) = nullptr;
  // Is told of each argument that a launch may write to.
  void (*on_write)(const DLTensor* argument) = nullptr;
};

class Execution {
 public:
  Execution(Arguments& arguments, const Device& device) : arguments_(arguments), device_(device) {}

  // Evaluates the plan and picks each launch's binary. Returns false if a launch has none that suits; when
  // `exact`, a binary does not suit if the JIT could make a more specialised one.
  bool select(const Plan& plan, bool exact);
  // Checks, loads and allocates, and only then launches. `results` may be null.
  void run(const Host& host, tw_results* results);

  const Launch* unsuited = nullptr;  // why `select` last failed

 private:
  struct Step {
    const Launch* launch;
    const Binary* binary;
    tw_launch_info info;
    int64_t* operands;
    uint64_t scratch;  // its offset in the workspace
    size_t first_map;
  };
  struct alignas(128) TensorMap {
    char bytes[128];
  };

  void check_step(Step& step, const Host& host);
  void allocate_and_launch(const Scope& scope, const Host& host, tw_results* kept);
  void launch_all(const Scope& scope, const Host& host, tw_results* kept, uint64_t workspace);
  void encode_maps(Step& step, const tw_driver& driver);
  void launch(Step& step, const Scope& scope, uint64_t workspace);

  Arguments& arguments_;
  const Device& device_;
  const Plan* plan_ = nullptr;
  Scratch<Step, 8> steps_;
  Scratch<int64_t, 64> operands_;  // a pointer into new memory holds its offset until that is allocated
  Scratch<TensorMap, 4> maps_;
  int64_t workspace_bytes_ = 0;
  bool brief_ = true;  // no launch may block
};

}  // namespace tw
