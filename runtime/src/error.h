// Failures travel as exceptions inside the runtime, and become a status at the C boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "tilewright.h"

namespace tw {

struct TW_API Error : std::runtime_error {
  Error(tw_status code, const std::string& message, std::string python_type = "")
      : std::runtime_error(message), status(code), type(std::move(python_type)) {}
  tw_status status;
  std::string type;  // the class of the exception with which host code refused
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// The parts are copies, so that a caller that does not fail can keep its values in registers.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(tw_status status, Parts... parts) {
  throw Error(status, join(parts...));
}

}  // namespace tw
