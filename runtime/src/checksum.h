#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace tw {

// The CRC-32 of zlib, eight bytes a step.
inline uint32_t crc32(std::string_view bytes) {
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
        table[byte] = crc;
      }
    }
    return tables;
  }();
  uint32_t crc = ~0u;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word;
    std::memcpy(&word, bytes.data(), 8);
    word ^= crc;
    crc = 0;
    for (size_t index = 0; index < 8; ++index) crc ^= kTables[7 - index][(word >> 8 * index) & 255];
  }
  for (char byte : bytes) crc = (crc >> 8) ^ kTables[0][(crc ^ uint8_t(byte)) & 255];
  return ~crc;
}

}  // namespace tw
