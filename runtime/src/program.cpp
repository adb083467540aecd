#include "program.h"

#include <algorithm>
#include <cmath>

#include "table.h"

namespace tw {
namespace {

constexpr const char* kOverflow = "an integer in the host code overflows 64 bits";
constexpr const char* kZeroDivision = "the host code divides by zero";
constexpr const char* kNegativeShift = "the host code shifts by a negative count";

int64_t bit_length(int64_t value) {
  const uint64_t magnitude = value < 0 ? 0 - uint64_t(value) : uint64_t(value);
  return magnitude ? 64 - __builtin_clzll(magnitude) : 0;
}

const char* divide(int64_t a, int64_t b, bool remainder, int64_t& out) {
  if (b == 0) return kZeroDivision;
  if (b > 0 && (b & (b - 1)) == 0) {  // tile sizes: spares a division of some 20 cycles
    out = remainder ? a & (b - 1) : a >> __builtin_ctzll(uint64_t(b));
  } else if (b == -1) {
    if (__builtin_sub_overflow(0, remainder ? 0 : a, &out)) return kOverflow;
  } else {
    const bool round_down = a % b != 0 && (a < 0) != (b < 0);
    out = remainder ? a % b + (round_down ? b : 0) : a / b - round_down;
  }
  return nullptr;
}

const char* to_integer(double value, int64_t& out) {
  if (!(value >= -0x1p63 && value < 0x1p63)) return kOverflow;
  out = int64_t(value);
  return nullptr;
}

}  // namespace

const char* evaluate(const Program& program, int64_t* registers, size_t inputs) {
  int64_t* next = registers + inputs;
  for (const Instruction& instruction : program) {
    int64_t& out = *next++;
    if (instruction.operation == Operation::constant) {
      out = int64_t(uint64_t(instruction.b) << 32 | instruction.a);
      continue;
    }
    const int64_t a = registers[instruction.a], b = registers[instruction.b];
    const auto real = [](int64_t bits) { return bit_cast<double>(bits); };
    const auto bits = [](double value) { return bit_cast<int64_t>(value); };
    const char* problem = nullptr;
    // clang-format off
    switch (instruction.operation) {
      case Operation::constant: break;
      case Operation::add: if (__builtin_add_overflow(a, b, &out)) return kOverflow; break;
      case Operation::sub: if (__builtin_sub_overflow(a, b, &out)) return kOverflow; break;
      case Operation::mul: if (__builtin_mul_overflow(a, b, &out)) return kOverflow; break;
      case Operation::floordiv: problem = divide(a, b, false, out); break;
      case Operation::mod: problem = divide(a, b, true, out); break;
      case Operation::min: out = std::min(a, b); break;
      case Operation::max: out = std::max(a, b); break;
      case Operation::bit_and: out = a & b; break;
      case Operation::bit_or: out = a | b; break;
      case Operation::bit_xor: out = a ^ b; break;
      case Operation::shift_left:
        if (b < 0) return kNegativeShift;
        out = b < 64 ? int64_t(uint64_t(a) << b) : 0;
        if (b < 64 ? out >> b != a : a != 0) return kOverflow;
        break;
      case Operation::shift_right:
        if (b < 0) return kNegativeShift;
        out = a >> std::min<int64_t>(b, 63);
        break;
      case Operation::next_power_of_2:
        if (a > int64_t(1) << 62) return kOverflow;
        out = a > 0 ? int64_t(1) << bit_length(a - 1) : 0;
        break;
      case Operation::bit_length: out = bit_length(a); break;
      case Operation::eq: out = a == b; break;
      case Operation::lt: out = a < b; break;
      case Operation::select: out = a ? b : registers[instruction.c]; break;
      case Operation::bucket: out = int64_t(mix(uint64_t(a), b > 0 ? uint64_t(bit_length(b - 1)) + 1 : 0)); break;
      case Operation::to_float: out = bits(double(a)); break;
      case Operation::floor: problem = to_integer(std::floor(real(a)), out); break;
      case Operation::ceil: problem = to_integer(std::ceil(real(a)), out); break;
      case Operation::fadd: out = bits(real(a) + real(b)); break;
      case Operation::fsub: out = bits(real(a) - real(b)); break;
      case Operation::fmul: out = bits(real(a) * real(b)); break;
      case Operation::fdiv: if (real(b) == 0) return kZeroDivision; out = bits(real(a) / real(b)); break;
      case Operation::fpow:
        out = bits(std::pow(real(a), real(b)));
        if (std::isfinite(real(a)) && std::isfinite(real(b)) && !std::isfinite(real(out)))
          return "a power in the host code has no finite real value";
        break;
      case Operation::feq: out = real(a) == real(b); break;
      case Operation::flt: out = real(a) < real(b); break;
    }
    // clang-format on
    if (problem) return problem;
  }
  return nullptr;
}

std::vector<Reads> reads_of(const Program& program, size_t inputs) {
  std::vector<Reads> whole, low;  // for each register, and for its low bits
  const auto whole_of = [&](Register at) {
    return at < inputs ? Reads{input_bit(at), input_bit(at)} : whole[at - inputs];
  };
  const auto low_of = [&](Register at) { return at < inputs ? Reads{input_bit(at), 0} : low[at - inputs]; };
  const auto divides_16 = [&](Register at) {
    const Instruction* divisor = at < inputs ? nullptr : &program[at - inputs];
    return divisor && divisor->operation == Operation::constant && !divisor->b && divisor->a &&
           16 % divisor->a == 0;
  };
  for (const auto& [operation, a, b, c] : program) {
    const bool carries_upward =
        operation == Operation::add || operation == Operation::sub || operation == Operation::mul;
    whole.push_back(operation == Operation::constant               ? Reads{}
                    : operation == Operation::mod && divides_16(b) ? low_of(a)
                                                                   : whole_of(a) | whole_of(b) | whole_of(c));
    low.push_back(carries_upward ? low_of(a) | low_of(b) : whole.back());
  }
  return whole;
}

int find_operation(std::string_view wanted, Operation& operation) {
#define TW_MATCH(name, operands) \
  if (wanted == #name) return operation = Operation::name, operands;
  TW_OPERATIONS(TW_MATCH)
#undef TW_MATCH
  return -1;
}

}  // namespace tw
