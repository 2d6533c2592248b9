#include <sys/resource.h>

#include <csignal>

#include "tests/ranks/harness.h"
#include "tests/support/source_tree.h"

namespace muster::test {
namespace {

struct Loadable : Net {
  /// Several pieces long on each rank.
  Tensor large = register_parameter("large", torch::randn({4'300'003}));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(kWidth));
  Tensor computed = blocks->register_buffer("computed", torch::arange(10'000).sqrt());

  Loadable() { tie_weights(block(3), block(3).weight, block(0).weight); }
};

class Weights : public RankTest {
 protected:
  static std::shared_ptr<Loadable> empty(int seed = 9) {
    return init_empty_weights([&] { return seeded<Loadable>(seed); });
  }

  TensorMap stored = state_of(*seeded<Loadable>());
};

TEST_F(Weights, LoadInEveryModeWithOneNameOfATiedPairAndNoComputedBuffer) {
  stored["norm.running_mean"].fill_(3);
  const TensorMap expected = stored;
  stored.erase("blocks.0.weight");
  stored.erase("blocks.computed");
  const auto path = write_checkpoint(stored);
  for (const LoadMode mode : {LoadMode::kAuto, LoadMode::kRank0, LoadMode::kSliced}) {
    const auto model = empty();
    accelerator.prepare(model,
                        {.weights = path, .load_mode = mode, .allow_missing = {"*.computed"}});
    expect_close(state_of(*model), expected, 0);
  }
}

TEST_F(Weights, OnlyRankZeroNeedsTheFilesUnlessTheModeIsSliced) {
  const auto shared = write_checkpoint(stored);
  const auto path = rank == 0 ? shared : shared / "not here";
  for (const LoadMode mode : {LoadMode::kRank0, LoadMode::kAuto}) {
    const auto model = seeded<Loadable>(9);
    accelerator.prepare(model, {.weights = path, .load_mode = mode});
    expect_close(state_of(*model), stored, 0);
  }
  if (ranks == 1) return;
  EXPECT_THAT(
      [&] { accelerator.prepare(empty(), {.weights = path, .load_mode = LoadMode::kSliced}); },
      fails_with("not here"));
}

TEST_F(Weights, FilesThatDifferBetweenRanksAreNeverMixed) {
  const auto path = folder() / (std::to_string(rank) + ".safetensors");
  save_tensors(state_of(*seeded<Loadable>(rank)), path);
  const auto model = empty();
  accelerator.prepare(model, {.weights = path});
  expect_close(state_of(*model), stored, 0);
  if (ranks == 1) return;
  EXPECT_THAT(
      [&] { accelerator.prepare(empty(), {.weights = path, .load_mode = LoadMode::kSliced}); },
      fails_with("the checkpoint must be the same"));
}

TEST_F(Weights, OptionsThatDecideOnCollectivesMustAgree) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  const auto preparing = [&](const PrepareOptions& on_rank_0) {
    return [&] { accelerator.prepare(empty(), rank == 0 ? on_rank_0 : PrepareOptions{}); };
  };
  const std::string subject = "the options of prepare() must be the same";
  EXPECT_THAT(preparing({.weights = "some"}), fails_with(subject, "no weights"));
  EXPECT_THAT(preparing({.load_mode = LoadMode::kRank0}), fails_with(subject, "load mode"));
  EXPECT_THAT(preparing({.broadcast_buffers = false}), fails_with(subject, "broadcast_buffers"));
}

TEST_F(Weights, ASaveRemovesWhatAKilledOneLeft) {
  const std::filesystem::path path = folder();
  if (rank == 0) {
    for (const char* name : {"model.safetensors.77.partial", "notes.77.partial"}) {
      write_file(path / name, "");
    }
  }
  accelerator.save_model(nn::Linear(2, 2), path);
  EXPECT_FALSE(std::filesystem::exists(path / "model.safetensors.77.partial"));
  EXPECT_TRUE(std::filesystem::exists(path / "notes.77.partial"));
}

TEST_F(Weights, TypesConvertAndNamesChangeOnTheWay) {
  TensorMap file = {{"extra.mask", torch::ones({2})}};
  for (auto& [name, tensor] : stored) {
    file["module." + name] = tensor.to(tensor.is_floating_point() ? torch::kBFloat16 : torch::kInt);
    tensor = file["module." + name].to(tensor.dtype());
  }
  const auto path = write_checkpoint(file);
  for (const LoadMode mode : {LoadMode::kRank0, LoadMode::kSliced}) {
    const auto model = empty();
    accelerator.prepare(
        model, {.weights = path,
                .load_mode = mode,
                .rename = [](const std::string& name) { return name.substr(name.find('.') + 1); },
                .ignore = {"mask"}});
    expect_close(state_of(*model), stored, 0);
  }
}

TEST_F(Weights, WhatNoCheckpointSuppliesIsRankZerosReplay) {
  // One process replays each tensor by itself; the ranks must end up with just that.
  const TensorMap replayed = [] {
    const auto alone = empty(0);
    for (const Tensor& parameter : alone->parameters()) parameter.set_requires_grad(false);
    TensorMap state = state_of(*alone);
    for (auto& [name, tensor] : state) tensor = tensor * 1;
    return state;
  }();
  const auto fresh = empty(rank);
  accelerator.prepare(fresh);
  expect_close(state_of(*fresh), replayed, 0);

  TensorMap expected = stored;
  for (const char* name : {"heads.b.weight", "large"}) {
    stored.erase(name);
    expected[name] = replayed.at(name);
  }
  const auto partly_new = empty(rank);
  accelerator.prepare(
      partly_new, {.weights = write_checkpoint(stored), .allow_missing = {"heads.b.*", "large"}});
  expect_close(state_of(*partly_new), expected, 0);
}

TEST_F(Weights, MismatchesAreNamedOnEveryRankBeforeAnythingChanges) {
  stored.erase("blocks.1.bias");
  stored.erase("heads.c.weight");
  stored["surplus"] = torch::ones({1});
  stored["heads.a.weight"] = stored["heads.a.weight"].t();
  stored["blocks.2.weight"] = stored["blocks.2.weight"].to(torch::kChar);
  const auto path = write_checkpoint(stored);
  const auto model = seeded<Loadable>(9);
  for (const LoadMode mode : {LoadMode::kRank0, LoadMode::kSliced}) {
    const PrepareOptions options{.weights = path, .load_mode = mode};
    EXPECT_THAT(
        [&] { accelerator.prepare(model, options); },
        fails_with("missing from the checkpoint: blocks.1.bias, heads.c.weight",
                   "unexpected in the checkpoint: surplus",
                   "heads.a.weight is float32 [17, 3] in the checkpoint, but float32 [3, 17]",
                   "blocks.2.weight is int8"));
  }
  expect_close(state_of(*model), state_of(*seeded<Loadable>(9)), 0);
}

TEST_F(Weights, AMissingBufferIsRefusedUnlessPythonDoesNotSaveIt) {
  struct Tabled : nn::Module {
    nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(2));
    Tensor inv_freq = register_buffer("inv_freq", torch::arange(3.0));
    Tensor late = register_buffer("late", torch::empty({0}));
  };
  TensorMap file = state_of(Tabled());
  file["norm.running_mean"].fill_(3);
  const TensorMap expected = file;
  for (const char* name : {"norm.num_batches_tracked", "inv_freq", "late"}) file.erase(name);
  const auto model = std::make_shared<Tabled>();
  accelerator.prepare(model, {.weights = write_checkpoint(file)});
  expect_close(state_of(*model), expected, 0);
  file.erase("norm.running_var");
  const auto path = write_checkpoint(file);
  EXPECT_THAT([&] { accelerator.prepare(std::make_shared<Tabled>(), {.weights = path}); },
              fails_with("missing from the checkpoint: norm.running_var\n", "allow_missing"));
}

TEST_F(Weights, ThousandsOfMismatchesTakeAFewLines) {
  TensorMap file;
  const Tensor one = torch::ones({1});
  for (int i = 0; i < 3'000; ++i) file["other." + std::to_string(i)] = one;
  const auto path = write_checkpoint(file);
  EXPECT_THAT([&] { accelerator.prepare(empty(), {.weights = path}); },
              testing::ThrowsMessage<Error>(testing::AllOf(
                  mentions("other.0", "and 2994 more"),
                  testing::ResultOf([](const std::string& text) { return text.size(); },
                                    testing::Lt(1000U)))));
}

TEST_F(Weights, AFlippedByteIsRefusedOnEveryRoute) {
  struct Lone : nn::Module {
    Tensor weight = register_parameter("weight", torch::arange(6.0).view({2, 3}));
  };
  const Tensor values = Lone().weight.detach();
  const std::string pattern(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  const auto write_flipped = [&](const std::filesystem::path& from,
                                 const std::filesystem::path& to) {
    std::string bytes = read_file(from);
    bytes.at(bytes.find(pattern) + 5) ^= 1;
    write_file(to, bytes);
  };
  const auto loading = [&](const std::filesystem::path& path, LoadMode mode) {
    return [=, this] {
      accelerator.prepare(std::make_shared<Lone>(), {.weights = path, .load_mode = mode});
    };
  };
  const auto path = folder();
  const auto sound = source_file("tests/fixtures/pytorch/gpu.bin");
  std::filesystem::path saved;
  {
    Settings& settings = detail::Job::of_this_process().settings;
    const auto usual = std::exchange(settings.fsdp_state_dict_type, StateDictType::kFull);
    Accelerator whole;
    settings.fsdp_state_dict_type = usual;
    whole.prepare(std::make_shared<Lone>());
    saved = whole.save_state(path / "checkpoints");
  }
  EXPECT_NO_THROW(loading(saved, LoadMode::kAuto)());
  if (rank == 0) {
    write_flipped(sound, path / "pytorch_model.bin");
    write_flipped(saved / "model.safetensors", saved / "model.safetensors");
  }
  accelerator.wait_for_everyone();
  for (const auto& weights : {path, saved}) {
    const auto refuses = fails_with("is damaged", "checksum");
    for (const LoadMode mode : {LoadMode::kAuto, LoadMode::kRank0, LoadMode::kSliced}) {
      EXPECT_THAT(loading(weights, mode), refuses);
    }
    EXPECT_THAT([&] { load_tensors(weights); }, refuses);
    EXPECT_THAT(
        [&] {
          load_checkpoint_and_dispatch(std::make_shared<Lone>(), {{"", "disk"}},
                                       {.weights = weights});
        },
        refuses);
  }
}

TEST_F(Weights, TiedWeightsThatDifferInTheFileAreRefused) {
  stored["blocks.3.weight"][16][16] += 1;
  const auto path = write_checkpoint(stored);
  EXPECT_THAT([&] { accelerator.prepare(empty(), {.weights = path}); },
              fails_with("blocks.0.weight", "blocks.3.weight", "tied"));
}

TEST_F(Weights, ModelsThatDifferBetweenRanksAreRefused) {
  if (ranks == 1) GTEST_SKIP() << "needs two ranks";
  const nn::Linear layer(rank == 1 ? 3 : 2, rank == 1 ? 2 : 3);
  EXPECT_THAT([&] { accelerator.prepare(layer); },
              fails_with("rank 0 has weight float32 [3, 2]", "rank 1 has weight float32 [2, 3]"));
}

TEST_F(Weights, SavingInShardsOrInOneFileReplacesWhatWasThere) {
  const auto model = seeded<Loadable>();
  accelerator.prepare(model);
  stored.erase("blocks.3.weight");
  const auto path = folder() / "new" / "model";

  accelerator.save_model(model, path, {.dtype = torch::kHalf});
  EXPECT_TRUE(same(load_tensors(path).at("large"), stored.at("large").to(torch::kHalf)));
  if (rank == 0) write_file(path / "notes.txt", "the user's own");
  accelerator.save_model(model, path, {.max_shard_bytes = 1'000'000});
  expect_close(load_tensors(path), stored, 0);
  EXPECT_THAT(names_in(path),
              testing::UnorderedElementsAre(
                  "model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors",
                  "model-00003-of-00003.safetensors", "model.safetensors.index.json", "notes.txt"));
  const auto loaded = empty();
  accelerator.prepare(loaded, {.weights = path});
  expect_close(state_of(*loaded), state_of(*model), 0);

  accelerator.save_model(model, path);
  EXPECT_THAT(names_in(path), testing::UnorderedElementsAre("model.safetensors", "notes.txt"));
}

TEST_F(Weights, AFailedSaveReachesEveryRankAndSparesTheOldModel) {
  const auto model = seeded<Loadable>(9);
  accelerator.prepare(model);
  const auto path = write_checkpoint(stored);
  // A limit on file size stands in for a disk that fills up halfway.
  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{10'000'000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THAT([&] { accelerator.save_model(model, path); },
              fails_with("cannot write", "model.safetensors"));
  ::setrlimit(RLIMIT_FSIZE, &usual);
  // At once, because any rank that has the error may end the job.
  EXPECT_THAT(names_in(path), testing::ElementsAre("model.safetensors"));
  expect_close(load_tensors(path), stored, 0);
}

}  // namespace
}  // namespace muster::test
