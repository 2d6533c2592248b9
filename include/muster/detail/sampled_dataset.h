#pragma once

#include <muster/detail/reading.h>
#include <muster/loader_options.h>
#include <muster/sampler.h>

#include <functional>

namespace muster::detail {

struct Job;

/// Collective. Draws an order with the same random numbers on all ranks, and throws unless they
/// agree on it. Returns its length.
std::size_t try_sampler(Job& job, const LoaderOptions& options,
                        const std::function<std::vector<std::size_t>()>& draw);
void require_indices_within(const std::vector<std::size_t>& order, std::optional<std::size_t> size);

/// A dataset in the order that a sampler gives for each epoch.
template <IndexedDataset Data, IndexSampler Sampler>
class SampledDataset {
 public:
  /// Collective.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some samplers can only be moved.
  SampledDataset(Job& job, Data dataset, Sampler sampler, const LoaderOptions& options)
      : dataset_(std::move(dataset)), sampler_(std::move(sampler)) {
    order_.resize(try_sampler(job, options, [this] { return draw(); }));
  }

  std::size_t size() const { return order_.size(); }
  void set_epoch(std::uint64_t epoch) {
    tell_epoch(dataset_, epoch);
    if constexpr (requires { sampler_.set_epoch(epoch); }) sampler_.set_epoch(epoch);
    order_ = draw();
  }
  auto get_batch(std::vector<std::size_t> places) {
    for (std::size_t& place : places) place = order_[place];
    return read_examples(dataset_, places);
  }

 private:
  std::vector<std::size_t> draw() {
    constexpr std::size_t kAtOnce = 4096;
    std::vector<std::size_t> order;
    sampler_.reset(std::nullopt);
    for (auto some = sampler_.next(kAtOnce); some && !some->empty();
         some = sampler_.next(kAtOnce)) {
      order.insert(order.end(), some->begin(), some->end());
    }
    require_indices_within(order, dataset_.size());
    return order;
  }

  Data dataset_;
  Sampler sampler_;
  std::vector<std::size_t> order_;
};

}  // namespace muster::detail
