#pragma once

#include <c10/core/ScalarType.h>
#include <muster/error.h>

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/io/manifest_checksums.h"

// The index of a checkpoint. docs/checkpoint-format.md describes the format.
namespace muster::state {

inline constexpr int kFormatVersion = 1;
using core::checksum_of;
using core::kManifestChecksumName;
using core::kManifestName;

/// The checkpoint is at fault and not the program, so an older one may do.
class Damaged : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void refuse_as_count(const nlohmann::json& value);

/// For every value of a manifest that may be an integer. nlohmann-json would cast -1 or 1e30 to it.
template <typename Field>
Field value_as(const nlohmann::json& value) {
  if constexpr (std::integral<Field> && !std::same_as<Field, bool>) {
    const bool fits =
        value.is_number_unsigned()
            ? std::in_range<Field>(value.get<std::uint64_t>())
            : value.is_number_integer() && std::in_range<Field>(value.get<std::int64_t>());
    if (!fits) refuse_as_count(value);
  }
  return value.get<Field>();
}

template <typename Field>
void read_field(const nlohmann::json& object, const char* name, Field& field) {
  field = value_as<Field>(object.at(name));
}

/// A run of a tensor's elements, in row-major order.
struct Piece {
  std::string file;
  /// In bytes, from the start of the file.
  std::uint64_t offset = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

struct SavedTensor {
  c10::ScalarType dtype{};
  std::vector<std::int64_t> shape;
  /// In order. They cover it.
  std::vector<Piece> pieces;
};

struct SavedFile {
  std::uint64_t bytes = 0;
  std::vector<std::string> checksums;
};

using SavedPart = std::map<std::string, SavedTensor>;

/// A line of descent. A run starts a branch with its first save, and another after each load. This
/// has the number of saves on each branch that has led here.
using Line = std::map<std::string, std::uint64_t>;

/// Whether `earlier` is a part of `line`.
bool descends_from(const Line& line, const Line& earlier);

struct Manifest {
  /// Tells this save from another of the same step.
  std::string id;
  /// Names the run, which keeps that name when it is resumed.
  std::string run;
  std::uint64_t step = 0;
  int ranks = 1;
  std::map<std::string, SavedFile> files;
  std::map<std::string, SavedPart> parts;
  /// All that is no tensor.
  nlohmann::json state;
  Line line{};

  /// Empty if there is none of that name.
  const SavedPart& part(const std::string& name) const;
  /// Adds the files and pieces that another rank has written.
  void add(const Manifest& other);

  std::string text() const;
  /// For one rank's share of a manifest, too.
  static Manifest parse_unchecked(const std::string& text);
  /// Throws `Damaged` unless all of it fits together.
  static Manifest parse(const std::string& text);
};

/// Returns once it is on the disk.
void write_manifest(const std::filesystem::path& folder, const Manifest& manifest);
/// Throws `Damaged` unless it is as it was written, and a plain `Error` for a newer format.
std::string read_manifest_text(const std::filesystem::path& folder);

/// `name` for the first of its kind, and then `name-1`.
std::string part_name(std::string_view name, std::size_t index);

}  // namespace muster::state
