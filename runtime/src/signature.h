// What a call can do about a signature that has no tree. Only a call that found no plan comes here.
#pragma once

#include "device.h"
#include "function.h"

namespace tw {

using Targets = std::vector<const std::string*>;

// Returns the arguments with the items of their dicts in the order of a tree that has the same keys, or null.
const tw_value* with_keys_as_prepared(const tw_function& function, const Arguments& arguments,
                                      const Targets& targets, ValueStore& store);

// Returns how the arguments differ from the nearest signature that has a tree, or nothing if there is none.
std::string difference_from_prepared(const tw_function& function, const Arguments& arguments,
                                     const Targets& targets);

}  // namespace tw
