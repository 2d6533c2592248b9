#include "core/layout/layout.h"

#include <ATen/ops/empty.h>

namespace muster::core {

int Layout::holder_of(int rank) const {
  if (stages.empty()) return rank;
  const auto stage = std::ranges::find(stages, rank / stage_size);
  if (stage == stages.end()) return -1;
  return (static_cast<int>(stage - stages.begin()) * stage_size) + (rank % stage_size);
}

int Layout::replica_of(int rank) const {
  const int holder = holder_of(rank);
  return holder < 0 ? holder : (holder / (stride * parts()) * stride) + (holder % stride);
}

Range Layout::run_of(int part) const {
  if (part == kNoPart) return {};
  const int slice = part % slice_count;
  const std::int64_t in_slice = is_sliced() ? slices.count_before(slice, count) : count;
  return runs.empty() ? Range{0, in_slice} : runs[slice].range_at(part / slice_count, in_slice);
}

Range Layout::span_in_slice(int slice, Range range) const {
  if (!is_sliced()) return range;
  if (range.count == 0) return {};
  const std::int64_t first = slices.index_of(slice, range.first);
  return {first, slices.index_of(slice, range.end() - 1) + 1 - first};
}

Range Layout::span_of(int part) const { return span_in_slice(part % slice_count, run_of(part)); }

Range Layout::within(int part, Range range) const {
  if (part == kNoPart) return {};
  const Range run = run_of(part);
  const auto position_of = [&](std::int64_t index) {
    const std::int64_t in_slice =
        is_sliced() ? slices.count_before(part % slice_count, index) : index;
    return std::clamp(in_slice, run.first, run.end()) - run.first;
  };
  return {position_of(range.first), position_of(range.end()) - position_of(range.first)};
}

void Layout::read(int part, std::int64_t first, const at::Tensor& out, const Source& source) const {
  if (part == kNoPart) return;
  constexpr std::int64_t kStep = std::int64_t{1} << 20;
  const int slice = part % slice_count;
  const Range span = span_in_slice(slice, {run_of(part).first + first, out.numel()});
  if (span.count == out.numel()) {
    source(span.first, out);
    return;
  }
  const at::Tensor buffer = at::empty({std::min(kStep, span.count)}, out.options());
  for (std::int64_t start = span.first; start < span.end(); start += kStep) {
    const Range piece = span.overlap({start, kStep});
    const Range own = within(part, piece);
    if (own.count == 0) continue;
    const at::Tensor whole = buffer.narrow(0, 0, piece.count);
    source(start, whole);
    slices.pack(slice, start, whole, out.narrow(0, own.first - first, own.count));
  }
}

void Layout::write(int part, const at::Tensor& values, std::int64_t first,
                   const at::Tensor& whole) const {
  const Range range = span_of(part).overlap({first, whole.numel()});
  if (range.count == 0) return;
  const at::Tensor target = whole.narrow(0, range.first - first, range.count);
  if (is_sliced()) {
    slices.unpack(part % slice_count, range.first, target, values);
  } else {
    target.copy_(values);
  }
}

}  // namespace muster::core
