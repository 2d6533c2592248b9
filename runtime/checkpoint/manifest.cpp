#include "runtime/checkpoint/manifest.h"

#include <algorithm>

#include "base/fail.h"
#include "base/file.h"
#include "core/text.h"

namespace muster::state {

using nlohmann::json;

void to_json(json& out, const Piece& piece) {
  out = {{"file", piece.file},
         {"offset", piece.offset},
         {"first", piece.first},
         {"count", piece.count}};
}

void from_json(const json& in, Piece& piece) {
  read_field(in, "file", piece.file);
  read_field(in, "offset", piece.offset);
  read_field(in, "first", piece.first);
  read_field(in, "count", piece.count);
}

void to_json(json& out, const SavedFile& file) {
  out = {{"bytes", file.bytes}, {"checksums", file.checksums}};
}

void from_json(const json& in, SavedFile& file) {
  read_field(in, "bytes", file.bytes);
  read_field(in, "checksums", file.checksums);
}

namespace {

constexpr const char* kFormatName = "muster-checkpoint";

template <typename... Args>
[[noreturn]] void fail_manifest(fmt::format_string<Args...> message, Args&&... args) {
  throw Damaged(
      fmt::format("{} {}", kManifestName, fmt::format(message, std::forward<Args>(args)...)));
}

c10::ScalarType dtype_named(const std::string& name) {
  for (int i = 0; i < static_cast<int>(c10::ScalarType::Undefined); ++i) {
    const auto dtype = static_cast<c10::ScalarType>(i);
    if (core::dtype_text(dtype) == name) return dtype;
  }
  fail_manifest("has the unknown type '{}'", name);
}

json parse_json(const std::string& text) {
  if (const auto excess = json_excess(text, core::kManifestLimits)) fail_manifest("{}", *excess);
  return json::parse(text, nullptr, /*allow_exceptions=*/false);
}

/// Together, pieces take no more than their file, so a small checkpoint cannot stand for a vast
/// model.
bool pieces_fit(const Manifest& manifest, const SavedTensor& tensor,
                std::map<std::string, std::uint64_t>& unused_bytes) {
  const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(tensor.dtype));
  std::int64_t bytes = element_bytes;
  for (const std::int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return false;
  }
  std::int64_t next = 0;
  for (const Piece& piece : tensor.pieces) {
    const auto file = manifest.files.find(piece.file);
    if (file == manifest.files.end() || piece.first != next || piece.count < 0 ||
        piece.count > (bytes / element_bytes) - next || piece.offset > file->second.bytes ||
        std::cmp_greater(piece.count * element_bytes, file->second.bytes - piece.offset)) {
      return false;
    }
    std::uint64_t& unused = unused_bytes.at(piece.file);
    if (__builtin_sub_overflow(unused, piece.count * element_bytes, &unused)) return false;
    next += piece.count;
  }
  return next * element_bytes == bytes;
}

std::string read_text(const std::filesystem::path& path) try {
  return read_whole_file(path, core::kLargestManifestBytes);
} catch (const Error& error) {
  throw Damaged(error.what());
}

}  // namespace

void refuse_as_count(const json& value) {
  fail_manifest("has {:.40} where a whole number within its range belongs", value.dump());
}

bool descends_from(const Line& line, const Line& earlier) {
  return std::ranges::all_of(earlier, [&](const auto& branch) {
    const auto found = line.find(branch.first);
    return found != line.end() && found->second >= branch.second;
  });
}

const SavedPart& Manifest::part(const std::string& name) const {
  static const SavedPart none;
  const auto found = parts.find(name);
  return found != parts.end() ? found->second : none;
}

void Manifest::add(const Manifest& other) {
  files.insert(other.files.begin(), other.files.end());
  for (const auto& [part, tensors] : other.parts) {
    for (const auto& [name, tensor] : tensors) {
      const auto [entry, is_new] = parts[part].emplace(name, tensor);
      if (is_new) continue;
      std::vector<Piece>& pieces = entry->second.pieces;
      for (const Piece& piece : tensor.pieces) {
        pieces.insert(std::ranges::upper_bound(pieces, piece.first, {}, &Piece::first), piece);
      }
    }
  }
}

std::string Manifest::text() const {
  json all = {{"format", kFormatName},
              {"format_version", kFormatVersion},
              {"id", id},
              {"run", run},
              {"line", line},
              {"step", step},
              {"ranks", ranks},
              {"files", files},
              {"parts", json::object()},
              {"state", state}};
  for (const auto& [part, tensors] : parts) {
    for (const auto& [name, tensor] : tensors) {
      all["parts"][part][name] = {{"dtype", core::dtype_text(tensor.dtype)},
                                  {"shape", tensor.shape},
                                  {"pieces", tensor.pieces}};
    }
  }
  try {
    return all.dump() + "\n";
  } catch (const json::type_error& error) {
    fail("cannot save something whose name is not UTF-8: {}", error.what());
  }
}

Manifest Manifest::parse_unchecked(const std::string& text) try {
  const json all = parse_json(text);
  Manifest manifest{.id = all.at("id"), .run = all.at("run")};
  read_field(all, "step", manifest.step);
  read_field(all, "ranks", manifest.ranks);
  const json line = all.value("line", json::object({{manifest.run, manifest.step}}));
  for (const auto& [branch, saves] : line.get_ref<const json::object_t&>()) {
    manifest.line[branch] = value_as<std::uint64_t>(saves);
  }
  all.at("files").get_to(manifest.files);
  manifest.state = all.at("state");
  for (const auto& [part, tensors] : all.at("parts").items()) {
    for (const auto& [name, tensor] : tensors.items()) {
      SavedTensor& saved = manifest.parts[part][name];
      saved.dtype = dtype_named(tensor.at("dtype"));
      for (const json& size : tensor.at("shape").get_ref<const json::array_t&>()) {
        saved.shape.push_back(value_as<std::int64_t>(size));
      }
      tensor.at("pieces").get_to(saved.pieces);
    }
  }
  return manifest;
} catch (const json::exception& error) {
  fail_manifest("is not a valid manifest: {}", error.what());
}

Manifest Manifest::parse(const std::string& text) {
  Manifest manifest = parse_unchecked(text);
  // It becomes part of a folder's name.
  if (manifest.id.find('/') != std::string::npos) fail_manifest("has a slash in its id");
  std::map<std::string, std::uint64_t> unused_bytes;
  for (const auto& [name, file] : manifest.files) {
    unused_bytes[name] = file.bytes;
    if (name.find('/') != std::string::npos || !name.ends_with(".safetensors")) {
      fail_manifest("names '{}', which is no safetensors file of its own folder", name);
    }
    if (file.bytes == 0 || file.checksums.size() != ((file.bytes - 1) / core::kBlockBytes) + 1) {
      fail_manifest("lacks checksums for {}", name);
    }
  }
  for (const auto& [part, tensors] : manifest.parts) {
    for (const auto& [name, tensor] : tensors) {
      if (!pieces_fit(manifest, tensor, unused_bytes)) {
        fail_manifest("has pieces that do not make up '{}' of {}", name, part);
      }
    }
  }
  return manifest;
}

void write_manifest(const std::filesystem::path& folder, const Manifest& manifest) {
  const std::string text = manifest.text();
  // What could not be loaded must not be published.
  if (text.size() > core::kLargestManifestBytes) {
    fail("cannot save a checkpoint whose {} has {} bytes, more than {}; shard over fewer ranks",
         kManifestName, text.size(), core::kLargestManifestBytes);
  }
  Manifest::parse(text);
  write_whole_file(folder / kManifestName, text);
  write_whole_file(folder / kManifestChecksumName,
                   checksum_of(std::as_bytes(std::span(text))) + "\n");
}

std::string read_manifest_text(const std::filesystem::path& folder) {
  std::string text = read_text(folder / kManifestName);
  const auto is_as_written = [&] {
    return read_text(folder / kManifestChecksumName)
        .starts_with(checksum_of(std::as_bytes(std::span(text))));
  };
  // A later format may have no such file. If it has, the number is not believed unchecked.
  const json all = parse_json(text);
  std::error_code absent;
  if (const auto version = all.find("format_version");
      version != all.end() && version->is_number_unsigned() && *version > kFormatVersion &&
      (!std::filesystem::exists(folder / kManifestChecksumName, absent) || is_as_written())) {
    fail(
        "{} has format version {}, but this Muster reads up to version {}; load it with a newer "
        "Muster",
        folder.string(), version->dump(), kFormatVersion);
  }
  if (!is_as_written()) {
    fail_manifest("does not have the checksum in {}, so it was changed or cut off",
                  kManifestChecksumName);
  }
  return text;
}

std::string part_name(std::string_view name, std::size_t index) {
  return index == 0 ? std::string(name) : fmt::format("{}-{}", name, index);
}

}  // namespace muster::state
