#include "launcher/cli/training_memory.h"

#include <algorithm>
#include <numeric>

namespace muster::cli {
namespace {

constexpr std::uint64_t kHalfBytes = 2;
/// The weight, its gradient, and Adam's two moments.
constexpr std::uint64_t kCopiesInTraining = 4;

/// The root unit, the unit in use and the next one. As much again is needed for their gradients.
std::uint64_t whole_at_once(const ModelSize& model) {
  std::vector<std::uint64_t> units = model.units;
  // An embedding and a head are at opposite ends.
  if (std::erase(units, model.largest_tensor) > 0) units.push_back(model.largest_tensor);
  std::ranges::sort(units, std::greater{});
  units.resize(2);
  return model.root + units[0] + units[1];
}

/// Of the largest tensor. Autograd makes each gradient, and for a tied weight two and their sum.
std::uint64_t copies_in_flight(const ModelSize& model, Use use, Number number,
                               std::uint64_t ranks) {
  const std::uint64_t made = model.may_be_tied ? 3 : 1;
  // A process on its own keeps the last of these, and a strategy copies it.
  if (use == Use::kDdp) return ranks == 1 ? made - 1 : made;
  // With no memory to share, whole units and these take turns in the same blocks.
  const std::uint64_t apart = ranks == 1 ? 1 : made;
  // A cast weight and its gradient make up one more, until the first has gone.
  return number.is_mixed ? std::max<std::uint64_t>(apart, 2) : apart;
}

}  // namespace

std::uint64_t ModelSize::parameters() const {
  return std::accumulate(units.begin(), units.end(), root);
}

Footprint footprint(const ModelSize& model, Use use, Number number, std::uint64_t ranks) {
  const std::uint64_t all = model.parameters();
  const std::uint64_t cast_bytes = number.is_mixed ? kHalfBytes : 0;
  const std::uint64_t one_cast = model.largest_tensor * cast_bytes;
  if (use == Use::kInference) return {model.buffer_bytes + (all * number.bytes) + one_cast};

  const std::uint64_t state = kCopiesInTraining * all * number.bytes;
  const std::uint64_t fixed = model.buffer_bytes + (copies_in_flight(model, use, number, ranks) *
                                                    model.largest_tensor * number.bytes);
  // Autograd saves the cast weights for the backward pass. FSDP casts them again instead.
  if (use == Use::kDdp) return {fixed + state + (all * cast_bytes)};

  const std::uint64_t working = fixed + (2 * whole_at_once(model) * number.bytes);
  if (use == Use::kFsdp) return {working + (state / ranks)};
  return {working, state / ranks};
}

}  // namespace muster::cli
