// What a checkpoint holds, and how it comes back.

#include <fmt/format.h>

#include <csignal>

#include "runtime/checkpoint/manifest.h"
#include "tests/ranks/state.h"
#include "tests/support/source_tree.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;
using testing::ElementsAre;

struct Tally {
  Tensor sum = torch::zeros({});

  TensorMap state_dict() const { return {{"sum of a/b", sum}}; }
  void load_state_dict(const TensorMap& state) { sum = state.at("sum of a/b"); }
};

struct Normed : Net {
  Tensor seen = register_buffer("seen", torch::zeros({kWidth}));
  Tensor nothing = register_parameter("nothing", torch::zeros({0}));
  Tensor crosswise = register_parameter("crosswise", torch::randn({3, kWidth}).t());
};

/// A run with everything that a checkpoint holds.
struct FullRun {
  FullRun(Accelerator& its_accelerator, int seed)
      : accelerator(its_accelerator),
        model(seeded<Normed>(seed)),
        adamw({{model->blocks->parameters()},
               {{model->crosswise, model->nothing},
                std::make_unique<optim::AdamWOptions>(optim::AdamWOptions(0.02).amsgrad(true))}},
              0.01),
        optimizer(accelerator.prepare(model, adamw, {.broadcast_buffers = false})),
        cosine(adamw, {.warmup_steps = 2, .decay = Decay::kCosine, .total_steps = 12}),
        scheduler(accelerator.prepare(cosine, optimizer)),
        loader(accelerator.prepare(torch::data::datasets::TensorDataset(torch::randn(
                                       {6 * std::int64_t{accelerator.num_processes()}, kWidth},
                                       at::detail::createCPUGenerator(1))),
                                   {.batch_size = 2, .shuffle = true})) {
    set_seed(static_cast<std::uint64_t>(seed), {.device_specific = true});
    accelerator.register_for_checkpointing("tally \"ä\"", tally, {.per_rank = true});
  }

  /// To the end of the third epoch, each of which has three steps.
  TensorMap finish(const std::function<void()>& after_step = [] {}) {
    while (loader.epoch() < 3) {
      loader.set_epoch(loader.epoch());
      for (auto& batch : loader) {
        const Tensor x = torch::dropout(batch.data, 0.5, /*train=*/true);
        const Tensor loss = model->loss(x).to(torch::kFloat) + model->crosswise.square().mean();
        accelerator.backward(loss);
        optimizer.step();
        optimizer.zero_grad();
        scheduler.step();
        model->seen += x.sum(0);
        tally.sum = tally.sum + loss.detach().cpu();
        after_step();
      }
      tally.sum = tally.sum * torch::rand({});  // An epoch's end has work of its own.
    }
    TensorMap state = state_of(*model);
    state["tally"] = tally.sum;
    state["scale"] = torch::tensor(accelerator.loss_scale());
    state["steps"] = torch::tensor(static_cast<std::int64_t>(optimizer.steps()));
    return state;
  }

  Accelerator& accelerator;
  std::shared_ptr<Normed> model;
  optim::AdamW adamw;
  Optimizer optimizer;
  WarmupLR cosine;
  Scheduler scheduler;
  DataLoader<torch::data::TensorExample> loader;
  Tally tally;
};

TEST_P(ToolkitState, ARunGoesOnBitForBit) {
  const AcceleratorOptions options{.mixed_precision = MixedPrecision::kFp16,
                                   .loss_scale = {.initial = 64, .growth_interval = 3}};
  const fs::path directory = folder();
  renew(options);
  TensorMap expected;
  std::vector<fs::path> completed;
  {
    FullRun first(accelerator, 1);
    expected = first.finish([&] {
      const std::uint64_t step = first.optimizer.steps();
      if (step != 4 && step != 6) return;
      accelerator.save_state(
          directory, {.asynchronous = step == 4,
                      .on_complete = [&](const fs::path& path) { completed.push_back(path); }});
    });
  }
  EXPECT_THAT(completed, ElementsAre(directory / "checkpoint-4", directory / "checkpoint-6"));
  // Inside an epoch, and at the end of one.
  for (const auto& [path, step] :
       {std::pair(directory / "checkpoint-4", 4U), std::pair(directory, 6U)}) {
    renew(options);
    FullRun second(accelerator, 2);
    EXPECT_EQ(accelerator.load_state(path), step);
    expect_close(second.finish(), expected, 0);
  }
}

TEST_P(ToolkitState, AnyStrategyGoesOnFromAnyOtherOnDisksOfTheirOwn) {
  const Settings own = settings;
  Settings ddp;
  Settings full = own;
  full.use_fsdp = true;
  full.fsdp_sharding = Sharding::kFullShard;
  full.fsdp_min_num_params = 500;
  full.fsdp_state_dict_type = StateDictType::kFull;
  const fs::path disk = folder() / std::to_string((rank + 1) / 2);
  const MakeOptimizer adam = optimizer_with<optim::Adam>(optim::AdamOptions(0.01).eps(1e-4));
  Twins<Net> twins(accelerator, adam);
  int step = 0;
  for (const Settings& next : {ddp, own, full, own}) {
    train(twins, step++);
    accelerator.save_state(disk, {.total_limit = 1, .asynchronous = step % 2 == 0});
    const TensorMap saved = state_of(*twins.model);
    settings = next;
    renew();
    Twins<Net> fresh(accelerator, optimizer_with<optim::Adam>(optim::AdamOptions(7)), step);
    EXPECT_EQ(accelerator.load_state(disk), static_cast<std::uint64_t>(step));
    expect_close(state_of(*fresh.model), saved, 0);
    twins.model = fresh.model;
    twins.optimizer = fresh.optimizer;
    twins.raw = std::move(fresh.raw);
    if (step == 4) expect_close(load_tensors(disk.parent_path() / "0/checkpoint-4"), saved, 0);
  }
  train(twins, step);
  twins.expect_equal();
}

INSTANTIATE_TEST_SUITE_P(, ToolkitState, ToolkitTest::all_strategies(), ToolkitTest::name_of);

using ToolkitContents = ToolkitState;

TEST_P(ToolkitContents, AnObjectThatOneRankAloneRegistersIsRefused) {
  Tally tally;
  if (rank == 1) accelerator.register_for_checkpointing("lonely", tally);
  const fs::path directory = folder();
  if (ranks > 1) {
    EXPECT_THAT([&] { accelerator.save_state(directory); }, fails_with("lonely"));
  }
}

TEST_P(ToolkitContents, ABatchCountsOnceAStepHasFollowedIt) {
  const fs::path directory = folder();
  const auto prepare = [&](bool shard) {
    return accelerator.prepare(torch::data::datasets::TensorDataset(torch::zeros({40, 1})),
                               {.batch_size = 1, .seed = 3, .shard = shard});
  };
  auto shared = prepare(true);
  auto held_out = prepare(true);
  auto own = prepare(false);
  const LoaderState own_place{.seed = 3, .epoch = static_cast<std::uint64_t>(rank), .examples = 5};
  own.set_state(own_place);
  Twins<Vector> twins(accelerator);
  for ([[maybe_unused]] const auto& batch : shared) {
    if (twins.optimizer.steps() == 2) break;
    ++held_out.begin();
    accelerator.backward(twins.model->dot(1, 1));
    twins.step();
  }
  accelerator.save_state(directory);
  own.set_epoch(9);
  accelerator.load_state(directory);
  EXPECT_EQ(shared.state(), (LoaderState{3, 0, 2 * static_cast<std::uint64_t>(ranks)}));
  EXPECT_EQ(held_out.state(), (LoaderState{3, 2, 0}));
  EXPECT_EQ(own.state(), own_place);
}

TEST_P(ToolkitContents, LoadersAreKnownAgainInAnyOrder) {
  const auto prepare = [&](std::int64_t size, double value) {
    return accelerator.prepare(torch::data::datasets::TensorDataset(torch::full({size, 1}, value)),
                               {.seed = 3});
  };
  const fs::path directory = folder();
  {
    std::array loaders = {prepare(40, 1), prepare(40, 2), prepare(30, 1)};
    for (std::uint64_t i = 0; i < 3; ++i) loaders.at(i).set_state({3, i, i + 1});
    const Tensor random = at::detail::getDefaultCPUGenerator().get_state();
    accelerator.save_state(directory);
    EXPECT_TRUE(random.equal(at::detail::getDefaultCPUGenerator().get_state()));
  }
  const auto third = prepare(30, 1);
  const auto second = prepare(40, 2);
  EXPECT_THAT([&] { accelerator.load_state(directory); },
              fails_with("data loader 0 is not prepared"));
  const auto added = prepare(9, 1);
  EXPECT_THAT([&] { accelerator.load_state(directory); },
              fails_with("data loader 0 had 40 examples, and here has 9", "allow_other_data"));
  EXPECT_EQ(third.state(), (LoaderState{3, 0, 0}));
  const auto first = prepare(40, 1);
  accelerator.load_state(directory);
  EXPECT_EQ(first.state(), (LoaderState{3, 0, 1}));
  EXPECT_EQ(second.state(), (LoaderState{3, 1, 2}));
  EXPECT_EQ(third.state(), (LoaderState{3, 2, 3}));
  EXPECT_EQ(added.state(), (LoaderState{3, 0, 0}));
}

TEST_P(ToolkitContents, OtherDataIsRefusedUnlessTheCallerAllowsIt) {
  const auto prepare = [&](std::int64_t size, const LoaderOptions& options) {
    return accelerator.prepare(torch::data::datasets::TensorDataset(torch::zeros({size, 1})),
                               options);
  };
  const fs::path directory = folder();
  {
    auto loader = prepare(40, {});
    loader.set_state({3, 1, 8});
    accelerator.save_state(directory);
  }
  const auto expect_refusal = [&](std::int64_t size, const LoaderOptions& options,
                                  const char* reason) {
    const auto loader = prepare(size, options);
    EXPECT_THAT([&] { accelerator.load_state(directory); }, fails_with(reason));
    accelerator.load_state(directory, {.allow_other_data = true});
    EXPECT_EQ(loader.state(), (LoaderState{3, 1, 8}));
  };
  expect_refusal(41, {}, "had 40 examples, and here has 41");
  expect_refusal(40, {.shuffle = true}, "shuffles");
  if (ranks > 1) expect_refusal(40, {.shard = false}, "data for each rank");
}

TEST_P(ToolkitContents, ABufferComesBackInTheShapeThatItGrewTo) {
  struct Caching : Vector {
    Tensor late = register_buffer("late", torch::empty({0}));
    Tensor grown = register_buffer("grown", torch::zeros({2}));
  };
  const fs::path directory = folder();
  TensorMap saved;
  {
    const Twins<Caching> twins(accelerator);
    accelerator.save_state(directory);
    twins.model->late.set_data(torch::arange(6).view({2, 3}).to(device()));
    twins.model->grown.resize_({5 + rank}).fill_(rank + 1);
    saved = state_of(*twins.model);
    accelerator.save_state(directory, {.step = 1});
  }
  renew();
  const Twins<Caching> twins(accelerator);
  accelerator.load_state(directory);
  expect_close(state_of(*twins.model), saved, 0);
  EXPECT_EQ(twins.model->late.scalar_type(), torch::kLong);
  accelerator.load_state(directory / "checkpoint-0");
  expect_close(state_of(*twins.model), twins.initial, 0);
}

// Every release must pass this with the files as they are. They hold each kind of state.
TEST_P(ToolkitContents, EverythingOfFormatVersion1ComesBack) {
  if (ranks != 2 || !device().is_cpu()) GTEST_SKIP() << "it was saved by two ranks on CPUs";
  const fs::path kept = source_file("tests/fixtures/checkpoint-version-1");
  renew({.mixed_precision = MixedPrecision::kFp16,
         .loss_scale = {.initial = 64, .growth_interval = 3}});
  FullRun run(accelerator, 2);
  optim::ReduceLROnPlateauScheduler plateau(run.adamw, optim::ReduceLROnPlateauScheduler::min, 0.5,
                                            1);
  PlateauScheduler on_plateau = accelerator.prepare(plateau);
  Twins<Vector> archived(accelerator, optimizer_with<optim::LBFGS>(optim::LBFGSOptions(1)));
  const auto observe = [&] {
    TensorMap seen = state_of(*run.model);
    for (const auto& group : run.adamw.param_groups()) {
      for (const Tensor& parameter : group.params()) {
        const auto state = run.adamw.state().find(parameter.unsafeGetTensorImpl());
        if (state == run.adamw.state().end()) continue;
        const auto& moments = static_cast<optim::AdamWParamState&>(*state->second);
        seen[fmt::format("moments {}", seen.size())] =
            torch::cat({moments.exp_avg(), moments.exp_avg_sq()});
      }
    }
    const auto rate = [&] { return run.adamw.param_groups().front().options().get_lr(); };
    const double saved_rate = rate();
    run.cosine.step();
    on_plateau.step(2);
    const auto [seed, epoch, examples] = run.loader.state();
    seen["counts"] = torch::tensor(std::vector<std::int64_t>{
        static_cast<std::int64_t>(epoch), static_cast<std::int64_t>(examples),
        static_cast<std::int64_t>(run.optimizer.steps())});
    seen["rates"] =
        torch::tensor({saved_rate, rate(), archived.raw->param_groups().front().options().get_lr(),
                       accelerator.loss_scale()});
    seen["tally"] = run.tally.sum;
    seen["random"] = torch::randint(1000, {4});
    return seen;
  };
  const fs::path expected = kept / fmt::format("observed/rank-{}.safetensors", rank);
  EXPECT_EQ(accelerator.load_state(copy_of(kept / "everything")), 4U);
  expect_close(observe(), load_tensors(expected), 0);
}

TEST_P(ToolkitContents, ANewerFormatIsRefusedAndNotPassedOver) {
  const Twins<Vector> twins(accelerator);
  const fs::path directory = folder();
  EXPECT_EQ(accelerator.load_state_if_any(directory / "absent"), std::nullopt);
  EXPECT_THAT([&] { accelerator.load_state(directory); }, fails_with("holds no checkpoint"));
  accelerator.save_state(directory, {.step = 1});
  const fs::path newer = accelerator.save_state(directory, {.step = 2});
  on_rank_0([&] { write_file(newer / "muster-checkpoint.json", R"({"format_version": 2})"); });
  // Against the checksum, the number is damage.
  EXPECT_EQ(accelerator.load_state(directory), 1U);
  on_rank_0([&] { fs::remove(newer / "muster-checkpoint.xxh3"); });
  EXPECT_THAT([&] { accelerator.load_state(directory); },
              fails_with("format version 2", "newer Muster"));
}

TEST_P(ToolkitContents, WhatDoesNotFitIsListedAndChangesNothing) {
  const fs::path directory = folder();
  {
    const FullRun run(accelerator, 1);
    accelerator.save_state(directory);
  }
  renew({.gradient_accumulation_steps = 2});
  const Twins<Net> twins(accelerator, decaying_sgd(), 3);
  EXPECT_THAT([&] { accelerator.load_state(directory); },
              fails_with("does not fit", "'crosswise'", "AdamW with 2 groups", "SGD",
                         "schedulers is 1", "data loader", "tally"));
  expect_close(state_of(*twins.model), twins.initial, 0);
  const Scope batch = accelerator.accumulate();
  EXPECT_THAT([&] { accelerator.save_state(directory); },
              fails_with("1 of a window's 2", "sync_gradients"));
  EXPECT_FALSE(accelerator.preempted());
}

TEST_P(ToolkitContents, NorDoesWhatIsWrongForOneRankAlone) {
  const fs::path directory = folder();
  const fs::path path = [&] {
    const FullRun run(accelerator, 1);
    return accelerator.save_state(directory);
  }();
  renew();
  const FullRun run(accelerator, 2);
  const TensorMap before = state_of(*run.model);
  const auto expect_refusal = [&](const std::string& name, const auto& edit, const char* reason) {
    on_rank_0([&] {
      state::Manifest manifest = state::Manifest::parse(state::read_manifest_text(path));
      edit(manifest.parts.at("ranks").at(name));
      state::write_manifest(path, manifest);
    });
    EXPECT_THAT([&] { accelerator.load_state(path); }, fails_with(reason));
    expect_close(state_of(*run.model), before, 0);
  };
  expect_refusal(
      fmt::format("random/{}/cpu", ranks - 1), [](auto& saved) { saved.dtype = at::kChar; },
      "random state");
  if (ranks == 1) return;
  expect_refusal(
      "buffers/1/model/seen", [](auto& saved) { saved.shape.push_back(1); }, "does not fit");
}

TEST_P(ToolkitContents, AWarningToOneRankIsSeenByAllOnce) {
  EXPECT_FALSE(accelerator.preempted());
  if (rank == ranks - 1) std::raise(SIGUSR1);
  EXPECT_TRUE(accelerator.preempted());
  EXPECT_FALSE(accelerator.preempted());
}

INSTANTIATE_TEST_SUITE_P(, ToolkitContents, testing::Values("full"), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
