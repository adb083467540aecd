// Checked access to the manifest.
#pragma once

#include <initializer_list>
#include <nlohmann/json.hpp>

#include "error.h"

namespace tw {

using Json = nlohmann::json;

template <class... Parts>
void expect(bool holds, const Parts&... problem) {
  if (!holds) fail(TW_ERROR_BUNDLE, "invalid manifest: ", problem...);
}

inline const std::string& text(const Json& json) { return json.get_ref<const std::string&>(); }

inline const Json::array_t& list(const Json& json, const char* what, size_t limit = SIZE_MAX) {
  expect(json.is_array(), what, " is not a list");
  expect(json.size() <= limit, "more than ", limit, " ", what);
  return json.get_ref<const Json::array_t&>();
}

inline const Json::array_t& list_at(const Json& json, const char* key, size_t limit = SIZE_MAX) {
  return list(json.at(key), key, limit);
}

inline int64_t integer(const Json& json, const char* what, int64_t low = INT64_MIN,
                       int64_t high = INT64_MAX) {
  expect(json.is_number_integer() && !(json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX), what,
         " is not a 64-bit integer");
  const auto value = json.get<int64_t>();
  expect(low <= value && value <= high, what, " is ", value, ", outside ", low, " to ", high);
  return value;
}

inline uint32_t integer_at(const Json& json, const char* key, uint32_t low, uint32_t high) {
  return uint32_t(integer(json.at(key), key, low, high));
}

inline uint32_t index_below(const Json& json, const char* what, size_t count) {
  return uint32_t(integer(json, what, 0, int64_t(count) - 1));
}

// The position of a string among `names`.
inline uint8_t one_of(const Json& json, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), text(json));
  expect(found != names.end(), "unknown name '", text(json), "'");
  return uint8_t(found - names.begin());
}

inline tw_kind kind_of(const Json& value) {
  return tw_kind(one_of(value.at("kind"), {"default", "none", "bool", "int", "uint", "float", "string",
                                           "dtype", "tensor", "tuple", "list", "dict"}));
}

}  // namespace tw
