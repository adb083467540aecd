#include "arguments.h"

#include "dtypes.h"
#include "program.h"
#include "table.h"

namespace tw {
namespace {

bool has_items(const tw_value& value) { return value.kind >= TW_TUPLE && value.kind <= TW_DICT; }

std::string dtype_text(DLDataType dtype) {
  const char* name = name_of(dtype);
  return name ? name : join("DLPack dtype (", int(dtype.code), ", ", int(dtype.bits), ", ", dtype.lanes, ")");
}

void print(std::ostream& out, const tw_value& value, bool sizes) {
  constexpr uint32_t kShownItems = 8;
  if (value.kind == TW_TENSOR) {
    const DLTensor& tensor = *value.as.tensor;
    if (!sizes) return void(out << tensor.ndim << "-D " << dtype_text(tensor.dtype));
    out << dtype_text(tensor.dtype) << "[";
    for (int dim = 0; dim < tensor.ndim; ++dim) out << (dim ? ", " : "") << tensor.shape[dim];
    out << "]";
  } else if (has_items(value)) {
    const char* brackets = value.kind == TW_TUPLE ? "()" : value.kind == TW_LIST ? "[]" : "{}";
    out << brackets[0];
    for (uint32_t index = 0; index < std::min(value.count, kShownItems); ++index) {
      out << (index == 0 ? "" : value.kind == TW_DICT && index % 2 ? ": " : ", ");
      print(out, value.as.items[index], sizes);
    }
    out << (value.count > kShownItems ? ", ..." : "") << brackets[1];
  } else if (value.kind == TW_INT) {
    sizes ? out << value.as.integer : out << "int";
  } else if (value.kind == TW_UINT) {
    sizes ? out << uint64_t(value.as.integer) : out << "int of 2**63 or more";
  } else if (value.kind == TW_FLOAT) {
    sizes ? out << value.as.real : out << "float";
  } else if (value.kind == TW_BOOL) {
    out << (value.as.integer ? "True" : "False");
  } else if (value.kind == TW_STRING) {
    out << "'" << value.as.string << "'";
  } else {
    out << (value.kind == TW_DTYPE ? dtype_text(value.as.dtype) : "None");
  }
}

// Visits values in the order in which they were checked, so it meets `wanted` before any malformed one.
bool find(const tw_value& value, const tw_value* wanted, int depth, std::string& path) {
  if (&value == wanted) return true;
  for (uint32_t index = 0; has_items(value) && depth <= kMaxNesting && index < value.count; ++index) {
    if (!find(value.as.items[index], wanted, depth + 1, path)) continue;
    const bool keyed = value.kind == TW_DICT && index % 2;
    path = (keyed ? join("['", value.as.items[index - 1].as.string, "']") : join("[", index, "]")) + path;
    return true;
  }
  return false;
}

}  // namespace

std::string signature_text(const tw_value& value) {
  std::ostringstream out;
  print(out, value, false);
  return out.str();
}

Arguments::Arguments(const std::vector<std::string>& parameter_names, const tw_value* given)
    : names(parameter_names), values(given) {
  registers.resize(kDeviceInputs);
  for (size_t index = 0, count = names.size(); index < count; ++index) {
    if (values[index].kind == TW_TENSOR) {
      add_tensor(values[index]);
    } else {
      add(values[index], 0);
    }
  }
}

inline void Arguments::sign(uint64_t word) {
  signature.push(word);
  hash = mix(hash, word);
}

[[gnu::noinline]] void Arguments::add(const tw_value& value, int depth) {
  if (++count_ > kMaxValues) fail(TW_ERROR_LIMIT, "a call takes at most ", kMaxValues, " values");
  switch (value.kind) {
    case TW_TENSOR:
      return add_tensor(value);
    case TW_INT:
    case TW_UINT:
    case TW_FLOAT:
      if (value.kind == TW_UINT && value.as.integer >= 0)
        refuse(value, "is below 2**63, so it must be TW_INT");
      registers.push(bit_cast<int64_t>(value.as));
      return sign(value.kind);
    case TW_NONE:
      return sign(value.kind);
    case TW_BOOL:
      return sign(value.kind | (value.as.integer != 0) << 8);
    case TW_DTYPE:
      return sign(value.kind | uint64_t(bit_cast<uint32_t>(value.as.dtype)) << 32);
    case TW_STRING: {
      if (!value.as.string) refuse(value, "is a null string");
      const size_t length = std::strlen(value.as.string);
      sign(value.kind | length << 8);
      for (size_t start = 0; start < length; start += 8) {
        uint64_t word = 0;
        std::memcpy(&word, value.as.string + start, std::min<size_t>(8, length - start));
        sign(word);
      }
      return;
    }
    case TW_TUPLE:
    case TW_LIST:
    case TW_DICT:
      if (depth >= kMaxNesting) refuse(value, "nests more than ", kMaxNesting, " deep");
      if (value.count && !value.as.items) refuse(value, "has null items");
      sign(value.kind | uint64_t(value.count) << 8);
      for (uint32_t index = 0; index < value.count; ++index) {
        const bool key = value.kind == TW_DICT && index % 2 == 0;
        if (key && (value.as.items[index].kind != TW_STRING || index + 1 == value.count))
          refuse(value, "must have strings for keys, each with a value");
        add(value.as.items[index], depth + 1);
      }
      return;
    default:
      refuse(value, "has the invalid kind ", value.kind);
  }
}

inline void Arguments::add_tensor(const tw_value& value) {
  if (!value.as.tensor) refuse(value, "is a null tensor");
  const DLTensor& tensor = *value.as.tensor;
  const int rank = tensor.ndim;
  if (uint32_t(rank) > TW_MAX_RANK) refuse(value, "has ", rank, " dimensions; the limit is ", TW_MAX_RANK);
  if (rank && !tensor.shape) refuse(value, "has a null shape");
  sign(value.kind | uint64_t(rank) << 8 | uint64_t(bit_cast<uint32_t>(tensor.dtype)) << 32);
  tensors.push({&value, registers.size()});

  int64_t* out = registers.extend(1 + 2 * size_t(rank));
  const uint64_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  out[0] = int64_t(address);
  int64_t elements = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    const int64_t size = out[1 + dim] = tensor.shape[dim];
    out[1 + rank + dim] = tensor.strides ? tensor.strides[dim] : elements;
    if (size < 0) refuse(value, "has the negative size ", size);
    if (__builtin_mul_overflow(elements, size, &elements)) refuse(value, "has more than 2**63 elements");
  }
  if (elements == 0) return;
  if (!tensor.data) refuse(value, "has no memory");
  if (tensor.dtype.bits >= 16 && address & (tensor.dtype.bits / 8u - 1))
    refuse(value, "is not aligned to its elements of ", tensor.dtype.bits / 8, " bytes");
}

[[gnu::noinline]] bool Arguments::normalise_strides() {
  bool changed = false;
  for (const Tensor& tensor : tensors) {
    const int rank = tensor.value->as.tensor->ndim;
    int64_t *shape = &registers[tensor.first_register] + 1, *strides = shape + rank, dense = 1;
    const bool empty = std::find(shape, strides, 0) != strides;
    for (int dim = rank - 1; dim >= 0; dense *= shape[dim--]) {
      if ((!empty && shape[dim] != 1) || strides[dim] == dense) continue;
      strides[dim] = dense;
      changed = true;
    }
  }
  return changed;
}

[[gnu::noinline]] std::string Arguments::describe(bool sizes) const {
  std::ostringstream out;
  for (size_t index = 0; index < names.size(); ++index)
    print(out << (index ? ", " : "") << names[index] << ": ", values[index], sizes);
  return out.str();
}

[[gnu::noinline]] std::string Arguments::name_of(const tw_value* wanted) const {
  std::string path;
  for (size_t index = 0; index < names.size(); ++index)
    if (find(values[index], wanted, 0, path)) return names[index] + path;
  return "an argument";
}

}  // namespace tw
