#include "drivers.h"

#include <cstdarg>

namespace tw::drivers {

const char* message(const char* format, ...) {
  thread_local char buffer[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

}  // namespace tw::drivers
