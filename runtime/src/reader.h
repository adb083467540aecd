// The one way in for plans: from a file, from memory or from the JIT.
#pragma once

#include <string_view>

#include "container.h"
#include "function.h"

namespace tw {

TW_API std::unique_ptr<tw_bundle> read_bundle(std::string_view bytes);
// With no mapping, a bundle that has constants is only checked, and cannot be called.
TW_API std::unique_ptr<tw_bundle> read_bundle(const Sections& sections, std::shared_ptr<Mapping> constants);
TW_API std::unique_ptr<tw_bundle> open_bundle(const char* path);
// The one function that a bundle declares, with no plans, to be traced by `owner` if that is not null.
TW_API std::unique_ptr<tw_function> declare_function(std::string_view bytes, void* owner);
// Grafts all the paths in a bundle on to the function.
TW_API void extend_function(tw_function& function, std::string_view bytes);
// Loads those of a bundle's binaries that a device runs, so that no call has to.
TW_API void load_binaries(std::string_view bytes, const Device& device, void* stream);

}  // namespace tw
