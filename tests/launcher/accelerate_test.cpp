#include "tests/launcher/config.h"

namespace muster::test {
namespace {

using nlohmann::json;

class Accelerate : public AtHome {
 protected:
  static std::string sample(const std::string& name) {
    return source_file("tests/launcher/accelerate/" + name);
  }
  Outcome show_yaml(const std::string& text, const Command& flags = {}) const {
    return show(file_with("a.yaml", text), flags);
  }

  const std::string fsdp = "distributed_type: FSDP\nfsdp_config:\n";
  const std::string deepspeed = "distributed_type: DEEPSPEED\ndeepspeed_config:\n";
};

TEST_F(Accelerate, FilesOfEachYearWorkAsTheyAreAndAfterImport) {
  const std::map<std::string, json> samples = {
      {"2021-fp16.json",
       {{"strategy", "ddp"},
        {"backend", "nccl"},
        {"num_processes", 3},
        {"mixed_precision", "fp16"}}},
      {"2022-fsdp-unprefixed.yaml",
       {{"sharding", "shard_grad_op"},
        {"fsdp_min_num_params", 100'000'000},
        {"mixed_precision", "no"}}},
      {"2023-fsdp-numbers.yaml",
       {{"sharding", "full_shard"},
        {"offload_params", true},
        {"wrap_classes", json::array({"EncoderBlock", "DecoderBlock"})},
        {"fsdp_min_num_params", nullptr},
        {"fsdp_backward_prefetch", "BACKWARD_POST"},
        {"fsdp_state_dict_type", "FULL_STATE_DICT"}}},
      {"2023-deepspeed.yaml",
       {{"sharding", "shard_grad_op"},
        {"offload_params", true},
        {"gradient_accumulation_steps", 4},
        {"gradient_clipping", 0.5}}},
      {"2024-mpi.yaml",
       {{"strategy", "ddp"},
        {"cpu", true},
        {"num_machines", 3},
        {"mpirun_hostfile", home / "hosts"}}},
      {"2025-fsdp1-wizard.yaml",
       {{"sharding", "hybrid_shard"},
        {"machine_rank", 1},
        {"enable_cpu_affinity", true},
        {"fsdp_forward_prefetch", true},
        {"fsdp_min_num_params", 5000}}},
      {"2025-fsdp2-mesh.yaml",
       {{"sharding", "hybrid_shard_zero2"},
        {"fsdp_shard_size", 3},
        {"activation_checkpointing", true},
        {"fsdp_ignored_modules", R"(.*\.router)"}}}};
  for (const auto& [name, expected] : samples) {
    SCOPED_TRACE(name);
    const Outcome shown = show(sample(name));
    expect_settings(shown, expected);
    EXPECT_EQ(lines_of(shown.err).size(), occurrences(name, "deepspeed")) << shown.err;
    EXPECT_EQ(run(muster({"config", "import", sample(name), "--force"})).status, 0);
    EXPECT_EQ(settings_in(show(own_file)), settings_in(shown));
  }
}

TEST_F(Accelerate, ImportFindsItsOwnFileAndLeavesTheEnvironmentOut) {
  expect_settings(show("none"), {{"cpu", false}});
  file_with(".cache/huggingface/accelerate/default_config.yaml", "use_cpu: true\n");
  EXPECT_EQ(run(muster({"config", "import"}, {"MUSTER_MAX_RESTARTS=3"})).status, 0);
  expect_settings(show(own_file), {{"cpu", true}, {"max_restarts", 0}});
}

TEST_F(Accelerate, AFileForGpusLaunchesOnCpus) {
  const Outcome job =
      run(muster(Command{"launch", "--cpu", "--config_file", sample("2023-fsdp-numbers.yaml")} +
                 shell("echo $RANK $MUSTER_USE_FSDP")));
  EXPECT_THAT(lines_of(job.out), testing::UnorderedElementsAre("0 true", "1 true"));
}

TEST_F(Accelerate, TensorParallelismIsReadInItsOldAndNewForms) {
  expect_settings(show_yaml("distributed_type: TP\nnum_processes: 4\ntp_config:\n tp_size: 4"),
                  {{"tp_size", 4}});
  expect_settings(show_yaml("num_processes: 8\n" + fsdp +
                            " version: 2\nparallelism_config:\n dp_shard_size: 4\n tp_size: 2"),
                  {{"tp_size", 2}, {"sharding", "full_shard"}});
}

TEST_F(Accelerate, StrategiesGoByNumberNameOrStage) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {fsdp + " sharding_strategy: 3", "no_shard"},
      {fsdp + " sharding_strategy: '4'", "hybrid_shard"},
      {fsdp + " sharding_strategy: _HYBRID_SHARD_ZERO2", "hybrid_shard_zero2"},
      {fsdp + " version: 2\n reshard_after_forward: false", "shard_grad_op"},
      {fsdp + " version: 2\nparallelism_config:\n dp_replicate_size: 4", "no_shard"},
      {fsdp + " version: 2\nparallelism_config:\n dp_shard_size: 4", "full_shard"},
      {deepspeed + " zero_stage: 0", "no_shard"},
      {deepspeed + " zero_stage: 1", "shard_grad_op"},
      {deepspeed + " zero_stage: 3\n gradient_clipping: auto", "full_shard"},
      {deepspeed, "shard_grad_op"}};
  for (const auto& [text, sharding] : cases) {
    SCOPED_TRACE(text);
    expect_settings(show_yaml(text), {{"sharding", sharding}});
  }
}

TEST_F(Accelerate, OnlyMustersOwnSettingTurnsForwardPrefetchingOff) {
  const std::string name = "fsdp_forward_prefetch";
  for (const char* line : {" fsdp_forward_prefetch: false", " forward_prefetch: 'no'",
                           " fsdp_forward_prefetch: true"}) {
    SCOPED_TRACE(line);
    const Outcome shown = show_yaml(fsdp + line);
    expect_settings(shown, {{name, true}});
    EXPECT_EQ(shown.err, "");
    expect_settings(show_yaml(fsdp + line, {"--fsdp-forward-prefetch", "false"}), {{name, false}});
  }
  expect_settings(show_yaml("use_fsdp: true\nfsdp_forward_prefetch: false"), {{name, false}});
  expect_settings(show(file_with("a.toml", "use_fsdp = true\nfsdp_forward_prefetch = false")),
                  {{name, false}});
  expect_refusal(show_yaml(fsdp + " fsdp_forward_prefetch: never"), name, "never");
}

TEST_F(Accelerate, ReadsDeepSpeedsOwnFile) {
  const std::string text = deepspeed + " deepspeed_config_file: zero.json";
  expect_refusal(show_yaml(text), "deepspeed_config_file", "no such file");
  file_with("zero.json", R"({"bf16": {"enabled": true}, "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}},
    "gradient_clipping": 2, "gradient_accumulation_steps": "auto", "steps_per_print": 10})");
  const Outcome shown = show_yaml(text);
  expect_settings(shown, {{"sharding", "full_shard"},
                          {"offload_params", true},
                          {"mixed_precision", "bf16"},
                          {"gradient_clipping", 2}});
  EXPECT_THAT(shown.err, mentions("stage 3", "not on NVMe", "no effect here: steps_per_print"));
}

TEST_F(Accelerate, MakesOneNoticeOfAllThatAsksInVain) {
  const Outcome shown = show_yaml(
      "distributed_type: MULTI_GPU\ndynamo_config:\n dynamo_backend: INDUCTOR\n"
      " dynamo_mode: default\nipex_config:\n ipex: true\ntpu_name: mine\ntpu_zone: null\n"
      "fsdp_config:\n fsdp_activation_checkpointing: true\n");
  expect_settings(shown, {{"strategy", "ddp"}, {"activation_checkpointing", false}});
  EXPECT_THAT(lines_of(shown.err),
              testing::ElementsAre(mentions("dynamo_backend", "ipex (line 6)", "tpu_name",
                                            "fsdp_activation_checkpointing")));
  EXPECT_THAT(shown.err, testing::Not(testing::ContainsRegex("dynamo_mode|tpu_zone")));
}

TEST_F(Accelerate, PointsOutContradictionsThatHaveAnAnswer) {
  const std::vector<std::tuple<std::string, std::string, std::string, json>> cases = {
      {"fp16: true\nmixed_precision: bf16",
       "fp16 (",
       "mixed_precision (",
       {{"mixed_precision", "bf16"}}},
      {"num_processes: 2\nnum_processes: 3", "line 1", "line 2", {{"num_processes", 3}}},
      {"num_processes: 2\n<<: {num_processes: 3}", "line 1", "line 2", {{"num_processes", 2}}},
      {"use_cpu: true\ngpu_ids: 0", "gpu_ids (", "use_cpu (", {{"gpu_ids", json::array()}}},
      {"num_processes: 4\ngpu_ids: '[0,1]'",
       "gpu_ids (",
       "num_processes (",
       {{"num_processes", 4}}},
      {fsdp + " sharding_strategy: 1\n reshard_after_forward: false",
       "sharding_strategy (",
       "reshard_after_forward (",
       {{"sharding", "full_shard"}}},
      {fsdp + " version: 2\n sharding_strategy: 1\n reshard_after_forward: false",
       "sharding_strategy (",
       "reshard_after_forward (",
       {{"sharding", "shard_grad_op"}}},
      {fsdp + " auto_wrap_policy: NO_WRAP\n transformer_layer_cls_to_wrap: A",
       "cls_to_wrap (",
       "auto_wrap_policy (",
       {{"wrap_classes", json::array()}}},
      {fsdp + " limit_all_gathers: true", "limit_all_gathers (", "line 3", {{"strategy", "fsdp"}}}};
  for (const auto& [text, one, other, expected] : cases) {
    const Outcome shown = show_yaml(text);
    expect_settings(shown, expected);
    EXPECT_THAT(lines_of(shown.err), testing::ElementsAre(mentions(one, other))) << text;
  }
}

TEST_F(Accelerate, RefusesByKeyWhatItCannotDoAsWritten) {
  const std::vector<std::tuple<std::string, std::string, std::string>> cases = {
      {"mixed_precision: fp8", "mixed_precision", "fp8"},
      {"distributed_type: MEGATRON_LM", "distributed_type", "Megatron"},
      {"distributed_type: XLA", "distributed_type", "TPUs"},
      {"distributed_type: TPU", "distributed_type", "TPUs"},
      {"distributed_type: MULTI_NPU", "distributed_type", "--cpu"},
      {"distributed_type: DDP", "distributed_type", "MULTI_GPU"},
      {"base_job_name: a\ncompute_environment: AMAZON_SAGEMAKER", "compute_environment", "line 2"},
      {"num_processes: 3\ntp_config:\n tp_size: 2", "tp_size (", "num_processes ("},
      {"parallelism_config:\n parallelism_config_sp_size: 2", "sp_size", "--cp-size"},
      {"distributed_type: NO\nnum_processes: 4", "distributed_type (", "num_processes ("},
      {"distributed_type: MULTI_GPU\nuse_cpu: true", "distributed_type (", "use_cpu ("},
      {"num_processes: 4\nparallelism_config:\n dp_shard_size: 3\n" + fsdp, "num_processes (",
       "dp_shard_size ("},
      {fsdp + " fsdp_sharding_strategy: 0", "fsdp_sharding_strategy", "FULL_SHARD"},
      {deepspeed + " zero_stage: 4", "zero_stage", "from 0 to 3"},
      {"fsdp_config:\n version: 2", "version (", "no distributed_type"},
      {"use_cpu: maybe", "use_cpu", "true or false"},
      {"\nmixed_precison: bf16", "line 2", "nearest valid name is mixed_precision"},
      {fsdp + " fsdp_ofload_params: true", "line 3", "nearest valid name is fsdp_offload_params"},
      {fsdp + " version: 2\n mixed_precision: bf16", "mixed_precision (", "belongs at the top"},
      {fsdp + " gradient_accumulation_steps: 4", "accumulation_steps (", "belongs at the top"},
      {deepspeed + " deepspeed_exclusion_filter: node1", "exclusion_filter (", "--gpu-ids"},
      {deepspeed + " {gradient_clipping: 0,5}", "line 3", "decimals with a point"},
      {deepspeed + " zero_stage: 3\ndeepspeed_config: {}", "line 4", "the same section"},
      {"fsdp_confg:\n a: 1", "fsdp_confg", "nearest valid name is fsdp_config"}};
  for (const auto& [text, key, cause] : cases) {
    expect_refusal(show_yaml(text), "a.yaml", key, cause);
  }
}

TEST_F(Accelerate, SaysNothingOfWhatAFlagMakesMoot) {
  const std::vector<std::tuple<std::string, Command, json>> cases = {
      {"distributed_type: MULTI_GPU\ngpu_ids: 0,1\nnum_processes: 8",
       {"--cpu"},
       {{"backend", "auto"}, {"strategy", "ddp"}}},
      {"distributed_type: MULTI_GPU\nuse_cpu: true", {"--cpu"}, {{"cpu", true}}},
      {"distributed_type: MULTI_XPU", {"--cpu"}, {{"cpu", true}}},
      {"distributed_type: 'NO'\nnum_processes: 4", {"--num_processes=2"}, {{"strategy", "ddp"}}},
      {"mixed_precision: fp8", {"--mixed_precision", "bf16"}, {{"mixed_precision", "bf16"}}},
      {fsdp + " offload_params: true\n activation_checkpointing: true\n version: 2",
       {"--multi_gpu"},
       {{"strategy", "ddp"}, {"activation_checkpointing", false}}},
      {"distributed_type: MULTI_GPU\nfsdp_config:\n sharding_strategy: 2",
       {"--use_fsdp"},
       {{"sharding", "shard_grad_op"}}},
      {read_file(sample("2025-fsdp2-mesh.yaml")),
       {"--fsdp_reshard_after_forward", "true", "--num_processes", "9"},
       {{"sharding", "hybrid_shard"}, {"fsdp_shard_size", 3}}}};
  for (const auto& [text, flags, expected] : cases) {
    SCOPED_TRACE(text);
    const Outcome shown = show_yaml(text, flags);
    expect_settings(shown, expected);
    EXPECT_EQ(shown.err, "");
  }
}

TEST_F(Accelerate, FlagsComeBeforeKeysWhateverTheirNames) {
  const std::string mesh = read_file(sample("2025-fsdp2-mesh.yaml"));
  file_with("zero.json", R"({"zero_optimization": {"stage": 3}, // by hand
                             "bf16": {"enabled": true}})");
  const std::string with_file = deepspeed + " deepspeed_config_file: zero.json";
  const std::vector<std::tuple<std::string, Command, json>> cases = {
      {deepspeed + " zero_stage: 2", {"--zero_stage", "3"}, {{"sharding", "full_shard"}}},
      {deepspeed + " zero_stage: 3", {"--zero_stage", "0"}, {{"sharding", "no_shard"}}},
      {deepspeed + " zero_stage: 3", {"--use_deepspeed"}, {{"sharding", "full_shard"}}},
      {deepspeed + " zero_stage: 3\n offload_param_device: cpu",
       {"--offload_param_device", "none"},
       {{"offload_params", false}}},
      {with_file, {}, {{"sharding", "full_shard"}, {"mixed_precision", "bf16"}}},
      {with_file, {"--zero_stage", "1"}, {{"sharding", "shard_grad_op"}}},
      {mesh, {"--fsdp_sharding_strategy", "FULL_SHARD"}, {{"sharding", "full_shard"}}},
      {mesh,
       {"--parallelism_config_dp_shard_size", "2"},
       {{"sharding", "hybrid_shard_zero2"}, {"fsdp_shard_size", 2}, {"num_processes", 4}}},
      {"use_cpu: true", {"--cpu", "no"}, {{"cpu", false}}},
      {"use_cpu: false", {"--cpu=On"}, {{"cpu", true}}}};
  for (const auto& [text, flags, expected] : cases) {
    SCOPED_TRACE(text + testing::PrintToString(flags));
    expect_settings(show_yaml(text, flags), expected);
  }
  expect_refusal(show("none", {"--use-fsdp=ture"}), "--use-fsdp", "'ture'", "true or false");
}

TEST_F(Accelerate, OneMachineInAFileDoesNotStandInTheWayOfMore) {
  const std::string file = file_with("a.yaml", "use_cpu: true\nnum_machines: 1\nmachine_rank: 0\n");
  const std::string hosts = file_with("hosts", "node0\nnode1\n");
  EXPECT_EQ(run(muster({"config", "import", file})).status, 0);
  for (const std::string& config : {file, own_file}) {
    expect_settings(show(config, {"--mpirun-hostfile", hosts}), {{"num_machines", 2}});
  }
  const Command step = {"SLURM_JOB_ID=1",         "SLURM_STEP_ID=0",
                        "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_TASKS_PER_NODE=1(x2)",
                        "SLURM_PROCID=0",         "SLURM_STEP_NODELIST=node[0-1]"};
  EXPECT_THAT(run(muster({"launch", "--dry-run", "--config-file", file, "true"}, step)).err,
              mentions("srun started 2 tasks", "num_machines (", "--num-machines 2"));
}

TEST_F(Accelerate, NamesSlipsOfTheHand) {
  expect_refusal(show_yaml("use_cpu: true\nnum_processes:2\n"), "line 2", "space after the colon");
  EXPECT_THAT(show_yaml(fsdp + " version: 2\n gpu_ids: all").err,
              mentions("gpu_ids (", "belongs at the top"));
  const std::string file = file_with("a.yaml", fsdp + " version: 2\nuse_cpu: false");
  EXPECT_THAT(run(muster({"launch", "--config-file", file, "true"})).err,
              mentions("expects GPUs", "--cpu"));
  EXPECT_THAT(
      run(muster({"config", "import", file_with("b.yaml", "main_process_ip: caf\xE9")})).err,
      mentions("main_process_ip", "not UTF-8"));
  expect_refusal(run(muster({"config", "update"})), "none needs an update");
  EXPECT_THAT(run(muster({"help", "launch"})).out, mentions("--num-processes"));
}

TEST_F(Accelerate, ItsFlagsAreReadLikeItsKeys) {
  const Outcome job =
      run(muster(Command{"launch",
                         "--cpu",
                         "--no_python",
                         "-q",
                         "--same_network",
                         "--rdzv_backend",
                         "static",
                         "--use_fsdp",
                         "--fsdp_version",
                         "2",
                         "--fsdp_reshard_after_forward=false",
                         "--fsdp_use_orig_params",
                         "true",
                         "--fsdp-activation-checkpointing",
                         "true",
                         "--parallelism_config_dp_replicate_size",
                         "2",
                         "--parallelism_config_dp_shard_size",
                         "2",
                         "--dynamo_backend",
                         "no"} +
                 shell("echo $MUSTER_FSDP_SHARDING_STRATEGY $MUSTER_ACTIVATION_CHECKPOINTING")));
  EXPECT_EQ(lines_of(job.out), Command(4, "HYBRID_SHARD_ZERO2 true"));
  EXPECT_EQ(job.err, "");
  expect_settings(show("none", {"--use_deepspeed", "--zero_stage", "3"}),
                  {{"sharding", "full_shard"}});
  EXPECT_THAT(show("none", {"--dynamo_backend", "inductor"}).err,
              mentions("no effect here: --dynamo-backend"));
  expect_settings(show("none", {"--num_processes", "4", "--parallelism_config_tp_size", "2"}),
                  {{"tp_size", 2}});
  expect_refusal(show("none", {"--tpu"}), "--tpu", "TPUs");
  expect_refusal(show("none", {"--multi_gpu", "--cpu"}), "--multi-gpu", "--cpu");
  expect_refusal(show("none", {"--multi_gpu", "--backend=shm"}), "--multi-gpu", "--backend");
}

}  // namespace
}  // namespace muster::test
