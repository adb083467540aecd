#include "results.h"

namespace tw {

void Heap::bind(const Scope& scope, const Device& device, const tw_allocator* allocator) {
  device_ = &device;
  stream_ = scope.stream;
  context_ = scope.context;
  if (allocator) allocator_ = *allocator;
}

Heap::Block Heap::allocate(const Scope& scope, const DLTensor& wanted, int64_t bytes, bool is_result) const {
  Block block{nullptr, nullptr};
  if (!allocator_.allocate) {
    if (const char* problem = bytes ? scope.driver.allocate(&scope, size_t(bytes), &block.data) : nullptr)
      fail(TW_ERROR_MEMORY, "cannot allocate ", bytes, " bytes: ", problem);
    return block;
  }
  if (allocator_.allocate(allocator_.context, &wanted, is_result, stream_, &block.data, &block.handle))
    fail(TW_ERROR_MEMORY, "the allocator could not provide ", bytes, " bytes");
  if (bytes && (!block.data || reinterpret_cast<uintptr_t>(block.data) % 16)) {
    release(block, &scope);
    fail(TW_ERROR_MEMORY, "the allocator gave an address that is null or not a multiple of 16");
  }
  return block;
}

void Heap::release(const Block& block, const Scope* scope) const noexcept {
  if (allocator_.release) return allocator_.release(allocator_.context, block.data, block.handle, stream_);
  if (!block.data) return;
  if (!scope) return release_memory(*device_, stream_, context_, block.data);
  device_->driver->release(scope, block.data);
}

void ResultTensor::lay_out(const Layout& layout, const int64_t* registers, DLDevice device) {
  tensor = {nullptr, device, layout.rank, layout.dtype, shape, strides, 0};
  for (int32_t dim = 0; dim < layout.rank; ++dim) {
    shape[dim] = registers[layout.sizes[dim]];
    strides[dim] = registers[layout.sizes[layout.rank + dim]];
    if (shape[dim] < 0) fail(TW_ERROR_LIMIT, "a result would have the negative size ", shape[dim]);
  }
}

}  // namespace tw

[[gnu::noinline]] void tw_results::fill(const tw::Plan& plan, const tw::Arguments& arguments,
                                        DLDevice device) {
  const int64_t* registers = arguments.registers.begin();
  values.resize(plan.results.size());
  // Values point into `tensors`, which must not move.
  tensors.reserve(plan.tensor_count);
  tw_value* value = values.begin();
  for (const tw::Result& result : plan.results) {
    tw_value& out = *value++ = tw_items(result.kind, values.begin() + result.first, result.count);
    if (result.kind >= TW_BOOL && result.kind <= TW_FLOAT) out.as.integer = registers[result.value];
    if (result.kind == TW_STRING) out.as.string = store.keep(std::string(result.text));
    if (result.kind == TW_DTYPE) out.as.dtype = result.layout.dtype;
    if (result.kind != TW_TENSOR) continue;

    tw::ResultTensor& tensor = *tensors.extend(1);
    const auto* argument =
        result.memory < arguments.tensors.size() ? &arguments.tensors[result.memory] : nullptr;
    const size_t buffer = result.memory - arguments.tensors.size();
    tensor.argument = argument ? argument->value->as.tensor : nullptr;
    tensor.buffer = argument ? nullptr : &buffers[buffer];
    tensor.view = result.view;
    tensor.offset = result.view ? registers[result.value] : 0;
    if (result.view || !argument) {
      tensor.lay_out(result.view ? result.layout : plan.buffers[buffer], registers, device);
    } else {
      const int32_t rank = tensor.argument->ndim;
      tensor.tensor = {nullptr, device, rank, tensor.argument->dtype, tensor.shape, tensor.strides, 0};
      const int64_t* sizes = registers + argument->first_register + 1;
      for (int32_t dim = 0; dim < rank; ++dim)
        tensor.shape[dim] = sizes[dim], tensor.strides[dim] = sizes[rank + dim];
    }
    const uint64_t start = argument ? uint64_t(registers[argument->first_register])
                                    : reinterpret_cast<uintptr_t>(tensor.buffer->data);
    tensor.tensor.data = reinterpret_cast<void*>(start + uint64_t(tensor.offset));
    out.flags = argument ? argument->value->flags : 0;
    out.as.tensor = &tensor.tensor;
  }
}
