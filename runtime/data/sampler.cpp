#include <muster/detail/sampled_dataset.h>
#include <torch/serialize/archive.h>

#include "base/fail.h"
#include "core/comm/agreement.h"
#include "core/torch/default_generators.h"
#include "runtime/ranks/job.h"

namespace muster {

WeightedRandomSampler::WeightedRandomSampler(const at::Tensor& weights, std::size_t samples,
                                             bool replacement)
    : samples_(static_cast<std::int64_t>(samples)), replacement_(replacement) {
  if (!weights.defined() || weights.dim() != 1) {
    fail("WeightedRandomSampler takes a vector with a weight for each example");
  }
  weights_ = weights.detach().to(at::kCPU, at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  if (!weights_.isfinite().logical_and(weights_ >= 0).all().item<bool>()) {
    fail("WeightedRandomSampler's weights must be numbers of 0 or more");
  }
  const auto possible = weights_.count_nonzero().item<std::int64_t>();
  if (samples_ < 1 || possible < (replacement ? 1 : samples_)) {
    fail(
        "WeightedRandomSampler cannot draw {} examples, {} replacement, from {} that have a weight",
        samples, replacement ? "with" : "without", possible);
  }
}

// `multinomial` takes only 2^24 weights.
void WeightedRandomSampler::reset(std::optional<std::size_t> /*size*/) {
  if (!replacement_) {
    indices_ = std::get<1>((weights_ / at::empty_like(weights_).exponential_()).topk(samples_));
    return;
  }
  const at::Tensor ends = weights_.cumsum(0);
  indices_ = at::searchsorted(ends, at::rand({samples_}, at::kDouble) * ends[-1],
                              /*out_int32=*/false, /*right=*/true);
}

std::optional<std::vector<std::size_t>> WeightedRandomSampler::next(std::size_t batch_size) {
  if (!indices_.defined()) reset();
  if (indices_.numel() == 0) return std::nullopt;
  const auto count =
      static_cast<std::int64_t>(std::min(batch_size, static_cast<std::size_t>(indices_.numel())));
  const auto* first = indices_.const_data_ptr<std::int64_t>();
  std::vector<std::size_t> batch(first, first + count);
  indices_ = indices_.slice(0, count);
  return batch;
}

void WeightedRandomSampler::save(torch::serialize::OutputArchive& archive) const {
  if (indices_.defined()) archive.write("indices", indices_.clone(), /*is_buffer=*/true);
}

void WeightedRandomSampler::load(torch::serialize::InputArchive& archive) {
  indices_.reset();
  archive.try_read("indices", indices_, /*is_buffer=*/true);
}

namespace detail {

std::size_t try_sampler(Job& job, const LoaderOptions& options,
                        const std::function<std::vector<std::size_t>()>& draw) {
  std::vector<std::size_t> order;
  core::SharedFailure failure(*job.world, "preparing a sampler");
  failure.attempt([&] {
    if (options.shuffle) fail("a sampler gives the order, so it does not go with shuffle = true");
    core::Generators generators(std::uint64_t{0});
    const core::GeneratorScope alike(generators);
    order = draw();
  });
  failure.raise_if_any();
  if (!options.shard || options.dispatch_batches.value_or(false)) return order.size();
  const std::size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(order.data()), order.size() * sizeof(std::size_t)});
  const auto all = core::gather_numbers(*job.world, "preparing a sampler", {hash}).front();
  if (std::ranges::count(all, hash) == std::ssize(all)) return order.size();
  fail(
      "the ranks' samplers give different orders, but the loader divides one order among them. "
      "Give all ranks the same sampler, and not a distributed one, and let it draw from LibTorch's "
      "generator; or set shard = false");
}

void require_indices_within(const std::vector<std::size_t>& order,
                            std::optional<std::size_t> size) {
  if (order.empty() || !size || std::ranges::max(order) < *size) return;
  fail("the sampler gives the index {}, but the dataset has {} examples", std::ranges::max(order),
       *size);
}

}  // namespace detail
}  // namespace muster
