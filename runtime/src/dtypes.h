// The element types that tensors may have.
#pragma once

#include <string>
#include <string_view>

#include "error.h"

namespace tw {

struct NamedType {
  const char* name;
  DLDataType dtype;
};

inline constexpr NamedType kDataTypes[] = {
    {"bool", {kDLBool, 8, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"int16", {kDLInt, 16, 1}},
    {"int32", {kDLInt, 32, 1}},
    {"int64", {kDLInt, 64, 1}},
    {"uint8", {kDLUInt, 8, 1}},
    {"uint16", {kDLUInt, 16, 1}},
    {"uint32", {kDLUInt, 32, 1}},
    {"uint64", {kDLUInt, 64, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    {"float16", {kDLFloat, 16, 1}},
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"float32", {kDLFloat, 32, 1}},
    {"float64", {kDLFloat, 64, 1}},
};

inline bool same(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

// Null for a type that is not supported.
inline const char* name_of(DLDataType dtype) {
  for (const NamedType& type : kDataTypes)
    if (same(type.dtype, dtype)) return type.name;
  return nullptr;
}

inline DLDataType dtype_named(std::string_view name) {
  for (const NamedType& type : kDataTypes)
    if (name == type.name) return type.dtype;
  fail(TW_ERROR_BUNDLE, "unknown dtype '", name, "'");
}

}  // namespace tw
