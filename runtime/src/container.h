// The outer layer of a bundle: its header, checksums and sections.
#pragma once

#include <sys/stat.h>

#include <memory>
#include <string>
#include <string_view>

#include "tilewright.h"

namespace tw {

// A bundle of this format ends with a section of constants. One that has none is written as format 1.
constexpr uint32_t kFormatWithConstants = 2;

// The section of constants in memory. Writes to it reach no file.
class TW_API Mapping {
 public:
  Mapping(int file, size_t start);  // of a file, from that byte on
  explicit Mapping(std::string_view bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;

  // Fails unless it holds `bytes` of constants and then their checksums.
  void verify(uint64_t bytes) const;
  // Fails if the file has been written in place since it was mapped.
  void check_unchanged() const;

  char* data() const { return base_ + start_; }
  size_t size() const { return size_ - start_; }

 private:
  void map(int file);

  char* base_ = nullptr;
  size_t start_ = 0, size_ = 0;
  int file_ = -1;
  struct stat status_{};
};

struct Sections {
  std::string_view manifest, binaries;
  std::string_view rest;  // the constants, if `bytes` had them
  uint32_t version;
};
TW_API Sections open_container(std::string_view bytes);

struct Container {
  std::string front;                   // the header, the manifest and the binaries
  std::shared_ptr<Mapping> constants;  // null for format 1
};
// Looks at the header before it reads the rest, so that a large file of another kind is refused at once.
TW_API Container read_container(const char* path);

}  // namespace tw
