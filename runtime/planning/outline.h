#pragma once

#include <muster/training_plan.h>

#include "base/settings.h"
#include "core/model/named_tensors.h"

namespace muster::planning {

inline constexpr std::size_t kNone = std::numeric_limits<std::size_t>::max();

/// A parameter or a buffer.
struct Weight {
  /// As the model has it.
  at::Tensor tensor;
  bool is_parameter = false;
  /// Its size if it is quantised already.
  std::optional<std::int64_t> packed_bytes{};
  /// By `Quantization`, if it is frozen and could be.
  std::optional<std::array<std::int64_t, 2>> packable_bytes{};
  /// FSDP's, if it is in one.
  std::size_t unit = kNone;
  /// The pipeline's layers that use it.
  std::vector<std::size_t> layers{};

  bool is_trained() const { return is_parameter && tensor.requires_grad(); }
  /// Empty if it is not quantised.
  std::optional<std::int64_t> bytes_in(std::optional<Quantization> quantization) const {
    if (packed_bytes || !quantization || !packable_bytes) return packed_bytes;
    return packable_bytes->at(static_cast<std::size_t>(*quantization));
  }
};

/// What the planner knows of a model before it runs a step.
class Outline {
 public:
  Outline(ModuleRef model, const TrainingStep& step, const Settings& settings);

  const torch::nn::Module& module() const { return module_; }
  const core::NamedTensors& named_tensors() const { return named_tensors_; }
  /// In the order of those.
  const std::vector<Weight>& weights() const { return weights_; }
  /// The root unit is the last.
  std::size_t units() const { return units_; }
  bool is_torchscript() const { return mirror_ != nullptr; }
  /// Whether ranks may skip units, which are then not stepped in the backward pass.
  bool has_experts() const { return has_experts_; }
  /// 1 if it cannot be a pipeline.
  int max_stages() const { return max_stages_; }
  /// Whether its batches can go through one in parts.
  bool is_divisible() const { return is_divisible_; }

 private:
  std::shared_ptr<torch::nn::Module> mirror_;
  const torch::nn::Module& module_;
  core::NamedTensors named_tensors_;
  std::vector<Weight> weights_;
  std::size_t units_ = 0;
  bool has_experts_ = false;
  int max_stages_ = 1;
  bool is_divisible_ = false;
};

}  // namespace muster::planning
