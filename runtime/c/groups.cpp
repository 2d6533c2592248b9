#include "core/text.h"
#include "runtime/c/boundary.h"
#include "runtime/c/handles.h"

using muster::c::borrow;
using muster::c::guarded;
using muster::c::required;

MusterStatus muster_world(MusterAccelerator* accelerator, MusterGroup** group) {
  return guarded(__func__, [&] {
    MusterAccelerator& owner = required(accelerator, "accelerator");
    required(group, "group") =
        &owner.groups.emplace_back(MusterGroup{&owner, owner.accelerator.world_group()});
  });
}

MusterStatus muster_data_parallel_group(MusterAccelerator* accelerator, MusterGroup** group) {
  return guarded(__func__, [&] {
    MusterAccelerator& owner = required(accelerator, "accelerator");
    required(group, "group") =
        &owner.groups.emplace_back(MusterGroup{&owner, owner.accelerator.data_parallel_group()});
  });
}

MusterStatus muster_group_place(const MusterGroup* group, int* rank, int* size) {
  return guarded(__func__, [&] {
    required(rank, "rank") = required(group, "group").group.rank();
    required(size, "size") = group->group.size();
  });
}

MusterStatus muster_group_split(MusterGroup* group, int color, int key, MusterGroup** part) {
  return guarded(__func__, [&] {
    required(part, "part") = nullptr;
    const MusterGroup& all = required(group, "group");
    *part = &all.owner->groups.emplace_back(MusterGroup{all.owner, all.group.split(color, key)});
  });
}

MusterStatus muster_barrier(MusterGroup* group) {
  return guarded(__func__, [&] { required(group, "group").group.barrier(); });
}

MusterStatus muster_all_reduce(MusterGroup* group, const DLManagedTensor* tensor,
                               MusterReduction reduction) {
  return guarded(__func__, [&] {
    using enum muster::Reduction;
    constexpr std::array kReductions = {kSum, kMean, kMin, kMax};
    const auto index = static_cast<std::size_t>(reduction);
    if (index >= kReductions.size()) muster::fail("`reduction` is no MusterReduction");
    const at::Tensor values = borrow(tensor, "tensor");
    values.copy_(required(group, "group").group.all_reduce(values, kReductions.at(index)));
  });
}

MusterStatus muster_broadcast(MusterGroup* group, const DLManagedTensor* tensor, int source) {
  return guarded(__func__, [&] {
    const at::Tensor values = borrow(tensor, "tensor");
    values.copy_(required(group, "group").group.broadcast(values, source));
  });
}

MusterStatus muster_all_gather(MusterGroup* group, const DLManagedTensor* own,
                               const DLManagedTensor* all) {
  return guarded(__func__, [&] {
    const at::Tensor result = borrow(all, "all");
    const at::Tensor joined = required(group, "group").group.all_gather(borrow(own, "own"));
    if (result.sizes() != joined.sizes()) {
      muster::fail("`all` has the shape {}, but the ranks' tensors make {}",
                   muster::core::shape_text(result.sizes()),
                   muster::core::shape_text(joined.sizes()));
    }
    result.copy_(joined);
  });
}
