#include "container.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <memory>

#include "checksum.h"
#include "error.h"

namespace tw {
namespace {

constexpr uint64_t kMaxManifestBytes = uint64_t(64) << 20, kMaxBinaryBytes = uint64_t(2) << 30;

struct Header {
  char magic[8];
  uint32_t version, manifest_checksum, binaries_checksum, manifest_bytes;
  uint64_t binaries_bytes;
};
static_assert(sizeof(Header) == 32 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

Header read_header(std::string_view start, uint64_t total) {
  if (start.substr(0, 8) != std::string_view("TWBUNDLE").substr(0, start.size()))
    fail(TW_ERROR_BUNDLE, "not a Tilewright bundle");
  if (start.size() < sizeof(Header))
    fail(TW_ERROR_BUNDLE, "the bundle is truncated: it has ", total, " bytes");
  Header header;
  std::memcpy(&header, start.data(), sizeof header);
  if (header.version != TW_FORMAT_VERSION)
    fail(TW_ERROR_BUNDLE, "the bundle has format version ", header.version,
         " but this runtime reads version ", TW_FORMAT_VERSION,
         ". Use the Tilewright that built it, or a newer one.");
  if (header.manifest_bytes > kMaxManifestBytes || header.binaries_bytes > kMaxBinaryBytes)
    fail(TW_ERROR_BUNDLE, "the bundle is past the limit of 64 MiB of manifest and 2 GiB of binaries");
  const uint64_t stated = sizeof header + header.manifest_bytes + header.binaries_bytes;
  if (total != stated)
    fail(TW_ERROR_BUNDLE, "the bundle is ", total < stated ? "truncated" : "altered", ": it has ", total,
         " bytes but its header says ", stated);
  return header;
}

}  // namespace

Sections open_container(std::string_view bytes) {
  const Header header = read_header(bytes, bytes.size());
  bytes.remove_prefix(sizeof header);
  const Sections sections{bytes.substr(0, header.manifest_bytes), bytes.substr(header.manifest_bytes)};
  if (crc32(sections.manifest) != header.manifest_checksum)
    fail(TW_ERROR_BUNDLE, "the bundle is altered: its manifest does not match its checksum");
  if (crc32(sections.binaries) != header.binaries_checksum)
    fail(TW_ERROR_BUNDLE, "the bundle is altered: its binaries do not match their checksum");
  return sections;
}

std::string read_container(const char* path) {
  struct stat status;
  if (stat(path, &status) != 0) fail(TW_ERROR_BUNDLE, std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail(TW_ERROR_BUNDLE, "not a regular file");
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path, "rbe"), std::fclose);
  if (!file) fail(TW_ERROR_BUNDLE, std::strerror(errno));
  std::string bytes(sizeof(Header), '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  read_header(bytes, uint64_t(status.st_size));
  bytes.resize(size_t(status.st_size));
  const size_t rest = std::fread(bytes.data() + sizeof(Header), 1, bytes.size() - sizeof(Header), file.get());
  bytes.resize(sizeof(Header) + rest);
  return bytes;
}

}  // namespace tw
