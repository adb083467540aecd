#include "execution.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace tw {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
// Waking another thread takes about as long as this many operations.
constexpr int64_t kBriefWork = 1 << 17;

const bool kLogLaunches = [] {
  const char* level = std::getenv("TILEWRIGHT_LOG");
  return level && std::atoi(level) >= 2;
}();

uint8_t properties_of(int64_t value) {
  return uint8_t((value % 16 == 0) * kMultipleOf16 | (value == 1) * kOne |
                 (value == int32_t(value)) * kFits32Bits);
}

// Rounds to the nearest 16-bit float with this many stored mantissa bits, ties to even.
uint64_t to_16_bits(double value, int mantissa) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0, infinity = 0x7FFFu >> mantissa << mantissa;
  const int bias = (1 << (14 - mantissa)) - 1;
  if (std::isnan(value)) return 0x7FFF;
  if (std::fabs(value) >= std::ldexp(2.0, bias)) return sign | infinity;
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  const auto steps = uint64_t(std::nearbyint(std::ldexp(std::fabs(value), mantissa - exponent)));
  return sign | ((uint64_t(exponent + bias - 1) << mantissa) + steps);
}

int64_t product(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a) || a > INT64_MAX / 4)
    fail(TW_ERROR_LIMIT, "an allocation is too large");
  return a;
}

int64_t round_up(int64_t bytes) {
  return (product(bytes, 1) + kWorkspaceAlignment - 1) & -kWorkspaceAlignment;
}

}  // namespace

bool Execution::select(const Plan& plan, bool exact) {
  const int64_t* registers = evaluate_for(plan.program, arguments_);
  const size_t tensors = arguments_.tensors.size();
  plan_ = &plan;
  steps_.resize(0);
  operands_.resize(plan.operand_count);
  int64_t* operands = operands_.begin();
  for (const Launch& launch : plan.launches) {
    const int64_t grid[] = {registers[launch.grid[0]], registers[launch.grid[1]], registers[launch.grid[2]]};
    for (int axis = 0; axis < 3; ++axis)
      if (grid[axis] < 0 || grid[axis] > device_.info.max_grid[axis])
        fail(TW_ERROR_LIMIT, "the grid of ", launch.kernel, " is (", grid[0], ", ", grid[1], ", ", grid[2],
             "), but dimension ", axis, " must be 0 to ", device_.info.max_grid[axis], " (",
             arguments_.describe(), ")");
    if (!grid[0] || !grid[1] || !grid[2]) continue;

    const size_t count = launch.operands.size();
    Scratch<uint8_t, 64> properties(count);
    for (size_t index = 0; index < count; ++index) {
      const Operand& operand = launch.operands[index];
      auto value = uint64_t(registers[operand.value]);
      if (operand.kind == Operand::kPointer && operand.memory < tensors)
        value += uint64_t(registers[arguments_.tensors[operand.memory].first_register]);
      operands[index] = int64_t(value);
      properties[index] = properties_of(int64_t(value)) & operand.watched;
    }
    const auto suits = [&](const Variant& variant) {
      const uint8_t strict = exact && !variant.prepared ? 0xFF : 0;
      uint8_t differences = 0;
      for (size_t index = 0; index < count; ++index)
        differences |= (variant.needs[index] ^ properties[index]) & (variant.needs[index] | strict);
      return differences == 0;
    };
    const auto variant = std::find_if(launch.variants.begin(), launch.variants.end(), suits);
    if (variant == launch.variants.end()) return unsuited = &launch, false;
    const Binary& binary = *variant->binary;
    steps_.push({&launch,
                 &binary,
                 {&binary.image->info(),
                  nullptr,
                  {uint32_t(grid[0]), uint32_t(grid[1]), uint32_t(grid[2])},
                  0,
                  nullptr},
                 operands,
                 0,
                 0});
    operands += count;
  }
  return true;
}

inline void Execution::check_step(Step& step) {
  const Binary& binary = *step.binary;
  const tw_kernel_info& kernel = *step.info.kernel;
  const tw_device_info& device = device_.info;
  const auto within = [&](int64_t needed, int64_t limit, const char* what) {
    if (needed > limit)
      fail(TW_ERROR_LIMIT, step.launch->kernel, " needs ", needed, " ", what, ", but ", device.model, " has ",
           limit);
  };
  const int64_t blocks = int64_t(step.info.grid[0]) * kernel.cluster;
  within(kernel.shared_bytes, device.max_shared_bytes, "bytes of shared memory");
  within(kernel.threads, device.max_threads, "threads in a block");
  within(blocks, device.max_grid[0], "blocks in a grid");
  if (device.max_grid_threads) within(blocks * kernel.threads, device.max_grid_threads, "threads in a grid");
  if (binary.least_driver > device.driver_version)
    fail(TW_ERROR_DEVICE, step.launch->kernel, " needs driver version ", binary.least_driver,
         " or later, but the driver of ", device.model, " has ", device.driver_version,
         ". Update the driver, or build with an older Triton.");

  for (const Parameter& parameter : binary.parameters) {
    if (parameter.kind != Parameter::kInteger) continue;
    const int64_t value = step.operands[parameter.operand];
    if (value < parameter.low || value > parameter.high)
      fail(TW_ERROR_LIMIT, parameter.name, " of ", step.launch->kernel, " holds ", parameter.low, " to ",
           parameter.high, ", but would be ", value);
  }
  for (uint32_t written : binary.writes) {
    const Memory memory = step.launch->operands[written].memory;
    if (memory < arguments_.tensors.size() && arguments_.tensors[memory].value->flags & TW_READ_ONLY)
      fail(TW_ERROR_ARGUMENT, arguments_.name_of(arguments_.tensors[memory].value), " is read-only, but ",
           step.launch->kernel, " may write to it. Pass a writable copy.");
  }
  const double programs = double(step.info.grid[0]) * step.info.grid[1] * step.info.grid[2];
  step.info.brief = binary.work && programs * double(binary.work) <= kBriefWork;
  if (binary.scratch_bytes) {
    step.scratch = uint64_t(workspace_bytes_);
    const int64_t bytes =
        product(product(product(blocks, step.info.grid[1]), step.info.grid[2]), binary.scratch_bytes);
    workspace_bytes_ = round_up(workspace_bytes_ + bytes);
  }
  step.first_map = maps_.size();
  maps_.extend(binary.maps.size());
}

void Execution::encode_maps(const Step& step, const tw_driver& driver) {
  for (const Parameter& parameter : step.binary->parameters) {
    if (parameter.kind != Parameter::kTensorMap) continue;
    const auto need = [&](bool holds, const char* rule, int64_t seen) {
      if (!holds)
        fail(TW_ERROR_ARGUMENT, "the descriptor ", parameter.name, " of ", step.launch->kernel, " needs ",
             rule, ", but has ", seen);
    };
    tw_tensor_map_info map = step.binary->maps[parameter.map];
    const int64_t address = step.operands[parameter.operand];
    const int64_t *shape = step.operands + parameter.operand + 1, *strides = shape + map.rank;
    need(address % 16 == 0, "an address with remainder 0 by 16", address % 16);
    need(strides[map.rank - 1] == 1, "a last stride of 1", strides[map.rank - 1]);
    map.address = reinterpret_cast<void*>(address);
    for (uint32_t inner = 0; inner < map.rank; ++inner) {
      const int64_t size = shape[map.rank - 1 - inner], stride = strides[map.rank - 1 - inner];
      need(size > 0, "positive sizes", size);
      map.shape[inner] = uint64_t(size);
      if (inner == 0) continue;
      need(stride >= 0 && stride < (int64_t(1) << 40) / map.element_bytes &&
               stride * map.element_bytes % 16 == 0,
           "strides of a multiple of 16 bytes, below 2**40 bytes", stride);
      map.byte_strides[inner - 1] = uint64_t(stride) * map.element_bytes;
    }
    if (!driver.encode_tensor_map) fail(TW_ERROR_DEVICE, "the driver ", driver.name, " has no tensor maps");
    check(driver.encode_tensor_map(&map, &maps_[step.first_map + parameter.map]));
  }
}

inline void Execution::launch(Step& step, const Scope& scope, uint64_t workspace) {
  // Each parameter starts its own 64-bit cell, which on a little-endian host suits every width.
  const size_t count = step.binary->parameters.size();
  Scratch<uint64_t, 48> cells(count);
  Scratch<void*, 48> pointers(count);
  for (size_t index = 0; index < count; ++index) {
    const Parameter& parameter = step.binary->parameters[index];
    const auto real = [&] { return bit_cast<double>(step.operands[parameter.operand]); };
    pointers[index] = &cells[index];
    // clang-format off
    switch (parameter.kind) {
      case Parameter::kPointer:
      case Parameter::kInteger:
      case Parameter::kFloat64: pointers[index] = &step.operands[parameter.operand]; break;
      case Parameter::kFloat32: cells[index] = bit_cast<uint32_t>(float(real())); break;
      case Parameter::kFloat16: cells[index] = to_16_bits(real(), 10); break;
      case Parameter::kBfloat16: cells[index] = to_16_bits(real(), 7); break;
      case Parameter::kTensorMap: pointers[index] = &maps_[step.first_map + parameter.map]; break;
      case Parameter::kScratch: cells[index] = step.binary->scratch_bytes ? workspace + step.scratch : 0; break;
      case Parameter::kNull: cells[index] = 0; break;
    }
    // clang-format on
  }
  step.info.parameters = pointers.begin();
  if (kLogLaunches)
    std::fprintf(stderr, "tilewright: launch %s, grid (%u, %u, %u), on %s\n", step.launch->kernel.c_str(),
                 step.info.grid[0], step.info.grid[1], step.info.grid[2], name_of(device_.location).c_str());
  if (const char* problem = scope.driver.launch(&scope, &step.info))
    fail(TW_ERROR_DEVICE, step.launch->kernel, " failed: ", problem);
}

void Execution::run(const Host& host, tw_results* kept) {
  const int64_t* registers = arguments_.registers.begin();
  if (registers[plan_->workspace] < 0) fail(TW_ERROR_LIMIT, "the workspace would have a negative size");
  workspace_bytes_ = round_up(registers[plan_->workspace]);
  bool brief = true;
  for (Step& step : steps_) {
    check_step(step);
    brief &= bool(step.info.brief);
  }

  const Scope scope(device_, host.stream);
  for (Step& step : steps_) step.info.handle = step.binary->image->handle(scope);

  tw_results discarded;
  tw_results& results = kept ? *kept : discarded;
  results.heap.bind(scope, device_, host.allocator);
  const size_t tensors = arguments_.tensors.size();
  Scratch<uint64_t, 24> addresses;
  for (const Arguments::Tensor& tensor : arguments_.tensors)
    addresses.push(uint64_t(registers[tensor.first_register]));
  results.buffers.reserve(plan_->buffers.size());
  for (const Layout& layout : plan_->buffers) {
    ResultTensor wanted;
    wanted.lay_out(layout, registers, device_.location);
    int64_t bytes = layout.dtype.bits / 8;
    for (int dim = 0; dim < wanted.tensor.ndim; ++dim) bytes = product(bytes, wanted.shape[dim]);
    results.buffers.push(results.heap.allocate(scope, wanted.tensor, bytes, true));
    addresses.push(reinterpret_cast<uintptr_t>(results.buffers.end()[-1].data));
  }

  struct Workspace {
    const Heap& heap;
    const Scope& scope;
    Heap::Block block;
    ~Workspace() {
      if (block.data) heap.release(block, &scope);
    }
  } workspace{results.heap, scope, {nullptr, nullptr}};
  if (workspace_bytes_) {
    int64_t bytes = workspace_bytes_ + kWorkspaceAlignment, stride = 1;
    const DLTensor wanted{nullptr, device_.location, 1, {kDLUInt, 8, 1}, &bytes, &stride, 0};
    workspace.block = results.heap.allocate(scope, wanted, bytes, false);
  }
  const uint64_t start = (reinterpret_cast<uintptr_t>(workspace.block.data) + kWorkspaceAlignment - 1) &
                         -uint64_t(kWorkspaceAlignment);
  addresses.push(start);

  for (const Step& step : steps_) {
    int64_t* value = step.operands;
    for (const Operand& operand : step.launch->operands) {
      if (operand.kind == Operand::kPointer && operand.memory >= tensors)
        *value = int64_t(uint64_t(*value) + addresses[operand.memory]);
      ++value;
    }
    if (!step.binary->maps.empty()) encode_maps(step, scope.driver);
  }
  if (kept) kept->fill(*plan_, arguments_, addresses.begin(), device_.location);

  if (host.before_blocking && !brief) host.before_blocking(host.allocator->context);
  for (Step& step : steps_) launch(step, scope, start);
  while (discarded.buffers.size()) discarded.heap.release(discarded.buffers.pop(), &scope);
}

}  // namespace tw
