#include "specs.h"

#include "intern.h"
#include "signature.h"

namespace tw {
namespace {

// One size, stride or number of a call.
struct Position {
  uint32_t leaf;
  uint32_t extent;  // counts a tensor's sizes, and then its strides
};

// Checks one call against one range. It stops at the first difference.
class RangeCheck {
 public:
  RangeCheck(const Arguments& arguments, const PreparedRange& range, bool explains)
      : arguments_(arguments), range_(range), explains_(explains), bound_(range.dims.size()) {
    for (Bound& dim : bound_) dim.is_set = false;
  }

  bool passes() {
    const int64_t* registers = arguments_.registers.begin() + kDeviceInputs;
    bool has_own_memory = false;
    for (const Spec& spec : range_.specs) {
      if (!(spec.rank < 0 ? fits(spec.extents[0], *registers, 0) : tensor_fits(spec, registers)))
        return false;
      registers += 1 + 2 * std::max(spec.rank, 0);
      has_own_memory |= spec.own_memory;
      ++leaf;
    }
    return !has_own_memory || memories_are_apart();
  }

  uint32_t leaf = 0;       // how many tensors and numbers have passed
  std::string difference;  // only if it explains

 private:
  struct Bound {
    bool is_set;
    int64_t value;
    Position source;
  };

  // `describe` is called only for a message, since a call may fail several ranges before it fits one.
  template <class Describe>
  bool differs(Describe describe) {
    if (explains_) difference = describe();
    return false;
  }

  const tw_value& value_at(uint32_t index) const {
    std::vector<const tw_value*> leaves;
    for (size_t at = 0; at < arguments_.names.size(); ++at) list_leaves(arguments_.values[at], leaves);
    return *leaves[index];
  }
  std::string name(uint32_t index) const { return arguments_.name_of(&value_at(index)); }
  std::string name(Position at) const {
    const int64_t rank = range_.specs[at.leaf].rank;
    if (rank < 0) return name(at.leaf);
    return at.extent < rank ? join(name(at.leaf), ".shape[", at.extent, "]")
                            : join(name(at.leaf), ".stride(", at.extent - rank, ")");
  }
  std::string show(int64_t bits) const {
    const uint32_t kind = value_at(leaf).kind;
    return kind == TW_FLOAT  ? join(bit_cast<double>(bits))
           : kind == TW_UINT ? join(uint64_t(bits))
                             : join(bits);
  }

  bool fits(const Extent& extent, int64_t value, uint32_t index) {
    const auto given = [&] { return join(name({leaf, index}), " is ", show(value), ", but "); };
    if (extent.kind != Extent::kDim)
      return extent.kind == Extent::kAny || value == extent.value ||
             differs([&] { return join(given(), "must be ", show(extent.value)); });
    const Dim& dim = range_.dims[size_t(extent.value)];
    Bound& known = bound_[size_t(extent.value)];
    const auto must = [&](const char* relation, int64_t number) {
      return differs([&] { return join(given(), "Dim('", dim.name, "') is ", relation, number); });
    };
    if (known.is_set)
      return value == known.value || differs([&] {
               return join(given(), name(known.source), " is ", known.value, ", and both are Dim('", dim.name,
                           "')");
             });
    if (value < dim.min) return must("at least ", dim.min);
    if (value > dim.max) return must("at most ", dim.max);
    if (value % dim.multiple_of) return must("a multiple of ", dim.multiple_of);
    known = {true, value, {leaf, index}};
    return true;
  }

  // A stride counts only if it has a part in some element's address.
  bool tensor_fits(const Spec& spec, const int64_t* registers) {
    const auto rank = uint32_t(spec.rank);
    const int64_t *shape = registers + 1, *strides = shape + rank;
    for (uint32_t dim = 0; dim < rank; ++dim)
      if (!fits(spec.extents[dim], shape[dim], dim)) return false;
    if (std::find(shape, strides, 0) != strides) return true;
    if (spec.own_memory && registers[0] % 16)
      return differs(
          [&] { return name(leaf) + " has own_memory, but does not start at a multiple of 16 bytes"; });
    int64_t dense = 1;
    for (uint32_t dim = rank; dim--; dense *= shape[dim]) {
      if (shape[dim] == 1) continue;
      if (spec.contiguous && strides[dim] != dense)
        return differs([&] {
          return join(name(leaf), " must be contiguous, but its stride(", dim, ") is ", strides[dim],
                      " and not ", dense);
        });
      if (spec.extents.size() > rank && !fits(spec.extents[rank + dim], strides[dim], rank + dim))
        return false;
    }
    return true;
  }

  bool memories_are_apart() {
    struct Bytes {
      uint64_t start, end;
      uint32_t leaf;
      bool own;
    };
    Scratch<Bytes, 16> all;
    const int64_t* registers = arguments_.registers.begin() + kDeviceInputs;
    const Arguments::Tensor* tensor = arguments_.tensors.begin();
    for (const Spec& spec : range_.specs) {
      const auto address = uint64_t(*registers++);
      if (spec.rank < 0) continue;
      // A bundle's own come last, and those whose bytes it lacks all have one address.
      if (tensor++->value->flags & kConstant) break;
      const int64_t *shape = registers, *strides = shape + spec.rank;
      registers += 2 * spec.rank;
      Bytes bytes{address, address + spec.element_bytes, uint32_t(&spec - range_.specs.begin()),
                  spec.own_memory};
      for (int32_t dim = 0; dim < spec.rank; ++dim)
        (strides[dim] < 0 ? bytes.start : bytes.end) +=
            uint64_t(shape[dim] - 1) * uint64_t(strides[dim]) * spec.element_bytes;
      if (std::find(shape, strides, 0) == strides) all.push(bytes);
    }
    std::sort(all.begin(), all.end(), [](const Bytes& a, const Bytes& b) { return a.start < b.start; });
    const Bytes* furthest = nullptr;
    for (const Bytes& next : all) {
      if (furthest && next.start < furthest->end && (next.own || furthest->own))
        return differs([&] {
          return join(name((next.own ? next : *furthest).leaf), " has own_memory, but overlaps ",
                      name((next.own ? *furthest : next).leaf));
        });
      if (!furthest || next.end > furthest->end) furthest = &next;
    }
    return true;
  }

  const Arguments& arguments_;
  const PreparedRange& range_;
  const bool explains_;
  Scratch<Bound, 16> bound_;
};

// Names the first difference from the range that the call follows furthest.
std::string difference_from_ranges(const Arguments& arguments, const PreparedRange* range) {
  const PreparedRange* nearest = range;
  uint32_t furthest = 0, count = 0;
  for (; range; range = range->older, ++count) {
    RangeCheck check(arguments, *range, false);
    if (!check.passes() && check.leaf >= furthest) nearest = range, furthest = check.leaf;
  }
  RangeCheck check(arguments, *nearest, true);
  check.passes();
  return check.difference + (count > 1 ? join(" in the nearest of ", count, " prepared ranges") : "");
}

}  // namespace

const std::string* any_target() {
  static const std::string* target = &intern("");
  return target;
}

void list_leaves(const tw_value& value, std::vector<const tw_value*>& leaves) {
  if (value.kind == TW_TENSOR || (value.kind >= TW_INT && value.kind <= TW_FLOAT)) leaves.push_back(&value);
  for (uint32_t index = 0; value.kind >= TW_TUPLE && index < value.count; ++index)
    list_leaves(value.as.items[index], leaves);
}

[[gnu::noinline]] bool check_specs(const tw_function& function, const Arguments& arguments) {
  const Tree* tree = function.find(any_target(), arguments);
  const PreparedRange* ranges = tree ? tree->ranges.load(std::memory_order_acquire) : nullptr;
  bool is_inside = false;
  for (const PreparedRange* range = ranges; range; range = range->older) {
    if ((is_inside && !range->tuned) || !RangeCheck(arguments, *range, false).passes()) continue;
    if (range->tuned) return true;
    is_inside = true;
  }
  if (is_inside || !function.is_strict) return false;
  ValueStore store;
  if (const tw_value* reordered = with_keys_as_prepared(function, arguments, {any_target()}, store))
    return check_specs(function, Arguments(arguments.names, reordered)), false;
  const std::string difference = ranges ? difference_from_ranges(arguments, ranges)
                                        : difference_from_prepared(function, arguments, {any_target()});
  fail(TW_ERROR_NO_PLAN, difference, ".\n  It was prepared with strict=True, and this call (",
       arguments.describe(), ") is outside its specs.");
}

}  // namespace tw
