#include <muster/muster.h>

#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

TEST(TieWeights, ChangesTheMemberAndTheRegistrationOrExplainsWhyNot) {
  const nn::Embedding embedding(5, 3);
  nn::Linear head(3, 5);
  EXPECT_THAT([&] { tie_weights(*head, head->bias, embedding->weight); },
              fails_with("'bias'", "[5]", "[5, 3]"));
  tie_weights(*head, head->weight, embedding->weight);
  EXPECT_TRUE(head->weight.is_same(embedding->weight));
  EXPECT_TRUE(head->named_parameters()["weight"].is_same(embedding->weight));
  Tensor stranger = torch::ones({5, 3});
  EXPECT_THAT([&] { tie_weights(*head, stranger, embedding->weight); },
              fails_with("not registered"));
}

struct AssignedHead : nn::Module {
  nn::Embedding table = register_module("table", nn::Embedding(5, 3));
  nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(3, 5).bias(false)));

  AssignedHead() { head->weight = table->weight; }
  Tensor forward() { return head(table(torch::arange(4))); }
};

/// A weights file that lasts as long as this does.
struct WeightsFile {
  TempDir folder;
  std::filesystem::path path = folder.path() / "model.safetensors";

  explicit WeightsFile(const TensorMap& tensors) { save_tensors(tensors, path); }
};

TEST(TieWeights, AssignmentTiesAStockModuleForTheOptimizerToo) {
  torch::manual_seed(0);
  AssignedHead plain;
  torch::manual_seed(0);
  AssignedHead model;
  const auto in_two_groups = [](const AssignedHead& each) {
    return std::vector<torch::optim::OptimizerParamGroup>{each.table->parameters(),
                                                          each.head->parameters()};
  };
  torch::optim::SGD plain_sgd(in_two_groups(plain), 0.1);
  torch::optim::SGD sgd(in_two_groups(model), 0.1);
  const std::vector<Tensor> listed = model.parameters();
  Accelerator accelerator;
  Optimizer optimizer = accelerator.prepare(model, sgd);
  EXPECT_TRUE(model.named_parameters()["head.weight"].is_same(model.table->weight));

  plain.forward().square().sum().backward();
  const double norm = nn::utils::clip_grad_norm_(plain.parameters(), 1);
  plain_sgd.step();
  accelerator.backward(model.forward().square().sum());
  EXPECT_NEAR(accelerator.clip_grad_norm_(listed, 1), norm, 1e-4);
  optimizer.step();
  EXPECT_TRUE(close(model.head->weight, plain.head->weight, 1e-6));
}

TEST(TieWeights, AnAssignedTieLoadsUnderEitherNameAndNotFromTwoValues) {
  const Tensor values = torch::randn({5, 3});
  const Tensor expected = values.narrow(0, 0, 4).mm(values.t());
  for (const char* name : {"table.weight", "head.weight"}) {
    const WeightsFile file(TensorMap{{name, values}});
    AssignedHead model;
    Accelerator().prepare(model, {.weights = file.path});
    EXPECT_TRUE(close(model.forward(), expected, 1e-6));
    const auto dispatched = init_empty_weights([] { return std::make_shared<AssignedHead>(); });
    load_checkpoint_and_dispatch(dispatched,
                                 {{"table", Place(torch::kCPU)}, {"head", Place::disk()}},
                                 {.weights = file.path});
    EXPECT_TRUE(close(dispatched->forward(), expected, 1e-6));
  }
  const WeightsFile untied({{"table.weight", values}, {"head.weight", values + 1}});
  EXPECT_THAT([&] { Accelerator().prepare(AssignedHead(), {.weights = untied.path}); },
              fails_with("tied in the model but differ"));
}

TEST(TieWeights, AssignmentTiesSubclassesAndBuffersButNotComputedMembers) {
  struct Padded : nn::Conv1dImpl {
    Padded() : nn::Conv1dImpl(2, 2, 1) {}
  };
  nn::Module model;
  const auto first = model.register_module("first", std::make_shared<Padded>());
  const auto second = model.register_module("second", std::make_shared<Padded>());
  const auto norm = model.register_module("norm", nn::BatchNorm1d(2));
  const Tensor raw = first->bias;
  second->weight = first->weight;
  first->bias = raw * 2;
  norm->running_var = torch::full({2}, 3.0);
  Accelerator().prepare(model);
  EXPECT_TRUE(model.named_parameters()["second.weight"].is_same(first->weight));
  EXPECT_TRUE(model.named_parameters()["first.bias"].is_same(raw));
  EXPECT_TRUE(model.named_buffers()["norm.running_var"].is_same(norm->running_var));
}

TEST(TieWeights, AFileNeverLoadsIntoTheOrphanOfAUsersModule) {
  struct Own : nn::Module {
    nn::Embedding table = register_module("table", nn::Embedding(5, 3));
    Tensor head = register_parameter("head", torch::zeros({5, 3}));
  };
  const Tensor values = torch::randn({5, 3});
  const WeightsFile untied({{"table.weight", values}, {"head", values + 1}});
  const WeightsFile tied({{"table.weight", values}, {"head", values.clone()}});

  Own assigned;
  assigned.head = assigned.table->weight;
  const torch::optim::SGD sgd(assigned.parameters(), 0.1);
  EXPECT_THAT([&] { Accelerator().prepare(assigned, {.weights = untied.path}); },
              fails_with("'head'", "'table.weight'", "tie_weights"));
  Accelerator().prepare(assigned, {.weights = tied.path});
  EXPECT_TRUE(same(assigned.head, values));

  Own by_name;
  by_name.head = Tensor();
  Accelerator().prepare(by_name, {.weights = untied.path});
  EXPECT_TRUE(same(by_name.named_parameters()["head"], values + 1));
}

}  // namespace
}  // namespace muster::test
