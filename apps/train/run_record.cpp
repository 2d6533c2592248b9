#include "apps/train/run_record.h"

#include <fmt/format.h>
#include <torch/types.h>

namespace muster::train {

using nlohmann::json;

namespace {

constexpr const char* kDataKey = "--data";
constexpr const char* kBatchKey = "the global batch (--batch-size, ranks and accumulation)";
constexpr const char* kShuffleKey = "--shuffle";

template <typename Value>
json or_null(const std::optional<Value>& value) {
  return value ? json(*value) : json();
}

std::string shown(const json& value) {
  constexpr std::size_t kLongest = 100;
  if (value.is_null()) return "not set";
  return (value.is_string() ? value.get<std::string>() : value.dump()).substr(0, kLongest);
}

/// A key that only one has counts as null in the other.
std::set<std::string> keys_that_differ(const json& first, const json& second) {
  std::set<std::string> keys;
  for (const json* object : {&first, &second}) {
    for (const auto& entry : object->items()) {
      const std::string& key = entry.key();
      if (first.value(key, json()) != second.value(key, json())) keys.insert(key);
    }
  }
  return keys;
}

}  // namespace

RunRecord::RunRecord(const PartialState& job, const Arguments& arguments, const std::string& data,
                     const std::string& config, std::int64_t rows_per_step)
    : given_(arguments.given),
      is_unasked_(arguments.resume && !arguments.given.contains("--resume")) {
  own_["start"] = {{"--model", arguments.model_name}, {"--seed", arguments.seed}};
  own_["rows"] = {{kDataKey, data}, {kShuffleKey, arguments.shuffle}, {kBatchKey, rows_per_step}};
  own_["config"] = json::parse(config);
  own_["tuning"] = {{"--lr", arguments.lr},
                    {"--lr-schedule", arguments.lr_schedule},
                    {"--warmup-steps", arguments.warmup_steps},
                    {"--max-grad-norm", arguments.max_grad_norm},
                    {"--max-grad-value", arguments.max_grad_value},
                    {"--dropout", or_null(arguments.dropout)},
                    {"--local-sgd-steps", or_null(arguments.local_sgd_steps)}};
  if (arguments.keep_mode) own_["tuning"]["--keep-mode"] = true;
  // The optimizer's state brings its own back.
  if (arguments.weight_decay) {
    own_["config"]["the value of --weight-decay"] = *arguments.weight_decay;
  }
  if (arguments.lora_dropout > 0) own_["tuning"]["--lora-dropout"] = arguments.lora_dropout;
  const auto note_launchers = [&](const char* flag, json value) {
    own_["tuning"][flag] = std::move(value);
    given_.insert(flag);
  };
  const auto settings = job.launch_settings();
  if (const double limit = json::parse(settings.at("gradient_clipping")); limit > 0) {
    note_launchers("--gradient-clipping", limit);
  }
  if (const std::string& precision = settings.at("mixed_precision"); precision != "no") {
    note_launchers("--mixed-precision", precision);
  }
}

TensorMap RunRecord::state_dict() const {
  const std::string text = own_.dump(-1, ' ', false, json::error_handler_t::replace);
  return {{"json", at::tensor(std::vector<std::uint8_t>(text.begin(), text.end()))}};
}

void RunRecord::load_state_dict(const TensorMap& state) {
  const at::Tensor& bytes = state.at("json");
  const auto* first = bytes.const_data_ptr<std::uint8_t>();
  saved_ = json::parse(first, first + bytes.numel());
}

std::vector<std::string> RunRecord::changes(bool has_steps_left) const {
  std::vector<std::string> lines;
  if (saved_.is_null()) return lines;
  for (const std::string_view part : {"rows", "config", "tuning", "start"}) {
    if (part == "start" && !(is_unasked_ && saved_.contains("start"))) continue;
    const json& before = saved_.at(std::string(part));
    const json& now = own_.at(std::string(part));
    for (const std::string& key : keys_that_differ(before, now)) {
      if (!is_unasked_ && part == "tuning" && given_.contains(key)) continue;
      if (!is_unasked_ && !has_steps_left && (part == "tuning" || key == kBatchKey)) continue;
      const bool is_json_key = part == "config" && !key.starts_with("the ");
      lines.push_back(fmt::format("{} was {}, and is {}",
                                  is_json_key ? '"' + key + "\" in config.json" : key,
                                  shown(before.value(key, json())), shown(now.value(key, json()))));
    }
  }
  return lines;
}

void RunRecord::set_held_out_loss(const std::string& data, double loss) {
  own_["held_out"] = {{"data", data}, {"loss", loss}};
}

std::optional<double> RunRecord::saved_held_out_loss(const std::string& data) const {
  if (!saved_.contains("held_out") || saved_.at("held_out").at("data") != data) return std::nullopt;
  return saved_.at("held_out").at("loss").get<double>();
}

bool RunRecord::has_other_order() const {
  if (saved_.is_null()) return false;
  const std::set<std::string> keys = keys_that_differ(saved_.at("rows"), own_.at("rows"));
  return keys.contains(kDataKey) || keys.contains(kShuffleKey);
}

}  // namespace muster::train
