#include "manifest.h"

#include <istream>

namespace tw {
namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kMaxItems = 1 << 20;

// Before parsing, which spends up to 80 bytes on each bracket or comma.
void check_shape(std::string_view source) {
  size_t items[kMaxDepth + 1] = {};
  int depth = 0;
  for (size_t at = 0; at < source.size(); ++at) {
    const char next = source[at];
    if (next == '"') {
      for (++at; at < source.size() && source[at] != '"'; ++at) at += source[at] == '\\';
    } else if (next == '[' || next == '{') {
      expect(++depth <= kMaxDepth, "it nests more than ", kMaxDepth, " deep");
      items[depth] = 1;
    } else if (next == ']' || next == '}') {
      depth -= depth > 0;
    } else if (next == ',') {
      expect(++items[depth] <= kMaxItems, "a list or an object has more than ", kMaxItems, " items");
    }
  }
}

// The library's destructor allocates unless a container is empty, and so would end a process that has run out
// of memory.
void take_apart(Json& json) {
  if (!json.is_structured()) return;
  for (Json& item : json) take_apart(item);
  json.clear();
}

struct TextBuffer : std::streambuf {
  explicit TextBuffer(std::string_view source) {
    char* start = const_cast<char*>(source.data());
    setg(start, start, start + source.size());
  }
  std::string_view rest() const { return {gptr(), size_t(egptr() - gptr())}; }
};

}  // namespace

// With a delegate and a stream, what has been parsed when an exception comes is in `root_`, for the
// destructor.
Manifest::Manifest(std::string_view source) : Manifest() {
  check_shape(source);
  TextBuffer buffer(source);
  std::istream stream(&buffer);
  stream >> root_;
  expect(buffer.rest().find_first_not_of(" \t\r\n") == std::string_view::npos, "there is text after its end");
}

Manifest::~Manifest() { take_apart(root_); }

}  // namespace tw
