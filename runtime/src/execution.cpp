#include "execution.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "profiler.h"

namespace tw {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
// Waking another thread takes about as long as this many operations.
constexpr int64_t kBriefWork = 1 << 17;
constexpr ptrdiff_t kLongestLayer = 32;  // in launches

const bool kLogLaunches = [] {
  const char* level = std::getenv("TILEWRIGHT_LOG");
  return level && std::atoi(level) >= 2;
}();

// Rounds to the nearest 16-bit float with this many stored mantissa bits, ties to even.
[[gnu::noinline]] uint64_t to_16_bits(double value, int mantissa) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0, infinity = 0x7FFFu >> mantissa << mantissa;
  const int bias = (1 << (14 - mantissa)) - 1;
  if (std::isnan(value)) return 0x7FFF;
  if (std::fabs(value) >= std::ldexp(2.0, bias)) return sign | infinity;
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  const auto steps = uint64_t(std::nearbyint(std::ldexp(std::fabs(value), mantissa - exponent)));
  return sign | ((uint64_t(exponent + bias - 1) << mantissa) + steps);
}

uint64_t narrow(double value, Parameter::Kind kind) {
  if (kind == Parameter::kFloat32) return bit_cast<uint32_t>(float(value));
  return to_16_bits(value, kind == Parameter::kFloat16 ? 10 : 7);
}

[[gnu::cold, gnu::noinline]] void log_launch(std::string_view kernel, const uint32_t* grid,
                                             const Device& device) {
  std::fputs(join("tilewright: launch ", kernel, ", grid (", grid[0], ", ", grid[1], ", ", grid[2], "), on ",
                  name_of(device.location), "\n")
                 .c_str(),
             stderr);
}

int64_t product(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a) || a > INT64_MAX / 4)
    fail(TW_ERROR_LIMIT, "an allocation is too large");
  return a;
}

int64_t round_up(int64_t bytes) {
  return (product(bytes, 1) + kWorkspaceAlignment - 1) & -kWorkspaceAlignment;
}

// Returns the same launch in the layer before, if there is one. All but its weights are mostly the same too.
const Step* twin_of(const Step& step, const Step* first) {
  for (const Step* earlier = &step; earlier != first && &step - earlier < kLongestLayer;)
    if ((--earlier)->launch == step.launch && earlier->binary == step.binary) return earlier;
  return nullptr;
}

}  // namespace

inline void Execution::check_step(Step& step, const Host& host) {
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

  for (const Range& range : binary.ranges) {
    const int64_t value = operands_of(step)[range.operand];
    if (value < range.low || value > range.high)
      fail(TW_ERROR_LIMIT, range.name, " of ", step.launch->kernel, " holds ", range.low, " to ", range.high,
           ", but would be ", value);
  }
  for (uint32_t written : binary.writes) {
    const Memory memory = selection_.memories[step.first_operand + written];
    if (memory >= arguments_.tensors.size()) continue;
    const tw_value* argument = arguments_.tensors[memory].value;
    if (argument->flags & TW_READ_ONLY)
      fail(TW_ERROR_ARGUMENT, arguments_.name_of(argument), " is read-only, but ", step.launch->kernel,
           " may write to it. Pass a writable copy.");
    if (host.on_write && !(argument->flags & kConstant)) host.on_write(argument->as.tensor);
  }
  if (binary.work)
    step.info.brief =
        double(step.info.grid[0]) * step.info.grid[1] * step.info.grid[2] * double(binary.work) <= kBriefWork;
  brief_ &= bool(step.info.brief);
  if (binary.scratch_bytes) {
    step.scratch = uint64_t(workspace_bytes_);
    const int64_t bytes =
        product(product(product(blocks, step.info.grid[1]), step.info.grid[2]), binary.scratch_bytes);
    workspace_bytes_ = round_up(workspace_bytes_ + bytes);
  }
}

[[gnu::noinline]] void Execution::encode_maps(Step& step, const tw_driver& driver) {
  const Selected* recalled = selection_.recalled.get();
  const Step* twin = twin_of(step, selection_.steps.begin());
  step.first_map = maps_.size();
  for (const Descriptor& descriptor : step.binary->descriptors) {
    const int64_t *operands = operands_of(step) + descriptor.operand, address = *operands;
    map_addresses_.push(address);
    if (recalled && recalled->map_addresses[maps_.size()] == address) {
      maps_.push(recalled->maps[maps_.size()]);
      continue;
    }
    ++encoded_;
    if (twin && std::equal(operands, operands + 1 + 2 * descriptor.map.rank,
                           operands_of(*twin) + descriptor.operand)) {
      const TensorMap same = maps_[twin->first_map + maps_.size() - step.first_map];
      maps_.push(same);
      continue;
    }
    const auto need = [&](bool holds, const char* rule, int64_t seen) {
      if (!holds)
        fail(TW_ERROR_ARGUMENT, "the descriptor ", descriptor.name, " of ", step.launch->kernel, " needs ",
             rule, ", but has ", seen);
    };
    tw_tensor_map_info map = descriptor.map;
    const int64_t *shape = operands + 1, *strides = shape + map.rank;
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
    check(driver.encode_tensor_map(&map, maps_.extend(1)));
  }
}

inline void Execution::launch(Step& step, const Scope& scope, const Host& host, uint64_t workspace) {
  // Each parameter starts its own 64-bit cell, which on a little-endian host suits every width.
  const Span<Parameter> parameters(step.binary->parameters.data(), step.binary->parameters.size());
  Scratch<uint64_t, 48> cells;
  Scratch<void*, 48> pointers(parameters.size());
  uint64_t null = 0;
  void** pointer = step.info.parameters = pointers.begin();
  for (const Parameter& parameter : parameters) {
    if (parameter.kind <= Parameter::kNull) {
      *pointer++ = parameter.kind == Parameter::kNull ? static_cast<void*>(&null)
                                                      : operands_of(step) + parameter.operand;
    } else if (parameter.kind == Parameter::kTensorMap) {
      *pointer++ = &maps_[step.first_map + parameter.map];
    } else {
      cells.reserve(parameters.size());  // so that none moves
      cells.push(parameter.kind == Parameter::kScratch
                     ? workspace + step.scratch
                     : narrow(bit_cast<double>(operands_of(step)[parameter.operand]), parameter.kind));
      *pointer++ = cells.end() - 1;
    }
  }
  if (kLogLaunches) log_launch(step.launch->kernel, step.info.grid, device_);
  if (__builtin_expect(host.launcher != nullptr, false)) return host.launcher->launch(scope, step);
  if (const char* problem = scope.driver.launch(&scope, &step.info))
    fail(TW_ERROR_DEVICE, step.launch->kernel, " failed: ", problem);
}

inline void Execution::launch_all(const Scope& scope, const Host& host, tw_results* kept,
                                  uint64_t workspace) {
  size_t maps = 0;
  for (const Step& step : selection_.steps) maps += step.binary->descriptors.size();
  if (maps) {
    maps_.reserve(maps), map_addresses_.reserve(maps);
    for (Step& step : selection_.steps)
      if (!step.binary->descriptors.empty()) encode_maps(step, scope.driver);
  }
  // Many new maps for a recent call mean that its workspace has moved, most likely to stay.
  if (selection_.unfinished || (selection_.recalled && 4 * encoded_ > maps_.size()))
    selection_.remember({maps_.begin(), maps_.size()}, {map_addresses_.begin(), map_addresses_.size()});
  if (kept && !plan_.read_count) kept->fill(plan_, arguments_, device_.location);
  if (host.before_blocking && !brief_) host.before_blocking(host.allocator->context);
  ProfilerRange range;
  for (Step& step : selection_.steps) {
    range.set(step.label);
    launch(step, scope, host, workspace);
  }
}

[[gnu::noinline]] void Execution::allocate_and_launch(const Scope& scope, const Host& host,
                                                      tw_results* kept) {
  tw_results discarded;
  tw_results& results = kept ? *kept : discarded;
  results.heap.bind(scope, device_, host.allocator);
  results.buffers.reserve(plan_.buffers.size());
  while (results.buffers.size() < plan_.buffers.size()) {  // those before a read are there already
    const Layout& layout = plan_.buffers.begin()[results.buffers.size()];
    ResultTensor wanted;
    wanted.lay_out(layout, arguments_.registers.begin(), device_.location);
    int64_t bytes = layout.dtype.bits / 8;
    for (int dim = 0; dim < wanted.tensor.ndim; ++dim) bytes = product(bytes, wanted.shape[dim]);
    results.buffers.push(results.heap.allocate(scope, wanted.tensor, bytes, true));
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

  const Memory* memory = selection_.memories.begin();
  for (int64_t& value : selection_.operands) {
    if (*memory != kNoMemory && *memory >= arguments_.tensors.size()) {
      const size_t buffer = *memory - arguments_.tensors.size();
      value = int64_t(uint64_t(value) + (buffer < results.buffers.size()
                                             ? reinterpret_cast<uintptr_t>(results.buffers[buffer].data)
                                             : start));
    }
    ++memory;
  }
  launch_all(scope, host, kept, start);
  while (discarded.buffers.size()) discarded.heap.release(discarded.buffers.pop(), &scope);
}

void Execution::run(const Host& host, tw_results* kept) {
  const int64_t workspace = arguments_.registers[plan_.workspace];
  if (workspace < 0) fail(TW_ERROR_LIMIT, "the workspace would have a negative size");
  workspace_bytes_ = round_up(workspace);
  for (Step& step : selection_.steps) check_step(step, host);

  const Scope scope(device_, host.stream);
  for (Step& step : selection_.steps) step.info.handle = step.binary->image->handle(scope);
  if (plan_.buffers.empty() && !workspace_bytes_) return launch_all(scope, host, kept, 0);
  allocate_and_launch(scope, host, kept);
}

void Execution::run_and_read(const Host& host, tw_results& results, int64_t* values) {
  if (Scope(device_, host.stream).capturing())
    fail(TW_ERROR_DEVICE, "its host code reads a tensor's values, which a graph cannot capture");
  run(host, &results);
  const size_t memory = plan_.read.memory, arguments = arguments_.tensors.size();
  const uint64_t start = memory < arguments
                             ? uint64_t(arguments_.registers[plan_.read.base])
                             : reinterpret_cast<uintptr_t>(results.buffers[memory - arguments].data);
  const auto* from =
      reinterpret_cast<const void*>(start + uint64_t(arguments_.registers.begin()[plan_.read.value]));
  if (host.before_blocking) host.before_blocking(host.allocator->context);
  {
    const Scope scope(device_, host.stream);
    check(scope.driver.copy(&scope, values, from, plan_.read_count * sizeof *values));
    check(scope.driver.synchronize(&scope));
  }
  if (host.after_read) host.after_read(host.allocator->context);
}

}  // namespace tw
