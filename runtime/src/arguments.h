// A call's arguments, split into what selects a tree and what its expressions read.
#pragma once

#include <string>
#include <vector>

#include "error.h"
#include "program.h"
#include "scratch.h"

namespace tw {

constexpr int kMaxNesting = 16;
constexpr size_t kMaxValues = 1 << 16;

// A flag for tensors, beside TW_READ_ONLY, that only the Python extension sets.
constexpr uint16_t kRequiresGrad = 1 << 15;
// Another, for those that a bundle holds.
constexpr uint16_t kConstant = 1 << 14;

// The registers that come before the arguments' own.
enum : size_t { kMultiprocessors, kDeviceModel, kDeviceInputs };

struct TW_API Arguments {
  // `names` are for messages, and there is a value for each.
  Arguments(const std::vector<std::string>& names, const tw_value* values);

  // Gives dimensions of size 1, and empty tensors, the strides of a row-major tensor. No address changes.
  // Returns whether a stride did.
  bool normalise_strides();

  // "x: float32[8, 4], alpha: 0.5"; without `sizes`, "x: 2-D float32, alpha: float".
  std::string describe(bool sizes = true) const;
  // "x", or "weights['up'][0]".
  std::string name_of(const tw_value* wanted) const;

  const std::vector<std::string>& names;
  const tw_value* values;
  Scratch<uint64_t, 32> signature;  // kinds, dtypes, ranks, bools, strings and lengths
  uint64_t hash = 0;                // of the signature
  Scratch<int64_t, 192> registers;  // each tensor's address, sizes and strides, and each number
  struct Tensor {
    const tw_value* value;
    size_t first_register;
  };
  Scratch<Tensor, 16> tensors;

 private:
  void add(const tw_value& value, int depth);
  void add_tensor(const tw_value& value);
  void sign(uint64_t word);
  template <class... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const tw_value& value, Parts... cause) const {
    fail(TW_ERROR_ARGUMENT, name_of(&value), " ", cause...);
  }
  size_t count_ = 0;
};

// "2-D float32", "int" or "'mean'": the part of a value that selects a tree.
std::string signature_text(const tw_value& value);

}  // namespace tw
