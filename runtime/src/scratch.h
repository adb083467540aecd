#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <type_traits>

namespace tw {

// A vector of plain values that keeps its first N inline and uninitialised, so that a usual call allocates
// nothing. Calls nest (a miss runs Python, which calls again), which rules out buffers for each thread.
template <class T, size_t N>
class Scratch {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Scratch() {}
  explicit Scratch(size_t size) { resize(size); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void reserve(size_t size) {
    if (size > capacity_) grow(size);
  }
  void resize(size_t size) {
    reserve(size);
    size_ = size;
  }
  void shrink(size_t size) { size_ = size; }
  // Returns the first of `count` new elements.
  T* extend(size_t count) {
    resize(size_ + count);
    return data_ + size_ - count;
  }
  void push(const T& value) { *extend(1) = value; }
  T pop() { return data_[--size_]; }

  size_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t index) const { return data_[index]; }

 private:
  [[gnu::noinline]] void grow(size_t size) {
    const size_t capacity = std::max(size, 2 * capacity_);
    std::unique_ptr<T[]> larger(new T[capacity]);
    std::memcpy(static_cast<void*>(larger.get()), data_, size_ * sizeof(T));
    heap_ = std::move(larger);
    data_ = heap_.get();
    capacity_ = capacity;
  }

  T inline_[N];
  T* data_ = inline_;
  size_t size_ = 0, capacity_ = N;
  std::unique_ptr<T[]> heap_;
};

}  // namespace tw
