#include "image.h"

#include <tuple>

namespace tw {

Image& Image::share(const std::string& target, std::string_view bytes, const std::string& symbol,
                    const tw_kernel_info& info, const std::vector<uint32_t>& parameter_bytes) {
  static std::mutex mutex;
  static auto& images = *new Table<Image>;
  const auto settings = [](const tw_kernel_info& of) {
    return std::tie(of.threads, of.shared_bytes, of.cluster, of.cooperative, of.dependent);
  };
  const uint64_t hash = std::hash<std::string_view>()(bytes);
  std::lock_guard lock(mutex);
  Image* image = images.find(hash, [&](const Image& other) {
    return other.target_ == target && other.symbol_ == symbol && settings(other.info_) == settings(info) &&
           other.parameter_bytes_ == parameter_bytes && other.bytes_ == bytes;
  });
  if (image) return *image;

  auto fresh = std::make_unique<Image>();
  fresh->target_ = target;
  fresh->bytes_ = bytes;
  fresh->symbol_ = symbol;
  fresh->parameter_bytes_ = parameter_bytes;
  fresh->info_ = info;
  fresh->info_.image = fresh->bytes_.data();
  fresh->info_.image_bytes = bytes.size();
  fresh->info_.symbol = fresh->symbol_.c_str();
  fresh->info_.parameter_count = uint32_t(parameter_bytes.size());
  fresh->info_.parameter_bytes = fresh->parameter_bytes_.data();
  images.insert(hash, fresh.get());
  return *fresh.release();
}

void* Image::load(const Scope& scope) {
  std::lock_guard lock(loading_);
  if (void** known = handles_.find(scope.id)) return *known;
  auto handle = std::make_unique<void*>();
  if (const char* problem = scope.driver.load(&scope, &info_, &shared_, handle.get()))
    fail(TW_ERROR_DEVICE, "cannot load ", symbol_, ": ", problem);
  handles_.insert(scope.id, handle.get());
  return *handle.release();
}

}  // namespace tw
