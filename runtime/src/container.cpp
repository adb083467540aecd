#include "container.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <future>
#include <vector>

#include "checksum.h"
#include "error.h"

namespace tw {
namespace {

constexpr uint64_t kMaxManifestBytes = uint64_t(64) << 20, kMaxBinaryBytes = uint64_t(2) << 30;
constexpr uint64_t kChunkBytes = 4 << 20;  // of constants, for each checksum
constexpr uint64_t kConstantAlignment = 256;

struct Header {
  char magic[8];
  uint32_t version, manifest_checksum, binaries_checksum, manifest_bytes;
  uint64_t binaries_bytes;
  uint64_t front_bytes() const { return sizeof(Header) + manifest_bytes + binaries_bytes; }
};
static_assert(sizeof(Header) == 32 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

Header read_header(std::string_view start, uint64_t total) {
  if (start.substr(0, 8) != std::string_view("TWBUNDLE").substr(0, start.size()))
    fail(TW_ERROR_BUNDLE, "not a Tilewright bundle");
  if (start.size() < sizeof(Header))
    fail(TW_ERROR_BUNDLE, "the bundle is truncated: it has ", total, " bytes");
  Header header;
  std::memcpy(&header, start.data(), sizeof header);
  if (header.version != TW_FORMAT_VERSION && header.version != kFormatWithConstants)
    fail(TW_ERROR_BUNDLE, "the bundle has format version ", header.version,
         " but this runtime reads versions 1 and 2. Use the Tilewright that built it, or a newer one.");
  if (header.manifest_bytes > kMaxManifestBytes || header.binaries_bytes > kMaxBinaryBytes)
    fail(TW_ERROR_BUNDLE, "the bundle is past the limit of 64 MiB of manifest and 2 GiB of binaries");
  const uint64_t stated = header.front_bytes();
  const bool has_constants = header.version == kFormatWithConstants;
  if (has_constants && stated % kConstantAlignment)
    fail(TW_ERROR_BUNDLE, "the bundle is altered: its constants are not aligned");
  if (has_constants ? total < stated : total != stated)
    fail(TW_ERROR_BUNDLE, "the bundle is ", total < stated ? "truncated" : "altered", ": it has ", total,
         " bytes but its header says ", stated);
  return header;
}

}  // namespace

Sections open_container(std::string_view bytes) {
  const Header header = read_header(bytes, bytes.size());
  bytes.remove_prefix(sizeof header);
  const Sections sections{bytes.substr(0, header.manifest_bytes),
                          bytes.substr(header.manifest_bytes, header.binaries_bytes),
                          bytes.substr(header.manifest_bytes + header.binaries_bytes), header.version};
  if (crc32(sections.manifest) != header.manifest_checksum)
    fail(TW_ERROR_BUNDLE, "the bundle is altered: its manifest does not match its checksum");
  if (crc32(sections.binaries) != header.binaries_checksum)
    fail(TW_ERROR_BUNDLE, "the bundle is altered: its binaries do not match their checksum");
  return sections;
}

Container read_container(const char* path) {
  struct stat status;
  if (stat(path, &status) != 0) fail(TW_ERROR_BUNDLE, std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail(TW_ERROR_BUNDLE, "not a regular file");
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path, "rbe"), std::fclose);
  // The path may name another file by now.
  if (!file || fstat(fileno(file.get()), &status) != 0) fail(TW_ERROR_BUNDLE, std::strerror(errno));
  std::string bytes(sizeof(Header), '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  const Header header = read_header(bytes, uint64_t(status.st_size));
  bytes.resize(header.front_bytes());
  const size_t rest = std::fread(bytes.data() + sizeof(Header), 1, bytes.size() - sizeof(Header), file.get());
  bytes.resize(sizeof(Header) + rest);
  if (header.version != kFormatWithConstants) return {std::move(bytes), nullptr};
  return {std::move(bytes), std::make_shared<Mapping>(fileno(file.get()), header.front_bytes())};
}

Mapping::Mapping(int file, size_t start) : start_(start) {
  if (fstat(file, &status_) != 0) fail(TW_ERROR_BUNDLE, std::strerror(errno));
  size_ = size_t(status_.st_size);
  if (size_ < start) fail(TW_ERROR_BUNDLE, "the bundle is truncated: it has ", size_, " bytes");
  map(file);
  file_ = fcntl(file, F_DUPFD_CLOEXEC, 0);
}

Mapping::Mapping(std::string_view bytes) : size_(bytes.size()) {
  if (bytes.empty()) return;
  map(-1);
  std::memcpy(base_, bytes.data(), size_);
}

void Mapping::map(int file) {
  const int flags = MAP_PRIVATE | MAP_NORESERVE | (file < 0 ? MAP_ANONYMOUS : 0);
  void* mapped = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, file, 0);
  if (mapped == MAP_FAILED) fail(TW_ERROR_MEMORY, "cannot map ", size_, " bytes: ", std::strerror(errno));
  base_ = static_cast<char*>(mapped);
}

Mapping::~Mapping() {
  if (base_) munmap(base_, size_);
  if (file_ >= 0) close(file_);
}

void Mapping::verify(uint64_t bytes) const {
  const uint64_t chunks = (bytes + kChunkBytes - 1) / kChunkBytes, wanted = bytes + chunks * sizeof(uint32_t);
  if (size() != wanted)
    fail(TW_ERROR_BUNDLE, "the bundle is ", size() < wanted ? "truncated" : "altered", ": it has ", size(),
         " bytes for its constants but its manifest says ", wanted);
  std::atomic<uint64_t> next{0};
  const auto work = [&] {
    for (uint64_t chunk; (chunk = next++) < chunks;) {
      uint32_t stated;
      std::memcpy(&stated, data() + bytes + chunk * sizeof stated, sizeof stated);
      if (crc32(std::string_view(data(), bytes).substr(chunk * kChunkBytes, kChunkBytes)) == stated) continue;
      next = chunks;
      fail(TW_ERROR_BUNDLE, "the bundle is altered: its constants do not match their checksum");
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<uint64_t>({chunks, std::thread::hardware_concurrency(), 16}))
    helpers.push_back(std::async(work));
  work();
  for (auto& helper : helpers) helper.get();
}

void Mapping::check_unchanged() const {
  struct stat now;
  if (file_ >= 0 && fstat(file_, &now) == 0 &&
      (now.st_size != status_.st_size ||
       std::memcmp(&now.st_mtim, &status_.st_mtim, sizeof now.st_mtim) != 0))
    fail(TW_ERROR_BUNDLE, "the bundle's file has been written since it was opened. Open it again.");
}

}  // namespace tw
