#include "apps/infer/execution.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <muster/error.h>
#include <torch/utils.h>

#include <chrono>

#include "apps/common/mesh.h"

namespace muster::infer {
namespace {

constexpr const char* kRunWhole = "run it in one process, without --batch-size";

std::int64_t count_rows(const TensorMap& inputs) {
  if (inputs.empty()) throw Error(fmt::format("the model has no input to share; {}", kRunWhole));
  const at::Tensor& first = inputs.begin()->second;
  for (const auto& [name, tensor] : inputs) {
    if (tensor.dim() > 0 && tensor.size(0) > 0 && tensor.size(0) == first.size(0)) continue;
    throw Error(
        fmt::format("the inputs cannot be cut into rows alike, because {} has the shape {}; {}",
                    name, tensor.sizes().vec(), kRunWhole));
  }
  return first.size(0);
}

Result run_whole(const Task& task, c10::Device device) {
  TensorMap batch = task.inputs;
  for (auto& [name, tensor] : batch) tensor = tensor.to(device);
  return task.run(batch, 0);
}

/// `numbers` are those of neighbouring rows.
Result run_rows(const Task& task, c10::Device device, const at::Tensor& numbers) {
  const auto first = numbers[0].item<std::int64_t>();
  TensorMap batch = task.inputs;
  for (auto& [name, tensor] : batch) tensor = tensor.narrow(0, first, numbers.numel()).to(device);
  Result result = task.run(batch, first);
  if (result.rows.dim() == 0 || result.rows.size(0) != numbers.numel()) {
    throw Error(
        fmt::format("for {} rows the model's result has the shape {}, so the parts cannot "
                    "be joined; {}",
                    numbers.numel(), result.rows.sizes().vec(), kRunWhole));
  }
  return result;
}

Result join(const std::vector<Result>& parts, std::optional<std::int64_t> pad_token) {
  if (parts.size() == 1) return parts.front();
  Result joined;
  std::vector<at::Tensor> rows;
  std::int64_t longest = 0;
  for (const Result& part : parts) {
    rows.push_back(part.rows);
    longest = std::max(longest, part.rows.size(-1));
    joined.new_tokens.insert(joined.new_tokens.end(), part.new_tokens.begin(),
                             part.new_tokens.end());
  }
  for (at::Tensor& part : rows) {
    if (pad_token) part = at::constant_pad_nd(part, {0, longest - part.size(-1)}, *pad_token);
  }
  joined.rows = at::cat(rows);
  return joined;
}

}  // namespace

Outcome execute(Accelerator& accelerator, const Task& task, c10::Device device,
                std::optional<std::int64_t> batch_size) {
  using Clock = std::chrono::steady_clock;
  const torch::NoGradGuard no_grad;
  const bool is_alone = accelerator.num_processes() == 1;
  const bool is_whole = is_alone && !batch_size;
  const at::Tensor own =
      accelerator.split_between_processes(at::arange(is_whole ? 0 : count_rows(task.inputs)));
  std::vector<Result> parts;
  accelerator.wait_for_everyone();
  const auto start = Clock::now();
  // Ranks may generate for different lengths, and some may have no rows at all.
  accelerator.run_uneven([&] {
    if (is_whole) parts.push_back(run_whole(task, device));
    if (own.numel() == 0) return;
    for (const at::Tensor& numbers : own.split(batch_size.value_or(own.numel()))) {
      at::Tensor& rows = parts.emplace_back(run_rows(task, device, numbers)).rows;
      // Each rank may have only some positions.
      if (apps::ranks_along(accelerator, "cp") > 1) rows = at::empty_like(rows).copy_(rows);
    }
  });
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  if (is_alone) return {join(parts, task.pad_token), seconds};

  if (apps::model_parallel_group(accelerator).rank() > 0) parts.clear();
  std::vector<Result> all;
  for (const std::vector<Result>& theirs : accelerator.gather_object(parts)) {
    all.insert(all.end(), theirs.begin(), theirs.end());
  }
  return {join(all, task.pad_token), std::ranges::max(accelerator.gather_object(seconds))};
}

}  // namespace muster::infer
