// What the reader makes of a plan. Every index in here has been checked.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "image.h"
#include "program.h"

namespace tw {

// Memories are numbered: the tensor arguments, then the result buffers, then the workspace.
using Memory = uint32_t;

// A value that a launch offers to its binaries.
struct Operand {
  enum Kind : uint8_t { kPointer, kInteger, kReal } kind;
  uint8_t watched;  // the properties on which the JIT specialises
  Memory memory;
  Register value;  // for a pointer, its offset in bytes
};

// What a binary may assume of an operand.
enum Property : uint8_t { kMultipleOf16 = 1, kOne = 2, kFits32Bits = 4 };

struct Parameter {
  enum Kind : uint8_t {
    kPointer,
    kInteger,
    kFloat16,
    kBfloat16,
    kFloat32,
    kFloat64,
    kTensorMap,
    kScratch,
    kNull
  };
  Kind kind;
  uint32_t operand;
  uint32_t map;       // for a tensor map, its index in the binary
  int64_t low, high;  // for an integer, the values that it can hold
  std::string name;
};

struct Binary {
  Image* image;
  std::string target;
  std::vector<Parameter> parameters;
  // Address, shape and strides are filled in for each call, from the operands that start at the parameter's.
  std::vector<tw_tensor_map_info> maps;
  std::vector<uint32_t> writes;  // operands
  int64_t scratch_bytes;         // for each block
  int64_t least_driver;
  int64_t work;  // roughly the operations of one program; 0 if there is no known bound
};

struct Variant {
  const Binary* binary;
  std::vector<uint8_t> needs;  // properties, for each operand
  bool prepared;               // the JIT accepts it even where a more specialised binary could be made
};

struct Launch {
  std::string kernel;
  Register grid[3];
  std::vector<Operand> operands;
  std::vector<Variant> variants;  // most specialised first
};

struct Layout {
  DLDataType dtype;
  std::vector<Register> shape, strides;
};

// A node of the returned value. The items of a container are neighbours.
struct Result {
  tw_kind kind = TW_NONE;
  Register value = 0;  // a number, or a view's offset in bytes
  std::string text;
  uint32_t first = 0, count = 0;
  Memory memory = 0;
  bool view = false;  // otherwise a tensor is its memory as passed or allocated
  Layout layout{};
};

struct Plan {
  Program program;
  std::vector<Layout> buffers;
  Register workspace;  // its size in bytes
  std::vector<Launch> launches;
  std::vector<Result> results;  // the root first
  size_t operand_count = 0;
  bool provisional;  // its choices were made untimed, during a graph capture
};

}  // namespace tw
