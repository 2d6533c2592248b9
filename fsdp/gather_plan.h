#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

// Note [All-gathering in the half type]
// Under mixed precision most weights are only ever read through autocast's cast. Casting the shards
// before the all-gather gives the same values for half the traffic, and leaves nothing to cast.
// Which weights those are cannot be seen in a module, so it is learnt from how operators read them,
// and the ranks agree on it at the end of each backward pass. Until then, all travel in float32.
// - A weight that any rank has ever read another way, or that none has read yet, is *exact*. The
//   exact weights of a flat parameter follow in float32, in a small buffer of their own.
// - If a weight that came in the half type is read another way after all, its flat parameter is
//   all-gathered again in float32. All ranks must do that, and those that do not are out of step.
namespace muster::fsdp {

/// In which type each member of a flat parameter is all-gathered.
class GatherPlan {
 public:
  GatherPlan() = default;
  /// `counts` are the members' elements, with their padding.
  GatherPlan(at::ScalarType half_type, const std::vector<std::int64_t>& counts);

  /// Autocast's type. Empty if the flat parameter always travels in its own.
  std::optional<at::ScalarType> half_type() const { return half_type_; }
  /// Whether the flat parameter travels in that type at present.
  bool is_on() const { return is_on_; }
  /// Where the member starts in the buffer of exact ones. Empty if it is not exact.
  std::optional<std::int64_t> exact_offset(std::size_t member) const {
    return members_[member].exact_offset;
  }
  std::int64_t exact_count() const { return exact_count_; }

  void note_cast(std::size_t member);
  void note_exact_read(std::size_t member);
  /// On all ranks alike. Switches it off until the next `agree`.
  void suspend() { is_on_ = false; }

  /// Adds what this rank has seen.
  void add_flags(std::vector<std::uint8_t>& flags) const;
  /// Takes the union of all ranks' flags from the front of `flags`, and returns the rest.
  std::span<const std::uint8_t> agree(std::span<const std::uint8_t> flags);

 private:
  struct Reads {
    std::int64_t count = 0;
    bool was_cast = false;
    bool was_read_exactly = false;
    std::optional<std::int64_t> exact_offset{};
  };

  std::optional<at::ScalarType> half_type_;
  std::vector<Reads> members_;
  std::int64_t exact_count_ = 0;
  bool is_on_ = false;
};

}  // namespace muster::fsdp
