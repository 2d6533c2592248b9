// What is true of one strategy alone.

#include <thread>

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

using Ddp = RankTest;

TEST_F(Ddp, GradientsAreAveragedInPlaceInFlatBuckets) {
  const auto plain = reference<Net>();
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(rank, 0)));
  for (int r = 0; r < ranks; ++r) (plain->loss(input(r, 0)) / ranks).backward();

  nn::LinearImpl& block = model->block(1);
  EXPECT_TRUE(close(block.weight.grad(), plain->block(1).weight.grad(), 1e-6));
  EXPECT_FALSE(model->heads->at<nn::LinearImpl>("c").weight.grad().defined());
  if (ranks == 1) return;
  // The first bucket has room for both.
  const auto address_of = [](const Tensor& parameter) {
    return static_cast<const std::byte*>(parameter.grad().const_data_ptr());
  };
  EXPECT_EQ(address_of(model->block(3).weight) - address_of(model->block(3).bias), 128);
  const void* memory = block.weight.grad().const_data_ptr();
  model->zero_grad();
  accelerator.backward(model->loss(input(rank, 1)));
  EXPECT_EQ(block.weight.grad().const_data_ptr(), memory);
}

TEST_F(Ddp, AGradientThatTheProgramHasKeptStaysAsItWas) {
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({2, 2}));
  accelerator.prepare(model);
  const std::vector<std::function<Tensor(const Tensor&)>> ways_to_keep = {
      [](const Tensor& gradient) { return gradient; },
      [](const Tensor& gradient) { return gradient.detach(); },
      [](const Tensor& gradient) { return gradient.data(); },
      [](const Tensor& gradient) { return gradient.t()[1]; }};
  for (const auto& keep : ways_to_keep) {
    accelerator.backward(weight.sum());
    const Tensor kept = keep(weight.grad());
    model.zero_grad();
    accelerator.backward(5 * weight.sum());
    EXPECT_TRUE(same(kept, torch::ones_like(kept)));
    EXPECT_TRUE(same(weight.grad(), torch::full({2, 2}, 5.0F)));
    model.zero_grad();
  }
  // As in LibTorch, it is the gradient for as long as that is not taken away.
  accelerator.backward(weight.sum());
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): grad() is to change.
  const Tensor kept = weight.grad();
  accelerator.backward(weight.sum());
  EXPECT_TRUE(same(kept, torch::full({2, 2}, 2.0F)));
}

TEST_F(Ddp, AnAssignedGradientStaysTheOneThatPassesAddTo) {
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({2}));
  accelerator.prepare(model);
  const Tensor flat = torch::ones({4}, device());
  weight.mutable_grad() = flat.narrow(0, 1, 2);
  for (int pass = 0; pass < 2; ++pass) accelerator.backward(weight.sum() * (rank + 1));
  const auto sum = static_cast<float>(2 + ranks);
  EXPECT_TRUE(close(flat, torch::tensor({1.0F, sum, sum, 1.0F}), 1e-6));
}

TEST_F(Ddp, BucketsAreReducedWhileBackwardGoesOn) {
  if (device() == mock::kDevice) {
    GTEST_SKIP() << "looks at a bucket in flight, which the mock takes for a race";
  }
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(rank, 0)));
  const Tensor in_bucket = model->block(3).weight.grad();
  const Tensor averaged = in_bucket.clone();
  model->zero_grad(false);

  const Tensor x = input(rank, 0).requires_grad_();
  const Tensor early = model->apply_block(0, x);
  bool was_averaged = false;
  early.register_hook(
      [&](const Tensor&) { was_averaged = eventually([&] { return in_bucket.equal(averaged); }); });
  accelerator.backward(model->loss(early, "a", {1, 2, 3}));
  EXPECT_TRUE(was_averaged);
}

TEST_F(Ddp, RanksMaySkipAndReorderBlocksAsTheyLike) {
  const std::vector<std::vector<std::size_t>> routes = {{0, 1, 2, 3}, {3, 2, 1, 0}, {1}, {}};
  expect_like_plain<Net>([&](Net& net, const Trainer& trainer, int step) {
    trainer.update([&](int r) {
      return net.loss(input(r, step), "a", routes[static_cast<std::size_t>(r + step) % 4]);
    });
  });
}

class Fsdp : public RankTest {
 protected:
  static bool is_whole(const Tensor& parameter) {
    try {
      return parameter.const_data_ptr() != nullptr;
    } catch (const c10::Error&) {
      return false;
    }
  }

  /// Reaches the memory through its raw pointer.
  static Tensor behind_autograd(const Tensor& vector) {
    if (device().is_cuda()) return at::from_blob(vector.data_ptr(), vector.sizes(), device());
    return at::from_blob(vector.data_ptr(), vector.sizes(), at::kFloat);
  }

  std::vector<bool> whole_blocks() const {
    std::vector<bool> whole;
    whole.reserve(4);
    for (std::size_t i = 0; i < 4; ++i) whole.push_back(is_whole(model->block(i).weight));
    return whole;
  }

  const std::shared_ptr<Net> model = seeded<Net>();
};

TEST_F(Fsdp, EachRankKeepsItsShareOfWeightsGradientsAndState) {
  nn::Linear layer(301, 299);
  layer->bias.set_requires_grad(false);
  const Tensor frozen = accelerator.gather(layer->bias).narrow(0, 0, 299);
  torch::optim::AdamW adamw(layer->parameters(), 0.1);
  Optimizer optimizer = accelerator.prepare(layer, adamw);
  accelerator.backward(layer(torch::ones({301}, device())).sum());
  optimizer.step();

  const Tensor shard = adamw.param_groups().front().params().front();
  ASSERT_EQ(adamw.state().size(), 1U);
  const auto& state = static_cast<torch::optim::AdamWParamState&>(*adamw.state().begin()->second);
  for (const Tensor& kept : {shard, shard.grad(), state.exp_avg(), state.exp_avg_sq()}) {
    EXPECT_LE(kept.storage().nbytes(),
              (layer->weight.nbytes() / static_cast<std::size_t>(ranks)) + 128);
  }
  EXPECT_EQ(accelerator.reduce(torch::tensor(shard.numel())).item<std::int64_t>(), 301 * 299);
  EXPECT_TRUE(same(layer->bias, frozen));
}

TEST_F(Fsdp, OneBlockIsWholeAtATimeAndNoneAfterBackward) {
  model->block(1).weight.set_requires_grad(false);
  model->block(1).bias.set_requires_grad(false);
  accelerator.prepare(model);
  EXPECT_THAT(whole_blocks(), testing::Each(false));
  const Tensor early = model->apply_block(1, model->apply_block(0, input(rank, 0)));
  EXPECT_THAT(whole_blocks(), testing::ElementsAre(false, true, false, false));
  std::vector<bool> during_backward;
  early.register_hook([&](const Tensor&) { during_backward = whole_blocks(); });
  accelerator.backward(model->loss(early, "a", {2, 3}));
  EXPECT_THAT(during_backward, testing::ElementsAre(false, false, true, false));
  EXPECT_THAT(whole_blocks(), testing::Each(false));
}

TEST_F(Fsdp, TheNextBlockIsFetchedAheadFromTheSecondStepOn) {
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(rank, 0)));
  const Tensor x = model->apply_block(0, input(rank, 0));
  // Block 1 is on its way already, so rank 0 can hold it with no other rank's help.
  if (rank == 0) {
    const Scope weights = accelerator.full_weights(model->block(1));
    EXPECT_TRUE(same(model->block(1).weight, seeded<Net>()->block(1).weight));
  }
}

TEST_F(Fsdp, FullWeightsServeRawPointersOtherThreadsAndOneRankAlone) {
  const auto expected = reference<Net>()->loss(input(0, 0)).item<float>();
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(rank, 0)));
  const Tensor bias = model->block(2).bias;
  EXPECT_THAT([&] { bias.data_ptr(); },
              testing::ThrowsMessage<c10::Error>(mentions("blocks.2.bias", "full_weights")));
  {
    const Scope weights = hold_weights(model);
    if (rank == 0) {
      EXPECT_EQ(model->loss(input(0, 0)).item<float>(), expected);
    }
    std::thread([&] { EXPECT_EQ(model->loss(input(0, 0)).item<float>(), expected); }).join();
    behind_autograd(bias).fill_(7);
  }
  EXPECT_THAT(whole_blocks(), testing::Each(false));
  EXPECT_TRUE(same(bias, torch::full({kWidth}, 7.0F)));
}

TEST_F(Fsdp, NoRawPointerShowsTheWeightsFromBeforeAStep) {
  torch::optim::SGD sgd(model->parameters(), 1);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  const Scope held = accelerator.full_weights(model->block(1));
  const Tensor bias = model->block(1).bias;
  const auto before = behind_autograd(bias)[0].item<float>();
  accelerator.backward(bias.sum() + model->block(0).bias.sum());
  model->apply_block(0, input(rank, 0));
  optimizer.step();
  EXPECT_FLOAT_EQ(behind_autograd(bias)[0].item<float>(), before - 1);
  EXPECT_THAT(whole_blocks(), testing::ElementsAre(false, true, false, false));
}

TEST_F(Fsdp, MixedTypesInOneUnitKeepTheirs) {
  nn::Sequential mixed(nn::Linear(9, 9),
                       nn::Functional([](const Tensor& x) { return x.to(torch::kFloat); }),
                       nn::LayerNorm(nn::LayerNormOptions({9})));
  mixed[0]->to(torch::kBFloat16);
  torch::optim::AdamW adamw(mixed->parameters(), 0.1);
  Optimizer optimizer = accelerator.prepare(mixed, adamw);
  const TensorMap before = state_of(*mixed);
  accelerator.backward(
      mixed->forward(torch::rand({4, 9}, torch::kBFloat16).to(device())).exp().sum());
  optimizer.step();
  accelerator.save_model(mixed, folder());
  for (const auto& [name, tensor] : load_tensors(folder())) {
    EXPECT_EQ(tensor.dtype(), before.at(name).dtype()) << name;
    EXPECT_TRUE(close(tensor, before.at(name), 0.11)) << name;
    EXPECT_FALSE(close(tensor, before.at(name), 0.09)) << name;
  }
}

TEST_F(Fsdp, WhatWouldIgnoreTheShardsFailsLoudly) {
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(rank, 0)));
  struct Normalising : torch::optim::SGD, ElementWise {
    using SGD::SGD;
    Tensor step(LossClosure /*closure*/) override {
      return param_groups().front().params().front().grad().abs().median();
    }
  } normalising(model->parameters(), 0.1);
  EXPECT_THAT([&] { accelerator.prepare(normalising).step(); },
              fails_with("Normalising", "median", "ElementWise"));

  model->block(0).bias.set_data(torch::zeros({1}, device()));
  EXPECT_THAT([&] { accelerator.backward(model->loss(input(rank, 0))); },
              fails_with("blocks.0.bias", "set_data"));
  const auto path = folder();
  EXPECT_THAT([&] { accelerator.save_model(model, path); },
              fails_with("blocks.0.bias", "set_data"));
  EXPECT_THAT(names_in(path), testing::IsEmpty());
  accelerator.free_memory();
  EXPECT_THAT([&] { model->loss(input(0, 0)); }, fails_with("shards are gone"));
  EXPECT_THAT([&] { accelerator.save_model(model, path); }, fails_with("shards are gone"));
  EXPECT_THAT(names_in(path), testing::IsEmpty());
}

TEST_F(Fsdp, ParametersOnOverlappingMemoryAreRefused) {
  for (const Tensor& alias :
       {model->block(0).weight.detach(), model->block(0).weight.detach().t()}) {
    model->block(1).weight.set_data(alias);
    EXPECT_THAT([&] { accelerator.prepare(model); },
                fails_with("blocks.0.weight", "blocks.1.weight", "tie_weights"));
  }
}

}  // namespace
}  // namespace muster::test
