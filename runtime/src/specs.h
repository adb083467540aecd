// The specs that a function was prepared for, and the check of a call against them.
#pragma once

#include "arena.h"
#include "device.h"

struct tw_function;

namespace tw {

struct Arguments;

// A `tw.Dim`.
struct Dim {
  std::string_view name;
  int64_t min, max, multiple_of;
};

// What a size, a stride or a number must be.
struct Extent {
  enum Kind : uint8_t { kAny, kFixed, kDim } kind;
  int64_t value;  // the number, or the index of a Dim
};

// The spec of one tensor or number.
struct Spec {
  int32_t rank;  // -1 for a number, which has one extent
  bool contiguous, own_memory;
  uint32_t element_bytes;
  Span<Extent> extents;  // the sizes, and then the strides if they are listed
};

// The calls that one `prepare` allows, for one signature.
struct PreparedRange {
  Span<Dim> dims;
  Span<Spec> specs;  // in the order of the registers
  bool tuned;        // the JIT must not try to better its plans
  const PreparedRange* older;
};

// Specs hold on every device. A function keeps them in the trees of this target, which have no plans.
const std::string* any_target();

// Appends the tensors and numbers in a value, in the order of their registers.
void list_leaves(const tw_value& value, std::vector<const tw_value*>& leaves);

// Returns whether a call is in a range that was tuned ahead. If the function is strict, it fails for a call
// that is in no range.
bool check_specs(const tw_function& function, const Arguments& arguments);

}  // namespace tw
