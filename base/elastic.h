#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>

// What the ranks of an elastic job hear from their launcher. See Note [Elastic jobs].
namespace muster::elastic {

inline constexpr const char* kGenerationVariable = "MUSTER_GENERATION";
/// Names a pipe, as `error_channel::kVariable` does. The launcher writes to it to call the ranks
/// back, and nobody reads.
inline constexpr const char* kRegroupVariable = "MUSTER_REGROUP_PIPE";

/// One start of a job's ranks. Of one job's, a later is greater.
struct Generation {
  /// Hexadecimal digits.
  std::string job;
  /// That of the coordinator that started them.
  std::int64_t term = 0;
  int restarts = 0;

  std::string text() const;
  /// The one that the text starts with.
  static std::optional<Generation> parse(const std::string& text);
  /// Empty unless this is a rank of an elastic job.
  static std::optional<Generation> of_this_process();

  auto operator<=>(const Generation&) const = default;
};

/// Whether this rank's launcher wants it to save and end, to start it again with other machines.
bool is_asked_to_regroup();

}  // namespace muster::elastic
