#include "manifest.h"

#include <nlohmann/json.hpp>
#include <vector>

namespace tw {
namespace {

constexpr size_t kMaxDepth = 64, kMaxItems = 1 << 20;

// Takes the parser's events. Values wait on a stack until their container ends.
class Builder {
 public:
  explicit Builder(Arena& arena) : arena_(arena) {}
  const Json& root() const { return values_[0]; }

  bool null() { return add({Json::kNull, 0, {0}}); }
  bool boolean(bool value) { return add({Json::kBool, 0, {value}}); }
  bool number_integer(int64_t value) { return add({Json::kInteger, 0, {value}}); }
  bool number_unsigned(uint64_t value) {
    return add({value > INT64_MAX ? Json::kReal : Json::kInteger, 0, {int64_t(value)}});
  }
  bool number_float(double, const std::string&) { return add({Json::kReal, 0, {0}}); }
  bool string(const std::string& value) {
    Json json{Json::kString, uint32_t(value.size()), {0}};
    json.characters = arena_.copy(value.data(), value.size());
    return add(json);
  }
  bool key(const std::string& name) { return string(name); }
  bool binary(const std::vector<uint8_t>&) { return null(); }  // text never has one
  bool start_array(size_t) { return start(kMaxItems); }
  bool start_object(size_t) { return start(2 * kMaxItems); }
  bool end_array() { return finish(Json::kList); }
  bool end_object() { return finish(Json::kObject); }
  bool parse_error(size_t, const std::string&, const std::exception& error) {
    return expect(false, error.what()), false;
  }

 private:
  bool add(const Json& value) {
    expect(values_.size() < open_[depth_].full, "a list or an object has more than ", kMaxItems, " items");
    values_.push_back(value);
    return true;
  }
  bool start(size_t most) {
    expect(depth_ < kMaxDepth, "it nests more than ", kMaxDepth, " deep");
    open_[++depth_] = {values_.size(), values_.size() + most};
    return true;
  }
  bool finish(Json::Kind kind) {
    const size_t first = open_[depth_--].first;
    Json json{kind, uint32_t(values_.size() - first), {0}};
    json.items = arena_.copy(values_.data() + first, json.size);
    values_.resize(first);
    return add(json);
  }

  Arena& arena_;
  std::vector<Json> values_;
  struct {
    size_t first, full;  // sizes of the stack
  } open_[kMaxDepth + 1] = {{0, 1}};
  size_t depth_ = 0;
};

}  // namespace

Manifest::Manifest(std::string_view source) {
  // The parser would take one for the end.
  expect(source.find('\0') == std::string_view::npos, "it has a null byte");
  Builder builder(arena_);
  nlohmann::json::sax_parse(source.data(), source.data() + source.size(), &builder);
  root_ = builder.root();
}

}  // namespace tw
