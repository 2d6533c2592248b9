// Gathering, reducing, padding and splitting.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <muster/partial_state.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/layout/sliced_tensor.h"
#include "core/text.h"
#include "runtime/data/loop_position.h"
#include "runtime/ranks/job.h"
#include "runtime/ranks/object_collectives.h"

namespace muster {
namespace {

void require_defined(const at::Tensor& tensor, const char* function) {
  if (!tensor.defined()) fail("{}() was given an undefined tensor", function);
}

bool has_dimension(const at::Tensor& tensor, std::int64_t dim) {
  return -tensor.dim() <= dim && dim < tensor.dim();
}

/// Collective. Where a loop has left even batches short, repeats the rows that stem from them.
at::Tensor as_if_filled(detail::Job& job, const at::Tensor& tensor, const std::string& path) {
  const auto loop = detail::present_loop(*job.world);
  if (!loop || !loop->filled_size || tensor.dim() == 0) return tensor;
  const auto rows = static_cast<std::size_t>(tensor.size(0));
  const std::size_t examples = loop->batch.examples;
  const std::size_t each = rows % examples == 0 ? rows / examples : 0;
  const auto all = core::gather_numbers(*job.world, "gather()" + path, {each}).front();
  if (each == 0 || std::ranges::count(all, each) != std::ssize(all)) return tensor;
  const std::vector<at::Tensor> copies((*loop->filled_size + examples - 1) / examples, tensor);
  return at::cat(copies).narrow(0, 0, static_cast<std::int64_t>(*loop->filled_size * each));
}

}  // namespace

namespace detail {

at::Tensor gather_part(Job& job, const at::Tensor& given, const std::string& path) {
  const at::Tensor tensor = as_if_filled(job, given, path);
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), job.membership.size);
  const at::Tensor all = at::empty(sizes, tensor.options());
  all[job.membership.rank].copy_(tensor.detach());
  job.world->run(core::all_gather("gather()" + path, all));
  return tensor.dim() == 0 ? all : all.flatten(0, 1);
}

at::Tensor reduce_part(Job& job, const at::Tensor& tensor, Reduction reduction,
                       const std::string& path) {
  at::Tensor result = core::unsliced(tensor.detach(), "all-gathering the argument of reduce()")
                          .to_dense()
                          .clone(at::MemoryFormat::Contiguous);
  job.world->run(core::all_reduce("reduce()" + path, result, reduction));
  return result;
}

at::Tensor pad_part(Job& job, const at::Tensor& tensor, const PadOptions& options,
                    const std::string& path) {
  const bool is_padded = has_dimension(tensor, options.dim);
  const std::int64_t own = is_padded ? tensor.size(options.dim) : 0;
  const auto all = core::gather_numbers(*job.world, "pad_across_processes()" + path,
                                        {static_cast<std::size_t>(own)});
  const auto largest = static_cast<std::int64_t>(std::ranges::max(all.front()));
  if (!is_padded || own == largest) return tensor;
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  sizes.at(static_cast<std::size_t>(c10::maybe_wrap_dim(options.dim, tensor.dim()))) = largest;
  at::Tensor padded = at::full(sizes, options.pad_index, tensor.options());
  padded.narrow(options.dim, options.pad_first ? largest - own : 0, own).copy_(tensor);
  return padded;
}

PackedObject broadcast_object(Job& job, const PackedObject& packed, int source) {
  if (source < 0 || source >= job.membership.size) {
    fail("broadcast() is to send from rank {}, but the ranks are 0 to {}", source,
         job.membership.size - 1);
  }
  return send_packed(*job.world, "broadcast()", packed, source);
}

std::vector<PackedObject> gather_objects(Job& job, const PackedObject& packed,
                                         const std::string& tag) {
  return gather_packed(*job.world, tag, packed);
}

std::vector<RowRange> own_rows(const Job& job, std::size_t rows, bool apply_padding) {
  const auto rank = static_cast<std::size_t>(job.data_parallel().rank());
  const auto ranks = static_cast<std::size_t>(job.data_parallel().size());
  const std::size_t each = rows / ranks;
  const std::size_t extra = rows % ranks;
  std::vector<RowRange> ranges = {
      {(rank * each) + std::min(rank, extra), each + (rank < extra ? 1 : 0)}};
  if (apply_padding && extra > 0 && rank >= extra) ranges.push_back({rows - 1, 1});
  return ranges;
}

}  // namespace detail

at::Tensor PartialState::gather(const at::Tensor& tensor) {
  require_defined(tensor, "gather");
  return detail::gather_part(*job_, tensor, "");
}

at::Tensor PartialState::reduce(const at::Tensor& tensor, Reduction reduction) {
  require_defined(tensor, "reduce");
  return detail::reduce_part(*job_, tensor, reduction, "");
}

at::Tensor PartialState::pad_across_processes(const at::Tensor& tensor, const PadOptions& options) {
  require_defined(tensor, "pad_across_processes");
  if (!has_dimension(tensor, options.dim)) {
    fail("pad_across_processes() is to pad dimension {}, which a tensor of shape {} lacks",
         options.dim, core::shape_text(tensor.sizes()));
  }
  return detail::pad_part(*job_, tensor, options, "");
}

}  // namespace muster
