#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>

// Fill these structs by field name. Releases may add fields.
namespace muster {

/// The type that autocast computes in. Weights stay in their own.
enum class MixedPrecision : std::uint8_t { kNo, kFp16, kBf16 };

/// Under fp16 the loss is scaled up, so that small gradients do not vanish. A step whose gradients
/// overflow is skipped on all ranks.
struct LossScaleOptions {
  /// The scale of the first step.
  double initial = 65536;
  /// What the scale is multiplied by after `growth_interval` steps with no overflow.
  double growth = 2;
  /// In steps of the optimizer.
  int growth_interval = 2000;
  /// What it is multiplied by after an overflow.
  double backoff = 0.5;
};

/// They must be the same on all ranks. Those that are left empty follow the launcher's settings.
struct AcceleratorOptions {
  /// The type that autocast computes in.
  std::optional<MixedPrecision> mixed_precision{};
  /// Under mixed precision, whether a prepared model computes under autocast by itself.
  /// Otherwise it does so only in `Accelerator::autocast`.
  bool autocast_after_prepare = true;
  /// Used under fp16 only.
  LossScaleOptions loss_scale{};
  /// The type in which gradients travel between ranks: `kFloat`, `kHalf` or `kBFloat16`.
  std::optional<c10::ScalarType> gradient_reduce_dtype{};

  /// The ranks that divide each layer. This and the next two decide which ranks read the same
  /// batches, so they hold for the whole process, and must come with its first `Accelerator`.
  std::optional<int> tp_size{};
  /// The ranks that divide each sequence.
  std::optional<int> cp_size{};
  /// The ranks of each pipeline.
  std::optional<int> pp_size{};
  /// The batches in an accumulation window.
  std::optional<int> gradient_accumulation_steps{};
  /// Whether the last batch of a prepared loader ends an accumulation window.
  bool sync_with_dataloader = true;
  /// Whether gradients are shared after each batch of a window, or only after its last. Empty:
  /// after each if they are sharded, since whole ones would take the memory that sharding saves.
  std::optional<bool> sync_each_batch{};
};

}  // namespace muster
