#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/io/checksum.h"
#include "core/io/pytorch/byte_reader.h"

namespace muster::core::pytorch {

inline constexpr std::string_view kZipSignature = "PK\x03\x04";

/// The directory of a zip or zip64 file. It tells where entries lie, and unpacks nothing.
class ZipArchive {
 public:
  explicit ZipArchive(const InputFile& file);

  /// That of the first entry, with its slash. Empty if it is in none.
  const std::string& top_folder() const { return top_folder_; }
  bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Throws if the entry is missing, compressed, or not wholly in the file.
  Extent locate(const std::string& name) const;
  /// Reads the entry, and throws unless it is as it was saved.
  void verify(const std::string& name) const;
  /// Of all entries that have one and are not compressed, in the order of the file.
  std::vector<Checksum> checksums() const;

 private:
  struct Entry {
    std::uint64_t header_offset = 0;
    std::uint64_t bytes = 0;
    /// 0 if PyTorch was told to leave checksums out.
    std::uint32_t crc32 = 0;
    bool is_packed = false;
  };

  void read_entry(ByteReader& directory);

  const InputFile& file_;
  std::uint64_t directory_offset_ = 0;
  std::string top_folder_;
  std::map<std::string, Entry> entries_;
};

}  // namespace muster::core::pytorch
