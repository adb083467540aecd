#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace tw {

constexpr uint64_t mix(uint64_t hash, uint64_t word) {
  const uint64_t product = (hash ^ word) * 0x9E3779B97F4A7C15ull;
  return product ^ (product >> 32);
}

// A hash table that only grows. Readers take no lock; writers need one between themselves.
template <class T>
class Table {
 public:
  template <class Accept>
  T* find(uint64_t key, Accept accept) const {
    const Block* block = current_.load(std::memory_order_acquire);
    if (!block) return nullptr;
    for (uint64_t index = mix(0, key);; ++index) {
      const Slot& slot = block->slots[index & block->mask];
      T* value = slot.value.load(std::memory_order_acquire);
      if (!value || (slot.key == key && accept(*value))) return value;
    }
  }

  T* find(uint64_t key) const {
    return find(key, [](const T&) { return true; });
  }

  void insert(uint64_t key, T* value) {
    if (!owned_ || 2 * (count_ + 1) > owned_->mask + 1) grow();
    place(*owned_, key, value);
    ++count_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    const Block* block = current_.load(std::memory_order_acquire);
    for (size_t index = 0; block && index <= block->mask; ++index) {
      const Slot& slot = block->slots[index];
      if (T* value = slot.value.load(std::memory_order_acquire)) visit(slot.key, value);
    }
  }

 private:
  struct Slot {
    uint64_t key = 0;
    std::atomic<T*> value{nullptr};
  };
  struct Block {
    size_t mask;
    std::unique_ptr<Slot[]> slots;
    std::unique_ptr<Block> older;  // a reader may still be in it
  };

  static void place(Block& block, uint64_t key, T* value) {
    uint64_t index = mix(0, key);
    while (block.slots[index & block.mask].value.load(std::memory_order_relaxed)) ++index;
    block.slots[index & block.mask].key = key;
    block.slots[index & block.mask].value.store(value, std::memory_order_release);
  }

  void grow() {
    auto larger = std::make_unique<Block>();
    larger->mask = owned_ ? 2 * owned_->mask + 1 : 1;
    larger->slots = std::make_unique<Slot[]>(larger->mask + 1);
    for_each([&](uint64_t key, T* value) { place(*larger, key, value); });
    larger->older = std::move(owned_);
    owned_ = std::move(larger);
    current_.store(owned_.get(), std::memory_order_release);
  }

  std::atomic<Block*> current_{nullptr};
  std::unique_ptr<Block> owned_;
  size_t count_ = 0;
};

}  // namespace tw
