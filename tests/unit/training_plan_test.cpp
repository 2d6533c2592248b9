#include <muster/muster.h>

#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

constexpr std::int64_t kPlanWidth = 4096;
constexpr std::int64_t kPlanBlocks = 16;
constexpr std::uint64_t kPlanWeightBytes = 4 * kPlanBlocks * kPlanWidth * kPlanWidth;

/// A gibibyte of weights.
struct Stacked : torch::nn::Module {
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());

  Stacked() {
    for (int i = 0; i < kPlanBlocks; ++i) {
      blocks->push_back(
          torch::nn::Linear(torch::nn::LinearOptions(kPlanWidth, kPlanWidth).bias(false)));
    }
  }
  torch::Tensor loss(torch::Tensor x) {
    for (const auto& block : *blocks) {
      x = maybe_checkpoint(
          [block](const torch::Tensor& in) {
            return block->as<torch::nn::Linear>()->forward(in).sin().cos();
          },
          x);
    }
    return x.mean();
  }
};

class TrainingPlans : public testing::Test {
 protected:
  TrainingPlan best(const TrainingPlanOptions& options) const {
    return plan_training(model, step, options).front();
  }
  MemoryUse predicted(WorldSettings settings, std::int64_t rows = 1) const {
    return best({.settings = std::move(settings), .batch_size = rows, .chooses = false}).peak;
  }

  const std::shared_ptr<Stacked> model =
      init_empty_weights([] { return std::make_shared<Stacked>(); });
  const TrainingStep step{
      .make_batch =
          [](std::int64_t rows, std::int64_t /*length*/) {
            return TensorMap{{"x", torch::zeros({1}).expand({rows, 256, kPlanWidth})}};
          },
      .loss = [this](const TensorMap& batch) { return model->loss(batch.at("x")); }};
};

TEST_F(TrainingPlans, CountWhatEachStrategyKeeps) {
  const MemoryUse ddp = predicted({{"num_processes", "4"}});
  EXPECT_EQ(ddp.weights, kPlanWeightBytes);
  EXPECT_EQ(ddp.optimizer, 2 * kPlanWeightBytes);
  const MemoryUse fsdp =
      predicted({{"num_processes", "4"}, {"use_fsdp", "true"}, {"optimizer_state_dtype", "bf16"}});
  EXPECT_EQ(fsdp.weights, kPlanWeightBytes / 4);
  EXPECT_EQ(fsdp.optimizer, kPlanWeightBytes / 4);
  EXPECT_EQ(fsdp.copies, 0U);
  EXPECT_EQ(
      predicted({{"num_processes", "4"}, {"use_fsdp", "true"}, {"fsdp_shared_memory", "false"}})
          .copies,
      2 * kPlanWeightBytes / kPlanBlocks);

  // A block saves the inputs of its product, its sine and its cosine, or else its own input.
  constexpr double kTensor = 4.0 * 64 * 256 * kPlanWidth;
  EXPECT_NEAR(static_cast<double>(predicted({}, 64).activations) / kTensor, 3 * kPlanBlocks, 5);
  EXPECT_NEAR(
      static_cast<double>(predicted({{"activation_checkpointing", "true"}}, 64).activations) /
          kTensor,
      kPlanBlocks + 3, 5);
}

TEST_F(TrainingPlans, ReachForMoreAsMemoryShrinksAndKeepTheArithmeticAndTheStep) {
  TrainingPlanOptions options{.settings = {{"num_processes", "2"}},
                              .global_batch_size = 12,
                              .offload_folder = std::filesystem::current_path()};
  std::set<std::vector<std::string>> chosen;
  for (const std::uint64_t mib : {12000, 3200, 2200, 1600}) {
    options.max_memory = mib << 20;
    const std::vector<TrainingPlan> plans = plan_training(model, step, options);
    EXPECT_TRUE(std::ranges::is_sorted(plans, {}, &TrainingPlan::relative_time));
    for (const TrainingPlan& plan : plans) {
      EXPECT_LT(plan.peak.total(), options.max_memory);
      EXPECT_EQ(plan.batch_size * 2 * std::stoi(plan.settings.at("gradient_accumulation_steps")),
                12);
      EXPECT_THAT(plan.flags, testing::Each(testing::Ne("bf16")));
    }
    chosen.insert(plans.front().flags);
  }
  EXPECT_EQ(chosen.size(), 4U);
  options.max_memory = 500 << 20;
  EXPECT_THAT([&] { best(options); },
              fails_with("nothing fits in 500.00 MiB", "--fsdp-step-in-backward"));
  options.global_batch_size = 7;
  EXPECT_THAT([&] { best(options); }, fails_with("no mesh of 2 ranks"));
}

TEST_F(TrainingPlans, ChangeTheArithmeticOnlyIfAllowed) {
  TrainingPlanOptions options{.max_memory = std::uint64_t{3900} << 20, .global_batch_size = 1};
  options.settings["fsdp_step_in_backward"] = "false";
  EXPECT_THAT([&] { best(options); }, fails_with("allow bf16"));
  options.allow_bf16 = true;
  EXPECT_EQ(best(options).settings.at("optimizer_state_dtype"), "bf16");

  add_lora(model);
  options.max_memory = 900 << 20;
  EXPECT_THAT([&] { best(options); }, fails_with("nothing fits"));
  options.allow_quantization = true;
  EXPECT_TRUE(best(options).quantization.has_value());
}

TEST(TrainingPlan, LeavesARealModelItsBuffersAndTheGeneratorAsTheyWere) {
  namespace nn = torch::nn;
  nn::Sequential model(nn::Conv2d(3, 16, 3), nn::BatchNorm2d(16), nn::ReLU(), nn::MaxPool2d(2),
                       nn::Dropout(), nn::Flatten(), nn::Linear(16 * 15 * 15, 10),
                       nn::BatchNorm1d(10));
  const TrainingStep step{.make_batch =
                              [](std::int64_t rows, std::int64_t /*length*/) {
                                return TensorMap{{"x", torch::randn({rows, 3, 32, 32})},
                                                 {"y", torch::randint(10, {rows})}};
                              },
                          .loss =
                              [&](const TensorMap& batch) {
                                return nn::functional::cross_entropy(model->forward(batch.at("x")),
                                                                     batch.at("y"));
                              }};
  const TensorMap before = state_of(*model);
  const torch::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_GT(plan_training(model, step, {.global_batch_size = 8}).front().peak.activations,
            8U * 3 * 16 * 30 * 30 * 4);
  expect_close(state_of(*model), before, 0);
  EXPECT_TRUE(same(at::detail::getDefaultCPUGenerator().get_state(), generator));
  for (const torch::Tensor& parameter : model->parameters()) {
    EXPECT_FALSE(parameter.grad().defined());
  }
  step.loss(step.make_batch(2, 0)).backward();
  EXPECT_TRUE(model->parameters().front().grad().any().item<bool>());
}

TEST_F(TrainingPlans, AStepThatThrowsGivesItsOwnErrorAndLeavesTheModelEmpty) {
  TrainingStep broken = step;
  broken.loss = [&](const TensorMap& batch) { return model->loss(batch.at("x").narrow(2, 0, 5)); };
  EXPECT_THAT([&] { plan_training(model, broken, {}); },
              testing::ThrowsMessage<c10::Error>(mentions("cannot be multiplied")));
  EXPECT_THAT([&] { model->parameters().front().sum(); }, fails_with("init_empty_weights"));
}

}  // namespace
}  // namespace muster::test
