// Parses a manifest, with a bound on what a hostile one can cost.
#pragma once

#include <string_view>

#include "json.h"

namespace tw {

class Manifest {
 public:
  explicit Manifest(std::string_view source);
  ~Manifest();
  const Json& root() const { return root_; }

 private:
  Manifest() = default;
  Json root_;
};

}  // namespace tw
