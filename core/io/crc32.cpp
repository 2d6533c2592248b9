#include "core/io/crc32.h"

#include <stdint.h>  // NOLINT(modernize-deprecated-headers): it must precede the namespace.
#include <sys/param.h>

// LibTorch's routine, which its library does not export. The header defines it, under names that a
// program may have too.
namespace muster::core::libtorch_crc {
#include <caffe2/serialize/crc_alt.h>
}  // namespace muster::core::libtorch_crc

std::uint32_t muster::core::add_to_crc32(std::uint32_t crc, std::span<const std::byte> bytes) {
  return libtorch_crc::crc32_fast(bytes.data(), bytes.size(), crc);
}
