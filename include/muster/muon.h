#pragma once

#include <torch/optim/optimizer.h>

#include <tuple>

namespace muster {

/// They are those of PyTorch's `torch.optim.Muon`, with its defaults.
struct MuonOptions : torch::optim::OptimizerCloneableOptions<MuonOptions> {
  /// The three coefficients of a Newton-Schulz step.
  using Coefficients = std::tuple<double, double, double>;

  /// Not explicit, so that a rate stands for options, as with LibTorch's optimizers.
  MuonOptions(double rate = 1e-3) : lr_(rate) {}

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0.1;
  TORCH_ARG(double, momentum) = 0.95;
  TORCH_ARG(bool, nesterov) = true;
  TORCH_ARG(Coefficients, ns_coefficients) = { 3.4445, -4.775, 2.0315 };
  TORCH_ARG(double, eps) = 1e-7;
  TORCH_ARG(std::int64_t, ns_steps) = 5;
  /// Scales each update to the size of AdamW's, so that its rate and decay carry over.
  TORCH_ARG(bool, match_rms_adamw) = false;

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  double get_lr() const override { return lr_; }
  void set_lr(double rate) override { lr_ = rate; }
};

/// Momentum whose update is orthogonalised, for the matrices of hidden layers. Give embeddings,
/// heads and vectors to AdamW. Its state is sharded as its parameters are, and the ranks that share
/// a copy of the model divide the matrices' Newton-Schulz steps among them.
class Muon final : public torch::optim::Optimizer {
 public:
  /// Each parameter must be a real matrix.
  explicit Muon(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const MuonOptions& defaults = {});
  /// The same, with one group.
  explicit Muon(std::vector<at::Tensor> parameters, const MuonOptions& defaults = {})
      : Muon({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}

  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

}  // namespace muster
