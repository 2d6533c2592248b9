#include "ddp/ddp.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/comm/agreement.h"
#include "core/comm/fingerprint.h"
#include "core/model/flat_gradients.h"
#include "core/tensor/stamp.h"
#include "ddp/gradient_slot.h"

// Note [Averaging twice]
// Once a bucket has been averaged it is equal on all ranks, and averaging it again changes nothing.
// So adding new local gradients to it and averaging again gives the old average plus the new one.
// That one fact covers accumulation over several backward passes, and gradients that come late.
namespace muster::ddp {
namespace {

/// On a device, changed gradients up to this size are averaged unseen, which spares the host a
/// wait.
constexpr std::size_t kBytesWorthNoWait = std::size_t{1} << 20;
/// Once changed gradients have been found to differ, that many more are taken to.
constexpr int kRoundsUnseen = 15;

struct Slot {
  at::Tensor parameter;
  /// Its part of a bucket. Empty while it has never been trainable.
  std::optional<GradientSlot> place{};
  /// Of its gradient, when that was last known to be the same on all ranks.
  core::Stamp agreed{};
  std::size_t bucket = 0;
  /// Whether its bucket is waiting for it.
  bool is_awaited = false;
  bool is_used = false;
  bool was_used_last_time = true;
};

struct Bucket {
  at::Tensor flat;
  std::vector<std::size_t> slots;
  bool is_trainable = false;
  std::size_t awaited = 0;
  bool has_late_gradient = false;
  core::Work work;
};

class Ddp final : public core::Strategy {
 public:
  Ddp(core::ProcessGroup& process_group, std::vector<at::Tensor> parameters, Options options)
      : process_group_(process_group), options_(std::move(options)) {
    for (at::Tensor& parameter : parameters) slots_.push_back({.parameter = std::move(parameter)});
  }

  void set_sync(core::Sync sync) override { sync_ = sync; }
  bool shares() const override {
    return sync_.when == core::Sync::When::kNow && !sync_.replicas_stay_apart;
  }
  bool is_unsynced() const override { return is_unsynced_; }

  void average_replicas() override {
    for (const Slot& slot : slots_) {
      if (!slot.parameter.requires_grad()) continue;
      const at::Tensor weights = slot.parameter.detach();
      const at::Tensor dense = weights.contiguous();
      process_group_.run_in_stream(
          core::all_reduce("averaging the replicas' weights", dense, Reduction::kMean));
      if (!dense.is_same(weights)) weights.copy_(dense);
    }
  }

  void backward_started() override {
    add_missing_buckets([&](std::size_t index) { return slots_[index].parameter.requires_grad(); });
    launched_ = 0;
    reduces_last_ = options_.reduces_last();
    for (Bucket& bucket : buckets_) {
      bucket.work.wait();
      bucket.has_late_gradient = false;
      // What was kept back is shared even if its parameters have been frozen since.
      bucket.is_trainable &= is_unsynced_;
      bucket.awaited = 0;
      for (const std::size_t index : bucket.slots) {
        Slot& slot = slots_[index];
        slot.place->leave_kept_tensors();
        slot.is_used = false;
        slot.is_awaited = false;
        bucket.is_trainable |= slot.parameter.requires_grad();
        // It may be in a nested graph, which cannot be seen from the outer one.
        if (slot.parameter.requires_grad() && slot.was_used_last_time) await(slot);
      }
    }
  }

  void gradients_expected(const std::vector<std::size_t>& parameters) override {
    for (const std::size_t index : parameters) await(slots_[index]);
  }

  void gradient_arrived(std::size_t parameter, const core::NewGradient& gradient) override {
    Slot& slot = slots_[parameter];
    Bucket& bucket = buckets_[slot.bucket];
    if (gradient.values.defined()) {
      const bool is_late = slot.bucket < launched_;
      if (is_late) bucket.work.wait();
      bucket.has_late_gradient |= is_late;
      const bool add = is_late || slot.is_used || slot.place->collect();
      core::store_gradient(slot.place->values(), gradient, add);
      slot.is_used = true;
    }
    if (std::exchange(slot.is_awaited, false)) --bucket.awaited;
    if (!shares() || reduces_last_) return;
    // Always in the same order, whatever order this rank's gradients come in.
    while (launched_ < buckets_.size() && buckets_[launched_].awaited == 0) launch_next();
  }

  void backward_finished() override {
    is_unsynced_ = !shares() && !sync_.replicas_stay_apart;
    if (!shares()) {
      keep_gradients();
      return;
    }
    while (launched_ < buckets_.size()) launch_next();
    if (std::ranges::none_of(buckets_, &Bucket::is_trainable)) return;

    std::vector<std::uint8_t> flags;
    flags.reserve(slots_.size() + buckets_.size());
    for (const Slot& slot : slots_) {
      flags.push_back(slot.is_used || slot.parameter.grad().defined());
    }
    for (const Bucket& bucket : buckets_) flags.push_back(bucket.has_late_gradient);
    rider().carry(process_group_, sync_.tag_of_ending(), flags);

    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      buckets_[i].work.wait();
      if (flags[slots_.size() + i] != 0) start_averaging(i).wait();
    }
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      Slot& slot = slots_[i];
      slot.was_used_last_time = slot.is_used;
      if (!slot.place || !buckets_[slot.bucket].is_trainable) continue;
      // One that no rank used gets no gradient, so that weight decay leaves it alone.
      if (flags[i] != 0) slot.place->show();
      slot.agreed = core::Stamp(slot.parameter.grad());
    }
  }

  void share_assigned() override {
    std::vector<std::uint8_t> flags;
    flags.reserve(2 * slots_.size());
    for (const Slot& slot : slots_) {
      const at::Tensor& gradient = slot.parameter.grad();
      flags.insert(flags.end(), {!slot.agreed.matches(gradient), gradient.defined()});
    }
    rider().carry(process_group_, kAssignedTag, flags);
    std::vector<std::size_t> changed;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      if (flags[2 * i] != 0 && flags[(2 * i) + 1] != 0) changed.push_back(i);
    }
    if (!changed.empty() && may_differ(changed)) average(changed);
    accept_gradients();
  }

  void accept_gradients() override {
    for (Slot& slot : slots_) {
      const at::Tensor& gradient = slot.parameter.grad();
      if (!slot.agreed.matches(gradient)) slot.agreed = core::Stamp(gradient);
    }
  }

 private:
  static constexpr const char* kAssignedTag = "looking for changed gradients";

  /// Collective.
  bool may_differ(const std::vector<std::size_t>& changed) {
    std::vector<at::Tensor> gradients;
    std::vector<std::uint64_t> numbers;
    std::size_t bytes = 0;
    for (const std::size_t index : changed) {
      gradients.push_back(slots_[index].parameter.grad());
      numbers.push_back(gradients.back().defined() ? 1 : 0);
      bytes += slots_[index].parameter.nbytes();
    }
    if (!process_group_.device().is_cpu() && bytes <= kBytesWorthNoWait) return true;
    if (rounds_unseen_ > 0) {
      --rounds_unseen_;
      return true;
    }
    numbers.push_back(core::Fingerprint(gradients).get());
    const bool differ = core::find_unequal(process_group_, kAssignedTag, process_group_,
                                           {core::fingerprint_of(numbers)})
                            .front() != 0;
    if (differ) rounds_unseen_ = kRoundsUnseen;
    return differ;
  }

  /// Collective. The other gradients in their buckets travel too, and stay as they are.
  void average(const std::vector<std::size_t>& changed) {
    const auto is_changed = [&](std::size_t index) {
      return std::ranges::binary_search(changed, index);
    };
    add_missing_buckets(is_changed);
    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      Bucket& bucket = buckets_[i];
      bucket.work.wait();
      if (std::ranges::none_of(bucket.slots, is_changed)) continue;
      for (const std::size_t index : bucket.slots) {
        slots_[index].place->leave_kept_tensors();
        slots_[index].place->collect_or_zero();
      }
      bucket.work = start_averaging(i);
    }
    for (const std::size_t index : changed) {
      buckets_[slots_[index].bucket].work.wait();
      slots_[index].place->show();
    }
  }

  void await(Slot& slot) {
    if (!std::exchange(slot.is_awaited, true)) ++buckets_[slot.bucket].awaited;
  }

  void keep_gradients() {
    for (Slot& slot : slots_) {
      if (slot.is_used) slot.place->show();
    }
  }

  core::Work start_averaging(std::size_t bucket) {
    const at::Tensor flat = buckets_[bucket].flat;
    const core::Travelling travelling =
        core::for_travel(process_group_, flat, options_.reduce_dtype, sync_.loss_scale);
    const at::Tensor& sent = travelling.sent;
    core::Work work =
        process_group_.start(core::all_reduce(fmt::format("averaging gradient bucket {}", bucket),
                                              sent, Reduction::kMean)
                                 .rounding(options_.reduce_dtype.has_value()));
    if (sent.is_same(flat)) return work;
    return std::move(work).then(
        [flat, travelling] { travelling.arrive(flat, travelling.sent, /*add=*/false); });
  }

  void launch_next() {
    Bucket& bucket = buckets_[launched_++];
    if (!bucket.is_trainable) return;
    for (const std::size_t index : bucket.slots) {
      if (!slots_[index].is_used) slots_[index].place->collect_or_zero();
    }
    bucket.work = start_averaging(launched_ - 1);
  }

  /// For the first pass, and for parameters that have been unfrozen since the last.
  void add_missing_buckets(const std::function<bool(std::size_t)>& needs_one) {
    struct Filling {
      std::vector<std::size_t> slots;
      std::size_t bytes = 0;
    };
    std::map<at::ScalarType, Filling> filling;
    // Gradients come in about the reverse order of registration.
    for (std::size_t index = slots_.size(); index-- > 0;) {
      const at::Tensor& parameter = slots_[index].parameter;
      if (slots_[index].place || !needs_one(index)) continue;
      Filling& bucket = filling[parameter.scalar_type()];
      if (!bucket.slots.empty() && bucket.bytes + parameter.nbytes() > options_.bucket_bytes) {
        add_bucket(std::exchange(bucket, {}).slots);
      }
      bucket.slots.push_back(index);
      bucket.bytes += parameter.nbytes();
    }
    for (auto& [dtype, bucket] : filling) add_bucket(std::move(bucket.slots));
  }

  void add_bucket(std::vector<std::size_t> slots) {
    const at::ScalarType dtype = slots_[slots.front()].parameter.scalar_type();
    std::vector<std::int64_t> offsets = {0};
    for (const std::size_t index : slots) {
      offsets.push_back(offsets.back() +
                        core::aligned_count(slots_[index].parameter.numel(), dtype));
    }
    const at::Tensor flat = process_group_.allocate(offsets.back(), dtype);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Slot& slot = slots_[slots[i]];
      slot.place.emplace(slot.parameter, flat.narrow(0, offsets[i], slot.parameter.numel()));
      slot.bucket = buckets_.size();
    }
    buckets_.push_back({.flat = flat, .slots = std::move(slots)});
  }

  core::ProcessGroup& process_group_;
  Options options_;
  core::Sync sync_;
  bool is_unsynced_ = false;
  bool reduces_last_ = false;
  int rounds_unseen_ = 0;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  /// The buckets before this one have been sent in the present pass.
  std::size_t launched_ = 0;
};

}  // namespace

std::shared_ptr<core::Strategy> make_strategy(core::ProcessGroup& process_group,
                                              std::vector<at::Tensor> parameters,
                                              const Options& options) {
  return std::make_shared<Ddp>(process_group, std::move(parameters), options);
}

}  // namespace muster::ddp
