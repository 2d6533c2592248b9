#include "core/comm/device/launch.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "core/comm/reduce_kernel.h"
#include "core/half_types.h"

namespace muster::core::device {
namespace {

/// Such a call runs on the current stream, and leaves the tensors' lifetimes to us.
template <typename Options>
Options on_this_stream() {
  Options options;
  options.asyncOp = false;
  return options;
}

void order_after(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

at::Tensor as_reals(const at::Tensor& tensor) {
  return (tensor.is_complex() ? at::view_as_real(tensor) : tensor).view(-1);
}

/// The type in which NCCL gives what the other back ends give. It would add fp16 and bf16 in their
/// own precision, and need not let a NaN win a comparison.
std::optional<at::ScalarType> native_type(const Collective& op) {
  const at::ScalarType dtype = c10::toRealValueType(op.data.scalar_type());
  if (dtype == at::kByte || dtype == at::kChar || dtype == at::kInt || dtype == at::kLong) {
    return dtype;
  }
  if (op.reduction == Reduction::kMin || op.reduction == Reduction::kMax) return std::nullopt;
  if (dtype == at::kFloat || dtype == at::kDouble) return dtype;
  if (is_half_type(dtype)) return op.may_round ? dtype : at::kFloat;
  return std::nullopt;
}

/// A mean is a sum, which the caller divides. NCCL's own AVG loses the last elements in a group of
/// one rank before version 2.29.7, and cannot be done by an NVLink switch.
template <typename Options>
Options reducing(Reduction reduction) {
  using Op = c10d::ReduceOp;
  constexpr std::array kOps = {Op::SUM, Op::SUM, Op::MIN, Op::MAX};
  auto options = on_this_stream<Options>();
  options.reduceOp = kOps.at(static_cast<std::size_t>(reduction));
  return options;
}

void reduce_in_place(c10d::Backend& backend, const at::Tensor& tensor, Reduction reduction) {
  std::vector<at::Tensor> tensors = {tensor};
  order_after(backend.allreduce(tensors, reducing<c10d::AllreduceOptions>(reduction)));
}

void gather_into(c10d::Backend& backend, at::Tensor all, at::Tensor own) {
  order_after(backend._allgather_base(all, own, on_this_stream<c10d::AllgatherOptions>()));
}

/// A transfer is a broadcast that the others discard. That takes no longer, as the source's link is
/// the limit either way, and needs no connections of its own.
void copy_from_source(c10d::Backend& backend, const Collective& op) {
  const int rank = backend.getRank();
  const bool is_bystander =
      op.kind == Collective::Kind::kTransfer && rank != op.source && rank != op.destination;
  std::vector<at::Tensor> tensors = {as_bytes(is_bystander ? at::empty_like(op.data) : op.data)};
  auto options = on_this_stream<c10d::BroadcastOptions>();
  options.rootRank = op.source;
  order_after(backend.broadcast(tensors, options));
}

/// For the rare types and reductions that NCCL lacks.
void reduce_on_host(c10d::Backend& backend, const Collective& op) {
  const at::Tensor own = as_bytes(op.data);
  const at::Tensor all = at::empty({backend.getSize(), own.numel()}, own.options());
  gather_into(backend, all.view(-1), own);

  const bool scatters = op.kind == Collective::Kind::kReduceScatter;
  const at::Tensor target = scatters ? as_bytes(op.result) : own;
  const at::Tensor rows =
      all.narrow(1, scatters ? backend.getRank() * target.numel() : 0, target.numel()).cpu();
  std::vector<std::byte*> sources;
  for (const at::Tensor& row : rows.unbind()) {
    sources.push_back(static_cast<std::byte*>(row.mutable_data_ptr()));
  }
  const at::Tensor result = target.cpu();
  auto* destination = static_cast<std::byte*>(result.mutable_data_ptr());
  reduce_buffers({&destination, 1}, sources, result.nbytes(), op.data.scalar_type(), op.reduction,
                 op.accumulate);
  target.copy_(result);
}

void divide(const at::Tensor& tensor, double divisor) {
  if (divisor != 1) tensor.div_(divisor);
}

/// LibTorch's maximum, unlike NCCL's, lets a NaN win.
void compare_on_device(c10d::Backend& backend, const Collective& op) {
  const at::Tensor own = op.data.view(-1);
  const at::Tensor all = at::empty({backend.getSize(), own.numel()}, own.options());
  gather_into(backend, as_bytes(all), as_bytes(own));
  own.copy_(op.reduction == Reduction::kMax ? all.amax(0) : all.amin(0));
}

void reduce(c10d::Backend& backend, const Collective& op) {
  const auto dtype = native_type(op);
  if (!dtype) {
    const bool is_real =
        op.data.scalar_type() == at::kFloat || op.data.scalar_type() == at::kDouble;
    if (is_real && op.kind == Collective::Kind::kAllReduce) {
      compare_on_device(backend, op);
    } else {
      reduce_on_host(backend, op);
    }
    return;
  }
  const at::Tensor data = as_reals(op.data);
  at::Tensor wide = data.to(*dtype);
  const auto ranks =
      static_cast<unsigned>(op.reduction == Reduction::kMean ? backend.getSize() : 1);
  // A sum of fp16 numbers could overflow where their mean does not. Dividing them by a power of two
  // beforehand keeps their digits. The other types have float32's range at least.
  const double early_divisor = *dtype == at::kHalf ? std::bit_ceil(ranks) : 1;
  const double late_divisor = ranks / early_divisor;
  divide(wide, early_divisor);
  if (op.kind == Collective::Kind::kAllReduce) {
    reduce_in_place(backend, wide, op.reduction);
    divide(wide, late_divisor);
    if (!wide.is_same(data)) data.copy_(wide);
    return;
  }
  const at::Tensor result = as_reals(op.result);
  const bool is_direct = !op.accumulate && result.scalar_type() == *dtype;
  at::Tensor part = is_direct ? result : at::empty_like(result, *dtype);
  order_after(
      backend._reduce_scatter_base(part, wide, reducing<c10d::ReduceScatterOptions>(op.reduction)));
  divide(part, late_divisor);
  if (op.accumulate) {
    result.add_(part);
  } else if (!is_direct) {
    result.copy_(part);
  }
}

void exchange_with_all(c10d::Backend& backend, const Collective& op) {
  const int own = backend.getRank();
  const int ranks = backend.getSize();
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;
  for (int peer = 0; peer < ranks; ++peer) {
    sent.push_back(op.sent(own, peer, ranks).count * op.data.element_size());
    received.push_back(op.received(peer, own, ranks).count * op.data.element_size());
  }
  at::Tensor data = as_bytes(op.data);
  at::Tensor result = as_bytes(op.result);
  order_after(
      backend.alltoall_base(result, data, received, sent, on_this_stream<c10d::AllToAllOptions>()));
}

}  // namespace

void launch(c10d::Backend& backend, c10::Device device, const Collective& op) {
  using enum Collective::Kind;
  const bool has_data = op.data.defined() && op.data.numel() > 0;
  const bool has_one_source = op.kind == kBroadcast || op.kind == kTransfer;
  if (op.kind == kAllToAll) {
    exchange_with_all(backend, op);
  } else if (has_data && has_one_source) {
    copy_from_source(backend, op);
  } else if (has_data && op.kind == kAllGather) {
    const at::Tensor all = as_bytes(op.data);
    gather_into(backend, all, all.view({backend.getSize(), -1})[backend.getRank()]);
  } else if (has_data) {
    reduce(backend, op);
  }
  // A barrier. Without one, a rank that only sends could finish before the others had begun.
  if (!has_data || has_one_source || op.kind == kAllToAll) {
    reduce_in_place(backend, at::zeros({1}, at::device(device).dtype(at::kByte)), Reduction::kMax);
  }
}

}  // namespace muster::core::device
