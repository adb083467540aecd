#include "constants.h"

#include "arguments.h"
#include "dtypes.h"

namespace tw {
namespace {

constexpr int64_t kMaxConstantBytes = int64_t(1) << 46;

std::vector<int64_t> numbers_at(const Json& json, std::string_view key, int64_t low) {
  std::vector<int64_t> numbers;
  for (const Json& item : list_at(json, key, TW_MAX_RANK))
    numbers.push_back(integer(item, key, low, kMaxConstantBytes));
  return numbers;
}

const char* allocate_copy(const Scope& scope, int64_t bytes, void** copy) {
  const tw_driver& driver = scope.driver;
  return (has_lasting_memory(driver) ? driver.allocate_lasting : driver.allocate)(&scope, size_t(bytes),
                                                                                  copy);
}

void release_copy(const Scope& scope, void* copy, int64_t bytes) {
  const tw_driver& driver = scope.driver;
  has_lasting_memory(driver) ? driver.release_lasting(&scope, copy, size_t(bytes))
                             : driver.release(&scope, copy);
}

}  // namespace

Constants::Constants(const Json& manifest, std::shared_ptr<Mapping> mapping)
    : mapping_(std::move(mapping)),
      bytes_(integer(manifest.at("constant_bytes"), "constant_bytes", 1, kMaxConstantBytes)) {
  const Json& entries = manifest.at("constants");
  expect(entries.kind == Json::kObject, "constants is not an object");
  for (const Json* field = entries.begin(); field != entries.end(); field += 2) {
    const int64_t offset = integer(field[1].at("offset"), "a constant's offset", 0, bytes_);
    blocks_[std::string(text(field[0], "an id"))] = {
        offset, integer(field[1].at("size"), "a constant's size", 0, bytes_ - offset)};
  }
  if (mapping_) mapping_->verify(uint64_t(bytes_));
}

Constants::~Constants() {
  for (const auto& [device, copy] : copies_) {
    try {
      const Scope scope(*device, nullptr);
      // Calls on any stream may still be reading it.
      check(wait_for_all_streams(scope));
      release_copy(scope, copy, bytes_);
    } catch (const Error&) {  // the context is broken, which its next use reports
    }
  }
}

Constants::Block Constants::block(std::string_view id) const {
  const auto found = blocks_.find(id);
  expect(found != blocks_.end(), "a tensor names a constant that is not there");
  return found->second;
}

char* Constants::address_on(const Device& device, void* stream) {
  if (!mapping_) fail(TW_ERROR_BUNDLE, "the bundle was read without its constants");
  const std::lock_guard lock(mutex_);
  if (const auto known = copies_.find(&device); known != copies_.end())
    return static_cast<char*>(known->second);
  mapping_->check_unchanged();
  if (device.location.device_type == kDLCPU) return mapping_->data();
  const Scope scope(device, stream);
  if (scope.capturing())
    fail(TW_ERROR_DEVICE, "its weights are not on ", name_of(device.location),
         " yet, and a graph must not capture their copy. Call it once before the capture.");
  void* copy = nullptr;
  if (const char* problem = allocate_copy(scope, bytes_, &copy))
    fail(TW_ERROR_MEMORY, "cannot allocate ", bytes_, " bytes for its weights: ", problem);
  try {
    check(scope.driver.copy(&scope, copy, mapping_->data(), size_t(bytes_)));
    check(scope.driver.synchronize(&scope));
    copies_[&device] = copy;
  } catch (...) {
    release_copy(scope, copy, bytes_);
    throw;
  }
  return static_cast<char*>(copy);
}

Captured::Captured(const Json& list, std::shared_ptr<Constants> constants)
    : constants_(std::move(constants)) {
  for (const Json& entry : list) {
    Tensor& tensor = tensors_.emplace_back();
    text(entry.at("name"), "a tensor's name");
    if (!entry.find("dtype")) continue;
    tensor = {false, dtype_named(text_at(entry, "dtype")), numbers_at(entry, "shape", 0),
              numbers_at(entry, "strides", -kMaxConstantBytes)};
    expect(tensor.shape.size() == tensor.strides.size(), "a tensor needs as many strides as sizes");
    if (!entry.find("constant")) continue;  // only its sizes are used
    const Constants::Block block = constants_->block(text(entry.at("constant"), "an id"));
    const int64_t offset = integer(entry.at("offset"), "a tensor's offset", 0, block.size);
    __int128 low = 0, high = 1;  // in elements
    for (size_t dim = 0; dim < tensor.shape.size(); ++dim)
      (tensor.strides[dim] < 0 ? low : high) += __int128(tensor.shape[dim] - 1) * tensor.strides[dim];
    const int element = tensor.dtype.bits / 8;
    expect(std::count(tensor.shape.begin(), tensor.shape.end(), 0) ||
               (offset + low * element >= 0 && offset + high * element <= block.size),
           "a tensor reaches outside its constant");
    tensor.offset = block.offset + offset;
  }
}

[[gnu::noinline]] const tw_value& Captured::place(const Device& device, void* stream) {
  char* base = constants_->address_on(device, stream);
  const std::lock_guard lock(mutex_);
  const auto key = reinterpret_cast<uintptr_t>(&device);
  if (const tw_value* known = by_device_.find(key)) return *known;
  std::vector<tw_value> items;
  for (Tensor& tensor : tensors_) {
    const DLTensor placed{base + tensor.offset,
                          device.location,
                          int32_t(tensor.shape.size()),
                          tensor.dtype,
                          tensor.shape.data(),
                          tensor.strides.data(),
                          0};
    items.push_back(tensor.is_none ? tw_of_kind(TW_NONE) : tw_tensor(store_.keep(placed)));
    items.back().flags = kConstant;
  }
  const auto count = uint32_t(items.size());
  const tw_value* whole = store_.keep(std::vector{tw_items(TW_TUPLE, store_.keep(std::move(items)), count)});
  by_device_.insert(key, whole);
  return *whole;
}

}  // namespace tw
