// Reads the binaries, programs and plans of a manifest.
#pragma once

#include <map>

#include "arguments.h"
#include "json.h"
#include "plan.h"

namespace tw {

using Binaries = std::map<std::string, const Binary*>;

Binary read_binary(const Json& json, std::string_view section);
Program read_program(const Json& json, size_t inputs);
Plan read_plan(const Json& json, const std::string& target, const Arguments& like, const Binaries& binaries);

}  // namespace tw
