#include "core/comm/collective.h"

#include <array>

#include <fmt/ranges.h>
#include <algorithm>
#include <numeric>
#include "base/fail.h"
#include "core/comm/fingerprint.h"
#include "core/text.h"

namespace muster::core {
namespace {

using Kind = Collective::Kind;

const char* reduction_text(Reduction reduction) {
  constexpr std::array kNames = {"sum", "mean", "min", "max"};
  return kNames.at(static_cast<std::size_t>(reduction));
}

std::string operation_text(const Collective& op) {
  switch (op.kind) {
    case Kind::kBroadcast:
      return fmt::format("broadcast from rank {}", op.source);
    case Kind::kTransfer:
      return fmt::format("transfer from rank {} to rank {}", op.source, op.destination);
    case Kind::kAllGather:
      return "all-gather";
    case Kind::kAllReduce:
      return fmt::format("all-reduce, {}", reduction_text(op.reduction));
    case Kind::kReduceScatter:
      return fmt::format("reduce-scatter, {}", reduction_text(op.reduction));
    case Kind::kAllToAll:
      return fmt::format("all-to-all with counts {:x}",
                         fingerprint_of(std::vector{fmt::format("{}", op.counts)}));
    case Kind::kBarrier:
      break;
  }
  return "barrier";
}

/// Null if nothing is wrong.
const char* reduction_fault(at::ScalarType dtype, Reduction reduction) {
  const bool is_exact = at::isIntegralType(dtype, /*includeBool=*/true);
  if (reduction == Reduction::kMean && is_exact) {
    return "a mean needs a floating-point tensor; convert it, or take the sum";
  }
  if (at::isComplexType(dtype) && (reduction == Reduction::kMin || reduction == Reduction::kMax)) {
    return "complex numbers have no order; take the sum or the mean";
  }
  const bool is_number = is_exact || at::isFloatingType(dtype) || at::isComplexType(dtype);
  if (!is_number || dtype == at::kFloat4_e2m1fn_x2) {
    return "this type has no arithmetic; convert the tensor first";
  }
  return nullptr;
}

/// Null if nothing is wrong.
const char* fault(const Collective& op, int rank, int ranks, c10::Device device) {
  for (const at::Tensor& tensor : {op.data, op.result}) {
    if (!tensor.defined()) continue;
    if (tensor.layout() != at::kStrided || tensor.is_quantized() || !tensor.is_contiguous()) {
      return "only dense, contiguous tensors can be exchanged";
    }
    if (!tensor.is_cpu() && tensor.device() != device) {
      return "the tensor is neither on the CPU nor on the Accelerator's device; move it to one of "
             "them";
    }
  }
  if (std::min(op.source, op.destination) < 0 || std::max(op.source, op.destination) >= ranks) {
    return "there is no such rank";
  }
  if (op.kind == Kind::kAllToAll &&
      (std::ssize(op.counts) != std::int64_t{ranks} * ranks || std::ranges::min(op.counts) < 0 ||
       op.sent(rank, ranks - 1, ranks).end() != op.data.numel() ||
       op.received(ranks - 1, rank, ranks).end() != op.result.numel() ||
       op.result.dtype() != op.data.dtype() || op.result.device() != op.data.device())) {
    return "the tensors do not fit the counts";
  }
  if (op.kind == Kind::kAllGather && op.data.numel() % ranks != 0) {
    return "the tensor does not divide among the ranks";
  }
  if (op.kind == Kind::kReduceScatter &&
      (op.result.numel() * ranks != op.data.numel() || op.result.dtype() != op.data.dtype() ||
       op.result.device() != op.data.device())) {
    return "the result is not one rank's part of the tensor";
  }
  if (op.is_between_hosts && (op.kind != Kind::kAllReduce || !op.data.is_cpu())) {
    return "the hosts can only all-reduce tensors on the CPU";
  }
  const bool reduces = op.kind == Kind::kAllReduce || op.kind == Kind::kReduceScatter;
  return reduces ? reduction_fault(op.data.scalar_type(), op.reduction) : nullptr;
}

}  // namespace

Collective Collective::after_previous() && {
  follows_previous = true;
  return std::move(*this);
}

Collective Collective::after(std::function<void()> work) && {
  prelude = std::move(work);
  return std::move(*this);
}

Collective Collective::between_hosts() && {
  is_between_hosts = true;
  return std::move(*this);
}

Collective Collective::rounding(bool allowed) && {
  may_round = allowed && at::isReducedFloatingType(data.scalar_type());
  return std::move(*this);
}

std::string Collective::describe() const {
  if (!data.defined()) return fmt::format("{} ({})", tag, operation_text(*this));
  const std::string shape = kind == Kind::kAllToAll ? "" : " " + shape_text(data.sizes());
  return fmt::format("{} ({}{}{}, {}{})", tag, operation_text(*this),
                     is_between_hosts ? ", between hosts" : "", may_round ? ", rounded" : "",
                     dtype_text(data.scalar_type()), shape);
}

Range Collective::sent(int from, int to, int ranks) const {
  const auto row = counts.begin() + (std::int64_t{from} * ranks);
  return {std::accumulate(row, row + to, std::int64_t{0}), row[to]};
}

Range Collective::received(int from, int to, int ranks) const {
  Range range;
  for (std::int64_t sender = 0; sender <= from; ++sender) {
    range = {range.end(), counts[(sender * ranks) + to]};
  }
  return range;
}

void Collective::check(int rank, int ranks, c10::Device device) const {
  if (const char* cause = fault(*this, rank, ranks, device)) fail("{}: {}", describe(), cause);
}

Collective barrier(std::string tag) { return {.tag = std::move(tag)}; }

Collective broadcast(std::string tag, at::Tensor data, int source) {
  return {
      .kind = Kind::kBroadcast, .tag = std::move(tag), .data = std::move(data), .source = source};
}

Collective transfer(std::string tag, at::Tensor data, int source, int destination) {
  Collective op = broadcast(std::move(tag), std::move(data), source);
  op.kind = Kind::kTransfer;
  op.destination = destination;
  return op;
}

Collective all_gather(std::string tag, at::Tensor data) {
  return {.kind = Kind::kAllGather, .tag = std::move(tag), .data = std::move(data)};
}

Collective all_reduce(std::string tag, at::Tensor data, Reduction reduction) {
  return {.kind = Kind::kAllReduce,
          .tag = std::move(tag),
          .data = std::move(data),
          .reduction = reduction};
}

Collective reduce_scatter(std::string tag, at::Tensor data, at::Tensor result, Reduction reduction,
                          bool accumulate) {
  Collective op = all_reduce(std::move(tag), std::move(data), reduction);
  op.kind = Kind::kReduceScatter;
  op.result = std::move(result);
  op.accumulate = accumulate;
  return op;
}

Collective all_to_all(std::string tag, at::Tensor data, at::Tensor result,
                      std::vector<std::int64_t> counts) {
  return {.kind = Kind::kAllToAll,
          .tag = std::move(tag),
          .data = std::move(data),
          .result = std::move(result),
          .counts = std::move(counts)};
}

}  // namespace muster::core
