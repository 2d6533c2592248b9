#include <nlohmann/json.hpp>

#include "settings/network.h"
#include "tests/oracle/experiment.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

class Train : public testing::Test {
 protected:
  Train() {
    write_file(folder / "model/config.json", kGpt2Json);
    save_tensors({{"input_ids", oracle.run.at("ids")}}, data);
  }

  Command train(const Command& flags = {}) const {
    return Command{
               program("muster-train"), "--model",  folder / "model", "--data", data, "--metrics",
               folder / "metrics",      "--output", folder / "out"} +
           flags;
  }
  static Command fsdp(int ranks) { return launch(ranks) + Command{"--use-fsdp"}; }
  static Command share(int ranks) { return {"--batch_size", std::to_string(kGlobalBatch / ranks)}; }

  /// Runs a job that must succeed.
  torch::Tensor losses_of(const Command& command) const {
    const Outcome job = run(command);
    EXPECT_EQ(job.status, 0) << job.err;
    std::vector<double> losses;
    for (const std::string& line : lines_of(read_file(folder / "metrics"))) {
      const auto step = nlohmann::json::parse(line);
      losses.push_back(step.at("loss"));
      EXPECT_EQ(step.at("step"), losses.size());
      EXPECT_GT(step.at("seconds"), 0);
    }
    return at::tensor(losses);
  }

  void expect_one_plain_message(const std::string& cause, const Command& flags = {}) const {
    const Outcome job = run(fsdp(3) + train(flags));
    EXPECT_EQ(job.status, 1);
    EXPECT_EQ(occurrences(job.err, cause), 1U) << job.err;
    EXPECT_THAT(job.err,
                testing::Not(testing::ContainsRegex("frame #|terminate called|Exception raised")));
  }

  const TempDir folder;
  const Record oracle = Record::load("gpt2_adamw");
  const std::string data = folder / "data.safetensors";
  const std::string weights = folder / "model/model.safetensors";
};

TEST_F(Train, MatchesThePlainProcessFromAFolderAsPublished) {
  TensorMap published = {{"h.0.attn.bias", torch::ones({1, 1, 19, 19})},
                         {"h.0.attn.masked_bias", torch::tensor(-1e4)}};
  for (const auto& [name, tensor] : oracle.before) {
    published[name.substr(name.find('.') + 1)] = tensor;
  }
  save_tensors(published, weights);
  const Command flags = {"--no-shuffle", "--lr", std::to_string(kLearningRate), "--max-grad-norm",
                         std::to_string(kMaxNorm)};
  for (const Command& command :
       {train(flags + share(1)), launch(3) + train(flags + share(3)),
        fsdp(4) + train(flags + share(4) + Command{"--load-mode", "rank0"})}) {
    EXPECT_TRUE(close(losses_of(command), oracle.run.at("losses"), kParityTolerance));
    expect_close(load_tensors(folder / "out"), oracle.after, kParityTolerance);
  }
}

TEST_F(Train, AndSoDoTwoLaunchers) {
  save_tensors(oracle.before, weights);
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const auto machine = [&](int rank) {
    return launch_machine(rank, 2, 4, Address::local_end(reservation).port()) +
           Command{"--use-fsdp"} +
           train(share(4) + Command{"--no-shuffle", "--max-grad-norm", std::to_string(kMaxNorm)});
  };
  Subprocess second(machine(1));
  EXPECT_TRUE(close(losses_of(machine(0)), oracle.run.at("losses"), kParityTolerance));
  EXPECT_EQ(second.wait().status, 0);
  expect_close(load_tensors(folder / "out"), oracle.after, kParityTolerance);
}

TEST_F(Train, BackEndsForCpusGiveTheSameBits) {
  if (cpu_backends().size() == 1) GTEST_SKIP() << "built without MPI";
  const auto trained = [&](const std::string& backend) {
    EXPECT_EQ(losses_of(fsdp(3) + Command{"--backend", backend} + train(share(3))).numel(), kSteps);
    return load_tensors(folder / "out");
  };
  expect_close(trained("mpi"), trained("shm"), 0);
}

TEST_F(Train, NewWeightsDependOnTheSeedAndNotOnTheRanks) {
  const auto drawn = [&](const Command& start, const std::string& seed) {
    EXPECT_EQ(losses_of(start + train({"--steps", "0", "--seed", seed})).numel(), 0);
    return load_tensors(folder / "out");
  };
  const TensorMap alone = drawn({}, "5");
  expect_close(drawn(fsdp(3), "5"), alone, 0);
  expect_close(drawn(launch(2), "5"), alone, 0);
  const char* name = "transformer.wte.weight";
  EXPECT_NEAR(alone.at(name).std().item<double>(), 0.02, 0.001);
  EXPECT_FALSE(close(drawn({}, "6").at(name), alone.at(name), 0.01));
}

TEST_F(Train, ShuffledPassesOverTextAreTheSameAtAnyRankCount) {
  std::string text;
  // Only bytes inside the small vocabulary. The rows do not fill their last batch.
  for (int i = 0; text.size() < 500; ++i) text += std::to_string(i * i) + " ABC\r\n";
  write_file(folder / "text.txt", text);
  const Command flags = {"--data", folder / "text.txt", "--seq-len", "16", "--steps", "8"};
  const torch::Tensor alone = losses_of(train(flags + share(1)));
  EXPECT_EQ(alone.numel(), 8);
  EXPECT_TRUE(close(losses_of(fsdp(3) + train(flags + share(3))), alone, kParityTolerance));
}

TEST_F(Train, EachLabelWeighsTheSameHoweverTheyFallOnTheRanks) {
  const torch::Tensor ids = oracle.run.at("ids").slice(0, 0, kGlobalBatch);
  const torch::Tensor labels = ids.clone();
  labels.slice(0, 0, kGlobalBatch / 2).slice(1, 2).fill_(-100);
  save_tensors({{"input_ids", ids.to(torch::kInt)}, {"labels", labels}}, data);
  save_tensors(oracle.before, weights);

  models::Gpt2 plain(kGpt2Config);
  const torch::NoGradGuard no_grad;
  for (const auto& [name, tensor] : oracle.before) plain->named_parameters()[name].copy_(tensor);
  const torch::Tensor expected = torch::nn::functional::cross_entropy(
      plain(ids).slice(1, 0, -1).flatten(0, 1), labels.slice(1, 1).flatten());
  EXPECT_NEAR(losses_of(fsdp(2) + train(share(2) + Command{"--no-shuffle"})).item<double>(),
              expected.item<double>(), kParityTolerance);
}

TEST_F(Train, ShowsProgressAndMemory) {
  EXPECT_THAT(run(fsdp(2) + train(share(2))).out,
              mentions("FSDP on 2 ranks", "step 6/6", "loss", "tokens/s", "left",
                       "rank 1: peak resident memory"));
}

TEST_F(Train, BadWeightsEndTheJobWithOnePlainMessage) {
  save_tensors(oracle.before, weights);
  std::filesystem::resize_file(weights, std::filesystem::file_size(weights) - 1);
  for (const char* mode : {"rank0", "sliced"}) {
    expect_one_plain_message("is cut off", {"--load-mode", mode});
  }
  write_file(weights, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 548105171\n");
  expect_one_plain_message("Git LFS pointer");
  std::filesystem::rename(weights, folder / "model/pytorch_model.bin");
  expect_one_plain_message("pytorch_model.bin is a Git LFS pointer");
}

TEST_F(Train, BadDataDoesToo) {
  const torch::Tensor ids = oracle.run.at("ids").clone();
  ids[70][3] = kVocabulary;
  save_tensors({{"input_ids", ids}}, data);
  expect_one_plain_message("row 70 has the token id 101, outside the model's vocabulary of 101");
  save_tensors({{"input_ids", torch::zeros({2, 20}, torch::kLong)}}, data);
  expect_one_plain_message("longer than the model's 19 positions");
  save_tensors({{"input_ids", ids * 0}, {"labels", torch::full_like(ids, -100)}}, data);
  expect_one_plain_message("nothing to learn");
  save_tensors({{"tokens", ids}}, data);
  expect_one_plain_message("no input_ids");
  expect_one_plain_message("No such file", {"--data", folder / "absent.txt"});
}

TEST_F(Train, AndSoDoBadConfigsAndFlags) {
  expect_one_plain_message("'nan' is not a number", {"--lr", "nan"});
  expect_one_plain_message("cannot write to --output", {"--output", data});
  expect_one_plain_message("--metrics would overwrite", {"--metrics", data});
  expect_one_plain_message("there is no", {"--model", folder / "absent"});
  write_file(folder / "model/config.json", R"({"model_type": "llama"})");
  expect_one_plain_message(R"("model_type" is "llama")");
}

}  // namespace
}  // namespace muster::test
