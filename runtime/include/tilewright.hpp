// Tilewright's C++17 API: tilewright.h with ownership and exceptions.
//
//   const tilewright::Function add = tilewright::Bundle("ops.twb")["add"];
//   const tilewright::Tensor sum = add(TensorView(x, {n}), TensorView(y, {n})).tensor();
//
// Copies are cheap and share what they own. Any thread may use a const object.
#ifndef TILEWRIGHT_HPP_
#define TILEWRIGHT_HPP_

#include <tilewright.h>

#include <forward_list>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace tilewright {

class Error : public std::runtime_error {
 public:
  Error(tw_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  tw_status status() const noexcept { return status_; }

 private:
  tw_status status_;
};

inline void check(tw_status status) {
  if (status != TW_OK) throw Error(status, tw_last_error());
}

inline constexpr DLDevice kCpu{kDLCPU, 0};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1}, kBfloat16{kDLBfloat, 16, 1};

template <class T>
constexpr DLDataType dtype_of() {
  static_assert(std::is_arithmetic_v<T>, "give the dtype of this element type explicitly");
  constexpr DLDataTypeCode code = std::is_same_v<std::remove_cv_t<T>, bool> ? kDLBool
                                  : std::is_floating_point_v<T>             ? kDLFloat
                                  : std::is_signed_v<T>                     ? kDLInt
                                                                            : kDLUInt;
  return {uint8_t(code), uint8_t(8 * sizeof(T)), 1};
}

// Describes memory that it does not own. A view of const elements refuses calls that may write to them.
class TensorView {
 public:
  // Strides count elements. Without them the tensor is row-major. The dtype's type is deduced so that a shape
  // in braces is never taken for one.
  template <class T, class Dtype, std::enable_if_t<std::is_same_v<Dtype, DLDataType>, int> = 0>
  TensorView(T* data, Dtype dtype, const std::vector<int64_t>& shape, DLDevice device = kCpu,
             const std::vector<int64_t>& strides = {})
      : read_only_(std::is_const_v<T>) {
    if (!strides.empty() && strides.size() != shape.size())
      throw Error(TW_ERROR_ARGUMENT, "a tensor needs as many strides as sizes");
    assign({const_cast<std::remove_cv_t<T>*>(data), device, int32_t(shape.size()), dtype,
            const_cast<int64_t*>(shape.data()),
            strides.empty() ? nullptr : const_cast<int64_t*>(strides.data()), 0});
  }
  template <class T>
  TensorView(T* data, const std::vector<int64_t>& shape, DLDevice device = kCpu,
             const std::vector<int64_t>& strides = {})
      : TensorView(data, dtype_of<T>(), shape, device, strides) {}
  explicit TensorView(const DLTensor& tensor, bool read_only = false) : read_only_(read_only) {
    assign(tensor);
  }
  TensorView(const TensorView& other) : TensorView(other.tensor_, other.read_only_) {}
  TensorView& operator=(const TensorView& other) {
    read_only_ = other.read_only_;
    assign(other.tensor_);
    return *this;
  }

  // The first element, on the tensor's device. Unless T is void it must be the tensor's element type.
  template <class T = void>
  T* data() const {
    if constexpr (!std::is_void_v<T>) {
      if (dtype().code != dtype_of<T>().code || dtype().bits != dtype_of<T>().bits)
        throw Error(TW_ERROR_ARGUMENT, "the tensor's elements are of another type");
    }
    if (read_only_ && !std::is_const_v<T>) throw Error(TW_ERROR_ARGUMENT, "the tensor is read-only");
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(tensor_.data) + tensor_.byte_offset);
  }
  DLDataType dtype() const { return tensor_.dtype; }
  DLDevice device() const { return tensor_.device; }
  bool read_only() const { return read_only_; }
  int rank() const { return tensor_.ndim; }
  int64_t size(int dim) const { return shape_[checked(dim)]; }
  int64_t stride(int dim) const { return strides_[checked(dim)]; }
  int64_t numel() const {
    uint64_t count = 1;
    for (int dim = 0; dim < rank(); ++dim) count *= uint64_t(shape_[dim]);
    return int64_t(count);
  }

  // For the C API and generated headers.
  operator const DLTensor*() const { return &tensor_; }

 private:
  void assign(DLTensor from) {
    if (from.ndim < 0 || from.ndim > TW_MAX_RANK || (from.ndim && !from.shape))
      throw Error(TW_ERROR_ARGUMENT,
                  "a tensor needs a shape of at most " + std::to_string(TW_MAX_RANK) + " sizes");
    uint64_t dense = 1;
    for (int dim = from.ndim - 1; dim >= 0; dense *= uint64_t(shape_[dim--])) {
      shape_[dim] = from.shape[dim];
      strides_[dim] = from.strides ? from.strides[dim] : int64_t(dense);
    }
    tensor_ = from;
    tensor_.shape = shape_;
    tensor_.strides = strides_;
  }
  int checked(int dim) const {
    if (dim < 0 || dim >= rank())
      throw Error(TW_ERROR_ARGUMENT, "there is no dimension " + std::to_string(dim));
    return dim;
  }

  DLTensor tensor_;
  int64_t shape_[TW_MAX_RANK], strides_[TW_MAX_RANK];
  bool read_only_;
};

// A result of a call. It keeps that call's new memory alive; an argument, or a view of one, stays the
// caller's.
class Tensor : public TensorView {
  friend class Result;
  Tensor(const tw_value& value, std::shared_ptr<tw_results> owner)
      : TensorView(*value.as.tensor, value.flags & TW_READ_ONLY), owner_(std::move(owner)) {}
  std::shared_ptr<tw_results> owner_;
};

// What a function returned, or an item of that. Asking for another kind than it has throws.
class Result {
 public:
  // Takes ownership.
  explicit Result(tw_results* results)
      : owner_(results, tw_results_release), value_(tw_results_value(results)) {
    if (!results) throw Error(TW_ERROR_ARGUMENT, "the results are a null pointer");
  }

  tw_kind kind() const { return tw_kind(value_->kind); }
  Tensor tensor() const { return {as(TW_TENSOR, "a tensor"), owner_}; }
  bool boolean() const { return as(TW_BOOL, "a bool").as.integer != 0; }
  int64_t integer() const { return as(TW_INT, "an int").as.integer; }
  double real() const { return as(TW_FLOAT, "a float").as.real; }
  std::string string() const { return as(TW_STRING, "a string").as.string; }
  DLDataType dtype() const { return as(TW_DTYPE, "a dtype").as.dtype; }
  const tw_value& value() const { return *value_; }

  // Of a tuple or a list.
  size_t size() const { return as(kind() == TW_LIST ? TW_LIST : TW_TUPLE, "a tuple or a list").count; }
  Result operator[](size_t index) const {
    if (index >= size()) throw Error(TW_ERROR_ARGUMENT, "the result has no item " + std::to_string(index));
    return item(index);
  }
  // Of a dict.
  Result operator[](const std::string& key) const {
    for (size_t index = 0; index < as(TW_DICT, "a dict").count; index += 2)
      if (item(index).kind() == TW_STRING && item(index).string() == key) return item(index + 1);
    throw Error(TW_ERROR_ARGUMENT, "the result has no key '" + key + "'");
  }

 private:
  const tw_value& as(tw_kind wanted, const char* name) const {
    if (kind() != wanted) throw Error(TW_ERROR_ARGUMENT, std::string("the result is not ") + name);
    return *value_;
  }
  Result item(size_t index) const {
    Result part = *this;
    part.value_ = value_->as.items + index;
    return part;
  }

  std::shared_ptr<tw_results> owner_;
  const tw_value* value_;
};

// Calls a function of a generated header, which is given all its arguments but the last.
template <class Generated, class... Arguments>
Result invoke(Generated generated, const Arguments&... arguments) {
  tw_results* results = nullptr;
  check(generated(arguments..., &results));
  return Result(results);
}

namespace detail {

// Makes values that borrow from the arguments and from itself.
class Encoder {
 public:
  tw_value operator()(const tw_value& value) { return value; }
  tw_value operator()(std::nullptr_t) { return tw_of_kind(TW_NONE); }
  tw_value operator()(std::nullopt_t) { return tw_of_kind(TW_NONE); }
  tw_value operator()(const char* text) { return tw_string(text); }
  tw_value operator()(const std::string& text) { return tw_string(text.c_str()); }
  tw_value operator()(DLDataType dtype) { return tw_dtype(dtype); }
  tw_value operator()(const DLTensor* tensor) { return tw_tensor(tensor); }
  tw_value operator()(const DLTensor& tensor) { return tw_tensor(&tensor); }
  tw_value operator()(const TensorView& view) {
    tw_value value = tw_tensor(view);
    value.flags = view.read_only() ? TW_READ_ONLY : 0;
    return value;
  }
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  tw_value operator()(T number) {
    if constexpr (std::is_same_v<T, bool>) return tw_bool(number);
    if constexpr (std::is_floating_point_v<T>) return tw_float(double(number));
    tw_value value = tw_int(int64_t(number));
    if (std::is_unsigned_v<T> && value.as.integer < 0) value.kind = TW_UINT;
    return value;
  }
  template <class T>
  tw_value operator()(const std::optional<T>& maybe) {
    return maybe ? (*this)(*maybe) : tw_of_kind(TW_NONE);
  }
  template <class... T>
  tw_value operator()(const std::tuple<T...>& tuple) {
    return std::apply([&](const T&... item) { return keep(TW_TUPLE, {(*this)(item)...}); }, tuple);
  }
  template <class T>
  tw_value operator()(const std::vector<T>& list) {
    std::vector<tw_value> items;
    for (const T& item : list) items.push_back((*this)(item));
    return keep(TW_LIST, std::move(items));
  }
  template <class T>
  tw_value operator()(const std::map<std::string, T>& dict) {
    std::vector<tw_value> items;
    for (const auto& [key, item] : dict) items.insert(items.end(), {(*this)(key), (*this)(item)});
    return keep(TW_DICT, std::move(items));
  }

 private:
  tw_value keep(tw_kind kind, std::vector<tw_value> items) {
    kept_.push_front(std::move(items));
    return tw_items(kind, kept_.front().data(), uint32_t(kept_.front().size()));
  }
  std::forward_list<std::vector<tw_value>> kept_;
};

}  // namespace detail

class Function {
 public:
  // Borrows a function, such as the `handle` of one in this process's Python.
  explicit Function(tw_function* function) : function_(std::shared_ptr<void>(), function) {}

  // With its choices fixed, such as "block=512, warps=4".
  Function configured(const std::string& configuration) const {
    tw_function* found = nullptr;
    check(tw_function_configured(get(), configuration.c_str(), &found));
    Function copy = *this;
    copy.function_ = {function_, found};
    return copy;
  }

  // The same function on a stream. The stream and the allocator must outlive its calls and their results.
  Function on(void* stream, const tw_allocator* allocator = nullptr) const {
    Function copy = *this;
    copy.stream_ = stream;
    copy.allocator_ = allocator;
    return copy;
  }

  // Takes tensors, numbers, bools, strings, dtypes, nullptr for None, and tw_values; and std::optional,
  // std::tuple, std::vector (a list) and std::map (a dict) of these. Arguments left off the end take their
  // defaults.
  template <class... Arguments>
  Result operator()(const Arguments&... arguments) const {
    [[maybe_unused]] detail::Encoder encode;
    const tw_value values[] = {encode(arguments)..., tw_value{}};
    return tilewright::invoke(tw_call, get(), values, sizeof...(arguments), stream_, allocator_);
  }

  tw_function* get() const { return function_.get(); }

 private:
  friend class Bundle;
  std::shared_ptr<tw_function> function_;
  void* stream_ = nullptr;
  const tw_allocator* allocator_ = nullptr;
};

// It stays open as long as any copy of it, or any of its functions, lives.
class Bundle {
 public:
  explicit Bundle(const std::string& path)
      : Bundle(opened_by([&](tw_bundle** out) { return tw_bundle_open(path.c_str(), out); })) {}
  Bundle(const void* data, size_t size)
      : Bundle(opened_by([&](tw_bundle** out) { return tw_bundle_read(data, size, out); })) {}
  // From a generated header's `..._embedded`.
  explicit Bundle(tw_status (*embedded)(tw_bundle**)) : Bundle(opened_by(embedded)) {}

  Function operator[](const std::string& name) const {
    tw_function* found = nullptr;
    check(tw_bundle_find(get(), name.c_str(), &found));
    Function function(found);
    function.function_ = {bundle_, found};
    return function;
  }

  tw_bundle* get() const { return bundle_.get(); }

 private:
  explicit Bundle(tw_bundle* bundle) : bundle_(bundle, tw_bundle_close) {}
  template <class Open>
  static tw_bundle* opened_by(Open open) {
    tw_bundle* bundle = nullptr;
    check(open(&bundle));
    return bundle;
  }
  std::shared_ptr<tw_bundle> bundle_;
};

}  // namespace tilewright
#endif  // TILEWRIGHT_HPP_
