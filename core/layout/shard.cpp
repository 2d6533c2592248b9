#include "core/layout/shard.h"

#include <ATen/ops/empty.h>

namespace muster::core {
namespace {

/// Where `like` is, and in the group's memory if it can be.
at::Tensor buffer_like(ProcessGroup& group, const at::Tensor& like, std::int64_t count) {
  return like.device() == group.device() ? group.allocate(count, like.scalar_type())
                                         : at::empty({count}, like.options());
}

}  // namespace

at::Tensor Shard::unshard(const std::string& tag, const at::Tensor& values) const {
  std::int64_t longest = 0;
  for (int other = 0; other < layout.parts(); ++other) {
    longest = std::max(longest, layout.count_of(other));
  }
  if (longest * layout.parts() > 2 * layout.count) {
    // An all-gather would be mostly padding. Adding zeros to the bits joins any parts.
    const at::Tensor padded = buffer_like(*holders, values, (layout.count + 3) / 4 * 4).zero_();
    at::Tensor whole = padded.narrow(0, 0, layout.count);
    // An empty part is used too, since under FSDP that is collective.
    layout.write(part(), values.numel() > 0 ? values : values.clone(), 0, whole);
    holders->run_in_stream(all_reduce(tag, padded.view(at::kInt), Reduction::kSum));
    return whole;
  }
  const at::Tensor all = buffer_like(*holders, values, longest * layout.parts());
  const auto row = [&](int index) {
    return all.narrow(0, index * longest, layout.count_of(index));
  };
  row(part()).copy_(values);
  holders->run_in_stream(all_gather(tag, all));
  at::Tensor whole = at::empty({layout.count}, values.options());
  for (int other = 0; other < layout.parts(); ++other) layout.write(other, row(other), 0, whole);
  return whole;
}

at::Tensor Shard::part_of(const at::Tensor& whole) const {
  const at::Tensor flat = whole.reshape(-1);
  at::Tensor own = at::empty({layout.count_of(part())}, whole.options());
  layout.read(part(), 0, own, [&](std::int64_t first, const at::Tensor& out) {
    out.copy_(flat.narrow(0, first, out.numel()));
  });
  return own;
}

Layout Shard::flat_layout() const {
  if (!layout.is_sliced()) return layout;
  const int parts = layout.parts();
  return {.count = layout.count,
          .runs = {FlatPlace{.per_rank = (layout.count + parts - 1) / parts}},
          .run_count = parts,
          .stride = layout.stride,
          .stages = layout.stages,
          .stage_size = layout.stage_size};
}

at::Tensor Shard::to_flat_layout(const std::string& tag, const at::Tensor& values) const {
  if (!layout.is_sliced()) return values;
  const Layout flat = flat_layout();
  // A part's elements are in the order of the whole, and so of the ranks that they go to.
  std::vector<std::int64_t> counts;
  for (int from = 0; from < layout.parts(); ++from) {
    for (int to = 0; to < layout.parts(); ++to) {
      counts.push_back(layout.within(from, flat.span_of(to)).count);
    }
  }
  const Range own = flat.span_of(part());
  const at::Tensor received = at::empty({own.count}, values.options());
  holders->run(all_to_all(tag, values.contiguous(), received, std::move(counts)));
  at::Tensor result = at::empty({own.count}, values.options());
  std::int64_t first = 0;
  for (int from = 0; from < layout.parts(); ++from) {
    const std::int64_t count = layout.within(from, own).count;
    layout.write(from, received.narrow(0, first, count), own.first, result);
    first += count;
  }
  return result;
}

}  // namespace muster::core
