#include "ddp/ddp.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/comm/agreement.h"
#include "core/model/flat_gradients.h"

// Note [Averaging twice]
// Once a bucket has been averaged it is equal on all ranks, and averaging it again changes nothing.
// So adding new local gradients to it and averaging again gives the old average plus the new one.
// That one fact covers accumulation over several backward passes, and gradients that come late.
namespace muster::ddp {
namespace {

struct Slot {
  at::Tensor parameter;
  /// Its part of a bucket. Undefined while it has never been trainable.
  at::Tensor gradient;
  std::size_t bucket = 0;
  /// Whether its bucket is waiting for it.
  bool is_awaited = false;
  bool is_used = false;
  bool was_used_last_time = true;
  /// Whether a pass that shared nothing has given it a gradient.
  bool is_unsynced = false;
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
  Ddp(core::Communicator& communicator, std::vector<at::Tensor> parameters, const Options& options)
      : communicator_(communicator), options_(options) {
    for (at::Tensor& parameter : parameters) slots_.push_back({.parameter = std::move(parameter)});
  }

  void set_sync(core::Sync sync) override { sync_ = sync; }
  bool is_unsynced() const override { return is_unsynced_; }

  void average_replicas() override {
    for (const Slot& slot : slots_) {
      if (!slot.parameter.requires_grad()) continue;
      const at::Tensor weights = slot.parameter.detach();
      const at::Tensor dense = weights.contiguous();
      communicator_.run_in_stream(
          core::all_reduce("averaging the replicas' weights", dense, Reduction::kMean));
      if (!dense.is_same(weights)) weights.copy_(dense);
    }
  }

  void backward_started() override {
    add_missing_buckets();
    launched_ = 0;
    for (Bucket& bucket : buckets_) {
      bucket.work.wait();
      bucket.has_late_gradient = false;
      // What was kept back is shared even if its parameters have been frozen since.
      bucket.is_trainable &= is_unsynced_;
      bucket.awaited = 0;
      for (const std::size_t index : bucket.slots) {
        Slot& slot = slots_[index];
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
      const bool add =
          is_late || slot.is_used || core::gradient_into_slot(slot.parameter, slot.gradient);
      core::store_gradient(slot.gradient, gradient, add);
      slot.is_used = true;
    }
    if (std::exchange(slot.is_awaited, false)) --bucket.awaited;
    if (!shares() || options_.reduces_last) return;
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
    for (Slot& slot : slots_) {
      const bool has_earlier =
          std::exchange(slot.is_unsynced, false) && slot.parameter.grad().defined();
      flags.push_back(slot.is_used || has_earlier);
    }
    for (const Bucket& bucket : buckets_) flags.push_back(bucket.has_late_gradient);
    core::any_rank(communicator_, sync_.purpose_of_ending(), flags);

    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      buckets_[i].work.wait();
      if (flags[slots_.size() + i] != 0) start_averaging(i).wait();
    }
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      Slot& slot = slots_[i];
      // One that no rank used gets no gradient, so that weight decay leaves it alone.
      if (flags[i] != 0) slot.parameter.mutable_grad() = slot.gradient;
      slot.was_used_last_time = slot.is_used;
    }
  }

 private:
  void await(Slot& slot) {
    if (!std::exchange(slot.is_awaited, true)) ++buckets_[slot.bucket].awaited;
  }

  bool shares() const { return sync_.when == core::Sync::When::kNow && !sync_.replicas_stay_apart; }

  void keep_gradients() {
    for (Slot& slot : slots_) {
      if (!slot.is_used) continue;
      slot.parameter.mutable_grad() = slot.gradient;
      slot.is_unsynced = true;
    }
  }

  core::Work start_averaging(std::size_t bucket) {
    const at::Tensor flat = buckets_[bucket].flat;
    const core::Travelling travelling =
        core::for_travel(communicator_, flat, options_.reduce_dtype, sync_.loss_scale);
    const at::Tensor& sent = travelling.sent;
    core::Work work =
        communicator_.start(core::all_reduce(fmt::format("averaging gradient bucket {}", bucket),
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
      const Slot& slot = slots_[index];
      if (!slot.is_used && !core::gradient_into_slot(slot.parameter, slot.gradient)) {
        slot.gradient.zero_();
      }
    }
    bucket.work = start_averaging(launched_ - 1);
  }

  /// For the first pass, and for parameters that have been unfrozen since the last.
  void add_missing_buckets() {
    struct Filling {
      std::vector<std::size_t> slots;
      std::size_t bytes = 0;
    };
    std::map<at::ScalarType, Filling> filling;
    // Gradients come in about the reverse order of registration.
    for (std::size_t index = slots_.size(); index-- > 0;) {
      const at::Tensor& parameter = slots_[index].parameter;
      if (slots_[index].gradient.defined() || !parameter.requires_grad()) continue;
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
    const at::Tensor flat = communicator_.allocate(offsets.back(), dtype);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Slot& slot = slots_[slots[i]];
      const at::Tensor& parameter = slot.parameter;
      at::Tensor part = flat.narrow(0, offsets[i], parameter.numel());
      // Laid out like its parameter, as autograd would do it and as fused optimizers need it.
      part = parameter.is_non_overlapping_and_dense()
                 ? part.as_strided(parameter.sizes(), parameter.strides())
                 : part.view(parameter.sizes());
      // Not a view in autograd's eyes, because zero_grad(false) detaches gradients in place.
      slot.gradient = part.variable_data();
      slot.bucket = buckets_.size();
    }
    buckets_.push_back({.flat = flat, .slots = std::move(slots)});
  }

  core::Communicator& communicator_;
  Options options_;
  core::Sync sync_;
  bool is_unsynced_ = false;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  /// The buckets before this one have been sent in the present pass.
  std::size_t launched_ = 0;
};

}  // namespace

std::shared_ptr<core::Strategy> make_strategy(core::Communicator& communicator,
                                              std::vector<at::Tensor> parameters,
                                              const Options& options) {
  return std::make_shared<Ddp>(communicator, std::move(parameters), options);
}

}  // namespace muster::ddp
