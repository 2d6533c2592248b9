#pragma once

#include <nlohmann/json.hpp>

#include "tests/oracle/experiment.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {

/// Runs muster-train on the oracle's small GPT-2.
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
    return logged_losses();
  }

  torch::Tensor logged_losses() const {
    std::vector<double> losses;
    for (const std::string& line : lines_of(read_file(folder / "metrics"))) {
      const auto step = nlohmann::json::parse(line);
      losses.push_back(step.at("loss"));
      EXPECT_EQ(step.at("step"), losses.size());
      EXPECT_GT(step.at("seconds"), 0);
    }
    return at::tensor(losses);
  }

  /// That of the oracle's model before its training.
  double plain_loss(const torch::Tensor& ids, const torch::Tensor& labels) const {
    models::Gpt2 plain(kGpt2Config);
    const torch::NoGradGuard no_grad;
    for (const auto& [name, tensor] : oracle.before) plain->named_parameters()[name].copy_(tensor);
    return torch::nn::functional::cross_entropy(plain(ids).slice(1, 0, -1).flatten(0, 1),
                                                labels.slice(1, 1).flatten())
        .item<double>();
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

}  // namespace muster::test
