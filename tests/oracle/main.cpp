// Trains each experiment in one plain LibTorch process, and records it in the working folder.

#include <iostream>
#include <set>

#include "tests/oracle/experiment.h"

namespace muster::test {
namespace {

Record train(const Experiment& experiment) {
  torch::manual_seed(1);
  torch::nn::AnyModule model = experiment.make_model();
  // A tied weight counts once, under its first name.
  Record::Tensors named;
  std::vector<torch::Tensor> parameters;
  std::set<const void*> seen;
  for (const auto& item : model.ptr()->named_parameters()) {
    if (!seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
    named[item.key()] = item.value();
    parameters.push_back(item.value());
  }
  const auto snapshot = [&] {
    Record::Tensors copies;
    for (const auto& [name, tensor] : named) copies[name] = tensor.detach().clone();
    return copies;
  };

  Record record{.before = snapshot()};
  const torch::Tensor ids = torch::randint(kVocabulary, {kSteps * kGlobalBatch, 13}, torch::kLong);
  const auto optimizer = experiment.make_optimizer(parameters);
  std::vector<double> losses;
  std::vector<double> norms;
  for (const torch::Tensor& batch : ids.split(kGlobalBatch)) {
    const torch::Tensor loss = Experiment::loss(model, batch);
    loss.backward();
    if (experiment.is_clipped()) {
      norms.push_back(torch::nn::utils::clip_grad_norm_(parameters, kMaxNorm));
    }
    optimizer->step();
    optimizer->zero_grad();
    losses.push_back(loss.item<double>());
  }
  record.run = {{"ids", ids}, {"losses", at::tensor(losses)}, {"norms", at::tensor(norms)}};
  record.after = snapshot();
  return record;
}

}  // namespace
}  // namespace muster::test

int main() try {
  for (const std::string& name : muster::test::Experiment::names()) {
    muster::test::train({name}).save(name);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
