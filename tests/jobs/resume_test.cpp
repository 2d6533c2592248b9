#include <ATen/Version.h>
#include <fmt/format.h>

#include <csignal>
#include <random>
#include <regex>
#include <thread>

#include "base/network.h"
#include "base/text.h"
#include "tests/jobs/train.h"
#include "tests/support/source_tree.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;

class Resume : public Train {
 protected:
  Command resuming(std::int64_t steps, const Command& flags = {}) const {
    return train(Command{"--checkpoint-dir", directory, "--resume", "--steps",
                         std::to_string(steps), "--warmup-steps", "5"} +
                 flags);
  }
  Command straight(std::int64_t steps, const Command& flags = {}) const {
    return train(Command{"--steps", std::to_string(steps), "--warmup-steps", "5"} + flags);
  }

  /// The last number that follows `words`, or 0.
  static std::int64_t last_number(const std::string& text, const std::string& words) {
    const std::regex pattern(words + R"((\d+))");
    std::int64_t number = 0;
    for (std::sregex_iterator match(text.begin(), text.end(), pattern), end; match != end;
         ++match) {
      number = std::stoll((*match)[1]);
    }
    return number;
  }
  static std::int64_t last_saved(const std::string& out) {
    return last_number(out, "saved .*checkpoint-");
  }

  static std::vector<pid_t> ranks_of(pid_t launcher) {
    std::vector<pid_t> ranks;
    std::istringstream children(read_file(fmt::format("/proc/{0}/task/{0}/children", launcher)));
    for (pid_t child = 0; children >> child;) {
      if (read_file(fmt::format("/proc/{}/comm", child)) == "muster-train\n") {
        ranks.push_back(child);
      }
    }
    return ranks;
  }

  const std::string directory = folder / "checkpoints";
  const Command noisy = share(2) + Command{"--dropout", "0.1"};
};

TEST_F(Resume, Int4FromNoFileGoesOnWithAnotherKindOfProcessor) {
  const Command quantized = {"--lora-rank=2", "--merge-lora", "--quantize=int4",
                             fmt::format("--global-batch-size={}", kGlobalBatch)};
  const Command plain_processor = {"env", "ATEN_CPU_CAPABILITY=default"};
  const torch::Tensor expected = losses_of(plain_processor + fsdp(2) + straight(4, quantized));
  for (const Command& start : {fsdp(3), launch(2), fsdp(2) + Command{"--pp-size", "2"}}) {
    fs::remove_all(directory);
    losses_of(plain_processor + fsdp(2) + resuming(2, quantized));
    EXPECT_TRUE(close(losses_of(start + resuming(4, quantized)), expected, 1e-5));
  }
}

TEST_F(Resume, RanksThatPackInt4InOtherOrdersAreRefused) {
  if (!at::get_cpu_capability().starts_with("AVX")) GTEST_SKIP() << "the processor has one order";
  const Command by_rank = {
      "sh", "-c", R"([ $RANK = 0 ] && kind=avx2; ATEN_CPU_CAPABILITY=${kind:-default} exec "$@")",
      "sh"};
  const Outcome job =
      run(fsdp(2) + by_rank + straight(1, {"--lora-rank=2", "--merge-lora", "--quantize=int4"}));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, mentions("int4 for a processor", "ATEN_CPU_CAPABILITY"));
}

TEST_F(Resume, WeightsThatAreNotFiniteAreNotSaved) {
  // No row reaches the last position, so the loss stays finite.
  save_tensors({{"input_ids", oracle.run.at("ids").narrow(1, 0, 4).contiguous()}}, data);
  TensorMap broken = oracle.before;
  torch::Tensor& positions = broken.at("transformer.wpe.weight");
  positions = positions.clone();
  positions[-1][0] = std::numeric_limits<float>::quiet_NaN();
  save_tensors(broken, weights);
  for (const Command& start : {launch(2), fsdp(2)}) {
    for (const Command& job : {resuming(9, {"--checkpoint-every", "2"}), straight(2)}) {
      const Outcome diverged = run(start + job);
      EXPECT_EQ(diverged.status, 1);
      EXPECT_THAT(diverged.err, mentions("some weights are not finite at step 2"));
      EXPECT_FALSE(fs::exists(fs::path(directory) / "checkpoint-2"));
      EXPECT_FALSE(fs::exists(folder / "out/model.safetensors"));
    }
  }
}

TEST_F(Resume, ASaveThatIsUnderWayOutlivesADivergence) {
  const Command flags = {"--lr", "1e12", "--checkpoint-every", "1", "--async-save"};
  const Outcome diverged = run(fsdp(2) + resuming(9, flags));
  EXPECT_EQ(diverged.status, 1);
  const std::int64_t step = last_number(diverged.err, "at step ");
  EXPECT_GT(step, 1) << diverged.err;
  EXPECT_TRUE(fs::exists(fs::path(directory) / fmt::format("checkpoint-{}", step - 1)));
}

TEST_F(Resume, OnAnotherLayoutLosesAndRepeatsNoRow) {
  const torch::Tensor expected = losses_of(straight(14, share(1)));
  const TensorMap weights_at_the_end = load_tensors(folder / "out");
  losses_of(fsdp(2) + resuming(2, share(2)));
  const Outcome alone = run(resuming(4, share(1)));
  EXPECT_THAT(alone.err, mentions("from 2 ranks and this job has 1", "reseeded"));
  losses_of(fsdp(3) + Command{"--fsdp-state-dict-type", "FULL_STATE_DICT"} + resuming(6, share(3)));
  losses_of(launch(2) + Command{"--gradient-accumulation-steps", "2"} +
            resuming(9, share(4) + Command{"--async-save"}));
  EXPECT_TRUE(close(losses_of(fsdp(4) + resuming(14, share(4))), expected, kParityTolerance));
  expect_close(load_tensors(folder / "out"), weights_at_the_end, kParityTolerance);

  const Outcome merged = run({program("muster"), "merge-weights", directory, folder / "merged",
                              "--max_shard_size", "100KB"});
  EXPECT_EQ(merged.status, 0) << merged.err;
  EXPECT_TRUE(fs::exists(folder / "merged/model.safetensors.index.json"));
  expect_close(load_tensors(folder / "merged"), load_tensors(folder / "out"), 0);
  EXPECT_THAT(run({program("muster"), "merge-weights", folder / "model", folder / "merged"}).err,
              mentions("holds no checkpoint"));
  EXPECT_THAT(run(resuming(3)).err, mentions("at step 14, past --steps 3"));
}

TEST_F(Resume, AnEarlierRunIsNeitherOverwrittenNorNestedIn) {
  const Command saving = {"--checkpoint-every", "2"};
  const torch::Tensor expected = losses_of(resuming(6, saving));
  EXPECT_THAT(run(straight(6, {"--checkpoint-dir", directory})).err,
              mentions("earlier run", "--resume"));
  const std::string second = directory + "/checkpoint-2";
  EXPECT_THAT(run(straight(6, {"--checkpoint-dir", second, "--resume"})).err,
              mentions("--resume-from"));
  EXPECT_TRUE(same(losses_of(straight(6, {"--resume-from", second, "--checkpoint-dir", directory})),
                   expected));
  losses_of(resuming(7, {"--lr", "0.125"}));
  EXPECT_THAT(lines_of(read_file(folder / "metrics")).back(), mentions("0.125"));
}

TEST_F(Resume, TheLaunchersClippingMustNotBeLeftOut) {
  losses_of(Command{"env", "MUSTER_GRADIENT_CLIPPING=0.5"} + resuming(2));
  EXPECT_THAT(run(resuming(3)).err, mentions("--gradient-clipping was 0.5, and is not set"));
  losses_of(Command{"env", "MUSTER_GRADIENT_CLIPPING=0.25"} + resuming(3));
}

TEST_F(Resume, NorMustItsPrecision) {
  losses_of(Command{"env", "MUSTER_MIXED_PRECISION=bf16"} + resuming(2));
  EXPECT_THAT(run(resuming(3)).err, mentions("--mixed-precision was bf16, and is not set"));
  EXPECT_EQ(losses_of(resuming(3, {"--allow-changes"})).numel(), 3);
}

TEST_F(Resume, AnotherRunIsRefusedUnlessAFlagSaysSo) {
  const Command rate = {"--lr", "0.001"};
  losses_of(resuming(2, rate));
  EXPECT_THAT(run(resuming(3)).err, mentions("--lr was 0.001, and is 0.0001", "--allow-changes"));
  EXPECT_THAT(run(resuming(3, rate + Command{"--no-shuffle", "--batch-size", "4"})).err,
              mentions("--shuffle was true", "global batch", "was 8, and is 4"));
  auto config = nlohmann::json::parse(kGpt2Json);
  config["layer_norm_epsilon"] = 0.5;
  write_file(folder / "model/config.json", config.dump());
  EXPECT_THAT(run(resuming(3, rate)).err, mentions("layer_norm_epsilon"));
  EXPECT_THAT(read_file(directory + "/model-files/config.json"),
              testing::AllOf(mentions("GPT2LMHeadModel"), testing::Not(mentions("epsilon"))));
  write_file(folder / "model/config.json", kGpt2Json);

  const torch::Tensor ids = oracle.run.at("ids").flip(0);
  save_tensors({{"input_ids", ids}}, data);
  EXPECT_THAT(run(resuming(3, rate)).err, mentions("--data was"));
  EXPECT_EQ(logged_losses().numel(), 2);
  save_tensors({{"input_ids", ids.slice(0, 0, 5)}}, data);
  EXPECT_THAT(run(resuming(3, rate)).err, mentions("--allow-changes"));
  EXPECT_EQ(losses_of(resuming(3, rate + Command{"--allow-changes"})).numel(), 3);
  EXPECT_EQ(losses_of(resuming(4, rate)).numel(), 4);
}

TEST_F(Resume, CtrlCSavesAndEndsTheRun) {
  Subprocess job(resuming(1'000'000));
  ASSERT_TRUE(eventually([&] { return job.out().find("loss") != std::string::npos; })) << job.err();
  ::kill(job.pid(), SIGINT);
  const Outcome ended = job.wait();
  EXPECT_GT(last_saved(ended.out), 0);
  EXPECT_EQ(last_number(ended.out, "stopping after step "), last_saved(ended.out));
}

TEST_F(Resume, IsRefusedWithNoStepsInsteadOfSavingTheFirstWeights) {
  EXPECT_THAT(run(straight(0, {"--resume-from", directory})).err,
              mentions("--steps 0", "merge-weights"));
}

// `KILLS=200` makes it thorough.
TEST_F(Resume, KillsAtRandomMomentsLoseNoCheckpoint) {
  const int kills = integer_variable("KILLS", 1, 100'000).value_or(6);
  std::mt19937 random(std::random_device{}());
  std::int64_t reported = 0;
  int interrupted_saves = 0;
  for (int kill = 0; kill < kills; ++kill) {
    const Command saving = {"--checkpoint-every", "1", "--keep-checkpoints", "1"};
    Subprocess job(
        fsdp(2) + resuming(1'000'000,
                           noisy + saving + (kill % 3 == 2 ? Command{"--async-save"} : Command{})));
    ASSERT_TRUE(eventually([&] { return job.out().find("step ") != std::string::npos; }))
        << job.err();
    const std::vector<pid_t> ranks = ranks_of(job.pid());
    ASSERT_EQ(ranks.size(), 2U);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 150'000));
    ::kill(std::array{ranks[0], ranks[1], job.pid()}.at(random() % 3), SIGKILL);
    const Outcome killed = job.wait();
    ASSERT_TRUE(eventually([&] { return std::ranges::none_of(ranks, is_running); }));
    ASSERT_GE(last_number(killed.out, "resuming after step "), reported) << killed.out;
    ASSERT_THAT(killed.err, testing::Not(mentions("damaged")));
    reported = std::max(reported, last_saved(killed.out));
    interrupted_saves +=
        std::ranges::any_of(
            fs::directory_iterator(directory),
            [](const fs::path& entry) { return entry.filename().string().ends_with(".partial"); })
            ? 1
            : 0;
  }
  const std::int64_t steps = reported + 10;
  const torch::Tensor losses = losses_of(fsdp(2) + resuming(steps, noisy));
  const TensorMap trained = load_tensors(folder / "out");
  EXPECT_TRUE(same(losses, losses_of(fsdp(2) + straight(steps, noisy))));
  expect_close(trained, load_tensors(folder / "out"), 0);
  std::cout << interrupted_saves << " of " << kills << " kills fell inside a save, over " << steps
            << " steps\n";
}

TEST_F(Resume, AWarningSavesAndEndsTheRun) {
  std::int64_t reached = 0;
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    Subprocess job(fsdp(2) + Command{"--grace-period", "40"} + resuming(1'000'000, noisy));
    ASSERT_TRUE(eventually([&] { return job.out().find("loss") != std::string::npos; }))
        << job.err();
    ::kill(job.pid(), signal);
    const Outcome ended = job.wait();
    EXPECT_EQ(ended.status, signal == SIGUSR1 ? 0 : 128 + signal) << ended.err;
    EXPECT_EQ(last_number(ended.out, "resuming after step "), reached);
    EXPECT_GT(last_saved(ended.out), reached);
    reached = last_saved(ended.out);
    EXPECT_EQ(last_number(ended.out, "stopping after step "), reached);
    EXPECT_EQ(std::ssize(lines_of(read_file(folder / "metrics"))), reached);
    EXPECT_FALSE(fs::exists(folder / "out/model.safetensors"));
  }
}

TEST_F(Resume, ASecondJobInTheFolderIsRefusedAtItsStart) {
  Subprocess job(launch(2) + resuming(1'000'000, share(2)));
  ASSERT_TRUE(eventually([&] { return job.out().find("loss") != std::string::npos; })) << job.err();
  const Outcome second = run(resuming(2));
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.err, mentions(directory, "another job"));
  ::kill(ranks_of(job.pid()).back(), SIGKILL);
  job.wait();
  EXPECT_EQ(run(resuming(2)).status, 0);
}

TEST_F(Resume, AKilledRankCostsOnlyTheStepsSinceTheLastSave) {
  const torch::Tensor expected = losses_of(launch(2) + straight(60, noisy));
  Subprocess job(launch(2) + Command{"--max-restarts", "1"} +
                 resuming(60, noisy + Command{"--checkpoint-every", "3"}));
  ASSERT_TRUE(eventually([&] { return last_saved(job.out()) > 0; })) << job.err();
  const std::int64_t saved = last_saved(job.out());
  ::kill(ranks_of(job.pid()).back(), SIGKILL);
  const Outcome ended = job.wait();
  EXPECT_EQ(ended.status, 0) << ended.err;
  EXPECT_GE(last_number(ended.out, "resuming after step "), saved);
  EXPECT_TRUE(same(logged_losses(), expected));
}

TEST_F(Resume, TwoMachinesThatShareAFolderLeaveOneCheckpoint) {
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const auto machine = [&](int rank) {
    return launch_machine(rank, 2, 2, Address::local_end(reservation).port()) +
           resuming(20, share(2) + Command{"--checkpoint-every", "1", "--keep-checkpoints", "1"});
  };
  Subprocess second(machine(1));
  for (const Outcome& job : {run(machine(0)), second.wait()}) {
    EXPECT_EQ(job.status, 0);
    EXPECT_THAT(job.err, testing::Not(mentions("cannot")));
  }
  EXPECT_EQ(std::ranges::count_if(fs::directory_iterator(directory),
                                  [](const fs::directory_entry& entry) {
                                    return entry.is_directory() &&
                                           entry.path().filename() != "model-files";
                                  }),
            1);
  EXPECT_THAT(run(resuming(20)).out, mentions("resuming after step 20"));
}

// Every release must pass this with the files as they are. Their README tells how they were made.
TEST_F(Resume, FromFormatVersion1) {
  const fs::path kept = source_file("tests/fixtures/checkpoint-version-1");
  for (const auto& [start, rows] : {std::pair(fsdp(2), "2"), std::pair(Command{}, "4")}) {
    fs::remove_all(directory);
    fs::copy(kept / "checkpoints", directory, fs::copy_options::recursive);
    fs::copy_file(kept / "metrics.jsonl", folder / "metrics", fs::copy_options::overwrite_existing);
    const torch::Tensor expected = logged_losses();
    const Command flags = {"--model", kept,   "--data", kept / "text.txt", "--seq-len",
                           "8",       "--lr", "0.01",   "--batch-size",    rows};
    const Outcome job = run(start + resuming(9, flags));
    EXPECT_THAT(job.out, mentions("resuming after step 3")) << job.err;
    EXPECT_TRUE(close(logged_losses(), expected, kParityTolerance));
  }
}

}  // namespace
}  // namespace muster::test
