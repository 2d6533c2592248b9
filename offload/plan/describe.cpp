#include <fmt/ranges.h>
#include <muster/device_map.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "offload/plan/blocks.h"
#include "offload/plan/budgets.h"
#include "offload/plan/footprint.h"
#include "offload/plan/places.h"

namespace muster::offload {
namespace {

/// One key of the map.
struct PlanRow {
  std::string path;
  Place place;
  /// Without the tensors that an earlier row has in the same place.
  std::uint64_t bytes = 0;
  /// The first earlier row with which it shares a tensor.
  std::optional<std::string> tied_to;
};

/// In the model's order.
std::vector<PlanRow> rows_of(const Survey& survey, const DeviceMap& map) {
  std::vector<PlanRow> rows;
  std::map<std::string, std::size_t> row_of;
  std::map<std::size_t, std::string> first_key;
  std::set<std::pair<std::size_t, Place>> counted;
  walk(survey.root(), [&](const Part& part) {
    const auto* entry = entry_for(map, part.path);
    if (entry == nullptr) return;
    const auto& [key, place] = *entry;
    if (row_of.emplace(key, rows.size()).second) rows.push_back({key, place});
    if (!part.tensor) return;
    PlanRow& row = rows[row_of.at(key)];
    const std::size_t storage = survey.storage_of(*part.tensor);
    if (counted.emplace(storage, place).second) row.bytes += survey.storage_bytes(storage);
    const std::string& first = first_key.emplace(storage, key).first->second;
    if (first != key && !row.tied_to) row.tied_to = first;
  });
  return rows;
}

std::string key_text(const std::string& key) { return key.empty() ? "(the model)" : key; }

class PlanDescription {
 public:
  PlanDescription(ModuleRef model, const DeviceMap& map, const PlanOptions& options)
      : map_(map),
        survey_(model, options.dtype),
        budgets_(budgets_for(options)),
        whole_(classes_under(survey_, map, options, budgets_)),
        footprint_(survey_, map, whole_, options.offload_buffers),
        rows_(rows_of(survey_, map)) {
    check_map(survey_.tree(), survey_.named_tensors(), map);
    for (const auto& [place, budget] : budgets_) footprint_.loads.try_emplace(place);
    for (const PlanRow& row : rows_) footprint_.loads.try_emplace(row.place);
  }

  std::string table() const {
    TextRows modules = {{"Module", "Place", "Size"}};
    for (const PlanRow& row : rows_) {
      modules.push_back({key_text(row.path), row.place.str(), size_text(row.bytes),
                         row.tied_to ? "tied to " + key_text(*row.tied_to) : ""});
    }
    TextRows places = {{"Place", "Weights", "Buffers", "Room", "Total", "Budget"}};
    for (const auto& [place, load] : footprint_.loads) {
      places.push_back({place.str(), size_text(load.weights), size_text(load.buffers),
                        size_text(load.room), size_text(load.total()),
                        budgets_.contains(place) ? size_text(budgets_.at(place)) : "-"});
    }
    return fmt::format("{}\n{}\n{}\n", aligned(modules, "<<>", 0), aligned(places, "<>>>>>", 0),
                       printable_lines(fmt::to_string(fmt::join(notes(), "\n"))));
  }

  std::string json() const {
    using Json = nlohmann::ordered_json;
    // Accelerate names a GPU by its number.
    const auto name_of = [](const Place& place) {
      const bool is_cuda = place.is_gpu() && place.device().is_cuda();
      return is_cuda ? Json(int{place.device().index()}) : Json(place.str());
    };
    Json map = Json::object();
    Json sizes = Json::object();
    for (const PlanRow& row : rows_) {
      map[row.path] = name_of(row.place);
      sizes[row.path] = row.bytes;
    }
    Json places = Json::array();
    for (const auto& [place, load] : footprint_.loads) {
      places.push_back(
          {{"place", name_of(place)},
           {"weight_bytes", load.weights},
           {"buffer_bytes", load.buffers},
           {"room_bytes", load.room},
           {"total_bytes", load.total()},
           {"budget_bytes", budgets_.contains(place) ? Json(budgets_.at(place)) : Json()}});
    }
    const Json plan = {{"device_map", map},
                       {"module_bytes", sizes},
                       {"model_bytes", survey_.bytes_in(survey_.root())},
                       {"main_device", name_of(footprint_.main)},
                       {"no_split_classes", whole_},
                       {"places", places},
                       {"fits", footprint_.overruns(budgets_).empty()},
                       {"notes", notes()}};
    return plan.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
  }

 private:
  std::vector<std::string> notes() const {
    std::vector<std::string> lines = {
        fmt::format("The model takes {}.", size_text(survey_.bytes_in(survey_.root())))};
    if (!whole_.empty()) lines.push_back(fmt::format("Kept whole: {}.", fmt::join(whole_, ", ")));
    for (const auto& [place, load] : footprint_.loads) {
      if (load.room > 0) {
        lines.push_back(fmt::format("{} {}, which keeps room for the largest, '{}'.",
                                    place == footprint_.main ? "Offloaded layers run on"
                                                             : "Layers from the disk pass through",
                                    place.str(), load.largest_layer->path));
      }
      if (load.buffers > 0) {
        lines.push_back(fmt::format(
            "The buffers of offloaded modules stay on {}, because offload_buffers is not set.",
            place.str()));
      }
      if (load.weights == 0 && budget_of(budgets_, place) > 0) explain_empty(place, lines);
    }
    for (const Place& place : footprint_.overruns(budgets_)) {
      lines.push_back(fmt::format("Over budget: {}.", footprint_.explain_overrun(place, budgets_)));
    }
    return lines;
  }

  /// Gives the sizes that decide it, if weights went on to a later place.
  void explain_empty(const Place& place, std::vector<std::string>& lines) const {
    const Part* first = nullptr;
    std::uint64_t largest = 0;
    for (const Part* layer : layers_in(survey_.root(), whole_)) {
      const auto* entry = entry_for(map_, layer->path);
      const std::uint64_t bytes = survey_.bytes_in(*layer);
      if (entry == nullptr || entry->second <= place || bytes == 0) continue;
      if (first == nullptr) first = layer;
      largest = std::max(largest, bytes);
    }
    if (first == nullptr) return;
    lines.push_back(fmt::format(
        "No weights are on {}. The first layer to pass it by is '{}', of {}; the largest takes {}.",
        place.str(), first->path, size_text(survey_.bytes_in(*first)), size_text(largest)));
  }

  const DeviceMap& map_;
  Survey survey_;
  MaxMemory budgets_;
  ClassNames whole_;
  Footprint footprint_;
  std::vector<PlanRow> rows_;
};

}  // namespace
}  // namespace muster::offload

namespace muster {

std::string describe_plan(ModuleRef model, const DeviceMap& map, const PlanOptions& options,
                          PlanFormat format) {
  const offload::PlanDescription description(model, map, options);
  return format == PlanFormat::kJson ? description.json() : description.table();
}

}  // namespace muster
