#include "tests/fuzz/parsers.h"

#include <c10/util/ScopeExit.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include "base/fail.h"
#include "base/slurm.h"
#include "base/text.h"
#include "core/io/checkpoint.h"
#include "core/io/checksum.h"
#include "launcher/agent/environment.h"
#include "launcher/config/resolve.h"
#include "launcher/config/toml_file.h"
#include "launcher/coordinator/run_result.h"
#include "launcher/plan/hostfile.h"
#include "launcher/rendezvous/reception.h"
#include "models/config_reader.h"
#include "models/hub/model_folder.h"
#include "runtime/checkpoint/manifest.h"
#include "tests/support/exported.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
using Samples = std::vector<std::string>;

void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("it is not true that ") + claim);
}

std::string scratch(const std::string& name) {
  static const TempDir folder;
  return folder / name;
}

std::string as_file(const std::string& name, const std::string& bytes) {
  write_file(scratch(name), bytes);
  return scratch(name);
}

Samples files_in(std::initializer_list<const char*> folders, const std::set<fs::path>& endings) {
  std::set<fs::path> paths;
  for (const char* folder : folders) {
    for (const auto& entry : fs::recursive_directory_iterator(source_file(folder))) {
      if (endings.contains(entry.path().extension())) paths.insert(entry.path());
    }
  }
  Samples samples;
  for (const fs::path& path : paths) samples.push_back(read_file(path));
  return samples;
}

std::string saved(const std::string& name, const TensorMap& tensors) {
  save_tensors(tensors, scratch(name));
  return read_file(scratch(name));
}

/// Whatever opens can be read, at both ends of each tensor.
void read_weights(const std::string& path) {
  for (const core::StoredTensor& stored : core::Checkpoint::open(path).tensors) {
    require(!stored.spec.overflows(), "a tensor's size can be counted");
    const std::int64_t count = std::min<std::int64_t>(stored.spec.count(), 64);
    std::vector<std::byte> bytes(count * c10::elementSize(stored.spec.dtype));
    try {
      stored.read(0, bytes);
      stored.read(stored.spec.count() - count, bytes);
    } catch (const Error& error) {
      throw std::logic_error(std::string("it opened, but: ") + error.what());
    }
  }
}

void read_index(const std::string& text) {
  static const Samples shards = {saved("one.safetensors", {{"a", torch::ones({2})}}),
                                 saved("two.safetensors", {{"b", torch::ones({3})}})};
  read_weights(as_file("index.json", text));
}

void read_exported(const std::string& path) {
  for (const at::Tensor& parameter : load_exported(path)->parameters()) {
    // A stride of 0 lets a few bytes stand for any number of elements.
    if (parameter.numel() < 1000) std::ignore = parameter.detach().clone();
  }
}

/// With the right checksum, as a file that was made on purpose would have.
Parser exported_entry(const std::string& entry, const std::string& model) {
  return {[=] { return Samples{entry_of(exported_file(model), entry)}; },
          [entry, file = exported_file(model)](const std::string& text) {
            copy_with_entry(file, scratch("edited.pt2"), entry, text);
            read_exported(scratch("edited.pt2"));
          }};
}

/// A run that has taken a step, with one of each thing that a checkpoint holds.
struct SavedRun {
  SavedRun() {
    accelerator.register_for_checkpointing(
        "object", [] { return TensorMap{{"a", torch::ones({2})}}; }, [](const TensorMap&) {});
    step();
    folder = accelerator.save_state(scratch("checkpoints"));
    manifest = read_file(folder / state::kManifestName);
  }

  static SavedRun& instance() {
    static SavedRun run;
    return run;
  }

  void step() {
    accelerator.backward(model(loader.begin()->data).sum());
    optimizer.step();
    optimizer.zero_grad();
    scheduler.step();
  }

  Accelerator accelerator;
  torch::nn::Linear model{2, 2};
  torch::optim::AdamW adamw{model->parameters()};
  Optimizer optimizer = accelerator.prepare(model, adamw);
  WarmupLR schedule{adamw, {.warmup_steps = 4}};
  Scheduler scheduler = accelerator.prepare(schedule, optimizer);
  DataLoader<torch::data::TensorExample> loader = accelerator.prepare(
      torch::data::datasets::TensorDataset(torch::ones({8, 2})), {.batch_size = 2});
  fs::path folder;
  std::string manifest;
};

Samples manifests() {
  Samples samples = files_in({"tests/fixtures/checkpoint-version-1/checkpoints"}, {".json"});
  samples.push_back(SavedRun::instance().manifest);
  return samples;
}

void read_manifest(const std::string& text) {
  const std::string written = state::Manifest::parse(text).text();
  require(state::Manifest::parse(written).text() == written, "a manifest comes back as it was");
  // With the right checksum, as one that was edited on purpose would have.
  SavedRun& run = SavedRun::instance();
  write_file(run.folder / state::kManifestName, text);
  write_file(run.folder / state::kManifestChecksumName,
             core::checksum_of(std::as_bytes(std::span(text))));
  run.accelerator.load_state(run.folder);
}

void read_model_config(const std::string& text) {
  const fs::path file = as_file("hub/config.json", text);
  PartialState job;
  const hub::ModelFolder folder(job, file.parent_path());
  // Thousands of layers are allowed, but take too long to be tried over and over.
  for (const auto& [key, value] :
       nlohmann::json::parse(text).flatten().get<nlohmann::json::object_t>()) {
    const bool counts_layers = key.find("layer") != key.npos || key.starts_with("/depths");
    if (counts_layers && value.is_number() && value > 32 && value <= models::kMaxLayers) return;
  }
  const auto model = folder.make_model({});
  if (const auto* language = dynamic_cast<const models::LanguageModel*>(model.get())) {
    folder.generation_config(language->traits(), nlohmann::json::object(),
                             nlohmann::json::object());
  }
}

Samples model_configs() {
  return {
      R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "eos_token_id": [1]})",
      R"({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "pad_token_id": 0,
              "rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}})",
      R"({"model_type": "qwen3", "num_hidden_layers": 1, "use_sliding_window": true, "num_beams": 2,
              "layer_types": ["sliding_attention"], "stop_strings": ["a"], "early_stopping": "never"})",
      R"({"model_type": "t5", "num_layers": 1, "feed_forward_proj": "gated-gelu"})",
      R"({"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "id2label": {"0": "a"}})"};
}

void read_adapter_config(const std::string& text) {
  const std::filesystem::path folder =
      std::filesystem::path(as_file("adapter_config.json", text)).parent_path();
  save_tensors({{"base_model.model.0.lora_A.weight", torch::ones({1, 2})},
                {"base_model.model.0.lora_B.weight", torch::ones({2, 1})}},
               folder / "adapter_model.safetensors");
  const auto tidy = c10::make_scope_exit([&] {
    std::filesystem::remove(folder / "adapter_config.json");
    std::filesystem::remove(folder / "adapter_model.safetensors");
  });
  load_lora(torch::nn::Sequential(torch::nn::Linear(2, 2)), folder);
}

/// DeepSpeed's own file is read through one of Accelerate's.
std::string as_config_file(const std::string& text) {
  if (!text.starts_with(R"({"zero_)")) return as_file("config", text);
  return as_file("config",
                 "distributed_type: DEEPSPEED\ndeepspeed_config:\n deepspeed_config_file: " +
                     as_file("zero.json", text));
}

Samples configs() {
  Samples samples =
      files_in({"configs/launch", "tests/launcher/accelerate"}, {".toml", ".yaml", ".json"});
  samples.emplace_back(R"({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
                           "bf16": {"enabled": true}, "gradient_clipping": "auto"})");
  samples.emplace_back(R"({"zero_optimization": true, "fp16": {"enabled": true, "loss_scale": 0},
                           /* c */ "communication_data_type": "fp32", "a": [1.5, {"b": []}]})");
  return samples;
}

void read_config(const std::string& text) {
  const auto first = configuration::resolve({.file = as_config_file(text)});
  std::string toml;
  try {
    toml = configuration::toml_text(first.given);
    const auto second = configuration::resolve({.file = as_file("imported.toml", toml)});
    require(print_settings(first.settings) == print_settings(second.settings),
            "an import gives the same settings");
  } catch (const Error& error) {
    if (!toml.empty()) throw std::logic_error(std::string("its import fails: ") + error.what());
  }
}

void read_map(const std::string& text) {
  static const torch::nn::ModuleList model(
      torch::nn::Linear(2, 2),
      torch::nn::Sequential(torch::nn::Linear(2, 2), torch::nn::BatchNorm1d(2)));
  const DeviceMap map = make_device_map(model, as_file("map.json", text));
  require(!describe_plan(model, map).empty(), "a map has a description");
}

/// Sizes, budgets, hostfiles and Slurm's lists.
void read_words(const std::string& text) {
  const std::vector<std::function<void()>> readers = {
      [&] { parse_size(text); }, [&] { parse_max_memory(text); },
      [&] { slurm::expand_counts(text); }, [&] { launcher::read_hostfile(as_file("hosts", text)); },
      [&] { slurm::expand_hosts(text); }};
  std::vector<std::string> refusals;
  for (const auto& read : readers) {
    try {
      read();
    } catch (const Error& error) {
      refusals.emplace_back(error.what());
    }
  }
  // Nearly anything is a host's name to the last.
  if (refusals.size() + 1 >= readers.size()) throw Error(refusals.front());
}

launcher::Hello own_hello() {
  return {.version = "1", .host = "a", .settings = print_settings({}), .command = {"x", "\xff"}};
}

Samples frames() {
  using namespace launcher;
  Samples samples;
  for (const Message& message : std::vector<Message>{
           own_hello(), Failing{}, Stalled{3}, Ended{.failure = Failure{}, .stopped = {1, 2}},
           Start{.command = {"y"}}, Finish{1, "report"}, Relay{15}}) {
    samples.push_back(encode_message(message));
  }
  return samples;
}

void read_frames(const std::string& bytes) {
  const auto message = launcher::decode_message(bytes);
  if (!message) fail("it is no message");
  static const launcher::Hello own = own_hello();
  if (const auto* hello = std::get_if<launcher::Hello>(&*message)) disagreement(own, *hello);
  if (const auto* start = std::get_if<launcher::Start>(&*message)) {
    launcher::rank_variables({.num_processes = 2}, *start, start->ranks - 1, 8);
  }
  launcher::RunResult run_result;
  run_result.note(0, *message);
  run_result.conclusion();
}

}  // namespace

const std::map<std::string, Parser>& parsers() {
  static const std::map<std::string, Parser> all = {
      {"safetensors",
       {[] {
          return Samples{saved("sample", {{"a", torch::ones({5, 2})},
                                          {"b", torch::ones({}, torch::kBFloat16)},
                                          {"c", torch::ones({0, 3}, torch::kBool)}})};
        },
        [](const std::string& bytes) { read_weights(as_file("model.safetensors", bytes)); }}},
      {"index",
       {[] {
          return Samples{R"({"metadata": {"total_size": 20},
                             "weight_map": {"a": "one.safetensors", "b": "./two.safetensors"}})"};
        },
        read_index}},
      {"state_dict",
       {[] { return files_in({"tests/fixtures/pytorch"}, {".bin", ".pt", ".pth"}); },
        [](const std::string& bytes) { read_weights(as_file("model.bin", bytes)); }}},
      {"exported",
       {[] { return Samples{read_file(exported_file("modes-training"))}; },
        [](const std::string& bytes) { read_exported(as_file("model.pt2", bytes)); }}},
      {"exported_graph", exported_entry("models/model.json", "features")},
      {"exported_passes", exported_entry("models/model.json", "language")},
      {"exported_weights", exported_entry("data/weights/model_weights_config.json", "features")},
      {"manifest", {manifests, read_manifest}},
      {"model_config", {model_configs, read_model_config}},
      {"adapter_config",
       {[] {
          return Samples{R"({"peft_type": "LORA", "lora_alpha": 4, "alpha_pattern": {"^[0-9]": 2},
                             "use_rslora": true, "lora_dropout": 0.1, "bias": "none"})"};
        },
        read_adapter_config}},
      {"config", {configs, read_config}},
      {"device_map",
       {[] {
          return Samples{R"({"": "cpu", "1.0": "disk"})",
                         R"({"device_map": {"0": 0, /* c */ "1": "cuda:1", "1.1.weight": "cpu"}})"};
        },
        read_map}},
      {"words",
       {[] {
          return Samples{"12",
                         "1.5 GiB",
                         "0=10GiB,cpu=1e3MB",
                         R"({0: "1GB", 'cpu': 7})",
                         "2(x3),1",
                         "a[08-10,12]b[1-2],c",
                         "node0 slots=2\nme@node1:4 # two\n"};
        },
        read_words}},
      {"handshake", {frames, read_frames}}};
  return all;
}

}  // namespace muster::test
