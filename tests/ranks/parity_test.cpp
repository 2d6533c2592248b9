#include "tests/oracle/experiment.h"
#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

class Parity : public RankTest, public testing::WithParamInterface<std::string> {};

TEST_P(Parity, GivesTheLossesAndWeightsOfOnePlainProcess) {
  const Experiment experiment{GetParam()};
  const Record oracle = Record::load(experiment.name);
  nn::AnyModule model = init_empty_weights([&] { return experiment.make_model(); });
  const auto raw = experiment.make_optimizer(model.ptr()->parameters());
  Optimizer optimizer = accelerator.prepare(
      model.ptr(), *raw,
      {.weights = write_checkpoint(oracle.before),
       .load_mode = experiment.is_clipped() ? LoadMode::kRank0 : LoadMode::kSliced,
       // A wrong guess must give the right result too.
       .plan = {.head_width = experiment.is_clipped() ? LlamaImpl::kHeadWidth : 0}});

  std::vector<double> losses;
  std::vector<double> norms;
  const torch::data::datasets::TensorDataset dataset(oracle.run.at("ids"));
  for (auto& batch : accelerator.prepare(
           dataset, {.batch_size = static_cast<std::size_t>(kGlobalBatch / data_ranks)})) {
    const Tensor loss = Experiment::loss(model, batch.data);
    accelerator.backward(loss);
    if (experiment.is_clipped()) {
      norms.push_back(accelerator.clip_grad_norm_(model.ptr()->parameters(), kMaxNorm));
    }
    optimizer.step();
    optimizer.zero_grad();
    losses.push_back(accelerator.reduce(loss, Reduction::kMean).item<double>());
  }
  accelerator.save_model(model.ptr(), folder() / "trained");

  const TensorMap trained = load_tensors(folder() / "trained");
  EXPECT_TRUE(close(at::tensor(losses), oracle.run.at("losses"), kParityTolerance));
  EXPECT_TRUE(close(at::tensor(norms), oracle.run.at("norms"), kParityTolerance));
  expect_close(trained, oracle.after, kParityTolerance);

  double furthest = 0;
  for (const auto& [name, tensor] : trained) {
    furthest = std::max(furthest, (tensor - oracle.after.at(name)).abs().max().item<double>());
  }
  if (rank == 0) {
    std::cout << "largest difference: loss "
              << (at::tensor(losses) - oracle.run.at("losses")).abs().max().item<double>()
              << ", weight " << furthest << '\n';
  }
}

INSTANTIATE_TEST_SUITE_P(All, Parity, testing::ValuesIn(Experiment::names()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace muster::test
