#include "launcher/config/deepspeed_file.h"

#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "launcher/config/accelerate_keys.h"

namespace muster::configuration {
namespace {

constexpr const char* kStagePath = "zero_optimization.stage";
constexpr const char* kStepRowsPath = "train_batch_size";
constexpr const char* kBatchRowsPath = "train_micro_batch_size_per_gpu";
constexpr const char* kAutocastPath = "torch_autocast.enabled";
constexpr const char* kAutocastTypePath = "torch_autocast.dtype";
constexpr const char* kLossScalePath = "fp16.loss_scale";
constexpr const char* kSumTypePath = "data_types.grad_accum_dtype";

/// The keys that are read, each with the entry that it gives. Empty: none by itself.
const std::map<std::string, std::string>& deepspeed_keys() {
  static const std::map<std::string, std::string> names = {
      {kStagePath, "zero_stage"},
      {"zero_optimization.offload_optimizer.device", "offload_optimizer_device"},
      {"zero_optimization.offload_optimizer.nvme_path", "offload_optimizer_nvme_path"},
      {"zero_optimization.offload_param.device", "offload_param_device"},
      {"zero_optimization.cpu_offload", "offload_optimizer_device"},
      {"zero_optimization.cpu_offload_param", "offload_param_device"},
      {"zero_optimization.cpu_offload_params", "offload_param_device"},
      {"tensor_parallel.autotp_size", "tp_size"},
      {"tensor_parallel.tp.tp_size", "tp_size"},
      {"sequence_parallel_size", "parallelism_config_sp_size"},
      {"gradient_accumulation_steps", "gradient_accumulation_steps"},
      {"gradient_clipping", "gradient_clipping"},
      {"communication_data_type", "gradient_reduce_dtype"},
      {"fp16.enabled", "mixed_precision"},
      {"bf16.enabled", "mixed_precision"},
      {"bfloat16.enabled", "mixed_precision"},
      {kAutocastPath, "mixed_precision"},
      {kAutocastTypePath, ""},
      {kLossScalePath, ""},
      {kSumTypePath, ""},
      {kStepRowsPath, ""},
      {kBatchRowsPath, ""}};
  return names;
}

/// Throws if the key asks for a computation that Muster does not have.
void refuse_unsupported(const Entry& entry) {
  // Shell patterns, and the reason.
  static const std::vector<std::pair<std::string, std::string>> lacking = {
      {"optimizer.* scheduler.*",
       "the program makes its own optimizer and scheduler; set the values there, and remove this "
       "section"},
      {"amp.enabled", "Muster has no Apex; enable fp16 or bf16 instead"},
      {"msamp.enabled", "Muster has no fp8; enable bf16 instead"},
      {"*_master_weights_and_grads bf16.bf16_optimizer_states",
       "mixed precision keeps master weights in float32; remove this key, and give "
       "--optimizer-state-dtype bf16 for the optimizer's state"},
      {"zero_optimization.zero_quantized_* zero_optimization.zeropp_loco_param.* "
       "weight_quantization.* quantize_training.enabled eigenvalue.enabled "
       "compression_training.*.enabled",
       "Muster neither quantises nor prunes what it trains; remove this key"},
      {"zero_optimization.zenflow.*", "Muster updates all weights in each step; remove zenflow"},
      {"sparse_attention.* progressive_layer_drop.enabled",
       "Muster runs the model as the program wrote it; remove this section"},
      {"curriculum_learning.enabled data_efficiency.enabled elasticity.enabled",
       "the program chooses its batches; remove this section"}};
  const std::string path = path_of(entry);
  for (const auto& [patterns, reason] : lacking) {
    if (matches_any(split(patterns, ' '), path)) fail("{}: {}", stated(entry), reason);
  }
}

/// Throws if the key is all but one that is read.
void refuse_slip(const Entry& entry) {
  const std::string path = path_of(entry);
  if (const std::string inner = path.substr(path.find('.') + 1); deepspeed_keys().contains(inner)) {
    fail("{} has no effect there; {} belongs at the top", entry.origin.describe(), inner);
  }
  std::vector<std::string> valid;
  for (const auto& [known, name] : deepspeed_keys()) {
    if (known.starts_with(path + ".")) fail("{}: expected an object, for {}", stated(entry), known);
    if (path.starts_with(known + ".")) {
      fail("{} takes one value, but has {} in it", known, entry.origin.describe());
    }
    valid.push_back(known);
  }
  if (const Likeness likeness = nearest(path, valid); likeness.edits <= 2) {
    fail("unknown key {}; the nearest valid name is {}", entry.origin.describe(), likeness.name);
  }
}

/// Muster's word for any of DeepSpeed's and PyTorch's.
std::string type_named(const Entry& entry) {
  static const std::map<std::string, std::string> words = {{"float32", "fp32"},  {"float", "fp32"},
                                                           {"float16", "fp16"},  {"half", "fp16"},
                                                           {"bfloat16", "bf16"}, {"bfp16", "bf16"}};
  std::string word = lower_snake(entry.text);
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  const auto found = words.find(word);
  return found == words.end() ? word : found->second;
}

/// Accelerate takes it from the working folder; beside the config file is where people keep it.
std::filesystem::path deepspeed_path(const Entry& entry) {
  std::filesystem::path path = with_home(entry.text);
  std::filesystem::path beside = std::filesystem::path(entry.origin.file).parent_path() / path;
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return path;
  if (std::filesystem::exists(beside, ignored)) return beside;
  fail("{}, but there is no such file; correct the path, or remove it and give zero_stage",
       stated(entry));
}

class DeepSpeedReader {
 public:
  DeepSpeedReader(Entries& entries, Warnings& warnings) : entries_(entries), warnings_(warnings) {}

  DeepSpeedFile read(Document document, Level level) && {
    for (Entry& entry : document) {
      entry.origin.name = path_of(entry);
      entry.origin.level = level;
      if (entry.key == "enabled" && as_boolean(entry.text) == false) covered_.insert(entry.section);
    }
    for (const Entry& entry : document) take(entry);
    merge_precision();
    refuse_other_arithmetic();
    return {has_stage_, batch_sizes()};
  }

 private:
  void take(const Entry& entry) {
    const std::string path = path_of(entry);
    has_stage_ = has_stage_ || path == kStagePath;
    if (entry.text.empty() || is_auto(entry)) return;
    const std::optional<bool> is_on = as_boolean(entry.text);
    const auto known = deepspeed_keys().find(path);
    if (known == deepspeed_keys().end()) {
      if (path == "zero_optimization" && is_on) {
        merge("zero_stage", *is_on ? "1" : "0", entry);  // Its first releases had only that.
      } else if (is_on != false) {
        pass_over(entry);
      }
      return;
    }
    const std::string& name = known->second;
    if (const auto [first, is_new] = values_.emplace(path, entry);
        !is_new && first->second.text != entry.text) {
      fail("{}, but {}; keep one of them", stated(first->second), stated(entry));
    }
    if (name.empty() || name == "mixed_precision") return;
    if (entry.key.starts_with("cpu_offload")) {
      if (is_on != false) merge(name, "cpu", entry);
    } else {
      merge(name, name == "gradient_reduce_dtype" ? type_named(entry) : entry.text, entry);
    }
  }

  void pass_over(const Entry& entry) {
    refuse_unsupported(entry);
    refuse_slip(entry);
    const std::string path = path_of(entry);
    const std::string section = path.substr(0, path.find('.'));
    if (section == "zero_optimization" || covered_.insert(section).second) {
      entries_.set_aside(entry);
    }
  }

  /// Gives `name` the value `text`, which `source` stands for.
  void merge(const std::string& name, const std::string& text, const Entry& source) {
    Entry entry = source;
    entry.text = text;
    if (const Entry* rival = entries_.find(name); rival != nullptr && !is_auto(*rival)) {
      const AccelerateKey* key = find_accelerate_key(name);
      if (key != nullptr && !key->refusal.empty() && !key->asks_for_nothing(rival->text)) return;
      const bool is_same = key != nullptr ? lower_snake(rival->text) == lower_snake(text)
                                          : agree(name, *rival, entry);
      if (!is_same) name_clash(name, *rival, source);
      if (rival->origin.file.empty()) return;
    }
    entries_.take(name);
    entries_.add(name, std::move(entry));
  }

  /// The file comes before the config file. It does before flags too under Accelerate, but here
  /// they come before any file, so no one can tell which result was meant.
  void name_clash(const std::string& name, const Entry& rival, const Entry& source) {
    if (rival.origin.file == source.origin.file) {
      fail("{}, but {}; keep one of them", stated(rival), stated(source));
    }
    const bool is_in_file = !rival.origin.file.empty();
    if (!is_in_file && changes_result(name)) {
      fail("{}, but {}; leave out the first, or make the second \"auto\"", stated(rival),
           stated(source));
    }
    warnings_.push_back(fmt::format("{}, but {}, which counts", stated(is_in_file ? rival : source),
                                    stated(is_in_file ? source : rival)));
  }

  void merge_precision() {
    std::map<std::string, const Entry*> disabled;
    bool has_type = false;
    for (const auto& [path, entry] : values_) {
      if (deepspeed_keys().at(path) != "mixed_precision") continue;
      const std::optional<bool> is_enabled = as_boolean(entry.text);
      if (!is_enabled) fail("{}: expected true, false or auto", stated(entry));
      const std::string type = type_named({.text = entry.section});
      if (*is_enabled) {
        merge("mixed_precision", path == kAutocastPath ? autocast_type(entry) : type, entry);
        has_type = true;
      } else {
        disabled[type] = &entry;
      }
    }
    if (const auto off = disabled.find(precision()); !has_type && off != disabled.end()) {
      merge("mixed_precision", "no", *off->second);
    }
  }

  std::string autocast_type(const Entry& enabled) const {
    if (const Entry* type = value_at(kAutocastTypePath)) return type_named(*type);
    fail(R"({}, but it has no dtype; add "bfloat16" or "float16")", stated(enabled));
  }

  void refuse_other_arithmetic() const {
    const Entry* scale = value_at(kLossScalePath);
    if (scale != nullptr && precision() == "fp16" &&
        scale->text.find_first_not_of("0.") != std::string::npos) {
      fail("{}: Muster's loss scale adapts itself; make this 0, which asks for that",
           stated(*scale));
    }
    const Entry* sums = value_at(kSumTypePath);
    if (sums != nullptr && type_named(*sums) != "fp32") {
      fail("{}: Muster adds up gradients in the type of the master weights; make this fp32",
           stated(*sums));
    }
  }

  /// Under Accelerate as here, the program's loader makes the batches. So one size alone does
  /// nothing.
  std::optional<BatchSizes> batch_sizes() {
    const Entry* step = value_at(kStepRowsPath);
    const Entry* batch = value_at(kBatchRowsPath);
    if (step != nullptr && batch != nullptr) return BatchSizes{*step, *batch};
    if (const Entry* alone = step != nullptr ? step : batch) entries_.set_aside(*alone);
    return std::nullopt;
  }

  std::string precision() const {
    const Entry* entry = entries_.find("mixed_precision");
    return entry == nullptr ? "" : lower_snake(entry->text);
  }

  const Entry* value_at(const std::string& path) const {
    const auto found = values_.find(path);
    return found == values_.end() ? nullptr : &found->second;
  }

  Entries& entries_;
  Warnings& warnings_;
  /// Of the keys that are read, by path. Those with `auto` are left out.
  std::map<std::string, Entry> values_;
  /// The sections that need no more words: one key stands for each, and none for one that is off.
  std::set<std::string> covered_;
  bool has_stage_ = false;
};

}  // namespace

bool is_auto(const Entry& entry) { return lower_snake(entry.text) == "auto"; }

DeepSpeedFile read_deepspeed_file(Entries& entries, const Entry& naming, Warnings& warnings) {
  ConfigText source = read_config_text(deepspeed_path(naming));
  source.syntax = Syntax::kJson;
  return DeepSpeedReader(entries, warnings).read(parse_json(source), naming.origin.level);
}

}  // namespace muster::configuration
