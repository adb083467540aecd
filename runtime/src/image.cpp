#include "image.h"

#include <map>
#include <tuple>

namespace tw {

Image& Image::share(const std::string& target, std::string_view code, const std::string& symbol,
                    const tw_kernel_info& info, const std::vector<uint32_t>& parameter_bytes) {
  auto key = std::make_tuple(symbol, parameter_bytes, target, reinterpret_cast<uintptr_t>(code.data()),
                             info.threads, info.shared_bytes, info.cluster, info.cooperative, info.dependent);
  static std::mutex mutex;
  static auto& images = *new std::map<decltype(key), Image>;
  std::lock_guard lock(mutex);
  const auto [entry, is_new] = images.try_emplace(std::move(key));
  if (is_new) {
    tw_kernel_info& own = entry->second.info_ = info;
    own.image = code.data();
    own.image_bytes = code.size();
    own.symbol = std::get<0>(entry->first).c_str();
    own.parameter_count = uint32_t(parameter_bytes.size());
    own.parameter_bytes = std::get<1>(entry->first).data();
  }
  return entry->second;
}

[[gnu::noinline]] void* Image::load(const Scope& scope) {
  std::lock_guard lock(loading_);
  if (void** known = handles_.find(scope.id)) return *known;
  auto handle = std::make_unique<void*>();
  if (const char* problem = scope.driver.load(&scope, &info_, &shared_, handle.get()))
    fail(TW_ERROR_DEVICE, "cannot load ", info_.symbol, ": ", problem);
  handles_.insert(scope.id, handle.get());
  return *handle.release();
}

}  // namespace tw
