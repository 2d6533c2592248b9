#include "fsdp/flat_parameter.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "core/model/flat_gradients.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"

namespace muster::fsdp {

/// Sees the writes that a tensor's version misses: those through `data()`, as LibTorch's SGD makes.
/// It also keeps operators from an offloaded shard that the device is still reading.
class FlatParameter::WriteCounter final : public core::Provider {
 public:
  WriteCounter(c10::DataPtr memory, std::weak_ptr<OffloadStreams> offload)
      : memory_(std::move(memory)), offload_(std::move(offload)) {}

  static std::shared_ptr<WriteCounter> watch(const c10::Storage& storage,
                                             std::weak_ptr<OffloadStreams> offload) {
    auto counter = std::make_shared<WriteCounter>(core::take_memory(storage), std::move(offload));
    core::bind_provider(storage, counter);
    core::lend(storage, counter->memory_.get());
    return counter;
  }

  std::int64_t count() const { return count_; }
  void acquire(const at::Tensor& /*tensor*/) override {
    if (const auto offload = offload_.lock()) offload->uploads.synchronize();
  }
  void release(bool was_written) override { count_ += was_written ? 1 : 0; }

 private:
  c10::DataPtr memory_;
  std::weak_ptr<OffloadStreams> offload_;
  std::int64_t count_ = 0;
};

FlatParameter::FlatParameter(core::ProcessGroup& process_group, const Options& options,
                             std::shared_ptr<OffloadStreams> offload, std::string unit,
                             const std::vector<const core::ModelTensor*>& parameters)
    : process_group_(process_group),

      offload_(std::move(offload)),
      unit_(std::move(unit)) {
  const at::ScalarType dtype = parameters.front()->tensor.scalar_type();
  std::int64_t end = 0;
  std::vector<std::int64_t> counts;
  for (const core::ModelTensor* parameter : parameters) {
    members_.push_back({.source = parameter,
                        .sizes = parameter->tensor.sizes().vec(),
                        .place = {end, parameter->tensor.numel()}});
    end += counts.emplace_back(core::aligned_count(parameter->tensor.numel(), dtype));
  }
  if (options.compute_dtype && dtype == at::kFloat) plan_ = {*options.compute_dtype, counts};
  const std::int64_t ranks = process_group.size();
  const int position = process_group.rank();
  const std::int64_t per_rank = core::aligned_count((end + ranks - 1) / ranks, dtype);
  if (!is_trainable()) {
    common_ = CommonMemory::create(process_group, unit_, per_rank * ranks, dtype);
  }
  // The padding is never read, so it is never filled.
  const c10::Device device = process_group.device();
  if (common_) {
    local_ = common_->part(position * per_rank, per_rank);
  } else if (offload_) {
    local_ = core::empty_pinned(device, per_rank, dtype);
  } else {
    local_ = at::empty({per_rank}, at::device(device).dtype(dtype));
  }
  writes_ = WriteCounter::watch(local_.storage(), offload_);

  const std::vector<int>& in_job = process_group.members().ranks;
  for (Member& member : members_) {
    core::Shard& shard = member.shard;
    shard.layout = {.count = member.place.count,
                    .runs = {core::FlatPlace{member.place.first, per_rank}},
                    .run_count = process_group.size(),
                    .stride = ranks > 1 ? in_job[1] - in_job[0] : 1};
    shard.holders = &process_group;
    member.local_offset =
        std::clamp<std::int64_t>(member.place.first - (position * per_rank), 0, per_rank);
    // It shares the version of `local_`, so that a change to it makes a gathered copy stale.
    shard.local = local_.narrow(0, member.local_offset, shard.span().count).detach();
    shard.local.set_requires_grad(member.source->tensor.requires_grad());
  }
}

bool FlatParameter::is_trainable() const {
  return std::ranges::any_of(
      members_, [](const Member& member) { return member.source->tensor.requires_grad(); });
}

std::int64_t FlatParameter::version() const { return local_._version() + writes_->count(); }

std::span<const std::uint8_t> FlatParameter::agree_on_plan(std::span<const std::uint8_t> flags) {
  if (is_half()) reshard();
  return plan_.agree(flags);
}

at::Tensor FlatParameter::allocate(std::int64_t count, at::ScalarType dtype) const {
  // Without this, a buffer made in inference mode could not be refilled outside it.
  const c10::InferenceMode ordinary_tensors(false);
  return process_group_.allocate(count, dtype);
}

at::Tensor FlatParameter::allocate_unsharded(at::ScalarType dtype) const {
  return allocate(local_.numel() * process_group_.size(), dtype);
}

core::Work FlatParameter::start_all_gather_into(const at::Tensor& unsharded,
                                                const at::Tensor& exact,
                                                const std::string& tag) const {
  const core::NoInterception own_operators;
  const int rank = process_group_.rank();
  core::Work work;
  const auto send = [&] {
    const std::int64_t per_rank = local_.numel();
    // Types change on the device.
    const at::Tensor own =
        unsharded.dtype() == local_.dtype()
            ? local_
            : local_.to(unsharded.device(), local_.scalar_type(), /*non_blocking=*/true);
    unsharded.narrow(0, rank * per_rank, per_rank).copy_(own, /*non_blocking=*/true);
    work = process_group_.start(core::all_gather(tag, unsharded));
    if (!exact.defined()) return;

    // The ranks have unequal parts of the exact members, which an all-gather cannot join. Adding
    // zeros to their bits can.
    exact.zero_();
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const auto [first, count] = members_[i].shard.span();
      if (const auto offset = plan_.exact_offset(i); offset && count > 0) {
        exact.narrow(0, *offset + first, count)
            .copy_(own.narrow(0, members_[i].local_offset, count));
      }
    }
    work = std::move(work).with(
        process_group_.start(core::all_reduce(tag, exact.view(at::kInt), Reduction::kSum)));
  };
  if (!offload_) {
    send();
    return work;
  }
  core::Work upload = offload_->uploads.run(local_, {unsharded, exact}, send);
  return std::move(upload).with(std::move(work));
}

void FlatParameter::begin_all_gather(bool as_half, const std::string& tag) {
  work_.wait();
  // A buffer of the members' own type is filled again, so that raw pointers to held ones stay
  // valid.
  if (as_half || is_half()) reshard();
  if (!unsharded_.defined()) {
    unsharded_ = allocate_unsharded(as_half ? *plan_.half_type() : local_.scalar_type());
  }
  if (as_half && plan_.exact_count() > 0) {
    exact_ = allocate(plan_.exact_count(), local_.scalar_type());
  }
  // If it throws, the buffers are not to be taken for current.
  unsharded_version_ = -1;
  has_arrived_ = false;
  work_ = start_all_gather_into(unsharded_, exact_, tag);
  unsharded_version_ = version();
}

void FlatParameter::start_unshard(Gather wanted) {
  if (is_current(wanted)) return;
  begin_all_gather(wanted == Gather::kAsPlanned && plan_.is_on(), "all-gathering " + unit_);
}

void FlatParameter::serve_unshard(bool keep_result) {
  if (common_) {
    if (!keep_result || is_current(Gather::kExact)) return;
    reshard();
    const c10::InferenceMode ordinary_tensors(false);
    unsharded_ = common_->whole();
    has_arrived_ = false;
    unsharded_version_ = version();
  } else if (keep_result && !is_current(Gather::kExact)) {
    unshard(Gather::kExact);
  } else {
    start_all_gather_into(allocate_unsharded(local_.scalar_type()), {}, "all-gathering " + unit_)
        .wait();
  }
}

void FlatParameter::unshard(Gather wanted) {
  start_unshard(wanted);
  work_.wait();
  if (!std::exchange(has_arrived_, true) && on_arrival_) on_arrival_();
  if (std::exchange(is_lent_, true)) return;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    if (came_as_half(i)) continue;
    const auto [buffer, first] = place_of(i);
    // An empty member may have no buffer.
    auto* start = buffer.defined() ? static_cast<std::byte*>(buffer.mutable_data_ptr()) : nullptr;
    core::lend(members_[i].storage, start + (first * local_.element_size()));
  }
}

std::pair<at::Tensor, std::int64_t> FlatParameter::place_of(std::size_t member) const {
  if (is_half()) return {exact_, *plan_.exact_offset(member)};
  return {unsharded_, members_[member].place.first};
}

void FlatParameter::require_exact(std::size_t member) {
  if (!came_as_half(member)) return;
  plan_.suspend();
  // The ranks may have come here for different members, but must not have for different flat
  // parameters.
  begin_all_gather(
      /*as_half=*/false,
      fmt::format("all-gathering {} again in float32 from '{}' on, for a weight that only "
                  "autocast had read so far",
                  unit_, members_.front().source->name()));
  unshard(Gather::kExact);
}

at::Tensor FlatParameter::values_for_cast(std::size_t member, const at::Tensor& view) const {
  if (!came_as_half(member)) return view;
  return unsharded_.as_strided(view.sizes(), view.strides(),
                               members_[member].place.first + view.storage_offset());
}

void FlatParameter::reshard() {
  if (std::exchange(is_lent_, false)) std::ranges::for_each(members_, hollow_out);
  // A gather that is still under way keeps the buffers until it is done.
  unsharded_.reset();
  exact_.reset();
  work_ = {};
}

at::Tensor FlatParameter::unsharded(std::size_t member) const {
  const core::Range place = members_[member].place;
  if (came_as_half(member)) return unsharded_.narrow(0, place.first, place.count);
  const auto [buffer, first] = place_of(member);
  // An empty member may have no buffer.
  return buffer.defined() ? buffer.narrow(0, first, place.count) : local_.narrow(0, 0, 0);
}

void FlatParameter::write_back(std::size_t member) {
  if (!is_fresh()) return;
  store(member, unsharded(member));
  unsharded_version_ = version();
}

void FlatParameter::store(std::size_t member, const at::Tensor& values) {
  const core::Range own = members_[member].shard.span();
  const std::int64_t before = version();
  local_.narrow(0, members_[member].local_offset, own.count)
      .copy_(values.reshape(-1).narrow(0, own.first, own.count));
  own_changes_ += version() - before;
}

void FlatParameter::hollow_out(const Member& member) {
  core::hollow_out(
      member.storage,
      fmt::format(
          "The parameter '{}' is sharded, and is whole only while an operator uses it on the "
          "thread that prepared it. To reach its memory directly, or from another thread, "
          "hold Accelerator::full_weights on its module.",
          member.source->name()));
}

}  // namespace muster::fsdp
