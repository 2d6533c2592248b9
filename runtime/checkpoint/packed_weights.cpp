#include "runtime/checkpoint/packed_weights.h"

#include "core/quant/quantized.h"
#include "core/tensor/operator_call.h"

namespace muster::state {
namespace {

constexpr const char* kUnquantized = "not quantised";

/// Packed tensors of one size may differ in this.
std::string packing_text(const core::ModelTensor& entry) {
  if (!entry.quantized.defined()) return kUnquantized;
  const core::Packing& packing = core::Quantized::of(entry.quantized)->packing();
  return fmt::format("{} with {} inputs and {} outputs",
                     packing.type == Quantization::kInt4 ? "int4" : "int8", packing.inputs,
                     packing.outputs);
}

bool is_int4(const core::ModelTensor& entry) {
  return entry.quantized.defined() &&
         core::Quantized::of(entry.quantized)->packing().type == Quantization::kInt4;
}

/// Collective among the holders of a shard.
void adopt(const core::ModelTensor& entry, const core::Shard* shard,
           const core::Interleaving& order) {
  if (shard != nullptr && shard->part() == core::Layout::kNoPart) return;
  const core::NoInterception own_operators;
  const at::Tensor& own = shard != nullptr ? shard->local : entry.tensor;
  const at::Tensor whole =
      (shard != nullptr ? shard->unshard("packing int4 for this processor", own) : own)
          .to(at::kCPU, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  core::Quantized::of(entry.quantized)->packing().adopt(whole, order);
  own.copy_(shard != nullptr ? shard->part_of(whole) : whole);
}

}  // namespace

void capture_packing(const detail::PreparedModels::Listing& model,
                     const detail::BaseChecksums& left_out, nlohmann::json& saved) {
  for (const core::ModelTensor& entry : model.named_tensors.tensors) {
    if (!entry.quantized.defined() || left_out.contains(entry.name())) continue;
    saved["packed"][entry.name()] = packing_text(entry);
    if (is_int4(entry)) saved["int4_places"] = core::Interleaving::of_this_processor().places;
  }
}

void restore_packing(const detail::PreparedModels& models,
                     const detail::PreparedModels::Listing& model,
                     const detail::BaseChecksums& left_out, const nlohmann::json& saved,
                     LoadPlan& load_plan) {
  const nlohmann::json packed = saved.value("packed", nlohmann::json::object());
  for (const core::ModelTensor& entry : model.named_tensors.tensors) {
    if (left_out.contains(entry.name())) continue;
    const std::string there = packed.value(entry.name(), kUnquantized);
    if (const std::string here = packing_text(entry); there != here) {
      load_plan.object(fmt::format("its '{}' is {:.100}, and here {}", entry.name(), there, here));
      continue;
    }
    if (!is_int4(entry)) continue;
    const core::Interleaving order{saved.at("int4_places").get<std::vector<std::int64_t>>()};
    if (!order.is_valid()) {
      throw Damaged(fmt::format("{} has no valid int4_places", kManifestName));
    }
    if (order == core::Interleaving::of_this_processor()) continue;
    load_plan.afterwards(
        [&entry, shard = models.shard_of(entry.tensor), order] { adopt(entry, shard, order); });
  }
}

}  // namespace muster::state
