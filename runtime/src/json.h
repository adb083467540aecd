// Checked access to the manifest.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "error.h"

namespace tw {

template <class... Parts>
void expect(bool holds, const Parts&... problem) {
  if (!holds) fail(TW_ERROR_BUNDLE, "invalid manifest: ", problem...);
}

// A value in a `Manifest`, which owns what it points to.
struct Json {
  // A real is any number that is not a 64-bit integer. No field takes one.
  enum Kind : uint8_t { kNull, kBool, kInteger, kReal, kString, kList, kObject } kind;
  uint32_t size;  // of a string or a list; an object has two items, a key and a value, for each field
  union {
    int64_t number;
    const char* characters;
    const Json* items;
  };

  const Json* begin() const { return items; }
  const Json* end() const { return items + size; }
  const Json& at(size_t index) const {
    expect(kind == kList && index < size, "a list is missing or too short");
    return items[index];
  }
  // Of two fields with one key, the last counts, as it does in Python.
  const Json* find(std::string_view key) const {
    expect(kind == kObject, "an object with '", key, "' is missing");
    for (const Json* field = end(); field != items; field -= 2)
      if (key == std::string_view(field[-2].characters, field[-2].size)) return field - 1;
    return nullptr;
  }
  const Json& at(std::string_view key) const {
    const Json* value = find(key);
    expect(value, "'", key, "' is missing");
    return *value;
  }
};

inline std::string_view text(const Json& json, std::string_view what) {
  expect(json.kind == Json::kString, what, " is not a string");
  return {json.characters, json.size};
}

inline std::string text_at(const Json& json, std::string_view key) {
  return std::string(text(json.at(key), key));
}

inline const Json& list_at(const Json& json, std::string_view key, size_t limit = SIZE_MAX) {
  const Json& list = json.at(key);
  expect(list.kind == Json::kList, key, " is not a list");
  expect(list.size <= limit, "more than ", limit, " ", key);
  return list;
}

inline bool flag_at(const Json& json, std::string_view key) {
  const Json& flag = json.at(key);
  expect(flag.kind == Json::kBool, key, " is not true or false");
  return flag.number;
}

inline int64_t integer(const Json& json, std::string_view what, int64_t low = INT64_MIN,
                       int64_t high = INT64_MAX) {
  expect(json.kind == Json::kInteger, what, " is not a 64-bit integer");
  expect(low <= json.number && json.number <= high, what, " is ", json.number, ", outside ", low, " to ",
         high);
  return json.number;
}

inline uint32_t integer_at(const Json& json, std::string_view key, uint32_t low, uint32_t high) {
  return uint32_t(integer(json.at(key), key, low, high));
}

inline uint32_t index_below(const Json& json, std::string_view what, size_t count) {
  return uint32_t(integer(json, what, 0, int64_t(count) - 1));
}

// The position of a string among `names`.
inline uint8_t one_of(const Json& json, std::initializer_list<std::string_view> names) {
  const std::string_view name = text(json, "a kind");
  const auto found = std::find(names.begin(), names.end(), name);
  expect(found != names.end(), "unknown name '", name, "'");
  return uint8_t(found - names.begin());
}

inline tw_kind kind_of(const Json& value) {
  return tw_kind(one_of(value.at("kind"), {"default", "none", "bool", "int", "uint", "float", "string",
                                           "dtype", "tensor", "tuple", "list", "dict"}));
}

}  // namespace tw
