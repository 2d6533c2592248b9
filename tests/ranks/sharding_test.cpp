#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <random>

#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

using testing::Contains;
using testing::Not;
using ToolkitSharding = ToolkitTest;

TEST_P(ToolkitSharding, EachRankHoldsWhatItsStrategySays) {
  Twins<Net> twins(accelerator);
  accelerator.backward(twins.model->loss(input(rank, 0)));
  const std::vector<Tensor>& trained = twins.raw->param_groups().front().params();
  const Tensor counts = accelerator.gather(torch::tensor(trained.at(0).numel()));
  EXPECT_TRUE(same(counts.view({-1, shard_ranks()}).sum(1),
                   torch::full({ranks / shard_ranks()}, kWidth * kWidth)));
  const c10::Device place = GetParam().ends_with("offload") ? c10::kCPU : device();
  EXPECT_EQ(trained.at(0).device(), place);
  EXPECT_EQ(trained.at(0).grad().device(), place);
  EXPECT_EQ(twins.model->block(0).weight.device(), device());
  EXPECT_EQ(trained.at(2).is_same(twins.model->block(1).weight),
            !is_sharded() || GetParam() == "ignoring");
}

TEST_P(ToolkitSharding, UnitsAreGatheredWhenTheSettingsSay) {
  if (shard_ranks() == 1 || GetParam() == "ignoring") GTEST_SKIP() << "no gathers to see";
  const std::string& name = GetParam();
  Twins<Net> twins(accelerator);
  Net& net = *twins.model;
  const auto gathering = [](int block) {
    return fmt::format("all-gathering unit 'blocks.{}'", block);
  };
  for (int step = 0; step < 2; ++step) {
    std::vector<Tensor> hidden = {input(rank, 0).requires_grad_()};
    const auto first = collectives_of([&] { hidden.push_back(net.apply_block(0, hidden.back())); });
    for (std::size_t i = 1; i < 4; ++i) hidden.push_back(net.apply_block(i, hidden.back()));
    // By then the backward pass has used block 2, which has yet to get its weight's gradient.
    std::vector<std::string> until_block_2;
    std::vector<std::string> until_its_end;
    const auto take = [&](std::vector<std::string>& tags) {
      process_group.run(core::barrier("a pause"));
      for (const core::Span& span : core::stop_trace()) {
        tags.push_back(span.name.substr(0, span.name.find(',')));
      }
      core::start_trace();
    };
    const Tensor weight = net.block(2).weight;
    const unsigned hook = weight.register_hook([&](const Tensor&) { take(until_block_2); });
    hidden[2].register_hook([&](const Tensor&) { take(until_its_end); });
    const auto rest =
        collectives_of([&] { accelerator.backward(net.loss(hidden.back(), "a", {})); });
    weight.remove_hook(hook);
    twins.step();
    if (step == 0) continue;

    const auto has = [](const std::vector<std::string>& tags, const std::string& tag) {
      return std::ranges::count(tags, tag) == 1;
    };
    const bool gathers_again = name != "grad_op" && name != "hybrid_zero2";
    EXPECT_EQ(has(first, gathering(1)), name != "no_prefetch");
    EXPECT_EQ(has(until_block_2, gathering(1)),
              gathers_again && name != "post" && name != "no_prefetch");
    EXPECT_EQ(has(until_its_end, gathering(1)), name == "post");
    EXPECT_EQ(has(rest, gathering(1)), name == "no_prefetch");
  }
}

TEST_P(ToolkitSharding, LoadsAndSavesThroughAnyLayout) {
  const TensorMap weights = state_of(*seeded<Net>(5));
  for (const LoadMode mode : {LoadMode::kRank0, LoadMode::kSliced}) {
    const auto model = init_empty_weights([] { return seeded<Net>(); });
    accelerator.prepare(model, {.weights = write_checkpoint(weights), .load_mode = mode});
    expect_close(state_of(*model), weights, 0);
    accelerator.save_model(model, folder() / "saved");
    expect_close(load_tensors(folder() / "saved"), weights, 0);
  }
}

TEST_P(ToolkitSharding, BadLayoutsAreRefused) {
  if (GetParam() == "hybrid") {
    settings.fsdp_shard_size = 5;
    renew();
    EXPECT_THAT([&] { accelerator.prepare(seeded<Net>()); },
                fails_with("groups of 5", "--fsdp-shard-size"));
  } else if (GetParam() == "ignoring") {
    EXPECT_THAT([&] { accelerator.prepare(nn::Sequential(nn::Linear(2, 2))); },
                fails_with("--fsdp-ignored-modules", "no module"));
  } else if (ranks > 1) {
    renew({.gradient_accumulation_steps = rank + 1});
    EXPECT_THAT([&] { accelerator.prepare(seeded<Net>()); },
                fails_with("rank 1 has 2 accumulation steps"));
  }
}

/// A frozen bfloat16 layer, and a float32 adapter beside it.
struct Adapted : nn::Module {
  nn::Linear base = register_module("base", nn::Linear(kWidth, kWidth));
  Tensor down = register_parameter("down", torch::randn({2, kWidth}) / 4);
  Tensor up = register_parameter("up", torch::zeros({kWidth, 2}));

  Adapted() {
    base->to(torch::kBFloat16);
    for (const Tensor& parameter : base->parameters()) parameter.set_requires_grad(false);
  }
  Tensor forward(const Tensor& x) {
    const Tensor frozen =
        torch::linear(x, base->weight.to(torch::kFloat), base->bias.to(torch::kFloat));
    return (frozen + torch::linear(torch::linear(x, down), up)).tanh();
  }
};

struct Lora : nn::Module {
  nn::Sequential blocks = register_module(
      "blocks", nn::Sequential(std::make_shared<Adapted>(), std::make_shared<Adapted>(),
                               std::make_shared<Adapted>()));
};

TEST_P(ToolkitSharding, ALoraFineTuneTrainsTheAdaptersAlone) {
  settings.fsdp_min_num_params.reset();
  settings.fsdp_wrap_classes = {"Adapted"};
  renew();
  Twins<Lora> twins(
      accelerator, optimizer_with<torch::optim::AdamW>(torch::optim::AdamWOptions(0.01).eps(1e-4)));
  for (int step = 0; step < 3; ++step) {
    for (int r = 0; r < ranks; ++r) {
      (twins.plain->blocks->forward(input(r, step)).square().mean() / ranks).backward();
    }
    twins.step_plain();
    // Its input needs no gradient.
    const auto all = [&](const Tensor& x) { return twins.model->blocks->forward(x); };
    accelerator.backward(checkpoint(all, input(rank, step)).square().mean());
    EXPECT_FALSE(twins.model->blocks->at<Adapted>(0).base->weight.grad().defined());
    twins.step();
  }
  twins.expect_equal();
  EXPECT_TRUE(same(twins.model->blocks->at<Adapted>(2).base->weight,
                   twins.initial.at("blocks.2.base.weight")));
  EXPECT_EQ(twins.raw->state().size(), 6U);
}

TEST_P(ToolkitSharding, TwoModelsTakeTurnsWithEvaluationBetween) {
  Twins<Net> maker(accelerator);
  Twins<Net> judge(accelerator, decaying_sgd(), 1);
  const auto made = [](Net& net, const Tensor& x) {
    return net.apply_block(3, net.apply_block(0, x));
  };
  for (int step = 0; step < 3; ++step) {
    for (int r = 0; r < ranks; ++r) {
      (judge.plain->loss(made(*maker.plain, input(r, step)).detach()) / ranks).backward();
    }
    judge.step_plain();
    for (int r = 0; r < ranks; ++r) {
      (judge.plain->loss(made(*maker.plain, input(r, step)), "b") / ranks).backward();
    }
    maker.step_plain();
    judge.plain->zero_grad();

    const Tensor fake = made(*maker.model, input(rank, step));
    accelerator.backward(judge.model->loss(fake.detach()));
    judge.step();
    {
      const c10::InferenceMode evaluation;
      EXPECT_TRUE(
          close(judge.model->loss(input(rank, 7)), judge.plain->loss(input(rank, 7)), kTolerance));
    }
    accelerator.backward(judge.model->loss(fake, "b"));
    maker.step();
    judge.optimizer.zero_grad();
  }
  maker.expect_equal();
  judge.expect_equal();
}

TEST_P(ToolkitSharding, RanksGenerateForDifferentLengthsAndThenTrainOn) {
  Twins<Net> twins(accelerator);
  const Twins<Net> draft(accelerator, decaying_sgd(), 1);
  const auto generate = [&](Net& main, Net& helper) {
    const torch::NoGradGuard no_grad;
    Tensor x = input(rank, 0);
    for (int token = 0; token < std::array{2, 7, 0, 3}.at(static_cast<std::size_t>(rank % 4));
         ++token) {
      for (const std::size_t block : {0, 1, 3}) x = main.apply_block(block, x);
      x = x + (rank == 1 ? helper : main).loss(x, "c", {2});
    }
    return x;
  };
  for (int step = 0; step < 3; ++step) {
    Tensor generated;
    accelerator.run_uneven([&] { generated = generate(*twins.model, *draft.model); });
    EXPECT_TRUE(close(generated, generate(*twins.plain, *draft.plain), kTolerance));
    for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, step)) / ranks).backward();
    twins.step_plain();
    accelerator.backward(twins.model->loss(input(rank, step)));
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitSharding, FrozenWeightsServeUnevenRanksAndFollowChanges) {
  const auto plain = reference<Net>(0);
  const auto model = seeded<Net>(0);
  for (const Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
  accelerator.prepare(model);
  const torch::NoGradGuard no_grad;
  const auto generate = [&](Net& net) {
    Tensor x = input(rank, 0);
    for (int token = 0; token <= rank; ++token) x = x + net.loss(x, "c", {2});
    return x;
  };
  for (int round = 0; round < 3; ++round) {
    Tensor generated;
    accelerator.run_uneven([&] { generated = generate(*model); });
    EXPECT_TRUE(close(generated, generate(*plain), kTolerance));
    for (const auto& net : {plain, model}) {
      for (const Tensor& parameter : net->parameters()) parameter.mul_(0.5);
    }
  }
  expect_close(state_of(*model), state_of(*plain), kTolerance);
}

/// Its shape follows from LibTorch's seed.
struct RandomNet : nn::Module {
  nn::Sequential blocks = register_module("blocks", nn::Sequential());
  std::int64_t width = kWidth;

  RandomNet() {
    std::mt19937_64 random(at::detail::getDefaultCPUGenerator().current_seed());
    for (auto left = 2 + (random() % 5); left > 0; --left) {
      const auto next = static_cast<std::int64_t>(1 + (random() % 40));
      const nn::Linear layer(
          nn::LinearOptions(std::exchange(width, next), next).bias(random() % 3 != 0));
      layer->weight.set_requires_grad(left == 1 || random() % 4 != 0);
      blocks->push_back(layer);
      random() % 2 == 0 ? blocks->push_back(nn::PReLU()) : blocks->push_back(nn::Tanh());
    }
  }
};

TEST_P(ToolkitSharding, RandomModelsTrainLikeOnePlainProcess) {
  const auto first = static_cast<int>(std::hash<std::string>{}(GetParam()) % 1000) + (1000 * ranks);
  for (int seed = first; seed < first + 4; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    std::mt19937 random(static_cast<unsigned>(seed));
    const int steps = 1 + static_cast<int>(random() % 3);
    const double limit = random() % 2 == 0 ? 0.2 : 1e9;
    const bool checkpoints = random() % 2 == 0;
    settings.fsdp_min_num_params = random() % 600;
    settings.ddp_bucket_cap_mib = static_cast<double>(random() % 8) / 1000;
    renew({.gradient_accumulation_steps = steps, .sync_each_batch = random() % 2 == 0});
    Twins<RandomNet> twins(accelerator, decaying_sgd(), seed);
    const auto rows = [&](int r, int batch) {
      return input(r, batch).narrow(0, 0, 1 + ((seed + r + (2 * batch)) % 5));
    };
    std::vector<Tensor> window;
    for (int batch = 0; batch < 3 * steps; ++batch) {
      const Tensor own = rows(rank, batch);
      const Scope scope = accelerator.accumulate(own.size(0));
      const auto forward = [&](const Tensor& x) { return twins.model->blocks->forward(x); };
      accelerator.backward(
          ((checkpoints ? checkpoint(forward, own) : forward(own)) - 1).square().mean());
      const double norm = accelerator.clip_grad_norm_(twins.model->parameters(), limit);
      twins.step();

      for (int r = 0; r < ranks; ++r) window.push_back(rows(r, batch));
      if ((batch + 1) % steps != 0) continue;
      (twins.plain->blocks->forward(torch::cat(std::exchange(window, {}))) - 1)
          .square()
          .mean()
          .backward();
      EXPECT_NEAR(norm, nn::utils::clip_grad_norm_(twins.plain->parameters(), limit), kTolerance);
      twins.step_plain();
    }
    twins.expect_equal();
  }
}

TEST_P(ToolkitSharding, AProfileShowsEachRanksComputeCommunicationAndWaiting) {
  Twins<Net> twins(accelerator);
  EXPECT_THAT([&] { accelerator.stop_profile("trace.json"); }, fails_with("start_profile"));
  const std::filesystem::path file = folder() / "new \"folder\"" / "trace.json";
  accelerator.start_profile();
  for (int step = 0; step < 2; ++step) {
    accelerator.backward(twins.model->loss(input(rank, step)));
    twins.step();
  }
  const std::string summary = accelerator.stop_profile(file);
  EXPECT_THAT(summary,
              mentions(fmt::format("rank {}: ", rank), "a step, over 2", "waiting", "peak"));
  EXPECT_THAT(summary, Not(Contains('\n')));

  const auto trace = nlohmann::json::parse(read_file(file));
  std::map<std::string, int> counts;
  for (const auto& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X" || event.at("pid") != rank) continue;
    EXPECT_GE(event.at("dur").get<double>(), 0);
    ++counts[event.at("cat").get<std::string>()];
  }
  EXPECT_EQ(counts["backward"], 2);
  EXPECT_EQ(counts["optimizer"], 2);
  EXPECT_GT(counts["compute"], 20);
  EXPECT_EQ(counts["communication"] > 0, ranks > 1);
  EXPECT_EQ(counts["waiting"] > 0, ranks > 1);
  EXPECT_EQ(counts["device"] > 0, device().is_cuda());

  accelerator.start_profile();
  EXPECT_THAT([&] { accelerator.stop_profile(file / "below a file"); },
              fails_with("cannot write the trace"));
}

INSTANTIATE_TEST_SUITE_P(, ToolkitSharding, ToolkitTest::all_strategies(), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
