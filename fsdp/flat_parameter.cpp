#include "fsdp/flat_parameter.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "core/comm/agreement.h"
#include "core/model/flat_gradients.h"
#include "core/tensor/operator_call.h"
#include "core/tensor/storage.h"

namespace muster::fsdp {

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
  const std::int64_t ranks = process_group.size();
  const int position = process_group.rank();
  const std::int64_t per_rank = core::aligned_count((end + ranks - 1) / ranks, dtype);
  if (options.shares_memory) {
    common_ = CommonMemory::create(process_group, unit_, per_rank * ranks, dtype);
  }
  if (options.compute_dtype && dtype == at::kFloat && !common_) {
    plan_ = {*options.compute_dtype, counts};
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
  memory_ = ShardMemory::watch(local_.storage(), offload_);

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

std::int64_t FlatParameter::version() const { return local_._version() + memory_->writes(); }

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

core::Work FlatParameter::start_meeting(const std::string& tag) {
  const std::shared_ptr<void> series = process_group_.announce_series();
  if (memory_->is_read()) {
    core::Work all_have_left = process_group_.start(core::barrier(tag + " once more"));
    if (memory_->is_away()) all_have_left.wait();
    memory_->put_back();
  }
  memory_->set_read(true);
  return process_group_.start(core::barrier(tag));
}

bool FlatParameter::are_all_at_home() const {
  if (!memory_->is_read()) return true;
  std::vector<std::uint8_t> is_away = {memory_->is_away()};
  core::any_rank(process_group_, "all-gathering " + unit_, is_away);
  return is_away.front() == 0;
}

void FlatParameter::note_unread() {
  memory_->put_back();
  memory_->set_read(false);
}

void FlatParameter::begin_all_gather(bool as_half, const std::function<core::Work()>& send) {
  work_.wait();
  // A buffer of the members' own type is filled again, so that raw pointers to held ones stay
  // valid.
  if (as_half || is_half()) reshard();
  if (common_) {
    const c10::InferenceMode ordinary_tensors(false);
    unsharded_ = common_->whole();
  } else if (!unsharded_.defined()) {
    unsharded_ = allocate_unsharded(as_half ? *plan_.half_type() : local_.scalar_type());
  }
  if (as_half && plan_.exact_count() > 0) {
    exact_ = allocate(plan_.exact_count(), local_.scalar_type());
  }
  // If it throws, the buffers are not to be taken for current.
  unsharded_version_ = -1;
  has_arrived_ = false;
  work_ = send();
  unsharded_version_ = version();
}

void FlatParameter::begin_all_gather(bool as_half, const std::string& tag) {
  begin_all_gather(as_half, [&] { return start_all_gather_into(unsharded_, exact_, tag); });
}

void FlatParameter::start_unshard(Gather wanted) {
  if (is_current(wanted)) return;
  ++gathers_;
  const std::string tag = "all-gathering " + unit_;
  if (common_) {
    begin_all_gather(/*as_half=*/false, [&] { return start_meeting(tag); });
  } else {
    begin_all_gather(wanted == Gather::kAsPlanned && plan_.is_on(), tag);
  }
}

// Other ranks may be in the middle of using it, so a shard that is away cannot be put back.
void FlatParameter::serve_unshard(bool keep_result) {
  ++gathers_;
  const std::string tag = "all-gathering " + unit_;
  const bool is_wanted = keep_result && !is_current(Gather::kExact);
  if (common_ && are_all_at_home()) {
    memory_->set_read(true);
    if (is_wanted) begin_all_gather(/*as_half=*/false, [] { return core::Work(); });
  } else if (is_wanted) {
    begin_all_gather(/*as_half=*/false, tag);
    unshard(Gather::kExact);
  } else {
    start_all_gather_into(allocate_unsharded(local_.scalar_type()), {}, tag).wait();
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
  before_write();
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
