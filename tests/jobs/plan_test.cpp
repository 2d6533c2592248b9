#include <muster/tensor_file.h>
#include <nlohmann/json.hpp>

#include "tests/jobs/peak_memory.h"
#include "tests/support/exported.h"
#include "tests/support/matchers.h"

namespace muster::test {
namespace {

class PlanCommand : public testing::Test {
 protected:
  PlanCommand() {
    write_file(model + "/config.json",
               R"({"model_type": "gpt2", "vocab_size": 8192, "n_positions": 128,
                                           "n_embd": 384, "n_layer": 8, "n_head": 6})");
    write_file(folder / "text", std::string(10'000, 'a'));
  }

  Outcome plan(const Command& flags) const {
    return run(Command{program("muster"), "plan", model} + flags);
  }
  nlohmann::json planned(const Command& flags) const {
    const Outcome shown = plan(Command{"--json"} + flags);
    EXPECT_EQ(shown.status, 0) << shown.err;
    return nlohmann::json::parse(shown.out);
  }

  const TempDir folder;
  const std::string model = folder / "model";
};

TEST_F(PlanCommand, ItsFlagsLaunchAJobThatFitsAndPeaksAsPredicted) {
  for (const int mib : {2000, 400}) {
    const nlohmann::json found = planned(
        {"--num_processes", "2", "--max-memory", std::to_string(mib) + "MiB", "--seq_len", "128",
         "--global-batch-size", "8", "--offload-folder", std::filesystem::current_path()});
    const double measured = peak_bytes_per_rank(
        Command{program("muster"), "launch"} + found.at("flags").get<Command>() +
            Command{program("muster-train"), "--model", model, "--data", folder / "text", "--steps",
                    "2"} +
            found.at("train_flags").get<Command>(),
        2);
    EXPECT_LT(measured, mib << 20);
    EXPECT_NEAR(found.at("peak_bytes").get<double>(), measured, 0.1 * measured)
        << found.at("flags");
  }
}

TEST_F(PlanCommand, KeepsFlagsAndOverridesWhatItChoosesInAFile) {
  write_file(folder / "a.toml",
             "format_version = 1\nnum_processes = 2\nactivation_checkpointing = "
             "true\npp_size = 2\npp_microbatches = 4\nmixed_precision = \"fp16\"\n");
  const nlohmann::json found = planned({"--config-file", folder / "a.toml", "--use-fsdp",
                                        "--seq-len", "32", "--", "--dropout", "0"});
  const Outcome shown = run(
      Command{program("muster"), "config", "show", "--json", "--config-file", folder / "a.toml"} +
      found.at("flags").get<Command>());
  const auto settings = nlohmann::json::parse(shown.out);
  EXPECT_EQ(settings.at("activation_checkpointing"), false);
  EXPECT_EQ(settings.at("use_fsdp"), true);
  EXPECT_EQ(settings.at("pp_size"), 1);
  EXPECT_EQ(settings.at("pp_microbatches"), nullptr);
  EXPECT_EQ(settings.at("mixed_precision"), "fp16");
}

TEST_F(PlanCommand, PlansSeventyBillionParametersForGpusThatAreNotHere) {
  write_file(model + "/config.json",
             R"({"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
      "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256})");
  const Command cluster = {"--cpu=false", "--gpus", "--num-processes",     "64",
                           "--seq-len",   "2048",   "--global-batch-size", "256"};
  EXPECT_THAT(plan(cluster).err, mentions("--max-memory"));
  const Outcome shown = plan(cluster + Command{"--max-memory", "80GiB"});
  EXPECT_THAT(shown.out, mentions("70553.7 million", "64 GPUs", "--num-machines 8", "Activations",
                                  "next best"));
  EXPECT_EQ(occurrences(shown.out, "bf16"), 0U);
  const Outcome refused = plan(cluster + Command{"--max-memory", "2GiB", "--json"});
  EXPECT_NE(refused.status, 0);
  EXPECT_THAT(refused.err, mentions("nothing fits in 2.00 GiB", "the smallest plan needs"));
}

TEST_F(PlanCommand, CountsAnAsynchronousSaveAndTheLabelsOfAnEncodersData) {
  const auto peak_with = [&](const Command& flags) {
    return planned(Command{"--predict", "--num-processes", "1", "--"} + flags)
        .at("peak_bytes")
        .get<double>();
  };
  constexpr double kParameters = 17.39e6;
  EXPECT_NEAR(peak_with({"--checkpoint-dir", "any", "--async-save"}) - peak_with({}),
              12 * kParameters, 1e6);

  write_file(model + "/config.json",
             R"({"model_type": "t5", "decoder_start_token_id": 0, "num_layers": 2})");
  const auto peak_for = [&](std::int64_t labels) {
    save_tensors(
        {{"input_ids", at::ones({8, 16}, at::kLong)}, {"labels", at::ones({8, labels}, at::kLong)}},
        folder / "data.safetensors");
    return peak_with({"--data", folder / "data.safetensors"});
  };
  EXPECT_GT(peak_for(512) - peak_for(16), 2.0 * 8 * 8 * 512 * 512 * 4);
}

TEST_F(PlanCommand, TracesAnExportThatHasNoWeightsAtTheLengthThatItIsGiven) {
  const Command start = {
      program("muster"), "plan", exported_file("language-meta"), "--json", "--batch-size", "4",
      "--num-processes", "1"};
  EXPECT_THAT(run(start).err, mentions("dynamic size", "--seq-len or --data"));
  const auto activations_at = [&](const char* length) {
    const Outcome shown = run(start + Command{"--seq-len", length});
    EXPECT_EQ(shown.status, 0) << shown.err;
    return nlohmann::json::parse(shown.out).at("memory").at("activations").get<double>();
  };
  EXPECT_GT(activations_at("8"), activations_at("4"));
}

TEST_F(PlanCommand, NamesWhatIsWrong) {
  EXPECT_THAT(plan({"--seq-len", "129"}).err, mentions("129", "128"));
  EXPECT_THAT(plan({"--", "--split-batches"}).err, mentions("leave out --split-batches"));
  EXPECT_THAT(plan({"--max-memory", "lots"}).err, mentions("--max-memory is 'lots'"));
  EXPECT_THAT(plan({"--global-batch-size", "0"}).err, mentions("--global-batch-size is '0'"));
}

TEST_F(PlanCommand, APipelineGetsNoMoreMicrobatchesThanALaunchTakes) {
  const nlohmann::json found =
      planned({"--num-processes", "2", "--pp-size", "2", "--seq-len", "128", "--max-memory",
               "450MiB", "--global-batch-size", "1048576"});
  const Outcome launched = run(Command{program("muster"), "launch"} +
                               found.at("flags").get<Command>() + Command{"true"});
  EXPECT_EQ(launched.status, 0) << launched.err;
}

TEST_F(PlanCommand, TheWizardSavesThePlanAndAsksAgainForALengthThatIsTooLong) {
  const std::string file = folder / "config.toml";
  const Outcome asked = Subprocess({program("muster"), "config", "--config-file", file},
                                   "yes\nhere\n2\nplan\n\n\n4\n999\n" + model + "\n\n64\n\n\n\n\n")
                            .wait();
  EXPECT_THAT(asked.out,
              mentions("cannot plan for that", "[999]", "The fullest rank peaks at", "Saved"))
      << asked.err;
  EXPECT_THAT(read_file(file), mentions("use_fsdp = true"));
}

}  // namespace
}  // namespace muster::test
