#include "offload/plan/places.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "core/text.h"

namespace muster::offload {
namespace {

std::string_view parent_path(std::string_view path) {
  const std::size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::set<std::string> paths_in(const core::ModuleTree& tree) {
  std::set<std::string> paths;
  for (const core::ModuleTree* module : tree.modules()) {
    paths.insert(module->path);
    for (const auto& member : module->parameters) paths.insert(member.path);
    for (const auto& member : module->buffers) paths.insert(member.path);
  }
  return paths;
}

std::vector<std::string> unknown_keys(const DeviceMap& map, const std::set<std::string>& paths) {
  std::vector<std::string> keys;
  for (const auto& [key, place] : map) {
    if (!paths.contains(key)) keys.push_back(key);
  }
  return keys;
}

/// A prefix too many or too few is a likelier slip than any that `nearest` finds.
std::string likeliest_path(const std::string& key, const std::set<std::string>& paths) {
  const std::vector<std::string> names(std::next(paths.begin()), paths.end());
  if (names.empty()) return {};
  const Likeness likeness = nearest(key, names);
  if (likeness.edits <= 1) return likeness.name;
  for (std::size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
    if (paths.contains(key.substr(dot + 1))) return key.substr(dot + 1);
  }
  const auto longer = std::ranges::find_if(
      names, [&](const std::string& name) { return name.ends_with("." + key); });
  return longer != names.end() ? *longer : likeness.name;
}

constexpr std::size_t kMaxNamed = 8;

std::string and_the_rest(std::size_t count) {
  return count > kMaxNamed ? fmt::format(" and {} more", count - kMaxNamed) : "";
}

/// Before anything that takes time for each part of a key.
void refuse_long_keys(const DeviceMap& map, const std::set<std::string>& paths) {
  constexpr std::size_t kLongestKey = 1024;
  for (const auto& [key, place] : map) {
    if (key.size() <= kLongestKey || paths.contains(key)) continue;
    fail(
        "the device map has a key of {} characters, '{:.60}...', which names nothing in the "
        "model. Correct or remove it",
        key.size(), key);
  }
}

[[noreturn]] void refuse_keys(const std::vector<std::string>& keys,
                              const std::set<std::string>& paths) {
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < std::min(keys.size(), kMaxNamed); ++i) {
    parts.push_back(
        fmt::format("'{:.200}' (the nearest is '{}')", keys[i], likeliest_path(keys[i], paths)));
  }
  fail("the device map names what the model does not have: {}{}. Correct or remove {}",
       fmt::join(parts, ", "), and_the_rest(keys.size()), keys.size() == 1 ? "it" : "them");
}

/// Names each by the largest module around it of which the map says nothing.
[[noreturn]] void refuse_gaps(const std::vector<std::string>& tensors, const DeviceMap& map) {
  const auto is_mentioned = [&](std::string_view path) {
    const std::string prefix = fmt::format("{}.", path);
    const auto next = map.lower_bound(prefix);
    return path.empty() || (next != map.end() && next->first.starts_with(prefix));
  };
  std::vector<std::string_view> gaps;
  std::set<std::string_view> seen;
  for (std::string_view path : tensors) {
    while (!is_mentioned(parent_path(path))) path = parent_path(path);
    if (seen.insert(path).second) gaps.push_back(path);
  }
  const std::size_t count = gaps.size();
  gaps.resize(std::min(count, kMaxNamed));
  fail(
      "the device map gives no place to '{}'{}. Add {}, or add the key \"\" for all that the map "
      "does not name",
      fmt::join(gaps, "', '"), and_the_rest(count), count == 1 ? "it" : "them");
}

}  // namespace

const DeviceMap::value_type* entry_for(const DeviceMap& map, std::string_view path) {
  for (;; path = parent_path(path)) {
    if (const auto entry = map.find(std::string(path)); entry != map.end()) return &*entry;
    if (path.empty()) return nullptr;
  }
}

std::vector<std::vector<Place>> check_map(const core::ModuleTree& tree,
                                          const core::NamedTensors& named_tensors,
                                          const DeviceMap& map) {
  std::vector<std::vector<Place>> places;
  std::vector<std::string> unplaced;
  for (const core::ModelTensor& tensor : named_tensors.tensors) {
    std::set<Place> found;
    for (const std::string& name : tensor.names) {
      if (const auto* entry = entry_for(map, name)) found.insert(entry->second);
    }
    if (found.empty()) unplaced.push_back(tensor.name());
    places.emplace_back(found.begin(), found.end());
  }

  const std::set<std::string> paths = paths_in(tree);
  refuse_long_keys(map, paths);
  std::vector<std::string> slips = unknown_keys(map, paths);
  std::erase_if(slips, [&](const std::string& key) {
    const std::string parent(parent_path(key));
    return unplaced.empty() && paths.contains(parent) && entry_for(map, parent) == nullptr;
  });
  if (!slips.empty()) refuse_keys(slips, paths);
  if (!unplaced.empty()) refuse_gaps(unplaced, map);
  return places;
}

std::vector<std::vector<Place>> places_of(ModuleRef model, const core::NamedTensors& named_tensors,
                                          const DeviceMap& map) {
  const core::ModuleTree tree(model);
  std::vector<std::vector<Place>> places = check_map(tree, named_tensors, map);
  if (auto keys = unknown_keys(map, paths_in(tree)); !keys.empty()) {
    const std::size_t count = keys.size();
    keys.resize(std::min(count, kMaxNamed));
    core::warn(
        fmt::format("the device map names '{}'{}, which the model does not have; the "
                    "other keys place all of it",
                    fmt::join(keys, "', '"), and_the_rest(count)));
  }
  return places;
}

Place main_place(const DeviceMap& map) {
  Place first;
  for (const auto& [key, place] : map) first = std::min(first, place);
  return first;
}

}  // namespace muster::offload
