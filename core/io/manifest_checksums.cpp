#include "core/io/manifest_checksums.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "core/io/bad_file.h"

namespace muster::core {
namespace {

[[noreturn]] void refuse_manifest(const InputFile& file) {
  fail(
      "{} cannot be checked, because its checkpoint's {} is damaged; copy the checkpoint again, or "
      "copy the file to another folder to load it unchecked",
      file.path().string(), kManifestName);
}

nlohmann::json read_manifest_in(const std::filesystem::path& folder, const InputFile& file) {
  const std::string text = read_whole_file(folder / kManifestName, kLargestManifestBytes);
  std::error_code absent;
  if (!std::filesystem::exists(folder / kManifestChecksumName, absent) ||
      !read_whole_file(folder / kManifestChecksumName, kLargestManifestBytes)
           .starts_with(checksum_of(std::as_bytes(std::span(text)))) ||
      json_excess(text, kManifestLimits)) {
    refuse_manifest(file);
  }
  return nlohmann::json::parse(text);
}

}  // namespace

std::vector<Checksum> checksums_in_manifest(const InputFile& file) try {
  std::error_code absent;
  const auto is_in_checkpoint = [&](const std::filesystem::path& path) {
    return std::filesystem::exists(path.parent_path() / kManifestName, absent);
  };
  // It may be a link into a checkpoint.
  const std::filesystem::path path =
      is_in_checkpoint(file.path()) ? file.path() : std::filesystem::canonical(file.path(), absent);
  if (path.empty() || !is_in_checkpoint(path)) return {};
  const nlohmann::json manifest = read_manifest_in(path.parent_path(), file);
  const nlohmann::json& files = manifest.at("files");
  const auto listed = files.find(path.filename().string());
  if (listed == files.end()) return {};
  if (listed->at("bytes") != file.size()) {
    refuse_damaged(file, fmt::format("it has {} bytes, and was saved with {:.40}", file.size(),
                                     listed->at("bytes").dump()));
  }
  std::vector<Checksum> checksums;
  for (std::uint64_t offset = 0; offset < file.size(); offset += kBlockBytes) {
    Checksum& block = checksums.emplace_back();
    block.offset = offset;
    block.bytes = std::min(kBlockBytes, file.size() - offset);
    block.value = listed->at("checksums").at(offset / kBlockBytes).get<std::string>();
  }
  return checksums;
} catch (const nlohmann::json::exception&) {
  refuse_manifest(file);
}

}  // namespace muster::core
