#include <nlohmann/json.hpp>

#include "tests/ranks/toolkit.h"
#include "tests/support/exported.h"
#include "tests/support/quantizable.h"

namespace muster::test {
namespace {

class ToolkitQuantized : public ToolkitTest {
 protected:
  std::shared_ptr<Quantizable> adapted(Quantization type) {
    accelerator.free_memory();
    auto model = init_empty_weights([] { return std::make_shared<Quantizable>(); });
    torch::manual_seed(1);
    add_lora(model, {.rank = 3});
    quantize(model, {.type = type});
    return model;
  }

  static Tensor loss_of(Quantizable& model, int reader, int step) {
    return model.forward(Quantizable::rows((100 * step) + reader).to(device())).square().mean();
  }
};

TEST_P(ToolkitQuantized, AdaptersTrainAsOnItsExpandedWeightsThroughAResume) {
  const std::filesystem::path weights = write_checkpoint(state_of(*seeded<Quantizable>()));
  for (const Quantization type : {Quantization::kInt8, Quantization::kInt4}) {
    const std::filesystem::path checkpoints = weights / (type == Quantization::kInt8 ? "8" : "4");
    const auto rounded = seeded<Quantizable>();
    quantize(rounded, {.type = type});
    const auto plain = reference<Quantizable>();
    for (const auto& [name, values] : state_of(*rounded)) {
      plain->named_parameters()[name].detach().copy_(values);
    }
    torch::manual_seed(1);
    add_lora(plain, {.rank = 3});
    const auto plain_optimizer = decaying_sgd()(plain->parameters());

    std::shared_ptr<Quantizable> model;
    for (const int first : {0, 2}) {
      model = adapted(type);
      const auto raw = decaying_sgd()(model->parameters());
      Optimizer optimizer = accelerator.prepare(model, *raw, {.weights = weights});
      if (first > 0) accelerator.load_state(checkpoints);
      if (first == 0) {
        for (const auto& [name, values] : state_of(*model)) {
          if (name.find("lora") != std::string::npos) {
            plain->named_parameters()[name].detach().copy_(values);
          }
        }
      }
      for (int step = first; step < first + 2; ++step) {
        for (int r = 0; r < ranks; ++r) (loss_of(*plain, r, step) / ranks).backward();
        plain_optimizer->step();
        plain_optimizer->zero_grad();
        accelerator.backward(loss_of(*model, rank, step));
        optimizer.step();
        optimizer.zero_grad();
      }
      accelerator.save_state(checkpoints);
    }
    const TensorMap expected = state_of(*plain);
    EXPECT_GT(expected.at("layers.0.lora_B").abs().max().item<double>(), 10 * kTolerance);
    expect_close(state_of(*model), expected, kTolerance);

    accelerator.save_model(model, checkpoints / "merged");
    EXPECT_TRUE(close(load_tensors(checkpoints / "merged").at("layers.1.weight"),
                      expected.at("layers.1.weight") +
                          expected.at("layers.1.lora_B").mm(expected.at("layers.1.lora_A")),
                      kTolerance));
  }
  const auto other = adapted(Quantization::kInt8);
  const auto raw = decaying_sgd()(other->parameters());
  const Optimizer optimizer = accelerator.prepare(other, *raw, {.weights = weights});
  EXPECT_THAT([&] { accelerator.load_state(weights / "4"); }, fails_with("another quantisation"));
  accelerator.free_memory();
}

TEST_P(ToolkitQuantized, ACheckpointHasTheWeightsThatCameFromNoFile) {
  const std::filesystem::path folder = write_checkpoint(state_of(*seeded<Quantizable>()));
  const auto prepared = [&](Quantization type, std::uint64_t seed) {
    accelerator.free_memory();
    torch::manual_seed(seed);
    auto model = std::make_shared<Quantizable>();
    quantize(model, {.type = type});
    accelerator.prepare(model);
    return model;
  };
  for (const Quantization type : {Quantization::kInt8, Quantization::kInt4}) {
    const std::filesystem::path checkpoints = folder / (type == Quantization::kInt8 ? "8" : "4");
    const auto saved = prepared(type, 1);
    const TensorMap expected = state_of(*saved);
    const Tensor loss = loss_of(*saved, rank, 0).detach();
    accelerator.save_state(checkpoints);

    const auto resumed = prepared(type, 2);
    ASSERT_FALSE(same(state_of(*resumed).at("layers.0.weight"), expected.at("layers.0.weight")));
    accelerator.load_state(checkpoints);
    expect_close(state_of(*resumed), expected, 0);
    EXPECT_TRUE(same(loss_of(*resumed, rank, 0).detach(), loss));
  }
  const auto other = prepared(Quantization::kInt8, 1);
  EXPECT_THAT(
      [&] { accelerator.load_state(folder / "4"); },
      fails_with("'layers.0.weight' is int4 with 120 inputs and 120 outputs, and here int8"));
  EXPECT_THAT([&] { merge_weights(folder / "4", folder / "merged"); }, fails_with("save_model"));
  accelerator.free_memory();
}

TEST_P(ToolkitQuantized, ACheckpointHasTheWeightsThatAnyRankTookFromAModelsFile) {
  const std::string used = "blocks.0.down.weight";
  const auto model = load_exported(exported_file("language"));
  if (rank == 0) model->named_parameters()[used].sum();
  const std::size_t count = quantize(model, {.type = Quantization::kInt8}).size();
  ASSERT_GT(count, 1U);
  accelerator.prepare(model);
  const std::filesystem::path checkpoint = accelerator.save_state(folder() / "checkpoints");
  accelerator.load_state(checkpoint);

  const nlohmann::json saved =
      nlohmann::json::parse(read_file(checkpoint / "muster-checkpoint.json"))["state"]["models"][0];
  EXPECT_EQ(saved.at("packed").size(), 1U);
  EXPECT_TRUE(saved.at("packed").contains(used));
  EXPECT_EQ(saved.at("base").size(), count - 1);
  accelerator.free_memory();
}

INSTANTIATE_TEST_SUITE_P(Toolkit, ToolkitQuantized,
                         testing::Values("ddp", "full", "gathering", "offload"),
                         ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
