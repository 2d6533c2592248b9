#include <fmt/ranges.h>

#include <c10/util/ScopeExit.h>
#include <sys/resource.h>

#include <csignal>

#include "tests/ranks/toolkit.h"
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

class ToolkitState : public ToolkitTest {
 protected:
  void train(Twins<Net>& twins, int step) {
    for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, step)) / ranks).backward();
    twins.step_plain();
    accelerator.backward(twins.model->loss(input(rank, step)));
    twins.step();
  }

  void on_rank_0(const std::function<void()>& body) {
    accelerator.wait_for_everyone();
    if (rank == 0) body();
    accelerator.wait_for_everyone();
  }
};

TEST_P(ToolkitState, ARunGoesOnBitForBit) {
  const AcceleratorOptions options{.mixed_precision = MixedPrecision::kFp16,
                                   .loss_scale = {.initial = 64, .growth_interval = 3}};
  const fs::path shelf = folder();
  renew(options);
  TensorMap expected;
  std::vector<fs::path> completed;
  {
    FullRun first(accelerator, 1);
    expected = first.finish([&] {
      const std::uint64_t step = first.optimizer.steps();
      if (step != 4 && step != 6) return;
      accelerator.save_state(
          shelf, {.asynchronous = step == 4,
                  .on_complete = [&](const fs::path& path) { completed.push_back(path); }});
    });
  }
  EXPECT_THAT(completed, ElementsAre(shelf / "checkpoint-4", shelf / "checkpoint-6"));
  // Inside an epoch, and at the end of one.
  for (const auto& [path, step] : {std::pair(shelf / "checkpoint-4", 4U), std::pair(shelf, 6U)}) {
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

using ToolkitShelf = ToolkitState;

TEST_P(ToolkitShelf, EachOfLibTorchsOptimizersGoesOn) {
  const std::vector<MakeOptimizer> kinds = {
      decaying_sgd(),
      optimizer_with<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true)),
      optimizer_with<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1)),
      optimizer_with<optim::LBFGS>(optim::LBFGSOptions(0.1).max_iter(2))};
  const auto step = [&](Twins<Net>& twins) {
    twins.optimizer.step([&] {
      twins.optimizer.zero_grad();
      Tensor loss = twins.model->loss(input(rank, 0));
      accelerator.backward(loss);
      return loss;
    });
    return state_of(*twins.model);
  };
  for (const MakeOptimizer& kind : kinds) {
    renew();
    Twins<Net> first(accelerator, kind);
    step(first);
    const fs::path path = accelerator.save_state(folder(), {.overwrite = true});
    const TensorMap expected = step(first);
    renew();
    Twins<Net> second(accelerator, kind, 1);
    accelerator.load_state(path);
    expect_close(step(second), expected, 0);
  }
}

TEST_P(ToolkitShelf, APlateauSchedulerRemembersItsBestAndItsPatience) {
  const fs::path shelf = folder();
  for (const bool resumes : {false, true}) {
    renew();
    const Twins<Vector> twins(accelerator, unit_sgd());
    optim::ReduceLROnPlateauScheduler plateau(*twins.raw, optim::ReduceLROnPlateauScheduler::min,
                                              0.5, 1);
    PlateauScheduler scheduler = accelerator.prepare(plateau);
    if (resumes) {
      accelerator.load_state(shelf);
    } else {
      for (const double metric : {1, 2}) scheduler.step(metric + rank);
      accelerator.save_state(shelf);
    }
    scheduler.step(2 + rank);
    EXPECT_EQ(twins.raw->param_groups().front().options().get_lr(), 0.5);
  }
}

TEST_P(ToolkitShelf, OnlyItsOwnOldestCheckpointsArePruned) {
  const Twins<Vector> twins(accelerator);
  const fs::path shelf = folder();
  on_rank_0([&] {
    for (const char* name : {"notes.txt", "checkpoint-1x/a", "checkpoint-007/a",
                             "checkpoint-20/trainer_state.json", ".muster-1f.partial/a"}) {
      write_file(shelf / name, "text");
    }
  });
  for (std::uint64_t step = 0; step < 12; ++step) {
    const fs::path path = accelerator.save_state(shelf / "", {.step = step, .total_limit = 3});
    if (step == 2) on_rank_0([&] { write_file(path / "scores.txt", "text"); });
  }
  EXPECT_THAT(names_in(shelf),
              ElementsAre("checkpoint-007", "checkpoint-10", "checkpoint-11", "checkpoint-1x",
                          "checkpoint-2", "checkpoint-20", "checkpoint-9", "notes.txt"));
  EXPECT_THAT(names_in(shelf / "checkpoint-2"), ElementsAre("scores.txt"));
  EXPECT_THAT([&] { accelerator.save_state(shelf, {.step = 20}); },
              fails_with("checkpoint-20", "no checkpoint of Muster's"));
  EXPECT_EQ(accelerator.load_state(shelf), 11U);

  // An earlier step is kept too, and costs no later one its place.
  accelerator.save_state(shelf, {.step = 10, .total_limit = 1});
  EXPECT_FALSE(fs::exists(shelf / "checkpoint-9"));
  EXPECT_EQ(accelerator.load_state(shelf / "checkpoint-10"), 10U);
  EXPECT_EQ(accelerator.load_state(shelf), 11U);
}

TEST_P(ToolkitShelf, AWriteErrorOnOneRankReachesAllAndLosesNothing) {
  Twins<Net> twins(accelerator);
  const fs::path shelf = folder();
  train(twins, 0);
  accelerator.save_state(shelf);
  const TensorMap saved = state_of(*twins.model);
  train(twins, 1);

  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{.rlim_cur = 1000, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  for (const std::uint64_t step : {1, 2}) {
    const auto save = [&] {
      if (rank == ranks - 1) ::setrlimit(RLIMIT_FSIZE, &small);
      const auto restore = c10::make_scope_exit([&] { ::setrlimit(RLIMIT_FSIZE, &usual); });
      accelerator.save_state(shelf, {.step = step, .total_limit = 1, .asynchronous = step == 2});
      accelerator.wait_for_save();
    };
    EXPECT_THAT(save, fails_with("was not saved", "File too large", "safetensors"));
    // At once, because any rank that has the error may end the job.
    EXPECT_THAT(names_in(shelf), ElementsAre("checkpoint-1"));
  }
  std::signal(SIGXFSZ, handler);
  accelerator.load_state(shelf);
  expect_close(state_of(*twins.model), saved, 0);
}

TEST_P(ToolkitShelf, DamageIsNamedAndTheOneBeforeIsLoaded) {
  Twins<Net> twins(accelerator);
  const fs::path shelf = folder();
  train(twins, 0);
  accelerator.save_state(shelf);
  const TensorMap older = state_of(*twins.model);
  const std::string moments =
      ranks > 1 ? fmt::format("optimizer.rank-{}.safetensors", ranks - 1) : "optimizer.safetensors";
  const std::string manifest = "muster-checkpoint.json";
  const auto flip = [](const fs::path& file) {
    std::string bytes = read_file(file);
    bytes[bytes.size() - 2] ^= 1;
    write_file(file, bytes);
  };
  const auto cut = [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); };
  const auto remove = [](const fs::path& file) { fs::remove(file); };
  for (const std::string& file : {moments, manifest}) {
    for (const auto& harm : std::vector<std::function<void(const fs::path&)>>{flip, cut, remove}) {
      train(twins, 1);
      const fs::path newer = accelerator.save_state(shelf, {.total_limit = 2});
      on_rank_0([&] { harm(newer / file); });
      train(twins, 2);
      const TensorMap present = state_of(*twins.model);
      EXPECT_THAT([&] { accelerator.load_state(newer); },
                  fails_with("checkpoint-2 is damaged", file));
      expect_close(state_of(*twins.model), present, 0);
      EXPECT_EQ(accelerator.load_state(shelf), 1U);
      expect_close(state_of(*twins.model), older, 0);
    }
  }
  // The damaged one does not count as one of the two.
  accelerator.save_state(shelf, {.step = 3, .total_limit = 2});
  EXPECT_EQ(accelerator.load_state(shelf / "checkpoint-1"), 1U);
  on_rank_0([&] {
    for (const char* name : {"checkpoint-1", "checkpoint-3"}) cut(shelf / name / moments);
  });
  EXPECT_THAT([&] { accelerator.load_state_if_any(shelf); },
              fails_with("checkpoint-1 is damaged", "no older one"));
}

TEST_P(ToolkitShelf, ACrashWhileOneIsReplacedLeavesItLoadable) {
  const Twins<Net> twins(accelerator);
  const fs::path shelf = folder();
  const fs::path path = accelerator.save_state(shelf, {.step = 5});
  on_rank_0([&] { fs::rename(path, shelf / "checkpoint-5.replaced"); });
  EXPECT_EQ(accelerator.load_state(shelf), 5U);
  accelerator.save_state(shelf, {.step = 5});
  EXPECT_THAT(names_in(shelf), ElementsAre("checkpoint-5"));
}

TEST_P(ToolkitShelf, ACrashBetweenTwoDisksRenamesLeavesItLoadable) {
  Twins<Net> twins(accelerator);
  const fs::path disk = folder() / std::to_string(rank);
  const fs::path path = accelerator.save_state(disk);
  if (rank > 0) {
    const std::string manifest = read_file(path / "muster-checkpoint.json");
    const std::string id = manifest.substr(manifest.find(R"("id":")") + 6, 16);
    fs::rename(path, disk / (".muster-" + id + ".partial"));
  }
  train(twins, 0);
  EXPECT_EQ(accelerator.load_state(disk), 0U);
  expect_close(state_of(*twins.model), twins.initial, 0);
  accelerator.save_state(disk, {.step = 1, .total_limit = 1});
  EXPECT_THAT(names_in(disk), ElementsAre("checkpoint-1"));
}

TEST_P(ToolkitShelf, NothingIsSavedOverACheckpointOrOverAnotherRun) {
  const fs::path shelf = folder();
  const fs::path path = shelf / "checkpoint-1";
  {
    const Twins<Vector> earlier(accelerator);
    accelerator.save_state(shelf, {.step = 1});
    EXPECT_THAT([&] { accelerator.save_state(path); }, fails_with("is a checkpoint itself"));
    EXPECT_THAT([&] { accelerator.save_model(earlier.model, path); },
                fails_with("is a checkpoint itself"));
  }
  renew();
  const Twins<Vector> later(accelerator);
  EXPECT_THAT([&] { accelerator.save_state(shelf, {.step = 2, .total_limit = 1}); },
              fails_with("checkpoint-1 is from another run", ".overwrite"));
  accelerator.wait_for_everyone();
  EXPECT_THAT(names_in(shelf), ElementsAre("checkpoint-1"));
  accelerator.load_state(shelf);
  accelerator.save_state(shelf, {.step = 2, .total_limit = 1});
  EXPECT_THAT(names_in(shelf), ElementsAre("checkpoint-2"));
}

TEST_P(ToolkitShelf, ADamagedOneIsPrunedWhole) {
  settings.fsdp_state_dict_type = StateDictType::kFull;
  renew();
  const Twins<Vector> twins(accelerator);
  const fs::path shelf = folder();
  const fs::path path = accelerator.save_state(shelf);
  on_rank_0([&] { write_file(path / "muster-checkpoint.json", "{"); });
  accelerator.save_state(shelf, {.step = 1, .total_limit = 1});
  EXPECT_THAT(names_in(shelf), ElementsAre("checkpoint-1"));
}

TEST_P(ToolkitShelf, ABrokenLinkIsNoFreshStart) {
  const Twins<Vector> twins(accelerator);
  const fs::path shelf = folder();
  on_rank_0([&] { fs::create_symlink(shelf / "unmounted", shelf / "checkpoint-7"); });
  for (const fs::path& path : {shelf, shelf / "checkpoint-7", shelf / "checkpoint-7/below"}) {
    EXPECT_THAT([&] { accelerator.load_state_if_any(path); },
                fails_with("unmounted, which does not exist"));
  }
}

TEST_P(ToolkitShelf, AnObjectThatOneRankAloneRegistersIsRefused) {
  Tally tally;
  if (rank == 1) accelerator.register_for_checkpointing("lonely", tally);
  const fs::path shelf = folder();
  if (ranks > 1) {
    EXPECT_THAT([&] { accelerator.save_state(shelf); }, fails_with("lonely"));
  }
}

TEST_P(ToolkitShelf, ABatchCountsOnceAStepHasFollowedIt) {
  const fs::path shelf = folder();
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
  accelerator.save_state(shelf);
  own.set_epoch(9);
  accelerator.load_state(shelf);
  EXPECT_EQ(shared.state(), (LoaderState{3, 0, 2 * static_cast<std::uint64_t>(ranks)}));
  EXPECT_EQ(held_out.state(), (LoaderState{3, 2, 0}));
  EXPECT_EQ(own.state(), own_place);
}

TEST_P(ToolkitShelf, AnOptimizerOfOnesOwnGetsItsRateBack) {
  struct Rate : optim::OptimizerCloneableOptions<Rate> {
    double lr = 1;
    double get_lr() const override { return lr; }
    void set_lr(double rate) override { lr = rate; }
  };
  struct Own : optim::Optimizer {
    explicit Own(const std::vector<Tensor>& parameters)
        : optim::Optimizer(parameters, std::make_unique<Rate>()) {}
    Tensor step(LossClosure /*closure*/) override { return {}; }
  };
  const Twins<Vector> twins(accelerator,
                            [](const auto& all) { return std::make_unique<Own>(all); });
  optim::OptimizerOptions& options = twins.raw->param_groups().front().options();
  options.set_lr(0.25);
  const fs::path path = accelerator.save_state(folder());
  options.set_lr(1);
  accelerator.load_state(path);
  EXPECT_EQ(options.get_lr(), 0.25);
}

TEST_P(ToolkitShelf, NoArchiveIsOpenedForAStockOptimizer) {
  const fs::path path = [&] {
    const Twins<Vector> twins(accelerator, optimizer_with<optim::LBFGS>(optim::LBFGSOptions(1)));
    return accelerator.save_state(folder());
  }();
  renew();
  const Twins<Vector> twins(accelerator, unit_sgd());
  EXPECT_THAT([&] { accelerator.load_state(path); }, fails_with("L-BFGS", "SGD"));
}

// Every release must pass this with the files as they are. They hold each kind of state.
TEST_P(ToolkitShelf, EverythingOfFormatVersion1ComesBack) {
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
  EXPECT_EQ(accelerator.load_state(kept / "everything"), 4U);
  expect_close(observe(), load_tensors(expected), 0);
}

TEST_P(ToolkitShelf, ANewerFormatIsRefusedAndNotPassedOver) {
  const Twins<Vector> twins(accelerator);
  const fs::path shelf = folder();
  EXPECT_EQ(accelerator.load_state_if_any(shelf / "absent"), std::nullopt);
  EXPECT_THAT([&] { accelerator.load_state(shelf); }, fails_with("holds no checkpoint"));
  accelerator.save_state(shelf, {.step = 1});
  const fs::path newer = accelerator.save_state(shelf, {.step = 2});
  on_rank_0([&] { write_file(newer / "muster-checkpoint.json", R"({"format_version": 2})"); });
  // Against the checksum, the number is damage.
  EXPECT_EQ(accelerator.load_state(shelf), 1U);
  on_rank_0([&] { fs::remove(newer / "muster-checkpoint.xxh3"); });
  EXPECT_THAT([&] { accelerator.load_state(shelf); },
              fails_with("format version 2", "newer Muster"));
}

TEST_P(ToolkitShelf, WhatDoesNotFitIsListedAndChangesNothing) {
  const fs::path shelf = folder();
  {
    const FullRun run(accelerator, 1);
    accelerator.save_state(shelf);
  }
  renew({.gradient_accumulation_steps = 2});
  const Twins<Net> twins(accelerator, decaying_sgd(), 3);
  EXPECT_THAT([&] { accelerator.load_state(shelf); },
              fails_with("does not fit", "'crosswise'", "AdamW with 2 groups", "SGD",
                         "schedulers is 1", "data loader", "tally"));
  expect_close(state_of(*twins.model), twins.initial, 0);
  const Scope batch = accelerator.accumulate();
  EXPECT_THAT([&] { accelerator.save_state(shelf); },
              fails_with("1 of a window's 2", "sync_gradients"));
  EXPECT_FALSE(accelerator.preempted());
}

TEST_P(ToolkitShelf, MergingGivesTheWholeModelInShards) {
  const Twins<Vector> first(accelerator);
  const Twins<Net> second(accelerator);
  const fs::path shelf = folder();
  const fs::path path = accelerator.save_state(shelf);
  on_rank_0([&] { merge_weights(shelf, shelf / "merged", {.max_shard_bytes = 2000}, 1); });
  EXPECT_TRUE(fs::exists(shelf / "merged/model.safetensors.index.json"));
  expect_close(load_tensors(shelf / "merged"), second.initial, 0);
  EXPECT_THAT([&] { merge_weights(path, shelf / "other", {}, 2); }, fails_with("no model 2"));
  EXPECT_THAT([&] { merge_weights(path, path); }, fails_with("another folder"));
}

TEST_P(ToolkitShelf, AWarningToOneRankIsSeenByAllOnce) {
  EXPECT_FALSE(accelerator.preempted());
  if (rank == ranks - 1) std::raise(SIGUSR1);
  EXPECT_TRUE(accelerator.preempted());
  EXPECT_FALSE(accelerator.preempted());
}

INSTANTIATE_TEST_SUITE_P(, ToolkitShelf, testing::Values("full"), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
