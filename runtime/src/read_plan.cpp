#include "read_plan.h"

#include "dtypes.h"
#include "intern.h"

namespace tw {
namespace {

constexpr uint32_t kMaxInstructions = 1 << 20, kMaxLaunches = 1 << 14, kMaxRead = 1 << 16;

tw_tensor_map_info read_tensor_map(const Json& json) {
  tw_tensor_map_info map{};
  for (const Json& size : list_at(json, "box", 5))
    map.box[map.rank++] = uint32_t(integer(size, "a box", 1, 256));
  expect(map.rank > 0, "a tensor map has no dimensions");
  map.element_type = integer_at(json, "element_type", 0, 15);
  map.element_bytes = integer_at(json, "element_bytes", 1, 8);
  map.swizzle = integer_at(json, "swizzle", 0, 15);
  map.fill_nan = flag_at(json, "fill_nan");
  return map;
}

// Returns the parameter's size in bytes.
uint32_t read_parameter(const Json& json, Binary& binary) {
  static const struct {
    const char* name;
    Parameter::Kind kind;
    uint32_t bytes;
    int64_t low = INT64_MIN, high = INT64_MAX;
  } kTypes[] = {
      {"pointer", Parameter::kPointer, 8},
      {"i32", Parameter::kInteger, 4, INT32_MIN, INT32_MAX},
      {"null", Parameter::kNull, 8},
      {"scratch", Parameter::kScratch, 8},
      {"i64", Parameter::kInteger, 8},
      {"u64", Parameter::kInteger, 8},
      {"u32", Parameter::kInteger, 4, 0, UINT32_MAX},
      {"i16", Parameter::kInteger, 2, INT16_MIN, INT16_MAX},
      {"u16", Parameter::kInteger, 2, 0, UINT16_MAX},
      {"i8", Parameter::kInteger, 1, INT8_MIN, INT8_MAX},
      {"u8", Parameter::kInteger, 1, 0, UINT8_MAX},
      {"u1", Parameter::kInteger, 1, 0, 1},
      {"fp16", Parameter::kFloat16, 2},
      {"bf16", Parameter::kBfloat16, 2},
      {"fp32", Parameter::kFloat32, 4},
      {"fp64", Parameter::kFloat64, 8},
      {"tensor_map", Parameter::kTensorMap, 128},
  };
  const std::string name = text_at(json, "type");
  const auto type =
      std::find_if(std::begin(kTypes), std::end(kTypes), [&](auto& t) { return name == t.name; });
  expect(type != std::end(kTypes), "unknown parameter type '", name, "'");
  const bool implied = type->kind == Parameter::kNull || type->kind == Parameter::kScratch;
  const uint32_t operand = implied ? 0 : index_below(json.at("operand"), "an operand", kMaxOperands);
  const std::string label = implied ? "" : text_at(json, "name");
  const bool unused = type->kind == Parameter::kScratch && !binary.scratch_bytes;
  binary.parameters.push_back(
      {unused ? Parameter::kNull : type->kind, uint16_t(binary.descriptors.size()), operand});
  if (type->high < INT64_MAX) binary.ranges.push_back({operand, type->low, type->high, label});
  if (type->kind == Parameter::kTensorMap)
    binary.descriptors.push_back({operand, read_tensor_map(json.at("map")), label});
  return type->bytes;
}

void note_operand_kinds(Binary& binary) {
  const auto need = [&](size_t index, Operand::Kind kind) {
    if (index >= binary.operand_kinds.size()) binary.operand_kinds.resize(index + 1);
    binary.operand_kinds[index] |= uint8_t(1 << kind);
  };
  for (uint32_t written : binary.writes) need(written, Operand::kPointer);
  for (const Parameter& parameter : binary.parameters) {
    if (parameter.kind == Parameter::kNull || parameter.kind == Parameter::kScratch) continue;
    const bool map = parameter.kind == Parameter::kTensorMap;
    need(parameter.operand, map || parameter.kind == Parameter::kPointer ? Operand::kPointer
                            : parameter.kind == Parameter::kInteger      ? Operand::kInteger
                                                                         : Operand::kReal);
    for (uint32_t next = 1; map && next <= 2 * binary.descriptors[parameter.map].map.rank; ++next)
      need(parameter.operand + next, Operand::kInteger);
  }
}

// It takes a step for each operand, as reading the variant's needs does, however many parameters there are.
void check_fit(const Binary& binary, Span<Operand> operands) {
  bool fits = binary.operand_kinds.size() <= operands.size();
  for (size_t index = 0; fits && index < binary.operand_kinds.size(); ++index)
    fits = !(binary.operand_kinds[index] & ~(1 << operands[index].kind));
  expect(fits, "a parameter of ", binary.image->info().symbol, " does not match its operand");
}

struct PlanReader {
  const Tree& tree;
  const Binaries& binaries;
  const Labels& labels;
  Arena& arena;
  size_t registers, memories;
  std::vector<Result> results = std::vector<Result>(1);

  Register reg(const Json& json) const { return index_below(json, "a register", registers); }

  // The first release's `merge` keeps the indices and drops their list, so without one they mean nothing.
  const std::string* label(const Json& json) const {
    const Json* index = labels.empty() ? nullptr : json.find("label");
    return index ? labels[index_below(*index, "a label", labels.size())] : nullptr;
  }

  Layout layout(const Json& json) const {
    const Json &shape = list_at(json, "shape", TW_MAX_RANK), &strides = list_at(json, "strides", TW_MAX_RANK);
    expect(shape.size == strides.size, "a tensor's shape and strides differ in length");
    Register sizes[2 * TW_MAX_RANK];
    for (size_t dim = 0; dim < shape.size; ++dim)
      sizes[dim] = reg(shape.at(dim)), sizes[shape.size + dim] = reg(strides.at(dim));
    return {dtype_named(text_at(json, "dtype")), int32_t(shape.size), arena.copy(sizes, 2 * shape.size)};
  }

  Operand operand(const Json& json) const {
    Operand out{Operand::Kind(one_of(json.at(0), {"pointer", "int", "float"})),
                uint8_t(index_below(json.at(2), "properties", 8)), kNoMemory, reg(json.at(1)), 0};
    if (out.kind != Operand::kPointer) return out;
    out.memory = index_below(json.at(3), "a memory", memories + 1);
    if (out.memory < tree.addresses.size()) out.base = tree.addresses[out.memory];
    return out;
  }

  Variant variant(const Json& json, const Launch& launch) const {
    const auto binary = binaries.find(text(json.at("binary"), "a binary's id"));
    expect(binary != binaries.end(), "a launch of ", launch.kernel, " names a binary that is not there");
    expect(binary->second->target == tree.target, "a plan for ", *tree.target, " has a binary for ",
           *binary->second->target);
    check_fit(*binary->second, launch.operands);
    const Json& needs = list_at(json, "needs");
    expect(needs.size == launch.operands.size(), "a variant's needs do not match its operands");
    std::vector<uint64_t> words((needs.size + kOperandsInWord - 1) / kOperandsInWord);
    for (size_t index = 0; index < needs.size; ++index)
      words[index / kOperandsInWord] |= uint64_t(index_below(needs.at(index), "properties", 8))
                                        << index % kOperandsInWord * kPropertyBits;
    return {binary->second, arena.keep(words).begin(), flag_at(json, "prepared")};
  }

  template <class Read>
  auto each(const Json& list, Read read) const {
    std::vector<decltype(read(list))> values;
    values.reserve(list.size);
    for (const Json& item : list) values.push_back(read(item));
    return arena.keep(values);
  }

  Launch launch(const Json& json) const {
    Launch out{arena.keep(text_at(json, "kernel")), {}, {}, {}, label(json)};
    for (size_t axis = 0; axis < 3; ++axis) out.grid[axis] = reg(list_at(json, "grid", 3).at(axis));
    out.operands =
        each(list_at(json, "operands", kMaxOperands), [&](const Json& item) { return operand(item); });
    out.variants = each(list_at(json, "variants"), [&](const Json& item) { return variant(item, out); });
    return out;
  }

  Span<Call> calls(const Json& json, size_t launches) const {
    if (!json.find("calls")) return {};
    uint32_t position = 0;
    return each(list_at(json, "calls", kMaxLaunches), [&](const Json& call) {
      position = integer_at(call, "position", position, uint32_t(launches));
      return Call{position,
                  each(list_at(call, "memories"),
                       [&](const Json& place) {
                         return Operand{Operand::kPointer, 0,
                                        index_below(place.at(0), "a memory", memories + 1), reg(place.at(1)),
                                        0};
                       }),
                  label(call)};
    });
  }

  void result(const Json& json, size_t at, int depth) {
    Result out;
    out.kind = kind_of(json);
    expect(out.kind != TW_DEFAULT && depth <= kMaxNesting, "a result is malformed");
    if (out.kind >= TW_BOOL && out.kind <= TW_FLOAT) out.value = reg(json.at("register"));
    if (out.kind == TW_STRING) out.text = arena.keep(text_at(json, "value"));
    if (out.kind == TW_DTYPE) out.layout.dtype = dtype_named(text_at(json, "value"));
    if (out.kind == TW_TENSOR) {
      out.memory = index_below(json.at("memory"), "a memory", memories);
      out.view = json.find("offset");
      if (out.view) out.value = reg(json.at("offset")), out.layout = layout(json);
    }
    if (out.kind >= TW_TUPLE) {
      const auto& items = list_at(json, "items", kMaxValues - results.size());
      out.first = uint32_t(results.size());
      out.count = items.size;
      expect(out.kind != TW_DICT || out.count % 2 == 0, "a dict has a key without a value");
      results.resize(out.first + out.count);
      for (size_t index = 0; index < items.size; ++index)
        result(items.at(index), out.first + index, depth + 1);
    }
    results[at] = out;
  }
};

}  // namespace

std::string_view Section::code_of(const Json& binary) {
  const size_t offset = index_below(binary.at("offset"), "a binary's offset", bytes_.size());
  const auto size = size_t(integer(binary.at("size"), "a binary's size", 1, int64_t(bytes_.size() - offset)));
  if (const auto after = kept_.lower_bound(offset + size); after != kept_.begin()) {
    const auto [start, code] = *std::prev(after);
    if (start == offset && code.size() == size) return code;
    expect(start + code.size() <= offset, "two binaries overlap");
  }
  return kept_[offset] = intern(bytes_.substr(offset, size));
}

Binary read_binary(const Json& json, Section& section) {
  Binary binary{};
  binary.target = &intern(text_at(json, "target"));
  binary.scratch_bytes = integer_at(json, "scratch_bytes", 0, INT32_MAX);
  binary.least_driver = integer_at(json, "least_driver", 0, INT32_MAX);
  binary.work = integer_at(json, "work", 0, INT32_MAX);
  std::vector<uint32_t> parameter_bytes;
  for (const Json& parameter : list_at(json, "parameters", 2 * kMaxOperands))
    parameter_bytes.push_back(read_parameter(parameter, binary));
  for (const Json& operand : list_at(json, "writes", kMaxOperands))
    binary.writes.push_back(index_below(operand, "an operand", kMaxOperands));
  note_operand_kinds(binary);

  tw_kernel_info info{};
  info.threads = integer_at(json, "threads", 1, 1 << 16);
  info.shared_bytes = integer_at(json, "shared_bytes", 0, INT32_MAX);
  info.cluster = integer_at(json, "cluster", 1, 16);
  info.cooperative = flag_at(json, "cooperative");
  info.dependent = flag_at(json, "dependent");
  binary.image =
      &Image::share(*binary.target, section.code_of(json), text_at(json, "symbol"), info, parameter_bytes);
  return binary;
}

Labels read_labels(const Json& manifest) {
  Labels labels;
  if (manifest.find("labels"))
    for (const Json& label : list_at(manifest, "labels")) labels.push_back(&intern(text(label, "a label")));
  return labels;
}

uint32_t read_inputs(const Json& json, const Tree& tree) {
  return tree.inputs + (json.find("results") ? integer_at(json, "results", 0, kMaxInstructions) : 0);
}

std::vector<Instruction> read_program(const Json& json, size_t inputs) {
  std::vector<Instruction> program;
  for (const Json& line : list_at(json, "code", kMaxInstructions)) {
    Instruction instruction{};
    const std::string_view name = text(line.at(0), "an operation");
    const int operands = find_operation(name, instruction.operation);
    expect(operands >= 0, "unknown operation '", name, "'");
    expect(line.size == size_t(std::max(operands, 1)) + 1, name, " has the wrong number of operands");
    if (operands == 0) {
      const auto value = uint64_t(integer(line.at(1), "a constant"));
      instruction.a = uint32_t(value), instruction.b = uint32_t(value >> 32);
    }
    // An instruction reads earlier registers only, so there can be no cycle.
    Register* fields[] = {&instruction.a, &instruction.b, &instruction.c};
    for (size_t index = 0; index < size_t(operands); ++index)
      *fields[index] = index_below(line.at(index + 1), "a register", inputs + program.size());
    program.push_back(instruction);
  }
  return program;
}

const Plan* read_plan(const Json& json, const Tree& tree, const Binaries& binaries, const Labels& labels,
                      Arena& arena) {
  Plan plan{};
  plan.inputs = read_inputs(json, tree);
  plan.program = arena.keep(read_program(json, plan.inputs));
  const Json& buffers = list_at(json, "buffers", kMaxValues);
  PlanReader reader{
      tree, binaries, labels, arena, plan.inputs + plan.program.size(), tree.addresses.size() + buffers.size};
  plan.memory_count = uint32_t(reader.memories + 1);
  plan.buffers = reader.each(buffers, [&](const Json& item) { return reader.layout(item); });
  plan.workspace = reader.reg(json.at("workspace"));
  plan.launches = reader.each(list_at(json, "launches", kMaxLaunches),
                              [&](const Json& item) { return reader.launch(item); });
  plan.calls = reader.calls(json, plan.launches.size());
  plan.exclusive = json.find("exclusive") && flag_at(json, "exclusive");
  if (json.find("form")) {
    plan.form = integer(json.at("form"), "a form");
    for (const Reads reads : reads_of(plan.program, plan.inputs)) plan.reads = plan.reads | reads;
    plan.outputs = reader.each(list_at(json, "outputs"), [&](const Json& item) { return reader.reg(item); });
  }
  if (const Json* read = json.find("read")) {
    plan.read = reader.operand(read->at("from"));
    plan.read_count = integer_at(*read, "count", 1, kMaxRead);
    plan.form = integer(read->at("form"), "a form");
    expect(plan.read.memory < reader.memories, "a plan reads what is neither an argument nor a buffer");
  }
  reader.result(json.at("result"), 0, 0);
  plan.results = arena.keep(reader.results);
  for (const Result& result : plan.results) plan.tensor_count += result.kind == TW_TENSOR;
  plan.provisional = flag_at(json, "provisional");
  return arena.copy(&plan, 1);
}

}  // namespace tw
