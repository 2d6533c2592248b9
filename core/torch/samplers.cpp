#include "core/torch/samplers.h"

#include <torch/data/samplers.h>

#include <atomic>

#include "core/torch/default_generators.h"
#include "core/torch/interposed.h"

namespace muster::core {
namespace {

std::atomic<void (*)(bool)> sampling_listener = nullptr;
std::atomic<at::Generator (*)()> order_source = nullptr;

template <typename Sampler>
auto next_of(Sampler* sampler, std::size_t batch_size, const char* symbol) {
  using Request = std::optional<typename Sampler::BatchRequestType>;
  static auto* const next = original<Request(Sampler*, std::size_t)>(symbol);
  Request request = next(sampler, batch_size);
  if (auto* const listener = sampling_listener.load()) listener(request.has_value());
  return request;
}

}  // namespace

void call_after_sampling(void (*listener)(bool)) { sampling_listener = listener; }
void shuffle_samplers_with(at::Generator (*source)()) { order_source = source; }

}  // namespace muster::core

namespace torch::data::samplers {

void RandomSampler::reset(std::optional<std::size_t> new_size) {
  namespace core = muster::core;
  static auto* const shuffle = core::original<void(RandomSampler*, std::optional<std::size_t>)>(
      "_ZN5torch4data8samplers13RandomSampler5resetESt8optionalImE");
  auto* const source = core::order_source.load();
  const at::Generator chosen = source != nullptr ? source() : at::Generator();
  if (!chosen.defined()) {
    shuffle(this, new_size);
    return;
  }
  core::Generators generators(chosen);
  const core::GeneratorScope scope(generators);
  shuffle(this, new_size);
}

std::optional<std::vector<std::size_t>> RandomSampler::next(std::size_t batch_size) {
  return muster::core::next_of(this, batch_size, "_ZN5torch4data8samplers13RandomSampler4nextEm");
}

std::optional<std::vector<std::size_t>> SequentialSampler::next(std::size_t batch_size) {
  return muster::core::next_of(this, batch_size,
                               "_ZN5torch4data8samplers17SequentialSampler4nextEm");
}

std::optional<std::vector<std::size_t>> DistributedRandomSampler::next(std::size_t batch_size) {
  return muster::core::next_of(this, batch_size,
                               "_ZN5torch4data8samplers24DistributedRandomSampler4nextEm");
}

std::optional<std::vector<std::size_t>> DistributedSequentialSampler::next(std::size_t batch_size) {
  return muster::core::next_of(this, batch_size,
                               "_ZN5torch4data8samplers28DistributedSequentialSampler4nextEm");
}

std::optional<BatchSize> StreamSampler::next(std::size_t batch_size) {
  return muster::core::next_of(this, batch_size, "_ZN5torch4data8samplers13StreamSampler4nextEm");
}

}  // namespace torch::data::samplers
