#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

namespace tw {

constexpr uint64_t mix(uint64_t hash, uint64_t word) {
  const uint64_t product = (hash ^ word) * 0x9E3779B97F4A7C15ull;
  return product ^ (product >> 32);
}

// A hash table that only grows. Readers take no lock; writers need one between themselves.
//
// Its order is the same in every process, until keys crowd together, as those of a crafted bundle can. It
// then takes a seed that nobody could foresee.
template <class T>
class Table {
 public:
  template <class Accept>
  T* find(uint64_t key, Accept accept) const {
    const Block* block = current_.load(std::memory_order_acquire);
    if (!block) return nullptr;
    for (uint64_t index = block->home_of(key);; ++index) {
      const Slot& slot = block->slots[index & block->mask];
      T* value = slot.value.load(std::memory_order_acquire);
      if (!value || (slot.key == key && accept(*value))) return value;
    }
  }

  T* find(uint64_t key) const {
    return find(key, [](const T&) { return true; });
  }

  void insert(uint64_t key, T* value) {
    if (!owned_) rebuild(1, 0);
    if (2 * (count_ + 1) > owned_->mask + 1) rebuild(2 * owned_->mask + 1, owned_->seed);
    place(*owned_, key, value);
    ++count_;
    if (owned_->is_crowded && !owned_->seed) {
      const auto now = uint64_t(std::chrono::steady_clock::now().time_since_epoch().count());
      rebuild(owned_->mask, mix(now, reinterpret_cast<uintptr_t>(this)) | 1);
    }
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
  static constexpr uint64_t kLongestProbe = 64;

  struct Slot {
    uint64_t key = 0;
    std::atomic<T*> value{nullptr};
  };
  struct Block {
    // One round leaves the low bits blind to the highest of the key.
    uint64_t home_of(uint64_t key) const { return seed ? mix(mix(mix(seed, key), 0), seed) : mix(0, key); }
    size_t mask;
    uint64_t seed;
    std::unique_ptr<Slot[]> slots;
    std::unique_ptr<Block> older;  // a reader may still be in it
    bool is_crowded = false;
  };

  static void place(Block& block, uint64_t key, T* value) {
    const uint64_t home = block.home_of(key);
    uint64_t index = home;
    while (block.slots[index & block.mask].value.load(std::memory_order_relaxed)) ++index;
    block.is_crowded |= index - home > kLongestProbe;
    block.slots[index & block.mask].key = key;
    block.slots[index & block.mask].value.store(value, std::memory_order_release);
  }

  void rebuild(size_t mask, uint64_t seed) {
    auto fresh = std::make_unique<Block>();
    fresh->mask = mask, fresh->seed = seed;
    fresh->slots = std::make_unique<Slot[]>(mask + 1);
    for_each([&](uint64_t key, T* value) { place(*fresh, key, value); });
    fresh->older = std::move(owned_);
    owned_ = std::move(fresh);
    current_.store(owned_.get(), std::memory_order_release);
  }

  std::atomic<Block*> current_{nullptr};
  std::unique_ptr<Block> owned_;
  size_t count_ = 0;
};

}  // namespace tw
