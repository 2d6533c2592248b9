#include "fsdp/rewrites.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "base/fail.h"
#include "core/comm/copies.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"

namespace muster::fsdp {
namespace {

constexpr std::size_t kMaxKeptBytes = std::size_t{64} << 20;
constexpr const char* kWritesTag = "sharing what was written to sharded parameters";

/// Whatever mode the program is in.
class OwnOperators {
  c10::InferenceMode ordinary_tensors_{false};
  c10::NoGradGuard no_grad_;
  core::NoInterception no_interception_;
};

bool has_other_memory(const Member& member) {
  return !core::is_on(member.source->tensor, member.storage);
}

void return_to_shards(const Member& member) {
  const at::Tensor& parameter = member.source->tensor;
  parameter.set_data(core::make_view(member.storage, member.sizes,
                                     c10::contiguous_strides(member.sizes), 0,
                                     parameter.scalar_type()));
}

}  // namespace

void require_shardable(const Member& member) {
  if (!has_other_memory(member)) return;
  const at::Tensor& parameter = member.source->tensor;
  if (parameter.sizes() != member.sizes || parameter.dtype() != member.shard.local.dtype() ||
      parameter.device() != member.storage.device()) {
    fail(
        "'{}' was given another shape, type or device after prepare(), by to(), set_data() or "
        "torch::load(), and is no longer sharded; do that before prepare()",
        member.source->name());
  }
  if (core::provider_of(parameter)) {
    fail(
        "set_data() gave '{}' the memory of another sharded parameter; tie them before prepare() "
        "with muster::tie_weights, or clone the values",
        member.source->name());
  }
}

void Rewrites::add(FlatParameter& flat_param) {
  index_of_.emplace(&flat_param, flat_params_.size());
  flat_params_.push_back({&flat_param, std::vector<Writes>(flat_param.members().size()),
                          flat_param.outside_changes()});
  flat_param.call_on_arrival(
      [this, index = flat_params_.size() - 1] { on_arrival(flat_params_[index]); });
}

void Rewrites::record(Watched& entry, std::size_t member, const at::Tensor& values) {
  drop_outdated(entry);
  Writes& writes = entry.members[member];
  if (writes.kept.defined()) {
    writes.kept.copy_(values);
  } else if (writes.history.empty() && kept_bytes_ + values.nbytes() <= kMaxKeptBytes) {
    writes.kept = values.clone();
    kept_bytes_ += values.nbytes();
  } else {
    writes.history.emplace_back(std::vector{values});
  }
}

void Rewrites::drop_values(Writes& writes) {
  if (writes.kept.defined()) kept_bytes_ -= std::exchange(writes.kept, {}).nbytes();
}

void Rewrites::drop_outdated(Watched& entry) {
  const std::int64_t changes = entry.flat_param->outside_changes();
  if (std::exchange(entry.outside_changes, changes) == changes) return;
  for (Writes& writes : entry.members) {
    if (writes.kept.defined()) writes.history.emplace_back(std::vector{writes.kept});
    drop_values(writes);
  }
}

void Rewrites::on_arrival(Watched& entry) {
  const OwnOperators own;
  drop_outdated(entry);
  for (std::size_t i = 0; i < entry.members.size(); ++i) {
    Writes& writes = entry.members[i];
    if (writes.kept.defined()) entry.flat_param->unsharded(i).copy_(writes.kept);
    if (entry.holds > 0) writes.last_seen.emplace(std::vector{entry.flat_param->unsharded(i)});
  }
}

void Rewrites::note_write(const FlatParameter& flat_param, std::size_t member,
                          bool others_may_unshard) {
  if (!flat_param.is_fresh()) return;
  const OwnOperators own;
  Watched& entry = watched(flat_param);
  Writes& writes = entry.members[member];
  record(entry, member, flat_param.unsharded(member));
  if (entry.holds > 0) writes.last_seen.emplace(std::vector{flat_param.unsharded(member)});
  // A rank that gathers it later must not find a part of this write, and then make its own.
  if (!others_may_unshard || !writes.kept.defined()) entry.flat_param->write_back(member);
}

void Rewrites::hold(const FlatParameter& flat_param) {
  Watched& entry = watched(flat_param);
  if (entry.holds++ > 0) return;
  const OwnOperators own;
  for (std::size_t i = 0; i < entry.members.size(); ++i) {
    entry.members[i].last_seen.emplace(std::vector{flat_param.unsharded(i)});
  }
}

void Rewrites::unhold(const FlatParameter& flat_param) {
  Watched& entry = watched(flat_param);
  if (--entry.holds == 0) look_at(entry);
}

void Rewrites::look_at_held() {
  for (Watched& entry : flat_params_) {
    if (entry.holds > 0) look_at(entry);
  }
}

void Rewrites::look_at(Watched& entry) {
  if (!entry.flat_param->is_fresh()) return;
  const OwnOperators own;
  std::vector<core::Fingerprint> now;
  now.reserve(entry.members.size());
  for (std::size_t i = 0; i < entry.members.size(); ++i) {
    now.emplace_back(std::vector{entry.flat_param->unsharded(i)});
  }
  for (std::size_t i = 0; i < now.size(); ++i) {
    const auto before = std::exchange(entry.members[i].last_seen, now[i]);
    if (before && before->get() != now[i].get()) record(entry, i, entry.flat_param->unsharded(i));
  }
}

bool Rewrites::any_has_other_memory() const {
  return std::ranges::any_of(flat_params_, [](const Watched& entry) {
    return std::ranges::any_of(entry.flat_param->members(), has_other_memory);
  });
}

void Rewrites::take_other_memory() {
  const OwnOperators own;
  for (Watched& entry : flat_params_) {
    for (std::size_t i = 0; i < entry.members.size(); ++i) {
      const Member& member = entry.flat_param->members()[i];
      if (!has_other_memory(member)) continue;
      require_shardable(member);
      if (member.storage.use_count() > 1) {
        fail(
            "set_data() gave '{}' new values while another tensor still refers to its old ones, "
            "which its shards cannot both hold; clone() that tensor",
            member.source->name());
      }
      const at::Tensor values = member.source->tensor.detach().reshape(-1);
      record(entry, i, values);
      entry.flat_param->store(i, values);
      return_to_shards(member);
    }
  }
}

void Rewrites::forget(const FlatParameter& flat_param, std::size_t member) {
  Writes& writes = watched(flat_param).members[member];
  drop_values(writes);
  writes.history.clear();
  if (!has_other_memory(flat_param.members()[member])) return;
  require_shardable(flat_param.members()[member]);
  return_to_shards(flat_param.members()[member]);
}

bool Rewrites::has_writes(const FlatParameter& flat_param) const {
  return std::ranges::any_of(flat_param.members(), has_other_memory) ||
         std::ranges::any_of(flat_params_[index_of_.at(&flat_param)].members, &Writes::has_any);
}

void Rewrites::report(core::Rider& rider) const {
  for (const Watched& entry : flat_params_) {
    const bool is_outdated = entry.outside_changes != entry.flat_param->outside_changes();
    for (const Writes& writes : entry.members) {
      rider.add_flag(writes.has_any());
      rider.add_flag(writes.has_any() && (is_outdated || !writes.kept.defined()));
    }
  }
}

bool Rewrites::read_report(core::Rider& rider) {
  bool any = false;
  for (Watched& entry : flat_params_) {
    for (Writes& writes : entry.members) {
      any |= writes.any_wrote = rider.next_flag();
      writes.any_lacks_values = rider.next_flag();
    }
  }
  return any;
}

void Rewrites::require_same_histories(core::ProcessGroup& among) {
  std::vector<const Member*> members;
  std::vector<std::uint64_t> numbers;
  for (const Watched& entry : flat_params_) {
    for (std::size_t i = 0; i < entry.members.size(); ++i) {
      const Writes& writes = entry.members[i];
      if (!writes.any_lacks_values) continue;
      std::vector<std::uint64_t> history;
      history.reserve(writes.history.size() + 1);
      for (const core::Fingerprint& write : writes.history) history.push_back(write.get());
      if (writes.kept.defined()) history.push_back(core::Fingerprint({writes.kept}).get());
      members.push_back(&entry.flat_param->members()[i]);
      numbers.push_back(core::fingerprint_of(history));
    }
  }
  const auto unequal = core::find_unequal(*groups_.all, kWritesTag, among, numbers);
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (unequal[i] == 0) continue;
    fail(
        "the ranks have changed '{}' in different ways. Under FSDP a rank keeps {} MiB of changed "
        "parameters whole, which this is beyond; make the same change on all ranks, outside "
        "run_uneven()",
        members[i]->source->name(), kMaxKeptBytes >> 20);
  }
}

void Rewrites::settle(bool replicas_stay_apart) {
  const OwnOperators own;
  core::ProcessGroup& among = replicas_stay_apart ? *groups_.shard : *groups_.all;
  for (Watched& entry : flat_params_) drop_outdated(entry);
  require_same_histories(among);

  std::vector<core::Offer> offers;
  std::vector<std::pair<FlatParameter*, std::size_t>> places;
  for (Watched& entry : flat_params_) {
    for (std::size_t i = 0; i < entry.members.size(); ++i) {
      Writes& writes = entry.members[i];
      if (!writes.any_wrote) continue;
      const Member& member = entry.flat_param->members()[i];
      if (!writes.any_lacks_values) {
        offers.push_back({member.source->tensor,
                          writes.kept.defined() ? writes.kept.view(member.sizes) : at::Tensor()});
        places.emplace_back(entry.flat_param, i);
      }
      drop_values(writes);
      writes.history.clear();
      entry.flat_param->invalidate();
    }
  }
  core::take_lowest_offers(among, kWritesTag, offers,
                           [&](std::size_t index, const at::Tensor& values) {
                             places[index].first->store(places[index].second, values);
                           });
}

}  // namespace muster::fsdp
