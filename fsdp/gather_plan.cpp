#include "fsdp/gather_plan.h"

namespace muster::fsdp {

GatherPlan::GatherPlan(at::ScalarType half_type, const std::vector<std::int64_t>& counts)
    : half_type_(half_type) {
  for (const std::int64_t count : counts) members_.push_back({.count = count});
}

void GatherPlan::note_cast(std::size_t member) {
  if (half_type_) members_[member].was_cast = true;
}

void GatherPlan::note_exact_read(std::size_t member) {
  if (half_type_) members_[member].was_read_exactly = true;
}

void GatherPlan::add_flags(std::vector<std::uint8_t>& flags) const {
  for (const Reads& member : members_) {
    flags.push_back(member.was_cast);
    flags.push_back(member.was_read_exactly);
  }
}

std::span<const std::uint8_t> GatherPlan::agree(std::span<const std::uint8_t> flags) {
  std::int64_t all = 0;
  exact_count_ = 0;
  for (Reads& member : members_) {
    const bool is_exact = flags[0] == 0 || flags[1] != 0;
    flags = flags.subspan(2);
    member.exact_offset = is_exact ? std::optional(exact_count_) : std::nullopt;
    exact_count_ += is_exact ? member.count : 0;
    all += member.count;
  }
  // An exact element travels once as a half, and twice in float32 in an all-reduce. Below this
  // share of them, at least a quarter of the traffic is saved, which pays for the second
  // collective.
  constexpr std::int64_t kElementsPerExactOne = 8;
  is_on_ = exact_count_ * kElementsPerExactOne < all;
  return flags;
}

}  // namespace muster::fsdp
