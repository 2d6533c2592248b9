#include "fsdp/slab.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "core/model/flat_gradients.h"
#include "core/torch/storage.h"

namespace muster::fsdp {

/// Sees the writes that a tensor's version misses: those through `data()`, as LibTorch's SGD makes.
class Slab::WriteCounter final : public core::Provider {
 public:
  explicit WriteCounter(c10::DataPtr memory) : memory_(std::move(memory)) {}

  static std::shared_ptr<WriteCounter> watch(const c10::Storage& storage) {
    auto counter = std::make_shared<WriteCounter>(core::take_memory(storage));
    core::bind_provider(storage, counter);
    core::lend(storage, counter->memory_.get());
    return counter;
  }

  std::int64_t count() const { return count_; }
  void acquire(const at::Tensor& /*tensor*/) override {}
  void release(bool was_written) override { count_ += was_written ? 1 : 0; }

 private:
  c10::DataPtr memory_;
  std::int64_t count_ = 0;
};

Slab::Slab(core::Communicator& communicator, const Options& options, std::string unit,
           const std::vector<const core::ModelTensor*>& parameters)
    : communicator_(communicator), groups_(options.shard_groups), unit_(std::move(unit)) {
  const at::ScalarType dtype = parameters.front()->tensor.scalar_type();
  std::int64_t end = 0;
  for (const core::ModelTensor* parameter : parameters) {
    members_.push_back({.source = parameter, .shard = {.place = {end, parameter->tensor.numel()}}});
    end += core::aligned_count(parameter->tensor.numel(), dtype);
  }
  const std::int64_t ranks = groups_.size;
  const int position = groups_.position_of(communicator.rank());
  const std::int64_t per_rank = core::aligned_count((end + ranks - 1) / ranks, dtype);
  if (!is_trainable()) {
    common_ = CommonMemory::create(communicator, groups_, unit_, per_rank * ranks, dtype);
  }
  // The padding is never read, so it is never filled.
  const c10::Device device = communicator.device();
  local_ =
      common_ ? common_->part(position * per_rank, per_rank)
              : at::empty({per_rank}, at::device(options.offloads ? c10::Device(c10::kCPU) : device)
                                          .dtype(dtype)
                                          .pinned_memory(options.offloads && device.is_cuda()));
  writes_ = WriteCounter::watch(local_.storage());

  for (Member& member : members_) {
    core::Shard& shard = member.shard;
    shard.elements_per_rank = per_rank;
    shard.parts = groups_.size;
    member.local_offset =
        std::clamp<std::int64_t>(shard.place.first - (position * per_rank), 0, per_rank);
    // It shares the version of `local_`, so that a change to it makes a gathered copy stale.
    shard.local =
        local_.narrow(0, member.local_offset, shard.range_on(communicator.rank()).count).detach();
    shard.local.set_requires_grad(member.source->tensor.requires_grad());
  }
}

bool Slab::is_trainable() const {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.source->tensor.requires_grad(); });
}

std::int64_t Slab::version() const { return local_._version() + writes_->count(); }

at::Tensor Slab::allocate_whole() const {
  // Without this, a buffer made in inference mode could not be refilled outside it.
  const c10::InferenceMode ordinary_tensors(false);
  return communicator_.allocate(local_.numel() * groups_.size, local_.scalar_type());
}

core::Work Slab::start_gather_into(const at::Tensor& whole) const {
  const std::int64_t per_rank = local_.numel();
  whole.narrow(0, groups_.position_of(communicator_.rank()) * per_rank, per_rank).copy_(local_);
  return communicator_.start(core::all_gather("gathering " + unit_, whole).within(groups_));
}

void Slab::start_gather() {
  if (is_current()) return;
  work_.wait();
  if (!whole_.defined()) whole_ = allocate_whole();
  gathered_version_ = version();
  work_ = start_gather_into(whole_);
}

void Slab::serve_gather(bool keep_result) {
  if (common_) {
    if (!keep_result || is_current()) return;
    release();
    const c10::InferenceMode ordinary_tensors(false);
    whole_ = common_->whole();
    gathered_version_ = version();
  } else if (keep_result && !is_current()) {
    gather();
  } else {
    start_gather_into(allocate_whole()).wait();
  }
}

void Slab::gather() {
  start_gather();
  work_.wait();
  if (std::exchange(is_lent_, true)) return;
  auto* start = static_cast<std::byte*>(whole_.mutable_data_ptr());
  for (const Member& member : members_) {
    core::lend(member.storage, start + (member.shard.place.first * whole_.element_size()));
  }
}

void Slab::release() {
  if (std::exchange(is_lent_, false)) std::ranges::for_each(members_, hollow_out);
  // A gather that is still under way keeps the buffer until it is done.
  whole_.reset();
  work_ = {};
}

void Slab::write_back(const Member& member) {
  if (!is_fresh()) return;
  const core::Range own = member.shard.range_on(communicator_.rank());
  local_.narrow(0, member.local_offset, own.count)
      .copy_(whole_.narrow(0, member.shard.place.first + own.first, own.count));
  gathered_version_ = version();
}

void Slab::hollow_out(const Member& member) {
  core::hollow_out(
      member.storage,
      fmt::format(
          "The parameter '{}' is sharded, and is whole only while an operator uses it on the "
          "thread that prepared it. To reach its memory directly, or from another thread, "
          "hold Accelerator::full_weights on its module.",
          member.source->name()));
}

}  // namespace muster::fsdp
