#include "runtime/replicas/parameter_check.h"

#include <algorithm>

#include "base/fail.h"
#include "core/comm/copies.h"
#include "core/text.h"

namespace muster::detail {
namespace {

/// In how many turns the fingerprints go round.
constexpr std::int64_t kTrainableTurns = 8;
constexpr std::int64_t kFrozenTurns = 32;
/// No turn is made smaller than this.
constexpr std::int64_t kLeastTurnBytes = std::int64_t{32} << 10;
/// A changed parameter up to this size is settled each time, and sent unseen on a device.
constexpr std::size_t kSmallParameterBytes = std::size_t{64} << 10;
/// On the CPU, so are all that have changed, if they come to no more than this.
constexpr std::size_t kSmallChangeBytes = std::size_t{16} << 20;
constexpr int kChangesUntilTrusted = 2;

/// Adds one turn's part of the tensors, which are taken as laid end to end.
void add_turn(const std::vector<at::Tensor>& tensors, std::int64_t turn, std::int64_t most_turns,
              std::vector<at::Tensor>& runs) {
  std::int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += static_cast<std::int64_t>(tensor.nbytes());
  const std::int64_t turns = std::clamp<std::int64_t>(total / kLeastTurnBytes, 1, most_turns);
  // On whole lines of the cache, as kernels prefer.
  const std::int64_t share = ((total / turns / 64) + 1) * 64;
  std::int64_t first = turn % turns * share;
  for (const at::Tensor& tensor : tensors) {
    const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
    const std::int64_t begin = std::clamp<std::int64_t>(first, 0, bytes);
    const std::int64_t end = std::clamp<std::int64_t>(first + share, 0, bytes);
    if (begin < end) runs.push_back(core::bytes_of(tensor).narrow(0, begin, end - begin));
    first -= bytes;
  }
}

}  // namespace

ParameterCheck::ParameterCheck(const core::DataParallelGroups& groups,
                               std::vector<Replicated> parameters, bool are_shards)
    : process_group_(*groups.all),
      replicas_(*groups.replicate),
      parts_(*groups.shard),
      parameters_(std::move(parameters)) {
  if (are_shards) return;
  for (const Replicated& parameter : parameters_) {
    states_.push_back({.agreed = core::Stamp(parameter.tensor)});
  }
}

std::vector<std::string> ParameterCheck::layout() const {
  std::vector<std::string> lines;
  lines.reserve(parameters_.size());
  for (const auto& [name, tensor] : parameters_) {
    lines.push_back(fmt::format("{} {} {}", name, core::dtype_text(tensor.scalar_type()),
                                core::shape_text(tensor.sizes())));
  }
  return lines;
}

void ParameterCheck::report(core::Rider& rider) const {
  std::vector<std::uint64_t> shapes;
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const at::Tensor& tensor = parameters_[i].tensor;
    const bool is_as_agreed = states_[i].agreed.matches(tensor);
    rider.add_flag(!is_as_agreed);
    rider.add_flag(is_as_agreed);
    shapes.push_back(static_cast<std::uint64_t>(tensor.scalar_type()));
    shapes.insert(shapes.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  rider.add_number(core::fingerprint_of(shapes));
  const auto oldest = fingerprints_.empty() ? std::nullopt : fingerprints_.front().value();
  rider.add_flag(!oldest);
  for (int group = 0; group < parts_.size(); ++group) {
    rider.add_number(group == parts_.rank() ? oldest : std::nullopt);
  }
}

ParameterCheck::Changes ParameterCheck::read_changes(core::Rider& rider) const {
  Changes changes;
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const bool any_has = rider.next_flag();
    const bool any_has_not = rider.next_flag();
    if (any_has) (any_has_not ? changes.on_some_ranks : changes.on_all_ranks).push_back(i);
  }
  return changes;
}

bool ParameterCheck::settle(core::Rider& rider, bool is_before_save) {
  const Changes changes = read_changes(rider);
  if (rider.next_differs()) core::require_same(process_group_, "the parameters", layout());
  const bool all_have_fingerprint = !rider.next_flag();
  bool fingerprints_differ = false;
  for (int group = 0; group < parts_.size(); ++group) {
    fingerprints_differ |= rider.next_differs();
  }
  if (all_have_fingerprint) fingerprints_.pop_front();

  std::vector<std::size_t> different = compare(changes.on_all_ranks, is_before_save);
  different.insert(different.end(), changes.on_some_ranks.begin(), changes.on_some_ranks.end());
  unify(different);
  for (const auto* changed : {&changes.on_some_ranks, &changes.on_all_ranks}) {
    for (const std::size_t i : *changed) states_[i].agreed = core::Stamp(parameters_[i].tensor);
  }
  return (is_before_save || (all_have_fingerprint && fingerprints_differ)) && compare_all();
}

bool ParameterCheck::is_trusted(std::size_t index) const {
  const State& state = states_[index];
  // Accumulation and several losses make several turns of one step.
  return state.changes_alike >= kChangesUntilTrusted &&
         turn_ - state.turn_of_change <= 2 * kFrozenTurns;
}

std::vector<std::size_t> ParameterCheck::compare(const std::vector<std::size_t>& changed,
                                                 bool is_before_save) {
  std::vector<std::size_t> different;
  std::vector<std::size_t> compared;
  std::vector<Replicated> tensors;
  std::size_t bytes = 0;
  for (const std::size_t i : changed) bytes += parameters_[i].tensor.nbytes();
  for (const std::size_t i : changed) {
    const at::Tensor& tensor = parameters_[i].tensor;
    const bool is_small =
        tensor.nbytes() <= kSmallParameterBytes || (tensor.is_cpu() && bytes <= kSmallChangeBytes);
    if (!is_before_save && is_small && !tensor.is_cpu()) {
      different.push_back(i);
    } else if (is_before_save || is_small || !is_trusted(i)) {
      compared.push_back(i);
      tensors.push_back(parameters_[i]);
      states_[i].changes_alike = std::min(states_[i].changes_alike + 1, kChangesUntilTrusted);
    }
    states_[i].turn_of_change = turn_;
  }
  for (const std::size_t found : find_different(process_group_, replicas_, tensors)) {
    different.push_back(compared[found]);
    states_[compared[found]].changes_alike = 0;
  }
  if (is_before_save && turn_ == 0) refuse_training_apart(different);
  return different;
}

void ParameterCheck::refuse_training_apart(const std::vector<std::size_t>& different) {
  if (different.empty()) return;
  std::vector<std::uint8_t> was_trained;
  was_trained.reserve(different.size());
  for (const std::size_t i : different) {
    was_trained.push_back(states_[i].agreed.writes_to(parameters_[i].tensor) > 1);
  }
  core::any_rank(process_group_, "comparing the replicas", was_trained);
  for (std::size_t k = 0; k < different.size(); ++k) {
    if (was_trained[k] == 0) continue;
    fail(
        "the ranks have trained apart: each has updated {} in its own way, and no gradient has "
        "been shared. Call backward(), or assign the gradients and step an optimizer",
        parameters_[different[k]].name);
  }
}

void ParameterCheck::unify(const std::vector<std::size_t>& changed) {
  std::vector<core::Offer> offers;
  for (const std::size_t i : changed) {
    const at::Tensor& tensor = parameters_[i].tensor;
    offers.push_back({tensor, states_[i].agreed.matches(tensor) ? at::Tensor() : tensor});
  }
  core::take_lowest_offers(replicas_, "sharing changed parameters", offers,
                           [&](std::size_t index, const at::Tensor& values) {
                             core::overwrite(offers[index].like, values);
                           });
}

bool ParameterCheck::compare_all() {
  fingerprints_.clear();
  const std::vector<std::size_t> different = find_different(process_group_, replicas_, parameters_);
  for (const std::size_t i : different) {
    if (remove_rounding(process_group_, replicas_, parameters_[i])) continue;
    fail(
        "the replicas have drifted apart: {} differs between the ranks. An optimizer, an update by "
        "hand or a write through a raw pointer has changed it differently on each; make that the "
        "same on all ranks",
        parameters_[i].name);
  }
  return !different.empty() && states_.empty();
}

void ParameterCheck::rotate() {
  std::vector<at::Tensor> trainable;
  std::vector<at::Tensor> frozen;
  for (const Replicated& parameter : parameters_) {
    (parameter.tensor.requires_grad() ? trainable : frozen).push_back(parameter.tensor);
  }
  std::vector<at::Tensor> runs;
  add_turn(trainable, turn_, kTrainableTurns, runs);
  add_turn(frozen, turn_, kFrozenTurns, runs);
  ++turn_;
  fingerprints_.emplace_back(core::Fingerprint(runs));
}

void ParameterCheck::accept(const std::unordered_set<const void*>& storages) {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const at::Tensor& tensor = parameters_[i].tensor;
    if (storages.contains(tensor.storage().unsafeGetStorageImpl())) {
      states_[i].agreed = core::Stamp(tensor);
    }
  }
}

}  // namespace muster::detail
