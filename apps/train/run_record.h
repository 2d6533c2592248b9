#pragma once

#include <muster/tensor_file.h>

#include <muster/partial_state.h>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "apps/train/arguments.h"

namespace muster::train {

/// What makes a run the run that it is. Its checkpoints carry this.
class RunRecord {
 public:
  /// `data` is the dataset's fingerprint, and `config` the model's settings as JSON.
  RunRecord(const PartialState& job, const Arguments& arguments, const std::string& data,
            const std::string& config, std::int64_t rows_per_step);

  TensorMap state_dict() const;
  /// Keeps the checkpoint's record beside this one.
  void load_state_dict(const TensorMap& state);

  /// A line for each way in which this run differs from the checkpoint's, if there is one. A flag
  /// that only tunes the training may differ if it was given: then the change is meant. If no
  /// step is left, how steps are taken does not matter.
  std::vector<std::string> changes(bool has_steps_left) const;
  /// Whether the checkpoint's place in the data means nothing here.
  bool has_other_order() const;

  /// For the best checkpoint. `data` is the fingerprint of the rows that it was taken on.
  void set_held_out_loss(const std::string& data, double loss);
  /// Empty if the checkpoint has none for those rows.
  std::optional<double> saved_held_out_loss(const std::string& data) const;

 private:
  std::set<std::string> given_;
  /// Whether it resumes only because the job is elastic. It must then be the very same run.
  bool is_unasked_;
  nlohmann::json own_;
  nlohmann::json saved_;
};

}  // namespace muster::train
