// Straight-line code over 64-bit registers: how a bundle states its expressions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "arena.h"

namespace tw {

// Each with its number of operands. docs/bundle-format.md defines them.
// clang-format off
#define TW_OPERATIONS(X) \
  X(constant, 0) X(add, 2) X(sub, 2) X(mul, 2) X(floordiv, 2) \
  X(mod, 2) X(min, 2) X(max, 2) X(bit_and, 2) X(bit_or, 2) \
  X(bit_xor, 2) X(shift_left, 2) X(shift_right, 2) X(next_power_of_2, 1) X(bit_length, 1) \
  X(eq, 2) X(lt, 2) X(select, 3) X(bucket, 2) X(to_float, 1) \
  X(floor, 1) X(ceil, 1) X(fadd, 2) X(fsub, 2) X(fmul, 2) \
  X(fdiv, 2) X(fpow, 2) X(feq, 2) X(flt, 2)
// clang-format on

enum class Operation : uint8_t {
#define TW_NAME(name, operands) name,
  TW_OPERATIONS(TW_NAME)
#undef TW_NAME
};

using Register = uint32_t;

struct Instruction {
  Operation operation;
  Register a, b, c;  // a constant keeps its low half in `a` and its high half in `b`
};

// The call's inputs are the first registers, and each instruction sets the next.
using Program = Span<Instruction>;

// Returns null, or what went wrong.
const char* evaluate(const Program& program, int64_t* registers, size_t inputs);

inline uint64_t input_bit(size_t input) { return uint64_t(1) << std::min<size_t>(input, 63); }

// The inputs in which two calls differ, each as its `input_bit`.
struct Changes {
  uint64_t any, in_low_bits;  // the low bits are the remainder by 16
};

// The inputs that some results depend on. Of an address, that is usually the low bits alone.
struct Reads {
  uint64_t any, high_bits;
  bool sees(Changes changes) const { return (high_bits & changes.any) | (any & changes.in_low_bits); }
  Reads operator|(Reads other) const { return {any | other.any, high_bits | other.high_bits}; }
};

// Returns what each register depends on, from the program's first on.
std::vector<Reads> reads_of(const Program& program, size_t inputs);

// Returns the operation's number of operands, or -1 for an unknown name.
int find_operation(std::string_view name, Operation& operation);

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace tw
