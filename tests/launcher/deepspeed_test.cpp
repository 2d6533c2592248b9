// DeepSpeed's files. The expected values are those of Accelerate's DeepSpeedPlugin and of
// DeepSpeed's own config class.

#include <fmt/format.h>

#include "tests/launcher/config.h"

namespace muster::test {
namespace {

class DeepSpeed : public AtHome {
 protected:
  /// An Accelerate file with `keys` under deepspeed_config.
  std::string yaml_with(const std::string& keys) const {
    return file_with("a.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config:\n " + keys);
  }
  /// One that names a file of DeepSpeed's with these members.
  std::string json_with(const std::string& members, const std::string& beside = "") const {
    file_with("zero.json", "{" + members + "}");
    return yaml_with("deepspeed_config_file: zero.json\n" + beside);
  }

  const std::string stage = R"("zero_optimization": {"stage": 2})";
  const std::string sizes = R"("train_batch_size": 64, "train_micro_batch_size_per_gpu": 4)";
};

TEST_F(DeepSpeed, ClipsToOneUnlessItIsToldOtherwise) {
  const auto expect_norm = [&](const std::string& file, const Command& flags, double norm) {
    SCOPED_TRACE(read_file(file) + testing::PrintToString(flags));
    expect_settings(show(file, flags), {{"gradient_clipping", norm}});
  };
  expect_norm(yaml_with("zero_stage: 0"), {}, 1);
  expect_norm(yaml_with("gradient_clipping: auto"), {}, 1);
  expect_norm(yaml_with("gradient_clipping: null"), {}, 1);
  expect_norm(yaml_with("gradient_clipping: none"), {}, 0);
  expect_norm(yaml_with("gradient_clipping: 0.0"), {}, 0);
  expect_norm(yaml_with("zero_stage: 3"), {"--gradient-clipping=0"}, 0);
  expect_norm(yaml_with("zero_stage: 3"), {"--multi_gpu"}, 0);
  expect_norm(yaml_with("zero_stage: 3"), {"--cpu"}, 1);
  expect_norm(file_with("a.toml", "cpu = true"), {"--use_deepspeed"}, 1);
  expect_norm(json_with(stage), {}, 1);
  expect_norm(json_with(R"("gradient_clipping": 0)"), {}, 0);
  expect_norm(json_with(R"("gradient_clipping": "auto")"), {"--gradient-clipping=3"}, 3);
  const std::string automatic = json_with(R"("gradient_clipping": "auto")");
  expect_norm(automatic, {}, 1);
  EXPECT_THAT(run(muster({"config", "import", automatic})).err,
              mentions("gradient_clipping is 1.0"));
  expect_norm(own_file, {}, 1);
}

TEST_F(DeepSpeed, AFlagThatWouldChangeItsResultIsRefused) {
  const std::string file = json_with(R"("gradient_accumulation_steps": 8, "gradient_clipping": 2,
      "bf16": {"enabled": true}, "zero_optimization": {"stage": 3})");
  expect_refusal(show(file, {"--gradient_accumulation_steps=2"}), "--gradient-accumulation-steps",
                 "'2'", "zero.json, line 1", "'8'");
  expect_refusal(show(file, {"--gradient_clipping=0"}), "--gradient-clipping", "zero.json");
  for (const char* type : {"no", "fp16"}) {
    expect_refusal(show(file, {"--mixed_precision", type}), "--mixed-precision", "bf16.enabled");
  }
  expect_refusal(
      run(muster({"config", "show", "--config-file", file}, {"MUSTER_GRADIENT_CLIPPING=1"})),
      "MUSTER_GRADIENT_CLIPPING", "zero.json");
  const Outcome shown =
      show(file, {"--mixed_precision=BF16", "--gradient_clipping=2.0", "--zero_stage=1"});
  expect_settings(shown, {{"sharding", "shard_grad_op"}, {"gradient_accumulation_steps", 8}});
  EXPECT_THAT(shown.err,
              mentions("zero_optimization.stage (", "--zero-stage is '1', which counts"));
}

TEST_F(DeepSpeed, ATypeThatItTurnsOffStaysOff) {
  const std::string off = R"("bf16": {"enabled": false}, "fp16": {"enabled": "auto"})";
  expect_refusal(show(json_with(off), {"--mixed_precision=bf16"}), "bf16.enabled", "'false'");
  expect_settings(show(json_with(off), {"--mixed_precision=fp16"}), {{"mixed_precision", "fp16"}});
  const Outcome shown = show(json_with(off, "mixed_precision: bf16"));
  expect_settings(shown, {{"mixed_precision", "no"}});
  EXPECT_THAT(shown.err, mentions("mixed_precision (", "'false', which counts"));
  expect_settings(show(json_with(R"("bf16": {"enabled": false}, "fp16": {"enabled": true})",
                                 "mixed_precision: bf16")),
                  {{"mixed_precision", "fp16"}});
  expect_refusal(show(json_with(R"("bf16": {"enabled": true}, "fp16": {"enabled": true})")),
                 "bf16.enabled", "fp16.enabled");
}

TEST_F(DeepSpeed, AccumulationFollowsFromTheBatchSizesAndTheRanks) {
  const std::string name = "gradient_accumulation_steps";
  expect_settings(show(json_with(sizes, "num_processes: 2")), {{name, 8}});
  expect_settings(show(json_with(sizes + R"(, "gradient_accumulation_steps": "auto")")),
                  {{name, 16}});
  const std::string file = json_with(sizes);
  expect_settings(show(file, {"--num-processes=4", "--gradient-accumulation-steps=4"}),
                  {{name, 4}});
  const std::string hosts = file_with("hosts", "node0 slots=4\nnode1 slots=4\n");
  expect_settings(show(file, {"--mpirun-hostfile", hosts}), {{name, 2}});
  const Outcome job =
      run(muster(Command{"launch", "--cpu", "--num-processes=2", "--config-file", file} +
                 shell("echo $MUSTER_GRADIENT_ACCUMULATION_STEPS")));
  EXPECT_EQ(job.out, "8\n8\n");

  expect_refusal(show(file, {"--num-processes=3"}), "train_batch_size (", "multiple of 12");
  expect_refusal(show(file, {"--gradient-accumulation-steps=4"}), "makes " + name + " 16",
                 "--gradient-accumulation-steps is 4");
  EXPECT_THAT(run(muster({"config", "import", file})).err, mentions("give --num-processes"));
  EXPECT_EQ(run(muster({"config", "import", file, "--num-processes=8"})).status, 0);
  expect_settings(show(own_file), {{name, 2}});
  expect_refusal(show(json_with(sizes + R"(, "gradient_accumulation_steps": 1)")), "16", "is 1");
  expect_settings(show(json_with(R"("train_batch_size": 64)")), {{name, 1}});
}

TEST_F(DeepSpeed, ParametersAreOffloadedAtStageThreeAlone) {
  for (const int number : {1, 2, 3}) {
    const std::string level = std::to_string(number);
    SCOPED_TRACE(level);
    const auto zero = [&](const std::string& key) {
      return show(
          json_with(fmt::format(R"("zero_optimization": {{"stage": {}, {}}})", level, key)));
    };
    for (const Outcome& shown :
         {zero(R"("offload_param": {"device": "cpu"})"), zero(R"("cpu_offload_params": true)"),
          show(yaml_with("offload_param_device: nvme\n zero_stage: " + level))}) {
      expect_settings(shown, {{"offload_params", number == 3}});
      EXPECT_EQ(occurrences(shown.err, "no effect here"), number == 3 ? 0U : 1U);
    }
    expect_settings(zero(R"("offload_optimizer": {"device": "cpu"})"), {{"offload_params", true}});
  }
}

TEST_F(DeepSpeed, AnOptimizerOnNvmeKeepsItsStateInThatFolder) {
  for (const Outcome& shown :
       {show(json_with(R"("zero_optimization": {"stage": 3, "offload_optimizer":
                          {"device": "nvme", "nvme_path": "/fast disk", "buffer_count": 4}})")),
        show(yaml_with("offload_optimizer_device: nvme\n offload_optimizer_nvme_path: /fast disk\n"
                       " zero_stage: 2"))}) {
    expect_settings(shown, {{"offload_params", true}, {"optimizer_state_dir", "/fast disk"}});
  }
  expect_settings(
      show(yaml_with("offload_optimizer_device: cpu\n offload_optimizer_nvme_path: /a")),
      {{"optimizer_state_dir", ""}});
}

TEST_F(DeepSpeed, OtherKeysThatHaveASettingGiveIt) {
  const std::vector<std::pair<std::string, nlohmann::json>> cases = {
      {R"("communication_data_type": "bfp16")", {{"gradient_reduce_dtype", "bf16"}}},
      {R"("bf16": {"enabled": false}, "torch_autocast": {"enabled": true, "dtype": "bfloat16"})",
       {{"mixed_precision", "bf16"}}},
      {R"("zero_optimization": true)", {{"sharding", "shard_grad_op"}}},
      {R"("fp16": {"enabled": true, "loss_scale": 0.0}, "data_types": {"grad_accum_dtype": "fp32"})",
       {{"mixed_precision", "fp16"}}},
      {R"("fp16": {"enabled": false, "loss_scale": 128}, "amp": {"enabled": false, "opt_level": "O2"},
          "optimizer": {}, "zero_optimization": {"stage": 3, "zero_quantized_weights": false,
          "leaf_module": {"classes": ["A", {"b": [1]}]}}, "gradient_clipping": 5e-1)",
       {{"mixed_precision", "no"}, {"sharding", "full_shard"}, {"gradient_clipping", 0.5}}}};
  for (const auto& [members, expected] : cases) {
    SCOPED_TRACE(members);
    expect_settings(show(json_with(members)), expected);
  }
}

TEST_F(DeepSpeed, WhatWouldChangeTheResultAndHasNoSettingIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("optimizer": {"type": "AdamW", "params": {"lr": "auto"}})", "optimizer.type"},
      {R"("scheduler": {"params": {"warmup_num_steps": 10}})", "warmup_num_steps"},
      {R"("fp16": {"enabled": true, "loss_scale": 128})", "fp16.loss_scale"},
      {R"("fp16": {"enabled": true, "fp16_master_weights_and_grads": true})", "float32"},
      {R"("data_types": {"grad_accum_dtype": "bf16"})", "grad_accum_dtype"},
      {R"("amp": {"enabled": true})", "Apex"},
      {R"("torch_autocast": {"enabled": true})", "no dtype"},
      {R"("zero_optimization": {"stage": 3, "zero_quantized_gradients": true})", "quantises"},
      {R"("compression_training": {"row_pruning": {"shared_parameters": {"enabled": true}}})",
       "row_pruning"},
      {R"("curriculum_learning": {"enabled": true})", "curriculum_learning"},
      {R"("progressive_layer_drop": {"theta": 0.5, "enabled": true})", "layer_drop.enabled"},
      {R"("sequence_parallel_size": 2)", "sequence parallelism"},
      {R"("gradient_cliping": 2)", "nearest valid name is gradient_clipping"},
      {R"("zero_optimization": {"gradient_clipping": 2})", "belongs at the top"},
      {R"("bf16": true)", "expected an object"},
      {R"("gradient_clipping": {"max_norm": 2})", "takes one value"},
      {R"("gradient_clipping": [1, 2])", "is a list"},
      {R"("gradient_clipping": 1, "gradient_clipping": 2)", "keep one"},
      {stage + R"(, "zero_optimization": {"overlap_comm": true})", "the same section"}};
  for (const auto& [members, cause] : cases) {
    SCOPED_TRACE(members);
    expect_refusal(show(json_with(members)), "zero.json, line 1", cause);
  }
}

TEST_F(DeepSpeed, ItsTensorParallelismIsOurs) {
  expect_settings(
      show(json_with(R"("tensor_parallel": {"autotp_size": 2})"), {"--num-processes", "4"}),
      {{"tp_size", 2}});
}

TEST_F(DeepSpeed, ItsFileIsReadAsJson) {
  for (const char* members :
       {R"("gradient_clipping":0,5)", R"("gradient_clipping": 1,)", "gradient_clipping: 1",
        R"("bf16": {"enabled": True})", R"("a": 1 "b": 2)", R"("a": 1e999)", R"("a": 1} {)"}) {
    SCOPED_TRACE(members);
    expect_refusal(show(json_with(stage + ",\n" + members)), "zero.json, line 2: not valid JSON");
  }
  const Outcome shown = show(json_with("/* one\n two */ \"a\": \"// b\", // c\n\"steps\": 1"));
  EXPECT_THAT(shown.err, mentions("zero.json, line 2), steps (line 3)"));
}

}  // namespace
}  // namespace muster::test
