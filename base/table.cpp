#include "base/table.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/planned_settings.h"
#include "base/text.h"

namespace muster {
namespace {

constexpr double kLongestSeconds = 1e8;

/// Adds to one group of the table.
class Group {
 public:
  Group(std::vector<Setting>& table, std::string title) : table_(table), title_(std::move(title)) {}

  void add(std::string name, Codec codec, std::string help, std::string question = "") {
    table_.push_back(
        {std::move(name), title_, std::move(help), std::move(codec), std::move(question)});
  }
  void add_per_machine(std::string name, Codec codec, std::string help, std::string question = "") {
    add(std::move(name), std::move(codec), std::move(help), std::move(question));
    table_.back().is_per_machine = true;
  }

 private:
  std::vector<Setting>& table_;
  std::string title_;
};

void add_processes(Group group) {
  group.add(
      "num_processes", codec::optional_integer(&Settings::num_processes, 1, kMaxProcesses),
      "How many ranks to start, over all machines. By default one for each GPU, or else for each "
      "slot of the hostfile or task of the Slurm allocation, or else for each machine. In an "
      "elastic job, those of one machine.",
      "How many ranks, over all machines?");
  group.add("cpu",
            codec::on_switch(&Settings::cpu, "Use GPUs wherever the program finds them",
                             "Use CPUs, even where there is a GPU"),
            "Run on the CPU, even where there is a GPU.", "Run on CPUs only?");
  group.add_per_machine("gpu_ids", codec::gpus(&Settings::gpu_ids),
                        "The GPUs to use on this machine. By default all.",
                        "Which GPUs of this machine, as in 0,2?");
  group.add_per_machine(
      "num_cpu_threads_per_process",
      codec::integer(&Settings::num_cpu_threads_per_process, "N", 0, 65536),
      "Threads for each rank. 0: OMP_NUM_THREADS if it is set, else an equal share of the cores.");
  group.add_per_machine(
      "enable_cpu_affinity",
      codec::on_switch(&Settings::enable_cpu_affinity, "The system moves ranks between cores",
                       "Best when the job has the machine to itself"),
      "Pin each rank to its share of the cores.", "Pin each rank to its share of the cores?");
  group.add_per_machine(
      "cpu_allocator_cache", codec::boolean(&Settings::cpu_allocator_cache),
      "Reuse the memory of large freed tensors instead of returning it to the system.");
  group.add_per_machine(
      "cpu_matmul", codec::one_of(&Settings::cpu_matmul, {{"auto"}, {"onednn"}, {"libtorch"}}),
      "Who computes matrix products, attention and GELU. auto: the fastest for each shape.");
  group.add("gpu_kernels", codec::boolean(&Settings::gpu_kernels),
            "Replace some of LibTorch's CUDA kernels with Muster's, which round otherwise.");
}

void add_supervision(Group group) {
  group.add("grace_period",
            codec::real(&Settings::grace_period_seconds, "SECONDS", 0, kLongestSeconds),
            "How long ranks have to end after Ctrl-C or SIGTERM before they are killed.");
  group.add("max_restarts", codec::integer(&Settings::max_restarts, "N", 0, 1'000'000),
            "How often to start all ranks again after one has failed.");
  group.add_per_machine("log_dir", codec::path(&Settings::log_dir, "DIR"),
                        "Also append each rank's output to DIR/rank-N.log.");
}

void add_machines(Group group) {
  group.add("num_machines", codec::machine_count(),
            "How many machines take part. Without a hostfile, run muster launch on each. MIN:MAX "
            "makes the job elastic: it goes on as machines come and go.",
            "How many machines?");
  group.add_per_machine(
      "machine_rank", codec::optional_integer(&Settings::machine_rank, 0, kMaxProcesses),
      "Which of the machines this is, from 0. An elastic job needs it only for 0.",
      "Which of them is this one, from 0?");
  group.add_per_machine("main_process_ip", codec::text(&Settings::main_process_ip, "ADDRESS"),
                        "The name or address at which the others reach machine 0.",
                        "At which name or address do the others reach machine 0?");
  group.add_per_machine(
      "main_process_port", codec::integer(&Settings::main_process_port, "PORT", 0, 65535),
      fmt::format(
          "The port on which they meet. 0: {} for several launchers, and else any free one.",
          kCustomaryPort),
      "On which port?");
  group.add("rdzv_id", codec::text(&Settings::rdzv_id, "NAME"),
            "A name for the job. Without one, only launchers with the same program and arguments "
            "can join.");
  group.add_per_machine("mpirun_hostfile", codec::path(&Settings::mpirun_hostfile, "FILE"),
                        "Start the ranks on these machines, through mpirun.",
                        "Which file lists the machines?");
  group.add_per_machine("secret_file", codec::path(&Settings::secret_file, "FILE"),
                        "What the job's machines prove to each other. By default "
                        "~/.config/muster/secret, which is made on first use.");
  group.add_per_machine(
      "rdzv_dir", codec::path(&Settings::rdzv_dir, "DIR"),
      "A folder that an elastic job's machines share, through which another takes "
      "over from machine 0. By default that of the secret file.");
  group.add(
      "heartbeat_timeout",
      codec::real(&Settings::heartbeat_timeout_seconds, "SECONDS", 2, kLongestSeconds),
      "How long a machine of an elastic job may be silent before the others go on without it.");
}

void add_communication(Group group) {
  group.add("backend",
            codec::one_of(&Settings::backend, {{"auto"}, {"shm"}, {"tcp"}, {"mpi"}, {"nccl"}}),
            "How ranks exchange data. auto: nccl on GPUs, shm on one machine, mpi where MPI has "
            "started the ranks, and else tcp.");
  group.add_per_machine("timeout",
                        codec::real(&Settings::timeout_seconds, "SECONDS", 0.001, kLongestSeconds),
                        "How long a rank or a launcher waits for the others before it gives up.");
  group.add("ddp_bucket_cap_mb", codec::real(&Settings::ddp_bucket_cap_mib, "MIB", 0, 1e6),
            "How much gradient DDP reduces at a time.");
}

void add_training(Group group) {
  // A YAML library turns an unquoted no into false.
  group.add("mixed_precision",
            codec::one_of(&Settings::mixed_precision,
                          {{"no", "Compute in the weights' own type", {"false"}},
                           {"fp16", "Half precision with loss scaling, for older GPUs"},
                           {"bf16", "Half precision with float32's range, for recent hardware"}}),
            "Compute in half precision, on float32 master weights. fp16 also scales the loss.",
            "Use mixed precision?");
  group.add(
      "gradient_reduce_dtype",
      codec::one_of(&Settings::gradient_reduce_dtype, {{"auto"}, {"fp32"}, {"fp16"}, {"bf16"}}),
      "The type in which gradients travel between ranks. auto: that of their weights.");
  group.add("gradient_accumulation_steps",
            codec::integer(&Settings::gradient_accumulation_steps, "N", 1, 1'000'000),
            "How many batches make one optimizer step.",
            "How many batches make one optimizer step?");
  group.add("gradient_clipping", codec::real(&Settings::gradient_clipping, "NORM", 0, 1e30),
            "Clip the gradients to this norm before each optimizer step. 0: do not.",
            "Clip the gradients to which norm (0: do not)?");
  group.add("activation_checkpointing",
            codec::boolean(&Settings::activation_checkpointing, "Keep them: faster",
                           "Less memory, for a second forward pass"),
            "Compute a block's activations again in the backward pass, instead of keeping them.",
            "Compute activations again in the backward pass?");
  group.add("fused_optimizer", codec::boolean(&Settings::fused_optimizer),
            "Step AdamW, Adam and SGD in one pass over their tensors.");
  group.add("optimizer_state_dtype",
            codec::one_of(&Settings::optimizer_state_dtype, {{"auto"}, {"bf16"}}),
            "The type of the optimizer's state. auto: that of the weights. bf16 halves it, with "
            "stochastic rounding.");
  group.add_per_machine("optimizer_state_dir", codec::path(&Settings::optimizer_state_dir, "DIR"),
                        "Keep the optimizer's state in this folder, and not in memory.");
}

void add_model_parallelism(Group group) {
  group.add("tp_size", codec::integer(&Settings::tp_size, "N", 1, kMaxProcesses),
            "How many neighbouring ranks divide each layer among them. The ranks that this and the "
            "next two leave are data-parallel.");
  group.add("cp_size", codec::integer(&Settings::cp_size, "N", 1, kMaxProcesses),
            "How many ranks divide each sequence among them.");
  group.add("pp_size", codec::integer(&Settings::pp_size, "N", 1, kMaxProcesses),
            "How many ranks divide the layers among them, as the stages of a pipeline.");
  group.add("pp_microbatches",
            codec::clearable_integer(&Settings::pp_microbatches, 1, kMaxMicrobatches),
            "The parts into which a pipeline cuts each batch. By default four for each rank of "
            "it.");
  group.add("pp_schedule",
            codec::one_of(&Settings::pp_schedule, {{"1f1b"}, {"interleaved"}, {"zero-bubble"}}),
            "The order of a pipeline's forward and backward passes.");
  group.add("pp_cuts", codec::names(&Settings::pp_cuts),
            "The layers at which a pipeline's later stages begin. By default they are balanced.");
}

// The numbers among the aliases are those of PyTorch's enumerations, which Accelerate once wrote.
void add_fsdp(Group group) {
  group.add("use_fsdp",
            codec::on_switch(&Settings::use_fsdp, "DDP: each rank holds the whole model",
                             "FSDP: each rank holds a part; less memory"),
            "Shard parameters, gradients and optimizer state. Without it, several ranks use DDP.",
            "Shard the model over the ranks?");
  group.add(
      "fsdp_sharding_strategy",
      codec::one_of(&Settings::fsdp_sharding,
                    {{"FULL_SHARD", "Weights are whole only while in use; least memory", {"1"}},
                     {"SHARD_GRAD_OP", "Weights stay whole from forward to backward", {"2"}},
                     {"NO_SHARD", "Nothing is sharded, as under DDP", {"3"}},
                     {"HYBRID_SHARD", "FULL_SHARD in each group of ranks", {"4"}},
                     {"HYBRID_SHARD_ZERO2",
                      "SHARD_GRAD_OP in each group of ranks",
                      {"5", "_HYBRID_SHARD_ZERO2"}}}),
      "What is sharded, and over which ranks.", "Which sharding strategy?");
  group.add("fsdp_shard_size",
            codec::clearable_integer(&Settings::fsdp_shard_size, 1, kMaxProcesses),
            "Under hybrid sharding, how many ranks share one copy of the model. By default those "
            "of one machine.",
            "How many ranks in a group, sharing one copy of the model?");
  group.add("fsdp_offload_params",
            codec::boolean(&Settings::fsdp_offload_params, "Keep them on the GPUs: faster",
                           "Frees GPU memory; the optimizer steps on the CPU"),
            "Keep the shards of parameters, gradients and optimizer state in the CPU's memory.",
            "Keep the shards in the CPU's memory?");
  group.add("fsdp_step_in_backward", codec::on_switch(&Settings::fsdp_step_in_backward),
            "Step each unit as soon as the backward pass has its gradients, and free them.");
  group.add("fsdp_shared_memory", codec::boolean(&Settings::fsdp_shared_memory),
            "CPU ranks on one machine read each other's shards in place, instead of gathering "
            "copies.");
  group.add("fsdp_forward_prefetch", codec::boolean(&Settings::fsdp_forward_prefetch),
            "In the forward pass, gather the next unit while the present one computes.");
  group.add(
      "fsdp_backward_prefetch",
      codec::one_of(&Settings::fsdp_backward_prefetch,
                    {{"BACKWARD_PRE", "", {"1"}}, {"BACKWARD_POST", "", {"2"}}, {"NO_PREFETCH"}}),
      "In the backward pass, gather the next unit before the present one's gradients are computed, "
      "after that, or only when it is needed.");
  group.add("fsdp_ignored_modules", codec::pattern(&Settings::fsdp_ignored_modules),
            "Modules whose whole path matches stay whole on every rank, as under DDP.");
  group.add(
      "fsdp_state_dict_type",
      codec::one_of(&Settings::fsdp_state_dict_type,
                    {{"SHARDED_STATE_DICT", "", {"3", "LOCAL_STATE_DICT", "2"}},
                     {"FULL_STATE_DICT", "", {"1"}}}),
      "Whether each rank writes its own part of a checkpoint, or rank 0 writes whole tensors.");
  group.add("fsdp_auto_wrap_policy",
            codec::one_of(&Settings::fsdp_wrap_policy,
                          {{"AUTO", "Find the model's repeated blocks"},
                           {"TRANSFORMER_BASED_WRAP", "By the names of the blocks' classes"},
                           {"SIZE_BASED_WRAP", "By the number of parameters"},
                           {"NO_WRAP", "The whole model is one unit"}}),
            "How the model is cut into units. AUTO follows the next two settings if one is given, "
            "and else finds the repeated blocks.",
            "How is the model cut into the units that are gathered together?");
  group.add("fsdp_transformer_layer_cls_to_wrap", codec::names(&Settings::fsdp_wrap_classes),
            "Each module of these classes is a unit.", "Which classes, with commas between?");
  group.add(
      "fsdp_min_num_params", codec::optional_count(&Settings::fsdp_min_num_params),
      fmt::format("Each module with this many parameters outside smaller units is a unit. Under "
                  "SIZE_BASED_WRAP the default is {}.",
                  kDefaultUnitSize),
      "How many parameters make a unit?");
}

std::vector<Setting> make_table() {
  std::vector<Setting> table;
  add_processes({table, "Processes"});
  add_supervision({table, "Supervision"});
  add_machines({table, "Several machines"});
  add_communication({table, "Communication"});
  add_training({table, "Training"});
  add_fsdp({table, "FSDP"});
  add_model_parallelism({table, "Model parallelism"});
  return table;
}

}  // namespace

std::string Setting::flag() const { return flag_for(name); }

std::string Setting::variable() const { return "MUSTER_" + upper_snake(name); }

void Setting::assign(Settings& settings, std::string_view text, std::string_view source) const {
  try {
    // It could not travel in the environment.
    if (text.find('\0') != std::string_view::npos) fail("expected no NUL character");
    codec.parse(settings, trimmed(text));
  } catch (const Error& error) {
    fail("{} is '{:.200}': {}", source, text.substr(0, text.find('\0')), error.what());
  }
}

void Setting::assign_from_environment(Settings& settings) const {
  if (const auto text = environment_variable(variable())) assign(settings, *text, variable());
}

const std::vector<Setting>& setting_table() {
  static const std::vector<Setting> table = make_table();
  return table;
}

const Setting* find_setting(std::string_view name) {
  const auto found = std::ranges::find(setting_table(), name, &Setting::name);
  return found == setting_table().end() ? nullptr : &*found;
}

const Setting& setting_named(std::string_view name) {
  const Setting* setting = find_setting(name);
  if (setting == nullptr) fail("there is no setting called {}", name);
  return *setting;
}

SettingTexts print_settings(const Settings& settings) {
  SettingTexts texts;
  for (const Setting& setting : setting_table()) texts[setting.name] = setting.print(settings);
  return texts;
}

Settings parse_settings(const SettingTexts& texts) {
  Settings settings;
  for (const Setting& setting : setting_table()) {
    const auto text = texts.find(setting.name);
    if (text != texts.end() && !text->second.empty()) {
      setting.assign(settings, text->second, setting.flag());
    }
  }
  return settings;
}

}  // namespace muster
