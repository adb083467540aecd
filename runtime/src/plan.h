// What the reader makes of a plan. Every index in here has been checked. A plan lies in its function's arena,
// in one piece, so that a call which finds it out of the processor's cache fetches it all at once.
#pragma once

#include <string>
#include <vector>

#include "image.h"
#include "program.h"

namespace tw {

// Memories are numbered: the tensor arguments, then the result buffers, then the workspace.
using Memory = uint32_t;
constexpr Memory kNoMemory = UINT32_MAX;  // of an operand that is no pointer

constexpr uint32_t kMaxOperands = 1 << 10;

// A value that a launch offers to its binaries.
struct Operand {
  enum Kind : uint8_t { kPointer, kInteger, kReal } kind;
  uint8_t watched;  // the properties on which the JIT specialises
  Memory memory;
  Register value;  // for a pointer, its offset in bytes
  Register base;   // for a pointer into an argument, that one's address; otherwise 0
};

// What a binary may assume of an operand. Those of a launch's operands are packed into words, lowest first.
enum Property : uint8_t { kMultipleOf16 = 1, kOne = 2, kFits32Bits = 4 };
constexpr size_t kPropertyBits = 4, kOperandsInWord = 64 / kPropertyBits;

struct Parameter {
  // Those up to kFloat64 are passed as their operands hold them.
  enum Kind : uint8_t {
    kPointer,
    kInteger,
    kFloat64,
    kNull,
    kFloat32,
    kFloat16,
    kBfloat16,
    kTensorMap,
    kScratch
  };
  Kind kind;
  uint16_t map;  // for a tensor map, its index in the binary
  uint32_t operand;
};

// The values that an integer parameter of under 64 bits can hold.
struct Range {
  uint32_t operand;
  int64_t low, high;
  std::string name;
};

// Address, shape and strides are filled in for each call, from the operands that start at this one.
struct Descriptor {
  uint32_t operand;
  tw_tensor_map_info map;
  std::string name;
};

struct Binary {
  Image* image;
  std::vector<Parameter> parameters;
  std::vector<Range> ranges;
  std::vector<Descriptor> descriptors;
  std::vector<uint32_t> writes;  // operands
  int64_t scratch_bytes;         // for each block
  int64_t least_driver;
  int64_t work;               // roughly the operations of one program; 0 if there is no known bound
  const std::string* target;  // interned
  // The kind that it needs of each operand, as a bit at that kind's place. A launch may have more operands.
  std::vector<uint8_t> operand_kinds;
};

struct Variant {
  const Binary* binary;
  const uint64_t* needs;  // packed properties
  bool prepared;          // the JIT accepts it even where a more specialised binary could be made
};

struct Launch {
  std::string_view kernel;
  Register grid[3];
  Span<Operand> operands;
  Span<Variant> variants;    // most specialised first
  const std::string* label;  // its name in a profiler; interned, or null
};

// Where a nested function's launches go in its caller's plan.
struct Call {
  uint32_t position;         // the number of the plan's own launches before them
  Span<Operand> memories;    // a pointer for each memory of the callee's plan
  const std::string* label;  // for those of its launches that have none
};

struct Layout {
  DLDataType dtype;
  int32_t rank;
  const Register* sizes;  // the shape, and then the strides
};

// A node of the returned value. The items of a container are neighbours.
struct Result {
  tw_kind kind = TW_NONE;
  bool view = false;   // otherwise a tensor is its memory as passed or allocated
  Register value = 0;  // a number, or a view's offset in bytes
  uint32_t first = 0, count = 0;
  Memory memory = 0;
  std::string_view text;
  Layout layout{};
};

struct Plan {
  Program program;
  Span<Launch> launches;
  Span<Call> calls;  // one for each call on the path to it
  Span<Layout> buffers;
  Span<Result> results;   // the root first
  uint32_t inputs;        // the registers that are filled before its program runs
  Register workspace;     // its size in bytes
  uint32_t tensor_count;  // of all results
  bool provisional;       // its choices were made untimed, during a graph capture
  bool exclusive;         // the plans that call it must give each of their temporaries a place of its own
  // A plan that reads ends by copying this many 64-bit values to the host, and the call goes on with another.
  uint32_t read_count;
  Operand read;
  // The rest are for the plan of a nested function. One that reads has a `form` too.
  Reads reads;  // of all the registers of its program
  uint32_t memory_count;
  Span<Register> outputs;  // the numbers that it gives its caller
  int64_t form;            // the caller's edge for such results
};

}  // namespace tw
