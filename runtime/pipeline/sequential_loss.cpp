#include "runtime/pipeline/sequential_loss.h"

#include <ATen/ops/cat.h>

#include "base/fail.h"

namespace muster::detail {

void SequentialLoss::operator()(TensorMap& values) {
  if (!values.contains("target")) return;
  values["loss"] = loss(values.at("output"), values.at("target"));
  if (takes_samples && samples.size() < 2) {
    for (auto& [name, tensor] : samples.emplace_back(values)) tensor = tensor.detach();
  }
  values.erase("output");
}

void SequentialLoss::require_divisible(const Layers& layers) {
  const std::vector<TensorMap> two = std::exchange(samples, {});
  takes_samples = false;
  if (two.size() < 2 || two[0].at("output").dim() == 0 || two[0].at("target").dim() == 0) return;
  const c10::NoGradGuard no_grad;
  const auto both = [&](const char* name) { return at::cat({two[0].at(name), two[1].at(name)}); };
  double sum = 0;
  double magnitude = 0;
  double all = 0;
  for (const TensorMap& one : two) {
    const double weight =
        layers.weigh ? layers.weigh(one) : static_cast<double>(one.at("target").size(0));
    if (weight == 0) continue;
    const double term = one.at("loss").item<double>() * (layers.loss_is_sum ? 1 : weight);
    sum += term;
    magnitude += std::abs(term);
    all += weight;
  }
  if (all == 0) return;
  const double divisor = layers.loss_is_sum ? 1 : all;
  const at::Tensor output = both("output");
  const auto whole = loss(output, both("target")).item<double>();
  const double tolerance = output.element_size() < 4 ? 3e-2 : 1e-4;
  if (!(std::abs(whole - (sum / divisor)) > tolerance * magnitude / divisor)) return;
  fail(
      "the loss of two micro-batches together is {:.6g}, but theirs make {:.6g}. For a sum, set "
      "the "
      "layers' loss_is_sum, and for a weighted mean their weigh; a loss that compares rows needs "
      "--pp-microbatches 1",
      whole, sum / divisor);
}

}  // namespace muster::detail
