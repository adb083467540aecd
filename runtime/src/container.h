// The outer layer of a bundle: its header, checksums and two sections.
#pragma once

#include <string>
#include <string_view>

#include "tilewright.h"

namespace tw {

struct Sections {
  std::string_view manifest, binaries;
};

TW_API Sections open_container(std::string_view bytes);
// Looks at the header before it reads the rest, so that a large file of another kind is refused at once.
TW_API std::string read_container(const char* path);

}  // namespace tw
