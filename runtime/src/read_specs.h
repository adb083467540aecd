// Reads the prepared ranges of a manifest.
#pragma once

#include "json.h"
#include "tree.h"

namespace tw {

// Adds a range to the tree that has its signature, of so many parameters.
void read_range(const Json& json, Tree& tree, size_t parameters, Arena& arena);

}  // namespace tw
