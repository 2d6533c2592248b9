#include "core/io/pytorch/byte_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/io/bad_file.h"

namespace muster::core::pytorch {
namespace {

/// Stops at the largest number, which no file reaches.
std::uint64_t end_of(Extent extent) {
  return extent.offset +
         std::min(extent.bytes, std::numeric_limits<std::uint64_t>::max() - extent.offset);
}

}  // namespace

ByteReader::ByteReader(const InputFile& file, Extent extent)
    : file_(file), position_(extent.offset), end_(end_of(extent)) {
  if (end_ > file.size()) refuse_cut_off(file, end_);
}

Extent ByteReader::skip(std::uint64_t bytes) {
  const Extent extent{position_, bytes};
  if (bytes > left()) {
    if (end_ == file_.size()) refuse_cut_off(file_, end_of(extent));
    refuse_damaged(file_, fmt::format("the {} bytes at {} reach past the end of their record",
                                      bytes, position_));
  }
  position_ += bytes;
  return extent;
}

std::string_view ByteReader::text(std::uint64_t bytes) {
  constexpr std::uint64_t kReadAheadBytes = 4096;
  const std::uint64_t offset = skip(bytes).offset;
  if (position_ > buffer_offset_ + buffer_.size()) {
    buffer_ = file_.read_text(offset, bytes + std::min(left(), kReadAheadBytes));
    buffer_offset_ = offset;
  }
  return std::string_view(buffer_).substr(offset - buffer_offset_, bytes);
}

std::uint64_t ByteReader::number(std::uint64_t bytes) {
  std::uint64_t value = 0;
  std::memcpy(&value, text(bytes).data(), std::min<std::uint64_t>(bytes, sizeof value));
  return value;
}

}  // namespace muster::core::pytorch
