// Parses a manifest into one arena. The JSON library's own tree allocates for every value, which takes
// several times as long as the parsing.
#pragma once

#include "arena.h"
#include "json.h"

namespace tw {

class Manifest {
 public:
  explicit Manifest(std::string_view source);
  const Json& root() const { return root_; }

 private:
  Arena arena_;
  Json root_;
};

}  // namespace tw
