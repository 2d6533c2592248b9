#pragma once

#include "base/json_limits.h"
#include "core/io/checksum.h"

// As much of a checkpoint's manifest as it takes to check one of its files that serves as weights.
// docs/checkpoint-format.md describes the format.
namespace muster::core {

inline constexpr const char* kManifestName = "muster-checkpoint.json";
inline constexpr const char* kManifestChecksumName = "muster-checkpoint.xxh3";
/// A thousand ranks with a terabyte of state need about 30 MB.
inline constexpr std::uint64_t kLargestManifestBytes = std::uint64_t{1} << 29;
inline constexpr JsonLimits kManifestLimits = {.values = 32'000'000};

/// Empty unless a manifest beside the file lists it. Throws if that is damaged.
std::vector<Checksum> checksums_in_manifest(const InputFile& file);

}  // namespace muster::core
