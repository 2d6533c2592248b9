#include <torch/csrc/jit/api/module.h>

#include "tests/jobs/train.h"

namespace muster::test {
namespace {

/// Runs muster-infer, at first on the oracle's small GPT-2.
class Infer : public Train {
 protected:
  Infer() { save_tensors(oracle.before, weights); }

  Command infer(const Command& flags = {}) const {
    return Command{program("muster-infer"),
                   "--model",
                   folder / "model",
                   "--input",
                   data,
                   "--output",
                   output} +
           flags;
  }

  /// Runs a job that must succeed.
  torch::Tensor result_of(const Command& command, const std::string& name = "output") const {
    std::filesystem::remove(output);
    const Outcome job = run(command);
    EXPECT_EQ(job.status, 0) << job.err;
    return load_tensors(output).at(name);
  }

  static std::string refusal_of(const Command& command) {
    const Outcome job = run(command);
    EXPECT_EQ(job.status, 1);
    EXPECT_THAT(job.err, testing::Not(testing::HasSubstr("frame #")));
    return job.err;
  }

  const std::string output = folder / "output.safetensors";
};

TEST_F(Infer, GivesThePlainModelsLogitsWhereverItsWeightsAre) {
  models::Gpt2 plain(kGpt2Config);
  const torch::NoGradGuard no_grad;
  for (const auto& [name, tensor] : oracle.before) plain->named_parameters()[name].copy_(tensor);
  const torch::Tensor ids = oracle.run.at("ids").slice(0, 0, 5);
  save_tensors({{"input_ids", ids}}, data);
  for (const Command& command :
       {infer(), infer({"--device_map", "disk"}), infer({"--max-memory", "cpu=400kB"}),
        launch(2) + infer({"--batch-size", "2"}), fsdp(3) + infer({"--load-mode", "rank0"})}) {
    EXPECT_TRUE(close(result_of(command), plain(ids), kParityTolerance));
  }
}

TEST_F(Infer, GeneratesWhatPassesWithoutACacheFindLikeliest) {
  write_file(folder / "model/config.json",
             R"({"model_type": "llama", "vocab_size": 101, "hidden_size": 32, "eos_token_id": [],
                 "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4,
                 "num_key_value_heads": 2, "initializer_range": 0.3})");
  std::filesystem::remove(weights);
  ASSERT_EQ(run(train({"--steps", "0"})).status, 0);
  const Command llama = {"--model", folder / "out"};
  const Command generate =
      llama + Command{"--max-new-tokens", "9", "--metrics", folder / "metrics"};
  save_tensors({{"input_ids", oracle.run.at("ids").slice(0, 0, 3).slice(1, 0, 4)}}, data);

  // One rank has no row.
  const torch::Tensor sequences = result_of(fsdp(4) + infer(generate), "sequences");
  EXPECT_EQ(nlohmann::json::parse(read_file(folder / "metrics")).at("new_tokens"), 3 * 9);
  EXPECT_TRUE(
      same(result_of(infer(generate + Command{"--device-map", "disk"}), "sequences"), sequences));
  save_tensors({{"input_ids", sequences}}, data);
  EXPECT_TRUE(same(result_of(infer(llama)).argmax(2).slice(1, 3, 12), sequences.slice(1, 4)));
}

TEST_F(Infer, RunsATorchScriptFile) {
  torch::jit::Module script("Scale");
  const torch::Tensor weight = torch::randn({3, 4});
  script.register_parameter("weight", weight, /*is_buffer=*/false);
  script.define("def forward(self, x):\n  return (x @ self.weight, x)\n");
  script.save(folder / "model.pt");
  const torch::Tensor input = torch::randn({5, 3});
  save_tensors({{"input", input}}, data);
  const Command command = infer({"--model", folder / "model.pt"});
  for (const Command& job : {command, command + Command{"--device-map", "disk"},
                             launch(2) + command, fsdp(2) + command}) {
    EXPECT_TRUE(close(result_of(job), input.mm(weight), kParityTolerance));
  }
}

TEST_F(Infer, PrintsAPlanFromTheConfigAlone) {
  std::filesystem::remove(weights);
  const Command plan = {program("muster-infer"), "--model",   folder / "model",
                        "--max-memory",          "cpu=400kB", "--print-plan"};
  EXPECT_THAT(run(plan).out, mentions("Module", "transformer.h.2", "disk", "GPT2Block"));
  const auto map = nlohmann::json::parse(run(plan + Command{"json"}).out).at("device_map");
  EXPECT_EQ(map.at("transformer.h.0"), "cpu");
  EXPECT_EQ(map.at("transformer.h.2"), "disk");
  EXPECT_EQ(run(plan + Command{"json", "--max-memory", "disk=1GB"}).out.find("\"cpu\""),
            run(plan + Command{"json"}).out.find("\"cpu\""));
  EXPECT_EQ(run(plan + Command{"--no-split-classes", ""}).status, 0);
  EXPECT_THAT(refusal_of(infer({"--max-memory", "cpu=0"})), mentions("cpu", "0 B"));
}

TEST_F(Infer, WithNoBudgetItLeavesRoomToRunUnderALimit) {
  const std::string large = folder / "large";
  write_file(
      large + "/config.json",
      R"({"model_type": "gpt2", "vocab_size": 512, "n_embd": 512, "n_layer": 24, "n_head": 8})");
  ASSERT_EQ(run({program("muster-train"), "--model", large, "--steps=0", "--output", large}).status,
            0);
  // LibTorch itself takes more of the limit if it has CUDA.
  const std::string limit = at::detail::getCUDAHooks().isBuilt() ? "900000" : "300000";
  const Outcome job = run(Command{"sh", "-c", R"(ulimit -d "$0" && exec "$@")", limit} +
                          infer({"--model", large, "--device-map", "auto"}));
  EXPECT_EQ(job.status, 0) << job.err;
}

TEST_F(Infer, RefusesWhatItWouldHaveToIgnore) {
  const Command on_disk = infer({"--device-map", "disk"});
  EXPECT_THAT(refusal_of(launch(2) + on_disk), mentions("for one process", "--use-fsdp"));
  EXPECT_THAT(refusal_of(launch(1) + Command{"--mixed-precision", "bf16"} + on_disk),
              mentions("mixed precision"));
  EXPECT_THAT(refusal_of(infer({"--model", weights})), mentions("give --model its folder"));
  std::filesystem::remove(weights);
  EXPECT_THAT(refusal_of(infer()), mentions(folder / "model"));
  EXPECT_FALSE(std::filesystem::exists(output));
}

}  // namespace
}  // namespace muster::test
