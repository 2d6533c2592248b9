// The pure functions that decide who holds and reads what.

#include <fmt/format.h>
#include <muster/empty_init.h>

#include "fsdp/unit_plan.h"
#include "runtime/data/batch_plan.h"
#include "tests/oracle/experiment.h"
#include "tests/support/matchers.h"

namespace muster::test {
namespace {

using testing::ElementsAre;

std::vector<std::string> unit_names(const torch::nn::Module& model, const Settings& settings = {}) {
  std::vector<std::string> names;
  std::multiset<const void*> planned;
  for (const FsdpUnit& unit : fsdp::plan_units(model, settings)) {
    names.push_back(unit.name);
    for (const torch::Tensor& parameter : unit.parameters) {
      planned.insert(parameter.unsafeGetTensorImpl());
    }
  }
  for (const torch::Tensor& parameter : model.parameters()) {
    EXPECT_EQ(planned.count(parameter.unsafeGetTensorImpl()), 1U);
  }
  return names;
}

TEST(UnitPlan, WithNoHintFindsTheBlocksAndLargeEmbeddings) {
  const models::Gpt2 model =
      init_empty_weights([] { return models::Gpt2(models::Gpt2Config{.n_layer = 3}); });
  EXPECT_THAT(unit_names(*model), ElementsAre("transformer.wte", "transformer.h.0",
                                              "transformer.h.1", "transformer.h.2", ""));
  EXPECT_THAT(unit_names(StockImpl()),
              ElementsAre("encoder.layers.0", "encoder.layers.1", "encoder.layers.2", ""));
}

TEST(UnitPlan, WithNoHintJoinsSmallLayersAndSplitsModelsWithoutLists) {
  torch::nn::Sequential small;
  for (int i = 0; i < 5; ++i) small->push_back(torch::nn::Linear(128, 128));
  EXPECT_THAT(unit_names(*small), ElementsAre("0-1", "2-3", ""));

  torch::nn::Module members;
  for (const char* name : {"fc1", "fc2"}) {
    members.register_module(name, torch::nn::Linear(1024, 1024));
  }
  EXPECT_THAT(unit_names(members), ElementsAre("fc1", "fc2", ""));
}

TEST(UnitPlan, WithNoHintFindsBlocksThatAreInNoList) {
  const auto model = init_empty_weights([] {
    auto net = std::make_shared<torch::nn::Module>("Net");
    for (const char* name : {"a", "b", "c", "d", "e"}) {
      const auto block = net->register_module(name, std::make_shared<torch::nn::Module>("Block"));
      block->register_module("up", torch::nn::Linear(1024, 1024));
      block->register_module("down", torch::nn::Linear(1024, 8));
    }
    return net;
  });
  EXPECT_THAT(unit_names(*model), ElementsAre("a", "b", "c", "d", "e", ""));
}

TEST(UnitPlan, ByClassNameInAnySpelling) {
  for (const char* name : {"LSTM", "LSTMImpl", "torch::nn::LSTMImpl"}) {
    EXPECT_THAT(unit_names(StockImpl(), {.fsdp_wrap_classes = {name, "Embedding"}}),
                ElementsAre("embedding", "lstm", ""));
  }
  const Settings mistyped{.fsdp_wrap_classes = {"GPT2block"}};
  EXPECT_THAT([&] { unit_names(*models::Gpt2(kGpt2Config), mistyped); },
              fails_with("'GPT2block'", "GPT2Block"));
}

TEST(UnitPlan, BySizeOrNotAtAll) {
  const models::Gpt2 model(kGpt2Config);
  EXPECT_THAT(unit_names(*model, {.fsdp_min_num_params = 30'000}),
              ElementsAre("transformer.h.0", "transformer.h.1", "transformer.h.2", ""));
  EXPECT_THAT(unit_names(*model, {.fsdp_min_num_params = 70'000}),
              ElementsAre("transformer.h.0-1", ""));
  EXPECT_THAT(unit_names(*model, {.fsdp_wrap_policy = WrapPolicy::kBySize}), ElementsAre(""));
  EXPECT_THAT(unit_names(*model, {.fsdp_wrap_policy = WrapPolicy::kNone}), ElementsAre(""));
}

TEST(BatchPlan, FillsLevelsLeavesOrDropsTheLastBatch) {
  using enum detail::BatchPlan::Tail;
  // Four examples are left for three ranks, with batches of three.
  const auto rank_batches = [](detail::BatchPlan::Tail tail) {
    const detail::BatchPlan plan{.batch_size = 3, .ranks = 3, .tail = tail};
    std::string text;
    for (std::size_t rank = 0; rank < plan.ranks; ++rank) {
      const detail::RankBatch rank_batch = plan.rank_batch(plan.next_size(4), rank);
      text += fmt::format("[{} of {}]", rank_batch.real, rank_batch.count);
    }
    return text;
  };
  EXPECT_EQ(rank_batches(kFill), "[3 of 3][1 of 3][0 of 3]");
  EXPECT_EQ(rank_batches(kLevel), "[2 of 2][2 of 2][0 of 2]");
  EXPECT_EQ(rank_batches(kLeave), "[3 of 3][1 of 1][0 of 0]");
  EXPECT_EQ(rank_batches(kDrop), "[0 of 0][0 of 0][0 of 0]");
}

}  // namespace
}  // namespace muster::test
