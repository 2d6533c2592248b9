#pragma once

#include <muster/options.h>

#include <muster/quantize.h>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "apps/common/data_flags.h"

namespace muster::train {

struct Arguments {
  /// A name on the hub is replaced with its folder.
  std::filesystem::path model;
  /// As it was given.
  std::string model_name;
  /// For a model file, in place of its own.
  std::filesystem::path weights;
  std::filesystem::path data;
  apps::DataFlags data_flags;
  std::filesystem::path metrics;
  std::filesystem::path output;
  /// Empty: that of the model's weights.
  std::optional<c10::ScalarType> output_dtype;
  /// Empty: as the epochs say.
  std::optional<std::int64_t> steps;
  double epochs = 1;
  std::int64_t batch_size = 8;
  std::optional<std::int64_t> global_batch_size;
  std::optional<std::int64_t> max_batch_size;
  std::optional<std::int64_t> seq_len;
  std::string optimizer = "adamw";
  double lr = 1e-4;
  /// Empty: the optimizer's own, for all parameters.
  std::optional<double> weight_decay;
  std::string lr_schedule = "constant";
  std::int64_t warmup_steps = 0;
  /// 0: no clipping.
  double max_grad_norm = 0;
  double max_grad_value = 0;
  std::optional<int> local_sgd_steps;
  std::optional<double> dropout;
  bool keep_mode = false;
  /// Of a model file. Empty: as its graph shows.
  std::string loss_reduction;
  std::uint64_t seed = 0;
  bool shuffle = true;
  bool keep_noise = false;
  LoadMode load_mode = LoadMode::kAuto;
  bool split_batches = false;
  bool dispatch_batches = false;
  std::size_t num_workers = 0;

  std::optional<std::int64_t> lora_rank;
  std::optional<double> lora_alpha;
  double lora_dropout = 0;
  std::vector<std::string> lora_targets;
  std::filesystem::path adapter;
  bool merge_lora = false;
  std::optional<Quantization> quantize;

  std::filesystem::path eval_data;
  double eval_split = 0;
  /// 0: after each of several epochs, and at the end.
  std::int64_t eval_every = 0;
  std::vector<std::string> log_with;
  std::filesystem::path logging_dir = "runs";
  std::filesystem::path profile;

  std::filesystem::path checkpoint_dir;
  /// 0: only at the end.
  std::int64_t checkpoint_every = 0;
  /// 0: all.
  std::size_t keep_checkpoints = 0;
  bool keep_best = false;
  bool async_save = false;
  bool resume = false;
  std::filesystem::path resume_from;
  bool allow_changes = false;

  /// From `muster plan`, which asks for plans in place of training.
  std::string plan_request;
  /// Whether the launcher may start it again at any time, with other ranks.
  bool is_elastic = false;
  /// The flags that were on the command line, with dashes.
  std::set<std::string> given;

  bool evaluates() const { return !eval_data.empty() || eval_split > 0; }
  bool has_adapters() const { return lora_rank || !adapter.empty(); }
  bool saves_adapters() const { return has_adapters() && !merge_lora; }
};

/// Empty if the arguments only asked for help, which has then been printed.
std::optional<Arguments> parse_arguments(const std::vector<std::string>& words);

}  // namespace muster::train
