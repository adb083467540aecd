// Compiled kernels. They are shared by content and never unloaded, since a captured graph may hold them.
#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "device.h"
#include "table.h"

namespace tw {

class Image {
 public:
  // `code` comes from `intern`. `info` gives the launch settings; its pointers are set here. Targets share
  // no image, since their drivers may differ.
  static Image& share(const std::string& target, std::string_view code, const std::string& symbol,
                      const tw_kernel_info& info, const std::vector<uint32_t>& parameter_bytes);

  void* handle(const Scope& scope) {
    if (void** known = handles_.find(scope.id)) return *known;
    return load(scope);
  }
  const tw_kernel_info& info() const { return info_; }

 private:
  void* load(const Scope& scope);

  tw_kernel_info info_{};
  std::mutex loading_;
  void* shared_ = nullptr;
  Table<void*> handles_;  // by the scope's id
};

}  // namespace tw
