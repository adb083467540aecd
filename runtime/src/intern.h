#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace tw {

// A copy that lasts until the process ends. Equal bytes give the same one, so its address tells it apart.
inline const std::string& intern(std::string_view bytes) {
  static std::mutex mutex;
  static auto& kept = *new std::unordered_map<std::string_view, std::unique_ptr<std::string>>;
  auto copy = std::make_unique<std::string>(bytes);
  const std::string_view key = *copy;
  std::lock_guard lock(mutex);
  return *kept.try_emplace(key, std::move(copy)).first->second;
}

}  // namespace tw
