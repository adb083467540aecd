// The memory that a call allocates, and the value that it returns.
#pragma once

#include "arguments.h"
#include "plan.h"
#include "value_store.h"

namespace tw {

// Uses the caller's allocator, or else the driver's.
class Heap {
 public:
  struct Block {
    void *data, *handle;
  };
  void bind(const Scope& scope, const Device& device, const tw_allocator* allocator);
  Block allocate(const Scope& scope, const DLTensor& wanted, int64_t bytes, bool is_result) const;
  // Enters the call's context again if there is no `scope`.
  TW_API void release(const Block& block, const Scope* scope) const noexcept;

 private:
  const Device* device_ = nullptr;
  tw_allocator allocator_{};
  void *stream_ = nullptr, *context_ = nullptr;
};

struct ResultTensor {
  DLTensor tensor;            // first, so that a result's tensor leads back here
  const DLTensor* argument;   // the memory is this argument's,
  const Heap::Block* buffer;  // or this buffer's
  bool view;
  int64_t offset;  // of a view, in bytes from its memory's first element
  int64_t shape[TW_MAX_RANK], strides[TW_MAX_RANK];

  void lay_out(const Layout& layout, const int64_t* registers, DLDevice device);
};

}  // namespace tw

struct TW_API tw_results {
  tw_results() {}
  ~tw_results() {
    for (const tw::Heap::Block& block : buffers) heap.release(block, nullptr);
  }
  // The plan's buffers have been allocated.
  void fill(const tw::Plan& plan, const tw::Arguments& arguments, DLDevice device);

  tw::Heap heap;
  tw::Scratch<tw::Heap::Block, 4> buffers;
  tw::Scratch<tw_value, 4> values;  // the root first
  tw::Scratch<tw::ResultTensor, 2> tensors;
  tw::ValueStore store;
};
