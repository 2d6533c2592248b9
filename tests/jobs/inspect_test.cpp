#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/settings.h"
#include "base/text.h"
#include "tests/jobs/peak_memory.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"

namespace muster::test {
namespace {

void expect_self_test_to_pass(int ranks, const Command& flags) {
  const Outcome job =
      run(Command{program("muster"), "test", "--cpu", "--num-processes", std::to_string(ranks)} +
          flags);
  EXPECT_EQ(job.status, 0) << job.out << job.err;
  EXPECT_EQ(occurrences(job.err, "no effect"), 0U) << job.err;
  EXPECT_EQ(occurrences(job.out, " GB/s"), ranks > 1 ? 4U * static_cast<unsigned>(ranks) : 0U);
  EXPECT_THAT(job.out, mentions(" " + std::to_string(ranks - 1) + "  cpu", "All checks passed"));
}

TEST(SelfTest, PassesUnderDdpWithPrecisionAccumulationAndClipping) {
  expect_self_test_to_pass(2, {"--mixed-precision=fp16", "--gradient-accumulation-steps=3",
                               "--gradient-clipping=1e-4", "--backend", cpu_backends().back()});
}

TEST(SelfTest, PassesUnderAFileThatNamesPartsOfAnotherModel) {
  const TempDir folder;
  write_file(folder / "a.yaml",
             "distributed_type: FSDP\nfsdp_config:\n  fsdp_transformer_layer_cls_to_wrap: T5Block\n"
             "  fsdp_ignored_modules: router\n  fsdp_activation_checkpointing: true\n");
  expect_self_test_to_pass(3, {"--config-file", folder / "a.yaml"});
}

TEST(Env, ReportsAllThatItCanEvenWithABrokenConfig) {
  const Outcome report = run({"env", "MUSTER_TIMEOUT=7", "MUSTER_TOKEN=hush", program("muster"),
                              "env", "--config-file", "absent.toml"});
  EXPECT_EQ(report.status, 0);
  EXPECT_THAT(report.out, mentions(TORCH_VERSION, "shm", "Usable cores", "MUSTER_TIMEOUT",
                                   "cannot read the config file absent.toml"));
  EXPECT_EQ(occurrences(report.out, "hush"), 0U);
}

class Estimate : public testing::Test {
 protected:
  void make_model(const std::string& config) const {
    write_file(folder / "new/config.json", config);
    const Outcome job = run(launch(1) + Command{program("muster-train"), "--model", folder / "new",
                                                "--steps", "0", "--output", model});
    ASSERT_EQ(job.status, 0) << job.err;
  }

  nlohmann::json estimate(const std::string& use, const std::string& dtype, int ranks) const {
    const Outcome shown = run({program("muster"), "estimate-memory", model, "--json", "--dtypes",
                               dtype, "--num_processes", std::to_string(ranks)});
    const auto table = nlohmann::json::parse(shown.out);
    for (const auto& row : table.at("estimates")) {
      if (row.at("use") == use) return row;
    }
    throw std::runtime_error("there is no estimate for " + use);
  }

  /// Batches of two tokens leave next to no activations.
  void expect_near_peak(const std::string& use, const std::string& dtype, int ranks) const {
    write_file(folder / "text", std::string(1000, 'a'));
    const double measured = peak_bytes_per_rank(
        launch(ranks) + Command{use == "fsdp" ? "--use-fsdp=true" : "--use-fsdp=false",
                                "--mixed-precision", dtype == "mixed" ? "bf16" : "no",
                                program("muster-train"), "--model", model, "--data",
                                folder / "text", "--seq-len", "2", "--batch-size", "1", "--steps",
                                use == "inference" ? "0" : "3"},
        ranks);
    const double estimated = estimate(use, dtype, ranks).at("cpu_host_bytes");
    std::cout << fmt::format("| {} | {} | {} | {:.0f} | {:.0f} | {:+.1f}% |\n", use, dtype, ranks,
                             estimated / (1 << 20), measured / (1 << 20),
                             100 * ((estimated / measured) - 1));
    EXPECT_NEAR(estimated, measured, 0.1 * measured) << use << " on " << ranks;
  }

  const bool is_large = environment_variable("TEST_LARGE_MODEL").has_value();
  const TempDir folder;
  const std::string model = folder / "model";
};

// With TEST_LARGE_MODEL it is GPT-2 124M, and more cases are measured.
TEST_F(Estimate, IsWithinATenthOfThePeak) {
  make_model(is_large ? R"({"model_type": "gpt2"})"
                      : R"({"model_type": "gpt2", "vocab_size": 8192, "n_positions": 8,
                            "n_embd": 512, "n_layer": 8, "n_head": 8})");
  expect_near_peak("ddp", "float32", 2);
  expect_near_peak("fsdp", "float32", 2);
  if (!is_large) return;
  expect_near_peak("inference", "float32", 1);
  expect_near_peak("ddp", "float32", 1);
  expect_near_peak("fsdp", "float32", 4);
  expect_near_peak("ddp", "mixed", 2);
  expect_near_peak("fsdp", "mixed", 2);
  expect_near_peak("fsdp", "mixed", 4);
}

TEST_F(Estimate, EvenIfTheEmbeddingIsMostOfTheModel) {
  for (const bool is_tied : {true, false}) {
    make_model(fmt::format(R"({{"model_type": "gpt2", "n_positions": 8, "n_embd": 384, "n_layer": 4,
                                "n_head": 4, "tie_word_embeddings": {}}})",
                           is_tied));
    expect_near_peak("fsdp", "float32", is_tied ? 1 : 2);
    if (!is_large) continue;
    expect_near_peak("fsdp", "float32", is_tied ? 2 : 1);
    expect_near_peak("ddp", "float32", 1);
    expect_near_peak("ddp", "float32", 2);
    expect_near_peak("fsdp", "mixed", 4);
  }
}

TEST_F(Estimate, HeadersPastTheLimitsAreRefusedUnderACapOnMemory) {
  // Parsed, either would take more than the cap.
  constexpr std::size_t kBytes = 90'000'000;
  // LibTorch itself takes more of it if it has CUDA.
  const std::string cap = at::detail::getCUDAHooks().isBuilt() ? "1240000" : "700000";
  std::string wide = R"({"a": [)";
  while (wide.size() < kBytes) wide += "[],";
  const std::map<std::string, std::string> headers = {
      {"2500000 values", wide + "0]}"}, {"32 deep", R"({"a": )" + std::string(kBytes, '[')}};
  for (const auto& [cause, text] : headers) {
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
    write_file(model + "/model.safetensors", std::string(length.begin(), length.end()) + text);
    const Outcome job = run({"sh", "-c", R"(ulimit -d "$0"; exec "$@")", cap, "env",
                             "OMP_NUM_THREADS=1", program("muster"), "estimate-memory", model});
    EXPECT_EQ(job.status, 2);
    EXPECT_THAT(job.err, mentions(cause));
  }
}

TEST_F(Estimate, ReadsOnlyHeadersAndSaysWhatFits) {
  // A terabyte, of which the disk holds nothing.
  constexpr std::uint64_t kBlockBytes = std::uint64_t{1} << 34;
  constexpr std::uint64_t kBlocks = 64;
  nlohmann::json header;
  for (std::uint64_t i = 0; i < kBlocks; ++i) {
    header[fmt::format("layers.{}.weight", i)] = {
        {"dtype", "F32"},
        {"shape", {65536, 65536}},
        {"data_offsets", {i * kBlockBytes, (i + 1) * kBlockBytes}}};
  }
  const std::string text = header.dump();
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{text.size()});
  const std::string file = model + "/model.safetensors";
  write_file(file, std::string(length.begin(), length.end()) + text);
  const Outcome cut_off = run({program("muster"), "estimate-memory", model});
  EXPECT_EQ(cut_off.status, 2);
  EXPECT_THAT(lines_of(cut_off.err), testing::ElementsAre(mentions(file, "cut off")));

  std::filesystem::resize_file(file, length.size() + text.size() + (kBlocks * kBlockBytes));
  const Outcome table = run({program("muster"), "estimate-memory", model});
  EXPECT_THAT(table.out, mentions("274877.9 million parameters", "64 units"));
  EXPECT_THAT(table.out,
              testing::ContainsRegex(
                  "bfloat16 +inference +1 +512.[0-9]+ GiB +513.[0-9]+ GiB +[0-9.]+ MiB +no"));
  EXPECT_THAT(run({program("muster"), "estimate-memory", model, "--dtypes", "int4"}).err,
              mentions("'int4'", "bfloat16"));
}

}  // namespace
}  // namespace muster::test
