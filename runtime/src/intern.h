#pragma once

#include <mutex>
#include <set>
#include <string>
#include <string_view>

namespace tw {

// A copy that lasts until the process ends. Equal bytes give the same one, so its address tells it apart.
inline const std::string& intern(std::string_view bytes) {
  static std::mutex mutex;
  // Not a hash table, whose keys a crafted bundle could make collide.
  static auto& kept = *new std::set<std::string, std::less<>>;
  std::lock_guard lock(mutex);
  const auto next = kept.lower_bound(bytes);
  return next != kept.end() && *next == bytes ? *next : *kept.emplace_hint(next, bytes);
}

}  // namespace tw
