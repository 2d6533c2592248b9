#include <nlohmann/json.hpp>

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

constexpr std::int64_t kLoraWords = 11;

/// It uses a layer's weight in each of the usual ways.
struct Adaptable : nn::Module {
  nn::Embedding words = register_module("words", nn::Embedding(kLoraWords, kWidth));
  nn::Linear up = register_module("up", nn::Linear(kWidth, 2 * kWidth));
  nn::Linear down = register_module("down", nn::Linear(2 * kWidth, kWidth));
  nn::Linear mix = register_module("mix", nn::Linear(kWidth, kWidth));
  nn::Linear head =
      register_module("head", nn::Linear(nn::LinearOptions(kWidth, kLoraWords).bias(false)));
  /// Gives the weight that a layer computes with. Empty: its own.
  std::function<Tensor(const std::string&)> weight_of;

  Adaptable() {
    words->weight.detach().div_(4);
    tie_weights(*head, head->weight, words->weight);
  }

  Tensor loss(int reader, int step) {
    const Tensor ids = input(reader, step).argmax(1).remainder(kLoraWords);
    const auto weight = [&](const char* name, const nn::Linear& layer) {
      return weight_of ? weight_of(name) : layer->weight;
    };
    Tensor x = nn::functional::linear(words(ids), weight("up", up), up->bias).tanh();
    x = torch::linear(x, weight("down", down).to(torch::kDouble).to(torch::kFloat), down->bias);
    x = x + torch::einsum("ri,oi->ro", {x, weight("mix", mix)});
    return linear_cross_entropy(x, weight("head", head), ids.flip(0));
  }
};

class Lora : public RankTest {
 protected:
  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
  }

  std::shared_ptr<Adaptable> adapted(double alpha = 6) {
    accelerator.free_memory();
    auto model = init_empty_weights([] { return std::make_shared<Adaptable>(); });
    torch::manual_seed(1);
    EXPECT_EQ(add_lora(model, {.rank = 3, .alpha = alpha, .targets = {"up", "d*", "mix", "head"}}),
              layers);
    return model;
  }

  void step(Adaptable& model, Optimizer& optimizer, int number) {
    accelerator.backward(model.loss(data_rank, number));
    optimizer.step();
    optimizer.zero_grad();
  }

  const std::vector<std::string> layers = {"up", "down", "mix", "head"};
  const TensorMap base = state_of(*seeded<Adaptable>());
  const std::filesystem::path weights = write_checkpoint(base);
  const std::filesystem::path checkpoints = weights / "checkpoints";
};

TEST_F(Lora, TrainsAsMergedWeightsDoThroughAResumeWithoutItsBase) {
  const auto plain = reference<Adaptable>();
  TensorMap parts;
  std::vector<Tensor> trained;
  for (const auto& [name, values] : adapted()->named_parameters().pairs()) {
    if (!values.requires_grad()) continue;
    trained.push_back(parts[name] = values.detach().to(device()).requires_grad_());
  }
  ASSERT_EQ(parts.size(), 8);
  plain->weight_of = [&](const std::string& name) {
    return base.at(name + ".weight").to(device()) +
           (2 * parts.at(name + ".lora_B").mm(parts.at(name + ".lora_A")));
  };
  const auto plain_optimizer = decaying_sgd()(trained);
  for (int number = 0; number < 4; ++number) {
    for (int r = 0; r < data_ranks; ++r) (plain->loss(r, number) / data_ranks).backward();
    plain_optimizer->step();
    plain_optimizer->zero_grad();
  }

  std::shared_ptr<Adaptable> model;
  for (const int first : {0, 2}) {
    model = adapted();
    const auto raw = decaying_sgd()(model->parameters());
    Optimizer optimizer = accelerator.prepare(model, *raw, {.weights = weights});
    if (first > 0) accelerator.load_state(checkpoints);
    step(*model, optimizer, first);
    step(*model, optimizer, first + 1);
    const std::string manifest =
        read_file(accelerator.save_state(checkpoints) / "muster-checkpoint.json");
    EXPECT_EQ(nlohmann::json::parse(manifest).at("parts").at("model").size(), parts.size());
  }

  TensorMap merged = base;
  TensorMap for_peft;
  for (const std::string& name : layers) {
    merged[name + ".weight"] = plain->weight_of(name).detach().cpu();
  }
  for (const auto& [name, values] : parts) {
    for_peft["base_model.model." + name + ".weight"] = values.detach().cpu();
  }
  EXPECT_FALSE(close(merged.at("up.weight"), base.at("up.weight"), 100 * kTolerance));
  accelerator.save_model(model, weights / "merged");
  expect_close(load_tensors(weights / "merged"), merged, kTolerance);
  accelerator.save_lora(model, weights / "adapter");
  if (rank == 0) merge_weights(checkpoints, weights / "from checkpoint");
  accelerator.wait_for_everyone();
  for (const char* name : {"adapter", "from checkpoint"}) {
    expect_close(load_tensors(weights / name / "adapter_model.safetensors"), for_peft, kTolerance);
  }

  const auto loaded = reference<Adaptable>();
  load_lora(loaded, weights / "adapter");
  EXPECT_TRUE(close(loaded->loss(0, 9), plain->loss(0, 9), kTolerance));
}

TEST_F(Lora, ACheckpointRefusesAnotherBaseAndKeepsOneThatHasChanged) {
  auto model = adapted();
  accelerator.prepare(model, {.weights = weights});
  {
    const torch::NoGradGuard no_grad;
    model->mix->bias.fill_(3);
  }
  accelerator.save_state(checkpoints);

  accelerator.prepare(model = adapted(), {.weights = weights});
  accelerator.load_state(checkpoints);
  EXPECT_TRUE(same(state_of(*model).at("mix.bias"), torch::full({kWidth}, 3.0)));

  accelerator.prepare(model = adapted(/*alpha=*/5), {.weights = weights});
  EXPECT_THAT([&] { accelerator.load_state(checkpoints); }, fails_with("lora_alpha is 6"));
  TensorMap other = base;
  other["down.weight"] = other["down.weight"] * 2;
  accelerator.prepare(model = adapted(), {.weights = write_checkpoint(other)});
  EXPECT_THAT([&] { accelerator.load_state(checkpoints); },
              fails_with("other weights", "'down.weight'"));
}

TEST_F(Lora, ABaseThatIsInNoFileIsInTheCheckpoint) {
  TensorMap saved;
  for (const int seed : {1, 2}) {
    accelerator.free_memory();
    const auto model = seeded<Adaptable>(seed);
    EXPECT_THAT(add_lora(model), testing::ElementsAre("up", "down", "mix"));
    accelerator.prepare(model);
    if (seed == 1) {
      accelerator.save_state(checkpoints);
      saved = state_of(*model);
    }
    accelerator.load_state(checkpoints);
    expect_close(state_of(*model), saved, 0);
  }
}

TEST_F(Lora, DropoutFollowsTheLayersMode) {
  const auto model = reference<Adaptable>();
  add_lora(model, {.dropout = 0.5, .targets = {"up"}});
  model->up->named_parameters()["lora_B"].detach().fill_(1);
  EXPECT_FALSE(same(model->loss(0, 0), model->loss(0, 0)));
  model->eval();
  EXPECT_TRUE(same(model->loss(0, 0), model->loss(0, 0)));
}

TEST_F(Lora, WhatCannotBeAdaptedIsNamed) {
  const auto model = seeded<Adaptable>();
  EXPECT_THAT([&] { add_lora(model, {.targets = {"up", "words"}}); },
              fails_with("'words'", "down, head, mix, up"));
  EXPECT_THAT([&] { add_lora(model, {.rank = 0}); }, fails_with("rank 0"));
  EXPECT_TRUE(model->up->weight.requires_grad());
  accelerator.prepare(model);
  EXPECT_THAT([&] { add_lora(model); }, fails_with("prepared"));
  EXPECT_THAT([&] { accelerator.save_lora(model, weights / "adapter"); },
              fails_with("no adapters"));
  EXPECT_THAT([&] { add_lora(adapted()); }, fails_with("'up' has an adapter"));
}

}  // namespace
}  // namespace muster::test
