#pragma once

#include <fmt/format.h>

#include <numeric>
#include <random>

#include "tests/ranks/harness.h"

// What a random training program is made of.
namespace muster::test::habits {

enum class Tie : std::uint8_t { kNone, kByMuster, kByAssignment };
enum class Norm : std::uint8_t { kNone, kLayer, kBatch };
enum class Second : std::uint8_t { kNone, kTeacher, kTrained };
enum class Late : std::uint8_t { kNone, kHead, kLooseTensor, kUnpreparedHead };
enum class Rule : std::uint8_t { kSgd, kAdamW, kRmsProp, kAdagrad, kLayerwise };
enum class Pass : std::uint8_t { kAccelerators, kLosss, kOwnGradients };
enum class Clear : std::uint8_t { kPrepared, kOriginal, kModel };
enum class Clip : std::uint8_t { kNone, kAccelerators, kStock, kStockOnGroups, kValue, kSetting };
enum class Schedule : std::uint8_t { kNone, kPrepared, kOriginal };

inline constexpr int kSteps = 6;

struct Program {
  explicit Program(unsigned given) : seed(given) {}

  unsigned seed;
  std::mt19937 random{seed};

  /// By the generator's own numbers, which are the same in every standard library.
  int below(int limit) { return static_cast<int>(random() % static_cast<unsigned>(limit)); }
  bool one_in(int count) { return below(count) == 0; }
  /// Takes the weight of each value of an enumeration.
  template <typename Choice>
  Choice pick(std::initializer_list<int> weights) {
    int left = below(std::accumulate(weights.begin(), weights.end(), 0));
    const auto* chosen = std::ranges::find_if(weights, [&](int one) { return (left -= one) < 0; });
    return static_cast<Choice>(chosen - weights.begin());
  }

  int blocks = 2 + below(3);
  Tie tie = pick<Tie>({2, 1, 1});
  Norm norm = pick<Norm>({3, 1, 1});
  // A bit for each block.
  int frozen = one_in(2) ? below(1 << blocks) : 0;
  int checkpointed = one_in(2) ? below(1 << blocks) : 0;
  bool stores_auxiliary_loss = one_in(3);
  int thaws_at = below(2 * kSteps);
  Second second = pick<Second>({2, 1, 1});
  Late late = pick<Late>({20, 8, 8, 1});
  int late_at = below(3);

  Rule rule = pick<Rule>({3, 3, 1, 1, 1});
  bool steps_original = one_in(rule == Rule::kLayerwise ? 5 : 2);
  MixedPrecision precision = pick<MixedPrecision>({3, 1, 1});
  int window = one_in(2) ? 1 : 2 + below(2);
  Pass pass = pick<Pass>({3, 2, window == 1 && precision != MixedPrecision::kFp16 ? 2 : 0});
  bool weighs_rows = pass != Pass::kOwnGradients && one_in(2);
  Clear clear = pick<Clear>({1, 1, late == Late::kLooseTensor ? 0 : 1});
  bool clears_first = one_in(2);
  bool sets_to_none = !one_in(3);
  Clip clip = pick<Clip>({3, 1, 1, 1, 1, 1});
  Schedule schedule = pick<Schedule>({2, 1, 1});
  bool clamps_weights = one_in(5);
  bool evaluates = one_in(3);
  int resumes_at = one_in(3) ? 1 + below(kSteps - 1) : -1;

  std::string describe() const {
    const auto number = [](auto choice) { return static_cast<int>(choice); };
    return fmt::format(
        "program {}: blocks {}, tie {}, norm {}, frozen {:b} until {}, checkpointed {:b}, "
        "auxiliary {}, second {}, late {} at {}, rule {}, original {}, precision {}, window {}, "
        "pass {}, weighs {}, clear {} (first {}, to none {}), clip {}, schedule {}, clamps {}, "
        "evaluates {}, resumes at {}",
        seed, blocks, number(tie), number(norm), frozen, thaws_at, checkpointed,
        stores_auxiliary_loss, number(second), number(late), late_at, number(rule), steps_original,
        number(precision), window, number(pass), weighs_rows, number(clear), clears_first,
        sets_to_none, number(clip), number(schedule), clamps_weights, evaluates, resumes_at);
  }
};

/// It goes by shapes and by norms, as LAMB and Muon do.
struct Layerwise : torch::optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const torch::optim::OptimizerParamGroup& group : param_groups()) {
      for (const Tensor& parameter : group.params()) {
        if (!parameter.grad().defined()) continue;
        Tensor update = parameter.grad();
        if (parameter.dim() == 2) update = update - update.mean(1, /*keepdim=*/true);
        parameter.sub_(update * parameter.norm() / (update.norm() + 1), group.options().get_lr());
      }
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override { SGD::save(archive); }
  void load(torch::serialize::InputArchive& archive) override { SGD::load(archive); }
};

/// The large epsilons keep a gradient near zero from turning rounding into a whole step.
inline MakeOptimizer optimizer_for(Rule rule) {
  namespace optim = torch::optim;
  switch (rule) {
    case Rule::kSgd:
      return decaying_sgd();
    case Rule::kAdamW:
      return optimizer_with<optim::AdamW>(optim::AdamWOptions(0.02).eps(0.1).weight_decay(0.3));
    case Rule::kRmsProp:
      return optimizer_with<optim::RMSprop>(optim::RMSpropOptions(0.01).eps(0.1).momentum(0.5));
    case Rule::kAdagrad:
      return optimizer_with<optim::Adagrad>(optim::AdagradOptions(0.05).eps(0.1));
    default:
      return optimizer_with<Layerwise>(0.05);
  }
}

/// A layer with weights that need no global generator.
inline nn::Linear linear(std::int64_t outputs, std::uint64_t seed) {
  nn::Linear layer(kWidth, outputs);
  const torch::NoGradGuard no_grad;
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  for (const Tensor& parameter : layer->parameters()) parameter.uniform_(-0.3, 0.3, generator);
  return layer;
}

struct Model : nn::Module {
  nn::ModuleList blocks = register_module("blocks", nn::ModuleList());
  nn::AnyModule norm;
  nn::Linear head;
  /// What a block has stored in the last forward pass.
  Tensor auxiliary;

  Model(const Program& program, std::uint64_t seed)
      : head(register_module("head", linear(3, seed))) {
    for (int i = 0; i < program.blocks; ++i) blocks->push_back(linear(kWidth, ++seed));
    nn::LinearImpl& last = block(program.blocks - 1);
    if (program.tie == Tie::kByMuster) tie_weights(last, last.weight, block(0).weight);
    if (program.tie == Tie::kByAssignment) last.weight = block(0).weight;
    if (program.norm == Norm::kLayer) {
      norm = nn::AnyModule(nn::LayerNorm(nn::LayerNormOptions({kWidth})));
    }
    // Two rows can be nearly alike, and then a small epsilon magnifies rounding.
    if (program.norm == Norm::kBatch) {
      norm = nn::AnyModule(nn::BatchNorm1d(nn::BatchNormOptions(kWidth).eps(0.01)));
    }
    if (!norm.is_empty()) register_module("norm", norm.ptr());
  }

  nn::LinearImpl& block(int index) {
    return blocks->at<nn::LinearImpl>(static_cast<std::size_t>(index));
  }

  void freeze(int bits) {
    for (int i = 0; std::cmp_less(i, blocks->size()); ++i) {
      for (const Tensor& tensor : {block(i).weight, block(i).bias}) {
        tensor.set_requires_grad((bits >> i & 1) == 0);
      }
    }
  }

  Tensor forward(Tensor x, int checkpointed) {
    for (int i = 0; std::cmp_less(i, blocks->size()); ++i) {
      const auto run = [this, i](const Tensor& in) {
        const Tensor out = block(i).forward(in).tanh();
        if (i == 0) auxiliary = out.to(torch::kFloat).square().mean();
        return i == 1 && !norm.is_empty() ? norm.forward(out) : out;
      };
      x = (checkpointed >> i & 1) != 0 ? checkpoint(run, x) : run(x);
    }
    return x;
  }

  /// What the forward pass reads, each once.
  std::vector<Tensor> weights() {
    std::vector<Tensor> all = head->parameters();
    for (int i = 0; std::cmp_less(i, blocks->size()); ++i) {
      if (i == 0 || !block(i).weight.is_same(block(0).weight)) all.push_back(block(i).weight);
      all.push_back(block(i).bias);
    }
    if (!norm.is_empty()) std::ranges::copy(norm.ptr()->parameters(), std::back_inserter(all));
    return all;
  }
};

}  // namespace muster::test::habits
