#include "runtime/models/stage_loader.h"

#include <ATen/ops/empty.h>

#include <nlohmann/json.hpp>

namespace muster::detail {

void StageLoader::take_turn(const std::vector<int>& stages, const std::function<void()>& own_part) {
  stages_ = stages;
  if (std::ranges::count(stages, world_.rank() / stage_size_) > 0) {
    own_part();
    tell("");
    return;
  }
  for (std::string text; !(text = tell("")).empty();) {
    const nlohmann::json told = nlohmann::json::parse(text);
    const core::ModelTensor& parameter = model_.tensors.at(told.at("index"));
    core::Layout& layout =
        layouts_[parameter.index] = {.count = parameter.tensor.numel(),
                                     .slices = core::Partition::of_numbers(told.at("slices")),
                                     .slice_count = told.at("slice_count"),
                                     .run_count = told.at("run_count"),
                                     .stride = told.at("stride"),
                                     .stages = stages,
                                     .stage_size = stage_size_};
    for (const nlohmann::json& run : told.at("runs")) layout.runs.push_back({run.at(0), run.at(1)});
    loader_.load_shard(parameter, {layout, at::empty({0}, parameter.tensor.scalar_type())});
    pp::leave_to_other_stage({parameter, layout}, world_.device());
  }
}

std::string StageLoader::tell(const std::string& text) {
  return core::broadcast_text(world_, "laying out a stage's parameters", text,
                              stages_.front() * stage_size_);
}

const core::Layout& StageLoader::announce(const core::ModelTensor& parameter, core::Layout layout) {
  nlohmann::json told = {{"index", parameter.index},          {"slices", layout.slices.numbers()},
                         {"slice_count", layout.slice_count}, {"runs", nlohmann::json::array()},
                         {"run_count", layout.run_count},     {"stride", layout.stride}};
  for (const core::FlatPlace& run : layout.runs) told["runs"].push_back({run.first, run.per_rank});
  tell(told.dump());
  layout.stages = stages_;
  layout.stage_size = stage_size_;
  return layouts_[parameter.index] = std::move(layout);
}

void StageLoader::load_shard(const core::ModelTensor& parameter, const core::Shard& shard) {
  loader_.load_shard(parameter, {announce(parameter, shard.layout), shard.local, shard.holders});
}

void StageLoader::load_whole(const core::ModelTensor& parameter) {
  loader_.load_whole(parameter, announce(parameter, {.count = parameter.tensor.numel()}));
}

}  // namespace muster::detail
