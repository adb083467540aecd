#pragma once

#include "execution.h"
#include "function.h"

namespace tw {

// tw_call, with exceptions in place of a status.
TW_API void call(tw_function& function, const tw_value* values, size_t count, const Host& host,
                 tw_results* results);

// The one device that all the tensors are on.
TW_API const Device& device_of(const Arguments& arguments);

}  // namespace tw
