// Memory for plain values that are freed together. What is kept in a row lies in a row.
#pragma once

#include <memory>
#include <memory_resource>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tw {

template <class T>
class Span {
 public:
  Span() = default;
  Span(const T* first, size_t count) : begin_(first), end_(first + count) {}
  const T* begin() const { return begin_; }
  const T* end() const { return end_; }
  size_t size() const { return size_t(end_ - begin_); }
  bool empty() const { return begin_ == end_; }
  const T& operator[](size_t index) const { return begin_[index]; }

 private:
  const T *begin_ = nullptr, *end_ = nullptr;
};

class Arena {
 public:
  Arena() = default;
  explicit Arena(size_t first_bytes) : memory_(first_bytes) {}

  template <class T>
  T* make() {
    return new (room_for<T>(1)) T{};
  }
  template <class T>
  const T* copy(const T* first, size_t count) {
    if (!count) return nullptr;
    T* kept = room_for<T>(count);
    std::uninitialized_copy_n(first, count, kept);
    return kept;
  }
  template <class T>
  Span<T> keep(const std::vector<T>& values) {
    return {copy(values.data(), values.size()), values.size()};
  }
  std::string_view keep(std::string_view text) { return {copy(text.data(), text.size()), text.size()}; }
  // Returns values that are not initialised.
  template <class T>
  T* room_for(size_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    return static_cast<T*>(memory_.allocate(count * sizeof(T), alignof(T)));
  }

 private:
  std::pmr::monotonic_buffer_resource memory_;
};

}  // namespace tw
