#pragma once

#include <muster/tensor_file.h>

#include <functional>

#include "apps/infer/arguments.h"
#include "models/hub/model_file.h"
#include "models/hub/model_folder.h"

namespace muster::infer {

struct Result {
  /// On the CPU.
  at::Tensor rows;
  /// Those of each row, if it generates.
  std::vector<models::TokenList> new_tokens{};
};

inline auto tie_members(Result& result) { return std::tie(result.rows, result.new_tokens); }

/// What is to be computed. Making one reads and checks the input, and needs no weights yet.
struct Task {
  /// On the CPU.
  TensorMap inputs;
  /// Takes some rows of the inputs, on the model's device, and the number of the first.
  std::function<Result(const TensorMap& batch, std::int64_t first_row)> run;
  std::string output_name = "output";
  /// What results that are shorter than others are filled with.
  std::optional<std::int64_t> pad_token;
};

/// For one forward pass. The model must outlive the task.
Task make_task(torch::nn::Module& model, const hub::ModelFolder& folder,
               const Arguments& arguments);
Task make_task(hub::ModelFile& model, const Arguments& arguments);

}  // namespace muster::infer
