#include "read_specs.h"

namespace tw {
namespace {

using DimIndices = std::map<std::string_view, size_t>;

Extent read_extent(const Json& json, const DimIndices& dims) {
  if (json.kind != Json::kString) return {Extent::kFixed, integer(json, "a spec's number")};
  const auto found = dims.find(text(json, "a name"));
  expect(found != dims.end(), "a spec names a Dim that is not there");
  return {Extent::kDim, int64_t(found->second)};
}

Spec read_spec(const Json& json, const tw_value& example, const DimIndices& dims, Arena& arena) {
  std::vector<Extent> extents;
  if (example.kind != TW_TENSOR) {
    const Json* value = json.find("value");
    extents.push_back(value ? read_extent(*value, dims) : Extent{Extent::kAny, 0});
    return {-1, false, false, 0, arena.keep(extents)};
  }
  const DLTensor& tensor = *example.as.tensor;
  const bool is_listed = json.at("strides").kind == Json::kList;
  for (const char* field : {"shape", "strides"}) {
    const Json& list = list_at(json, field);
    expect(list.size == uint32_t(tensor.ndim), "a spec does not have the rank of its signature");
    for (const Json& item : list) extents.push_back(read_extent(item, dims));
    if (!is_listed) break;
  }
  const bool contiguous = !is_listed && one_of(json.at("strides"), {"any", "contiguous"});
  return {tensor.ndim, contiguous, flag_at(json, "own_memory"), (tensor.dtype.bits + 7u) / 8,
          arena.keep(extents)};
}

}  // namespace

void read_range(const Json& json, Tree& tree, size_t parameters, Arena& arena) {
  std::vector<Dim> dims;
  DimIndices indices;
  for (const Json& dim : list_at(json, "dims")) {
    const std::string_view name = arena.keep(text(dim.at("name"), "a Dim's name"));
    expect(indices.emplace(name, dims.size()).second, "two Dims have one name");
    dims.push_back({name, integer(dim.at("min"), "min"),
                    dim.at("max").kind == Json::kNull ? INT64_MAX : integer(dim.at("max"), "max"),
                    integer(dim.at("multiple_of"), "multiple_of", 1)});
  }
  std::vector<const tw_value*> leaves;
  for (size_t index = 0; index < parameters; ++index) list_leaves(tree.example[index], leaves);
  const Json& entries = list_at(json, "specs");
  expect(entries.size == leaves.size(), "a range does not have a spec for each tensor and number");
  std::vector<Spec> specs;
  for (const Json& entry : entries) specs.push_back(read_spec(entry, *leaves[specs.size()], indices, arena));
  const PreparedRange range{arena.keep(dims), arena.keep(specs), flag_at(json, "tuned"), tree.ranges.load()};
  tree.ranges.store(arena.copy(&range, 1), std::memory_order_release);
}

}  // namespace tw
