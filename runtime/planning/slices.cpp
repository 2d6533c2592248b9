#include "runtime/planning/slices.h"

#include "parallel/tensor/plan.h"

namespace muster::planning {

WeightShares::WeightShares(const Outline& model, int ranks, std::int64_t head_width)
    : shares(model.weights().size(), 1), dims(shares.size(), -1) {
  if (ranks == 1) return;
  const std::vector<tp::SlicedParameter> sliced =
      tp::slice_parameters(model.module(), model.named_tensors(),
                           tp::find_styles(model.module(), ranks, head_width), ranks);
  const auto share_of = [](const tp::SlicedParameter& one, int rank) {
    return static_cast<double>(one.owners.count_of(rank)) / static_cast<double>(one.owners.size());
  };
  std::vector<double> totals(ranks);
  for (const tp::SlicedParameter& one : sliced) {
    for (int rank = 0; rank < ranks; ++rank) {
      totals[rank] += share_of(one, rank) * static_cast<double>(one.source.tensor.numel());
    }
  }
  const auto fullest = static_cast<int>(std::ranges::max_element(totals) - totals.begin());
  for (const tp::SlicedParameter& one : sliced) {
    shares[one.source.index] = share_of(one, fullest);
    dims[one.source.index] = one.dim;
  }
  slices_any = !sliced.empty();
}

StepShares::StepShares(const StepTrace& trace, const WeightShares& weights) {
  using Kind = TracedOperator::Kind;
  const auto is_activation = [&](std::size_t buffer) {
    return trace.buffers[buffer].kind == TracedBuffer::Kind::kActivation;
  };
  for (const TracedBuffer& buffer : trace.buffers) {
    of_buffers.push_back(buffer.weight != kNone ? weights.shares[buffer.weight] : 1);
  }
  // A loss that is computed in chunks takes fewer of them, and no smaller ones.
  std::vector<double> chunks(weights.shares.size());
  for (const TracedOperator& op : std::span(trace.operators).first(trace.backward)) {
    if (op.kind == Kind::kProduct && op.weight != kNone &&
        op.summed_dim != weights.dims[op.weight]) {
      ++chunks[op.weight];
    }
  }
  const auto exchange = [&](std::int64_t bytes) {
    exchanged_bytes += static_cast<double>(bytes);
    ++exchanges;
  };

  for (std::size_t index = 0; index < trace.operators.size(); ++index) {
    const TracedOperator& op = trace.operators[index];
    double share = 1;
    for (const auto* operands : {&op.inputs, &op.outputs}) {
      for (const auto& [buffer, bytes] : *operands) share = std::min(share, of_buffers[buffer]);
    }
    double of_results = share;
    if (op.weight != kNone && weights.dims[op.weight] >= 0 &&
        (op.kind == Kind::kProduct || op.kind == Kind::kLookup) && !op.outputs.empty()) {
      const bool is_summed = op.kind == Kind::kLookup || op.summed_dim == weights.dims[op.weight];
      if (is_summed) exchange(op.outputs.front().bytes);
      of_results = is_summed ? 1 : std::min(1.0, share * std::max(chunks[op.weight], 1.0));
    } else if (op.kind == Kind::kOther && share < 1) {
      for (const auto& [buffer, bytes] : op.inputs) {
        if (is_activation(buffer) && std::exchange(of_buffers[buffer], 1) < 1) exchange(bytes);
      }
      share = of_results = 1;
    }
    for (const auto& [buffer, bytes] : op.outputs) {
      if (is_activation(buffer) && trace.buffers[buffer].born == index) {
        of_buffers[buffer] = of_results;
      }
    }
    flop += op.flop * share;
    for (const auto* operands : {&op.inputs, &op.outputs}) {
      for (const auto& [buffer, bytes] : *operands) {
        (is_activation(buffer) ? activation_traffic : weight_traffic) +=
            static_cast<double>(bytes) * of_buffers[buffer];
      }
    }
    if (op.kind == Kind::kAttention && index < trace.backward && op.inputs.size() > 1) {
      const double keys = static_cast<double>(op.inputs[1].bytes) * share;
      largest_key_bytes = std::max(largest_key_bytes, keys);
      key_bytes += keys;
    }
  }
  for (std::size_t i = 0; i < trace.buffers.size(); ++i) {
    if (is_activation(i) && trace.is_saved(trace.buffers[i])) {
      saved_bytes += static_cast<double>(trace.buffers[i].bytes) * of_buffers[i];
    }
  }
}

}  // namespace muster::planning
