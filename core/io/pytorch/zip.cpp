#include "core/io/pytorch/zip.h"

#include <algorithm>

#include "base/fail.h"
#include "core/io/bad_file.h"

// The records are those of PKWARE's APPNOTE.TXT.
namespace muster::core::pytorch {
namespace {

constexpr std::uint64_t kLargestDirectoryBytes = 100'000'000;

void expect_signature(ByteReader& record, std::string_view signature) {
  const std::uint64_t offset = record.position();
  if (record.text(signature.size()) != signature) {
    refuse_damaged(record.file(), fmt::format("there is no zip record at byte {}", offset));
  }
}

Extent find_end_record(const InputFile& file) {
  constexpr std::uint64_t kRecordBytes = 22;
  constexpr std::uint64_t kLongestComment = 0xffff;
  const std::uint64_t start = file.size() - std::min(file.size(), kRecordBytes + kLongestComment);
  const std::string tail = file.read_text(start, file.size() - start);
  const std::size_t found = tail.size() < kRecordBytes
                                ? std::string::npos
                                : tail.rfind("PK\x05\x06", tail.size() - kRecordBytes);
  if (found == std::string::npos) {
    fail("{} is cut off: its {} bytes do not end in a zip directory; download or copy it again",
         file.path().string(), file.size());
  }
  return {start + found, kRecordBytes};
}

/// Both kinds of end record close with these two fields.
Extent read_directory_extent(ByteReader& record, std::uint64_t field_bytes) {
  const std::uint64_t bytes = record.number(field_bytes);
  return {record.number(field_bytes), bytes};
}

Extent find_directory(const InputFile& file) {
  constexpr std::uint64_t kLocatorBytes = 20;
  constexpr std::uint64_t kRecord64Bytes = 56;
  const Extent end = find_end_record(file);
  if (end.offset >= kLocatorBytes) {
    ByteReader locator(file, {end.offset - kLocatorBytes, kLocatorBytes});
    if (locator.text(4) == "PK\x06\x07") {
      locator.skip(4);  // The disk.
      ByteReader record(file, {locator.number(8), kRecord64Bytes});
      expect_signature(record, "PK\x06\x06");
      record.skip(36);  // Its size, versions, disks and counts.
      return read_directory_extent(record, 8);
    }
  }
  ByteReader record(file, end);
  record.skip(12);  // The signature, disks and counts.
  return read_directory_extent(record, 4);
}

/// Replaces each number that did not fit its 32 bits with the next one of the zip64 extra field.
void widen(const InputFile& file, Extent extra, std::initializer_list<std::uint64_t*> numbers) {
  constexpr std::uint64_t kZip64Field = 1;
  constexpr std::uint64_t kDidNotFit = 0xffff'ffff;
  ByteReader fields(file, extra);
  while (fields.left() >= 4) {
    const std::uint64_t kind = fields.number(2);
    ByteReader field(file, fields.skip(fields.number(2)));
    for (std::uint64_t* number : numbers) {
      if (kind == kZip64Field && *number == kDidNotFit) *number = field.number(8);
    }
  }
}

}  // namespace

ZipArchive::ZipArchive(const InputFile& file) : file_(file) {
  ByteReader directory(file, find_directory(file));
  if (directory.left() > kLargestDirectoryBytes) {
    fail("{} has a zip directory of {} bytes, and Muster reads at most {}; save it in shards",
         file.path().string(), directory.left(), kLargestDirectoryBytes);
  }
  directory_offset_ = directory.position();
  while (directory.left() > 0) read_entry(directory);
}

void ZipArchive::read_entry(ByteReader& directory) {
  Entry entry;
  expect_signature(directory, "PK\x01\x02");
  directory.skip(4);  // Versions.
  const bool is_encrypted = (directory.number(2) & 1) != 0;
  const bool is_compressed = directory.number(2) != 0;
  entry.is_packed = is_encrypted || is_compressed;
  directory.skip(4);  // The time.
  entry.crc32 = static_cast<std::uint32_t>(directory.number(4));
  std::uint64_t packed_bytes = directory.number(4);
  entry.bytes = directory.number(4);
  const std::uint64_t name_bytes = directory.number(2);
  const std::uint64_t extra_bytes = directory.number(2);
  const std::uint64_t comment_bytes = directory.number(2);
  directory.skip(8);  // The disk and attributes.
  entry.header_offset = directory.number(4);
  const std::string name(directory.text(name_bytes));
  widen(file_, directory.skip(extra_bytes), {&entry.bytes, &packed_bytes, &entry.header_offset});
  directory.skip(comment_bytes);

  if (entries_.empty()) top_folder_ = name.substr(0, name.find('/') + 1);
  if (!entries_.emplace(name, entry).second) {
    refuse_damaged(file_, fmt::format("it has two entries named {}", name));
  }
}

Extent ZipArchive::locate(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) refuse_damaged(file_, fmt::format("it lacks the entry {}", name));
  const Entry& entry = found->second;
  if (entry.is_packed) {
    fail(
        "{} in {} is compressed or encrypted, which torch.save never does; load the file in Python "
        "and save it again",
        name, file_.path().string());
  }
  ByteReader entries(file_, {0, directory_offset_});
  entries.skip(entry.header_offset);
  expect_signature(entries, kZipSignature);
  entries.skip(22);  // What the directory has told already.
  const std::uint64_t name_bytes = entries.number(2);
  entries.skip(name_bytes + entries.number(2));
  return entries.skip(entry.bytes);
}

void ZipArchive::verify(const std::string& name) const {
  const auto [offset, bytes] = locate(name);
  const std::uint32_t crc32 = entries_.at(name).crc32;
  if (crc32 != 0) Checksum{offset, bytes, crc32}.verify(file_);
}

std::vector<Checksum> ZipArchive::checksums() const {
  std::vector<Checksum> all;
  std::uint64_t total = 0;
  for (const auto& [name, entry] : entries_) {
    if (entry.is_packed || entry.crc32 == 0) continue;
    const auto [offset, bytes] = locate(name);
    total += bytes;
    if (total > file_.size()) refuse_damaged(file_, "its entries overlap");
    all.push_back({offset, bytes, entry.crc32});
  }
  std::ranges::sort(all, {}, &Checksum::offset);
  return all;
}

}  // namespace muster::core::pytorch
