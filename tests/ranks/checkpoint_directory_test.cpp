// How a folder of checkpoints is kept through pruning, errors, crashes and damage.

#include <fmt/format.h>

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <csignal>

#include "base/descriptor.h"
#include "tests/ranks/state.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

using ToolkitDirectory = ToolkitState;

TEST_P(ToolkitDirectory, OnlyItsOwnOldestCheckpointsArePruned) {
  const Twins<Vector> twins(accelerator);
  const fs::path directory = folder();
  on_rank_0([&] {
    for (const char* name : {"notes.txt", "checkpoint-1x/a", "checkpoint-007/a",
                             "checkpoint-20/trainer_state.json", ".muster-1f.partial/a"}) {
      write_file(directory / name, "text");
    }
  });
  for (std::uint64_t step = 0; step < 12; ++step) {
    const fs::path path = accelerator.save_state(directory / "", {.step = step, .total_limit = 3});
    if (step == 2) on_rank_0([&] { write_file(path / "scores.txt", "text"); });
  }
  EXPECT_THAT(names_on(directory),
              ElementsAre("checkpoint-007", "checkpoint-10", "checkpoint-11", "checkpoint-1x",
                          "checkpoint-2", "checkpoint-20", "checkpoint-9", "notes.txt"));
  EXPECT_THAT(names_on(directory / "checkpoint-2"), ElementsAre("scores.txt"));
  EXPECT_THAT([&] { accelerator.save_state(directory, {.step = 20}); },
              fails_with("checkpoint-20", "no checkpoint of Muster's"));
  EXPECT_EQ(accelerator.load_state(directory), 11U);

  // An earlier step costs no later one its place, but a restart goes on from the last save.
  accelerator.save_state(directory, {.step = 10, .total_limit = 1});
  EXPECT_FALSE(fs::exists(directory / "checkpoint-9"));
  EXPECT_EQ(accelerator.load_state(directory / "checkpoint-11"), 11U);
  EXPECT_EQ(accelerator.load_state(directory), 10U);
}

TEST_P(ToolkitDirectory, ARestartFollowsTheRunsOwnLineAndLosesNoOther) {
  Twins<Net> twins(accelerator);
  const fs::path directory = folder();
  int batch = 0;
  const auto go_to = [&](std::uint64_t step, std::size_t limit = 0) {
    train(twins, batch++);
    accelerator.save_state(directory,
                           {.step = step, .total_limit = limit, .asynchronous = step > 200});
    return state_of(*twins.model);
  };
  const auto expect_loaded = [&](const fs::path& path, std::uint64_t step, const TensorMap& state) {
    EXPECT_EQ(accelerator.load_state(path), step);
    expect_close(state_of(*twins.model), state, 0);
  };
  go_to(100);
  const TensorMap at_180 = go_to(180);
  const TensorMap at_200 = go_to(200);
  accelerator.load_state(directory / "checkpoint-100");
  expect_loaded(directory, 200, at_200);  // Looking at one changes nothing.

  accelerator.load_state(directory / "checkpoint-100");
  const TensorMap at_150 = go_to(150);
  expect_loaded(directory, 150, at_150);
  go_to(190);
  on_rank_0([&] { write_file(directory / "checkpoint-190/muster-checkpoint.json", "{"); });
  expect_loaded(directory, 150, at_150);

  go_to(200, 1);
  expect_loaded(directory, 250, go_to(250, 1));
  const std::vector<std::string> names = names_on(directory);
  ASSERT_THAT(names,
              ElementsAre("abandoned-checkpoints.txt", "checkpoint-180",
                          testing::StartsWith("checkpoint-200.abandoned-"), "checkpoint-250"));
  expect_loaded(directory / "checkpoint-180", 180, at_180);
  expect_loaded(directory / names[2], 200, at_200);

  // And back to the first line, whose checkpoints count again.
  expect_loaded(directory, 210, go_to(210, 1));
  EXPECT_THAT(names_on(directory),
              ElementsAre(names[0], names[2], "checkpoint-210", "checkpoint-250"));
}

TEST_P(ToolkitDirectory, ASaveThatIsUnderWayIsFinishedWhenTheAcceleratorEnds) {
  for (const bool shares_disk : {true, false}) {
    const fs::path disk = folder() / (shares_disk ? "all" : std::to_string((rank + 1) / 2));
    TensorMap saved;
    {
      Twins<Net> twins(accelerator);
      accelerator.save_state(disk);
      train(twins, 0);
      saved = state_of(*twins.model);
      accelerator.save_state(disk, {.total_limit = 1, .asynchronous = true});
      accelerator = Accelerator();
    }
    if (shares_disk) {
      EXPECT_TRUE(fs::exists(disk / "checkpoint-1"));
      accelerator.wait_for_everyone();
      EXPECT_THAT(names_in(disk), ElementsAre("checkpoint-1"));
    } else if (ranks > 1) {
      EXPECT_THAT(names_on(disk), ElementsAre("checkpoint-0", "checkpoint-1"));
    }
    const Twins<Net> fresh(accelerator, decaying_sgd(), 1);
    EXPECT_EQ(accelerator.load_state(disk), 1U);
    expect_close(state_of(*fresh.model), saved, 0);
    renew();
  }
}

TEST_P(ToolkitDirectory, AFolderHasOneJobAtATime) {
  const fs::path directory = folder() / "new";
  const auto lock_as_another_job = [&] {
    Descriptor file(::open((directory / ".muster-lock").c_str(), O_RDWR | O_CREAT, 0600));
    return ::flock(file.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(file) : Descriptor();
  };
  {
    const Twins<Vector> first(accelerator);
    EXPECT_EQ(accelerator.load_state_if_any(directory), std::nullopt);
    EXPECT_FALSE(lock_as_another_job());
    accelerator.save_state(directory);
    // It is the same job.
    Accelerator second;
    const Twins<Vector> its(second);
    EXPECT_EQ(second.load_state(directory), 0U);
  }
  renew();
  Descriptor other;
  on_rank_0([&] {
    other = lock_as_another_job();
    EXPECT_TRUE(other);
  });
  const Twins<Vector> twins(accelerator);
  EXPECT_THAT([&] { accelerator.load_state_if_any(directory); },
              fails_with(directory.string(), "another job"));
  EXPECT_EQ(accelerator.load_state(directory / "checkpoint-0"), 0U);
  EXPECT_THAT([&] { accelerator.save_state(directory); }, fails_with("another job"));
  on_rank_0([&] { merge_weights(directory, directory.parent_path() / "merged"); });
  other.close();  // As by a crash, which leaves the file.
  EXPECT_EQ(accelerator.load_state(directory), 0U);
}

// A link that is there makes the ranks act as on a file system with no locks.
TEST_P(ToolkitDirectory, AnOwnersLinkHoldsUntilItsProcessIsKnownToHaveEnded) {
  const fs::path directory = folder();
  const fs::path link = directory / ".muster-owner";
  const auto plant = [&](const std::string& owner) {
    on_rank_0([&] {
      fs::remove(link);
      fs::create_symlink(owner, link);
    });
  };
  const std::string here =
      fmt::format("{},{}", lines_of(read_file("/proc/sys/kernel/hostname")).front(),
                  fs::read_symlink("/proc/self/ns/pid").string());
  const std::string status = read_file(fmt::format("/proc/{}/stat", ::getppid()));
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string started;
  for (int field = 3; field <= 22; ++field) fields >> started;
  {
    const Twins<Vector> twins(accelerator);
    for (const std::string& owner :
         {std::string("elsewhere 1 1"), fmt::format("{} {} {}", here, ::getppid(), started)}) {
      plant(owner);
      EXPECT_THAT([&] { accelerator.load_state_if_any(directory); },
                  fails_with("another job", link.string()));
    }
    plant(fmt::format("{} {} 0{}", here, ::getppid(),
                      started));  // An earlier process of that number.
    for (const std::uint64_t step : {1, 2}) accelerator.save_state(directory, {.step = step});
    EXPECT_TRUE(fs::is_symlink(link));
    accelerator.wait_for_everyone();
  }
  renew();
  accelerator.wait_for_everyone();
  EXPECT_THAT(names_on(directory), ElementsAre("checkpoint-1", "checkpoint-2"));
}

TEST_P(ToolkitDirectory, AWriteErrorOnOneRankReachesAllAndLosesNothing) {
  Twins<Net> twins(accelerator);
  const fs::path directory = folder();
  train(twins, 0);
  accelerator.save_state(directory);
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
      accelerator.save_state(directory,
                             {.step = step, .total_limit = 1, .asynchronous = step == 2});
      accelerator.wait_for_save();
    };
    EXPECT_THAT(save, fails_with("was not saved", "File too large", "safetensors"));
    // At once, because any rank that has the error may end the job.
    EXPECT_THAT(names_on(directory), ElementsAre("checkpoint-1"));
  }
  std::signal(SIGXFSZ, handler);
  accelerator.load_state(directory);
  expect_close(state_of(*twins.model), saved, 0);
}

TEST_P(ToolkitDirectory, DamageIsNamedAndTheOneBeforeIsLoaded) {
  Twins<Net> twins(accelerator);
  const fs::path directory = folder();
  train(twins, 0);
  accelerator.save_state(directory);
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
      const fs::path newer = accelerator.save_state(directory, {.total_limit = 2});
      on_rank_0([&] { harm(newer / file); });
      train(twins, 2);
      const TensorMap present = state_of(*twins.model);
      EXPECT_THAT([&] { accelerator.load_state(newer); },
                  fails_with("checkpoint-2 is damaged", file));
      expect_close(state_of(*twins.model), present, 0);
      EXPECT_EQ(accelerator.load_state(directory), 1U);
      expect_close(state_of(*twins.model), older, 0);
    }
  }
  // The damaged one does not count as one of the two.
  accelerator.save_state(directory, {.step = 3, .total_limit = 2});
  EXPECT_EQ(accelerator.load_state(directory / "checkpoint-1"), 1U);
  on_rank_0([&] {
    for (const char* name : {"checkpoint-1", "checkpoint-3"}) cut(directory / name / moments);
  });
  EXPECT_THAT([&] { accelerator.load_state_if_any(directory); },
              fails_with("checkpoint-1 is damaged", "no older one"));
}

TEST_P(ToolkitDirectory, ACrashWhileOneIsReplacedLeavesItLoadable) {
  const Twins<Net> twins(accelerator);
  const fs::path directory = folder();
  const fs::path path = accelerator.save_state(directory, {.step = 5});
  on_rank_0([&] { fs::rename(path, directory / "checkpoint-5.replaced"); });
  EXPECT_EQ(accelerator.load_state(directory), 5U);
  accelerator.save_state(directory, {.step = 5});
  EXPECT_THAT(names_on(directory), ElementsAre("checkpoint-5"));
}

TEST_P(ToolkitDirectory, ACrashBetweenTwoDisksRenamesLeavesItLoadable) {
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
  EXPECT_THAT(names_on(disk), ElementsAre("checkpoint-1"));
}

TEST_P(ToolkitDirectory, NothingIsSavedOverACheckpointOrOverAnotherRun) {
  const fs::path directory = folder();
  const fs::path path = directory / "checkpoint-1";
  {
    const Twins<Vector> earlier(accelerator);
    accelerator.save_state(directory, {.step = 1});
    EXPECT_THAT([&] { accelerator.save_state(path); }, fails_with("is a checkpoint itself"));
    EXPECT_THAT([&] { accelerator.save_model(earlier.model, path); },
                fails_with("is a checkpoint itself"));
  }
  renew();
  const Twins<Vector> later(accelerator);
  EXPECT_THAT([&] { accelerator.save_state(directory, {.step = 2, .total_limit = 1}); },
              fails_with("checkpoint-1 is from another run", ".overwrite"));
  accelerator.wait_for_everyone();
  EXPECT_THAT(names_on(directory), ElementsAre("checkpoint-1"));
  accelerator.load_state(directory);
  accelerator.save_state(directory, {.step = 2, .total_limit = 1});
  EXPECT_THAT(names_on(directory), ElementsAre("checkpoint-2"));
}

TEST_P(ToolkitDirectory, ADamagedOneIsPrunedWhole) {
  settings.fsdp_state_dict_type = StateDictType::kFull;
  renew();
  const Twins<Vector> twins(accelerator);
  const fs::path directory = folder();
  const fs::path path = accelerator.save_state(directory);
  on_rank_0([&] { write_file(path / "muster-checkpoint.json", "{"); });
  accelerator.save_state(directory, {.step = 1, .total_limit = 1});
  EXPECT_THAT(names_on(directory), ElementsAre("checkpoint-1"));
}

TEST_P(ToolkitDirectory, ABrokenLinkIsNoFreshStart) {
  const Twins<Vector> twins(accelerator);
  const fs::path directory = folder();
  on_rank_0([&] { fs::create_symlink(directory / "unmounted", directory / "checkpoint-7"); });
  for (const fs::path& path :
       {directory, directory / "checkpoint-7", directory / "checkpoint-7/below"}) {
    EXPECT_THAT([&] { accelerator.load_state_if_any(path); },
                fails_with("unmounted, which does not exist"));
  }
}

INSTANTIATE_TEST_SUITE_P(, ToolkitDirectory, testing::Values("full"), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
