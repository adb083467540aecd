#pragma once

#include <forward_list>
#include <string>
#include <vector>

#include "tilewright.h"

namespace tw {

// Owns what a tree of values points to. Nothing moves once it is added.
struct ValueStore {
  const char* keep(std::string text) { return strings.emplace_front(std::move(text)).c_str(); }
  const DLTensor* keep(const DLTensor& tensor) { return &tensors.emplace_front(tensor); }
  const tw_value* keep(std::vector<tw_value> values) { return lists.emplace_front(std::move(values)).data(); }

  std::forward_list<std::string> strings;
  std::forward_list<DLTensor> tensors;
  std::forward_list<std::vector<tw_value>> lists;
};

}  // namespace tw
