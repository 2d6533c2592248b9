#include "core/kernels/chunked_loss.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>

#include <ATen/ops/zeros.h>
#include "base/fail.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/gpu/operators.h"
#include "core/kernels/loops.h"
#include "core/kernels/parallel_for.h"
#include "core/layout/operand_check.h"
#include "core/layout/sliced_tensor.h"
#include "core/tensor/dataless/dataless.h"

namespace muster::core {
namespace {

/// A chunk has this many logits at most, unless that would leave it too few rows for its products
/// to be fast. A GPU needs more work to be busy.
constexpr std::int64_t kMaxLogitsOnCpu = std::int64_t{1} << 24;
constexpr std::int64_t kMaxLogitsOnDevice = std::int64_t{1} << 26;
/// Where they are scored in place, there is room for this many bytes of them.
constexpr std::int64_t kMaxLogitBytesInPlace = std::int64_t{1} << 29;
constexpr std::int64_t kMinChunkRows = 128;
/// Tensor cores want rows of logits that are aligned, as those of GPT-2's 50,257 are not.
constexpr std::int64_t kClassAlignment = 64;
constexpr std::int64_t kWidenedAtOnce = std::int64_t{1} << 22;

/// The `score` functions return the losses of one chunk. Given `factors`, they also replace the
/// logits by their gradient.
at::Tensor score_by_loops(const at::Tensor& logits, const at::Tensor& labels,
                          const at::Tensor& factors, float smoothing) {
  const at::Tensor wide = logits.to(at::kFloat).contiguous();
  at::Tensor losses = at::empty({wide.size(0)}, at::kFloat);
  if (DatalessRun::buffer_of(wide)) return losses;
  const auto classes = static_cast<std::size_t>(wide.size(1));
  const float spread = smoothing / static_cast<float>(classes);
  auto rows = wide.accessor<float, 2>();
  auto loss = losses.accessor<float, 1>();
  const auto label = labels.accessor<const std::int64_t, 1>();
  const float* factor = factors.defined() ? factors.const_data_ptr<float>() : nullptr;
  parallel_for(wide.size(0), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const std::span row(rows[i].data(), classes);
      float& labelled = rows[i][label[i]];
      const float logit = labelled;
      const float mean = smoothing > 0 ? loops::sum(row) / static_cast<float>(classes) : 0;
      const auto [largest, total] = loops::exponentiate(row);
      loss[i] =
          std::log(total) + ((1 - smoothing) * (largest - logit)) + (smoothing * (largest - mean));
      if (factor == nullptr) continue;
      loops::scale_and_shift(row, factor[i] / total, -factor[i] * spread);
      labelled -= factor[i] * (1 - smoothing);
    }
  });
  if (factor != nullptr && !wide.is_same(logits)) logits.copy_(wide);
  return losses;
}

at::Tensor score_by_operators(at::Tensor logits, const at::Tensor& labels,
                              const at::Tensor& factors, double smoothing) {
  const at::Tensor columns = labels.unsqueeze(1);
  const at::Tensor logs =
      at::log_softmax(logits, 1, at::promoteTypes(logits.scalar_type(), at::kFloat));
  const at::Tensor picked = logs.gather(1, columns);
  at::Tensor losses = picked.squeeze(1) * (smoothing - 1);
  if (smoothing > 0) losses.sub_(logs.mean(1), smoothing);
  if (!factors.defined()) return losses;
  const at::Tensor gradient = logs.exp_().scatter_(1, columns, picked.exp().sub_(1 - smoothing));
  if (smoothing > 0) gradient.sub_(smoothing / static_cast<double>(logits.size(1)));
  at::mul_out(logits, gradient, factors.unsqueeze(1));
  return losses;
}

bool has_gpu_kernels(const at::Tensor& tensor) {
  return tensor.is_cuda() && gpu::uses_own_kernels();
}

at::Tensor score(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& factors,
                 double smoothing) {
  const bool has_loops = logits.is_cpu() && !DatalessRun::stands_for_gpu();
  if (logits.scalar_type() == at::kDouble || !(has_loops || has_gpu_kernels(logits))) {
    return score_by_operators(logits, labels, factors, smoothing);
  }
  const auto score_in_place = logits.is_cuda() ? gpu::score_rows : score_by_loops;
  return score_in_place(logits, labels, factors, static_cast<float>(smoothing));
}

/// The same where this rank has the logits of only the classes in `rows`. Collective.
at::Tensor score_across_ranks(const at::Tensor& logits, const at::Tensor& labels,
                              const at::Tensor& factors, double smoothing, const Slicing& slicing,
                              Range rows) {
  ProcessGroup& group = *slicing.group;
  const at::Tensor wide = logits.to(at::promoteTypes(logits.scalar_type(), at::kFloat));
  const at::Tensor is_foreign =
      labels.lt(rows.first).logical_or_(labels.ge(rows.end())).unsqueeze(1);
  const at::Tensor columns = labels.sub(rows.first).unsqueeze(1).masked_fill_(is_foreign, 0);
  const double spread = smoothing / static_cast<double>(slicing.owners.size());

  // Of each rank: the log-sum-exp of its logits, and its share of the expected logit.
  const at::Tensor all = at::empty({group.size(), 2, wide.size(0), 1}, wide.options());
  const at::Tensor own = all[group.rank()];
  own[1].copy_(wide.gather(1, columns).masked_fill_(is_foreign, 0).mul_(1 - smoothing));
  if (smoothing > 0) own[1].add_(wide.sum(1, /*keepdim=*/true), spread);
  const at::Tensor largest = wide.amax(1, /*keepdim=*/true).nan_to_num_(0, 0, 0);
  own[0].copy_(wide.sub_(largest).exp_().sum(1, /*keepdim=*/true).log_().add_(largest));
  group.run_in_stream(all_gather("joining the softmax of a sliced vocabulary", all));
  const at::Tensor log_total = all.select(1, 0).logsumexp(0);
  at::Tensor losses = log_total.sub(all.select(1, 1).sum(0)).squeeze(1);
  if (!factors.defined()) return losses;

  const at::Tensor factor = factors.unsqueeze(1);
  wide.mul_(largest.sub_(log_total).exp_().mul_(factor));
  if (smoothing > 0) wide.sub_(factor, spread);
  wide.scatter_add_(1, columns, factor.mul(smoothing - 1).masked_fill_(is_foreign, 0));
  if (!wide.is_same(logits)) logits.copy_(wide);
  return losses;
}

/// `sum` is undefined at first.
void add_product(at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                 at::ScalarType sum_type) {
  const bool is_widened = left.scalar_type() != sum_type && has_gpu_kernels(left) &&
                          gpu::has_widening_products(left.device(), left.scalar_type());
  if (!sum.defined()) {
    sum = is_widened ? at::mm(left, right, sum_type) : at::mm(left, right).to(sum_type);
  } else if (is_widened) {
    at::addmm_out(sum, sum, left, right, sum_type);
  } else if (left.scalar_type() == sum_type) {
    sum.addmm_(left, right);
  } else {
    // The CPU would first make a copy of all of it in the sum's type.
    const at::Tensor product = at::mm(left, right);
    const std::int64_t step =
        sum.is_cpu() && !DatalessRun::stands_for_gpu()
            ? std::max<std::int64_t>(kWidenedAtOnce / std::max<std::int64_t>(sum.size(1), 1), 1)
            : sum.size(0);
    for (std::int64_t row = 0; row < sum.size(0); row += step) {
      sum.slice(0, row, row + step).add_(product.slice(0, row, row + step));
    }
  }
}

/// Under tensor parallelism: which classes this rank has.
struct Vocabulary {
  Slicing slicing;
  Range rows;
};

/// For rows that all count. It uses the weight even if there are none, as other ranks may. With a
/// `slice`, the weight and the bias are this rank's part, and the input's gradient is its term.
ChunkedLoss::Result run_chunks(const ChunkedLoss& loss, const at::Tensor& factors,
                               ChunkedLoss::Wanted wanted, const Vocabulary* slice) {
  const std::int64_t classes = loss.weight.size(0);
  const bool is_on_cpu = loss.input.is_cpu() && !DatalessRun::stands_for_gpu();
  const bool is_padded = !is_on_cpu && loss.dtype != loss.sum_type() && classes % 8 != 0;
  const std::int64_t padding = is_padded ? kClassAlignment - (classes % kClassAlignment) : 0;
  // A copy, so that under FSDP no chunk needs a second unit: ranks have different numbers of them.
  at::Tensor bias =
      loss.bias.defined() ? loss.bias.to(loss.dtype, false, /*copy=*/true) : loss.bias;
  at::Tensor weight = loss.weight.to(loss.dtype);
  if (is_padded) {
    weight = at::constant_pad_nd(weight, {0, 0, 0, padding});
    if (bias.defined()) bias = at::constant_pad_nd(bias, {0, padding});
  }
  const std::int64_t rows = loss.input.size(0);
  std::int64_t max_logits = is_on_cpu ? kMaxLogitsOnCpu : kMaxLogitsOnDevice;
  if (slice == nullptr && loss.sum_type() == at::kFloat && has_gpu_kernels(loss.input)) {
    max_logits = kMaxLogitBytesInPlace / static_cast<std::int64_t>(c10::elementSize(loss.dtype));
  }
  const std::int64_t max_rows = std::max(
      max_logits / (slice != nullptr ? slice->slicing.owners.size() / slice->slicing.group->size()
                                     : classes),
      kMinChunkRows);
  const std::int64_t chunks = std::max<std::int64_t>((rows + max_rows - 1) / max_rows, 1);

  std::vector<at::Tensor> losses;
  std::vector<at::Tensor> d_inputs;
  at::Tensor d_weight;
  at::Tensor d_bias;
  std::array<at::Tensor, 2> factors_of_weight;
  const bool leaves_product = loss.may_leave_product && is_on_cpu && slice == nullptr &&
                              chunks == 1 && rows < loss.input.size(1);
  for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part_of = [&](const at::Tensor& tensor) {
      return tensor.slice(0, rows * chunk / chunks, rows * (chunk + 1) / chunks);
    };
    const at::Tensor input = part_of(loss.input).to(loss.dtype);
    // It becomes its own gradient. Its padding is zero as either.
    const at::Tensor padded = at::linear(input, weight, bias);
    const at::Tensor logits = padded.narrow(1, 0, classes);
    const at::Tensor labels = part_of(loss.labels).to(logits.device());
    const at::Tensor own = factors.defined() ? part_of(factors).to(logits.device()) : factors;
    if (slice != nullptr) {
      losses.push_back(score_across_ranks(logits, labels, own, loss.label_smoothing, slice->slicing,
                                          slice->rows));
    } else {
      losses.push_back(score(logits, labels, own, loss.label_smoothing));
    }
    if (wanted[0]) d_inputs.push_back(at::mm(padded, weight));
    if (wanted[1] && leaves_product) {
      factors_of_weight = {padded.t(), input};
    } else if (wanted[1]) {
      add_product(d_weight, padded.t(), input, loss.sum_type());
    }
    if (wanted[2]) {
      const at::Tensor sums = logits.sum(0, false, loss.sum_type());
      d_bias = d_bias.defined() ? d_bias.add_(sums) : sums;
    }
  }
  // Under a device map, each result is where the operator that made it ran.
  ChunkedLoss::Result result{.losses = at::cat(losses).to(loss.input.device()),
                             .factors_of_weight = factors_of_weight};
  if (wanted[0]) result.gradients[0] = at::cat(d_inputs).to(loss.input.options());
  if (d_weight.defined()) {
    result.gradients[1] =
        (is_padded ? d_weight.narrow(0, 0, classes) : d_weight).to(loss.weight.device());
  }
  if (wanted[2]) result.gradients[2] = d_bias.to(loss.bias.device());
  return result;
}

/// The same for tensors that tensor parallelism may have sliced.
ChunkedLoss::Result run_counted(ChunkedLoss loss, const at::Tensor& factors,
                                ChunkedLoss::Wanted wanted) {
  const std::string tag = "all-gathering an argument of linear_cross_entropy()";
  loss.input = unsliced(loss.input, tag);
  const std::optional<Range> rows = vocabulary_rows(loss.weight);
  if (!rows) {
    loss.weight = unsliced(loss.weight, tag);
    loss.bias = unsliced(loss.bias, tag);
    return run_chunks(loss, factors, wanted, nullptr);
  }
  const LocalOperators local;
  const auto [slicing, weight] = slice_of(loss.weight).value();
  // No rank would have a label that is out of range, so this gives the device's error for it.
  if (!loss.labels.is_cpu()) {
    at::zeros({1}, loss.input.options()).expand({loss.weight.size(0)}).gather(0, loss.labels);
  }
  spot_check_operand(loss.labels, *SlicedStorage::of(loss.weight));
  loss.weight = weight;
  if (loss.bias.defined()) loss.bias = local_part(loss.bias, slicing, tag);
  const Vocabulary own{slicing, *rows};
  ChunkedLoss::Result result = run_chunks(loss, factors, wanted, &own);
  auto& [d_input, d_weight, d_bias] = result.gradients;
  if (wanted[0]) {
    slicing.group->run_in_stream(
        all_reduce("adding up the gradient of a sliced head", d_input, Reduction::kSum));
  }
  if (wanted[1]) d_weight = make_sliced(d_weight, slicing);
  if (wanted[2]) d_bias = make_sliced(d_bias, slicing);
  return result;
}

/// Collective. For an input of which each rank has some rows.
ChunkedLoss::Result run_on_own_rows(ChunkedLoss loss, const Slice& rows, at::Tensor factors,
                                    ChunkedLoss::Wanted wanted) {
  const std::string tag = "all-gathering the losses of a sequence";
  const Slicing& slicing = rows.slicing;
  const LocalOperators local;
  loss.input = rows.local;
  loss.may_leave_product = false;
  loss.labels = local_part(loss.labels, slicing, tag);
  if (factors.defined() && factors.dim() > 0) factors = local_part(factors, slicing, tag);
  ChunkedLoss::Result result = loss.run(factors, wanted);
  result.losses = unsliced(make_sliced(result.losses, slicing), tag);
  if (wanted[0]) result.gradients[0] = make_sliced(result.gradients[0], slicing);
  for (at::Tensor& gradient : std::span(result.gradients).subspan(1)) {
    if (gradient.defined()) gradient = make_partial_sum(gradient, *slicing.group, slicing.axis);
  }
  return result;
}

void require_labels_in_range(const ChunkedLoss& loss) {
  const std::int64_t classes = loss.weight.size(0);
  const auto labels = loss.labels.accessor<const std::int64_t, 1>();
  for (std::int64_t i = 0; i < labels.size(0); ++i) {
    if (labels[i] >= 0 && labels[i] < classes) continue;
    fail(
        "linear_cross_entropy() was given the label {}, but the weight has {} classes; a label "
        "must be from 0 to {}, or the ignore_index {}",
        labels[i], classes, classes - 1, loss.ignore_index);
  }
}

}  // namespace

ChunkedLoss::Result ChunkedLoss::run(const at::Tensor& factors, Wanted wanted) const {
  if (const auto rows = context_slice_of(input); rows && rows->slicing.dim == 0) {
    return run_on_own_rows(*this, *rows, factors, wanted);
  }
  const at::Tensor is_ignored = labels.eq(ignore_index);
  at::Tensor row_factors;
  if (wanted != Wanted{}) row_factors = factors.to(sum_type()).masked_fill(is_ignored, 0);
  ChunkedLoss counted = *this;
  if (!labels.is_cpu()) {
    // Leaving rows out would make the host wait for their number.
    counted.labels = labels.masked_fill(is_ignored, 0);
    Result result = run_counted(counted, row_factors, wanted);
    result.losses.masked_fill_(is_ignored, 0);
    return result;
  }
  const at::Tensor kept = is_ignored.logical_not().nonzero().squeeze(1);
  counted.input = input.index_select(0, kept);
  counted.labels = labels.index_select(0, kept);
  require_labels_in_range(counted);
  if (row_factors.defined()) row_factors = row_factors.index_select(0, kept);
  Result result = run_counted(counted, row_factors, wanted);
  at::Tensor& d_input = result.gradients[0];
  result.losses = result.losses.new_zeros(labels.sizes()).index_copy_(0, kept, result.losses);
  if (wanted[0]) d_input = d_input.new_zeros(input.sizes()).index_copy_(0, kept, d_input);
  return result;
}

}  // namespace muster::core
