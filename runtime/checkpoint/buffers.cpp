#include "runtime/checkpoint/buffers.h"

#include <ATen/ops/empty.h>

#include "core/tensor/views.h"

namespace muster::state {
namespace {

using nlohmann::json;

std::string own_buffer_name(const std::string& model, int rank, const std::string& name) {
  return fmt::format("buffers/{}/{}/{}", rank, model, name);
}

bool was_resized(const core::ModelTensor& entry) {
  return !entry.is_parameter && entry.tensor.sizes() != at::IntArrayRef(entry.first_shape);
}

/// A buffer that takes another shape takes the saved type too.
void assign_buffer(const core::ModelTensor& buffer, const at::Tensor& values) {
  if (values.sizes() == buffer.tensor.sizes()) {
    core::copy_into(buffer.tensor, values);
    return;
  }
  const at::Tensor placed = values.to(buffer.tensor.device());
  buffer.tensor.set_data(placed);
  for (const at::Tensor& twin : buffer.twins) twin.set_data(placed);
}

void restore_common(const core::ModelTensor& buffer, const std::string& part, bool may_resize,
                    LoadPlan& load_plan) {
  const SavedPart& tensors = load_plan.manifest().part(part);
  const auto saved = tensors.find(buffer.name());
  if (!may_resize || saved == tensors.end() || buffer.tensor.sizes().equals(saved->second.shape)) {
    load_plan.fill(part, buffer.name(), buffer.tensor.sizes(), buffer.tensor);
    return;
  }
  const at::Tensor values =
      at::empty(saved->second.shape, buffer.tensor.options().dtype(saved->second.dtype));
  load_plan.fill(part, buffer.name(), values.sizes(), values);
  load_plan.afterwards([&buffer, values] { assign_buffer(buffer, values); });
}

}  // namespace

json capture_buffers(core::ProcessGroup& process_group,
                     const detail::PreparedModels::Listing& model, const std::string& part,
                     Part& own) {
  json shapes = json::object();
  for (const core::ModelTensor& entry : model.named_tensors.tensors) {
    if (was_resized(entry)) shapes[std::to_string(entry.index)] = entry.tensor.sizes().vec();
  }
  std::vector<json> by_rank;
  for (const auto& text : core::gather_text(process_group, "saving buffers", shapes.dump())) {
    by_rank.push_back(json::parse(text));
  }
  json resized = json::array();
  for (const core::ModelTensor& entry : model.named_tensors.tensors) {
    if (entry.is_parameter) continue;
    const std::string key = std::to_string(entry.index);
    if (std::ranges::any_of(by_rank, [&](const json& its) { return its.contains(key); })) {
      resized.push_back(entry.name());
    }
    const bool is_like_first =
        entry.tensor.sizes().equals(by_rank.front().value(key, entry.first_shape));
    if (process_group.rank() > 0 && (!model.shares_buffers || !is_like_first)) {
      add_whole(own, own_buffer_name(part, process_group.rank(), entry.name()), entry.tensor);
    }
  }
  return {{"own_buffers", !model.shares_buffers}, {"resized", resized}};
}

void restore_buffers(const core::ProcessGroup& process_group,
                     const detail::PreparedModels::Listing& model, const std::string& part,
                     const json& saved, LoadPlan& load_plan) {
  const Manifest& manifest = load_plan.manifest();
  const int owners = load_plan.has_same_ranks() ? process_group.size() : 1;
  const bool are_own = saved.at("own_buffers") == true;
  const auto resized = saved.value("resized", std::set<std::string>());
  for (const core::ModelTensor& buffer : model.named_tensors.tensors) {
    if (buffer.is_parameter) continue;
    const bool may_resize =
        resized.contains(buffer.name()) || was_resized(buffer) || buffer.tensor.numel() == 0;
    restore_common(buffer, part, may_resize, load_plan);
    for (int owner = 1; owner < owners; ++owner) {
      const std::string name = own_buffer_name(part, owner, buffer.name());
      if (are_own ? model.shares_buffers : !manifest.part(kRanksPart).contains(name)) continue;
      const auto is_for = [owner](int rank) { return rank == owner; };
      const at::Tensor values = may_resize ? load_plan.fetch(name, is_for)
                                           : load_plan.fetch_like(name, buffer.tensor, is_for);
      if (values.defined()) {
        load_plan.afterwards([&buffer, values] { assign_buffer(buffer, values); });
      }
    }
  }
}

}  // namespace muster::state
