#include "offload/plan/blocks.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "offload/plan/footprint.h"

namespace muster::offload {
namespace {

/// The classes that two or more of the part's children have. Containers say nothing of what is in
/// them, and a module without children is never split anyway.
ClassNames repeated_in(const Survey& survey, const Part& part) {
  static const ClassNames containers = {"Module", "ModuleDict", "ModuleList", "Sequential"};
  ClassNames seen;
  ClassNames repeated;
  for (const Part& child : part.children()) {
    if (child.child_count == 0 || containers.contains(child.class_name)) continue;
    if (survey.bytes_in(child) > 0 && !seen.insert(child.class_name).second) {
      repeated.insert(child.class_name);
    }
  }
  return repeated;
}

/// A stage, such as an encoder, is over a quarter of the model and has repeated blocks of its own.
/// Returns whether `part` has any.
bool find_stages(const Survey& survey, const Part& part, std::uint64_t total, ClassNames& stages) {
  bool has_blocks = !repeated_in(survey, part).empty();
  for (const Part& child : part.children()) has_blocks |= find_stages(survey, child, total, stages);
  if (has_blocks && survey.bytes_in(part) > total / 4) stages.insert(part.class_name);
  return has_blocks;
}

void find_blocks(const Survey& survey, const Part& part, const ClassNames& stages,
                 ClassNames& blocks) {
  for (const std::string& name : repeated_in(survey, part)) {
    if (!stages.contains(name)) blocks.insert(name);
  }
  for (const Part& child : part.children()) {
    if (!child.is_layer(blocks)) find_blocks(survey, child, stages, blocks);
  }
}

}  // namespace

ClassNames named_classes(const core::ModuleTree& tree, const std::vector<std::string>& names) {
  ClassNames known;
  for (const core::ModuleTree* module : tree.modules()) known.insert(module->class_name);
  ClassNames classes;
  for (const std::string& name : names) {
    const std::string plain = core::plain_class_name(std::string(trimmed(name)));
    if (!known.contains(plain)) {
      fail("the no-split class '{:.200}' is not in the model; the nearest is '{}', of: {:.1000}",
           name, nearest(plain, {known.begin(), known.end()}).name,
           fmt::to_string(fmt::join(known, ", ")));
    }
    classes.insert(plain);
  }
  return classes;
}

ClassNames whole_classes(const Survey& survey, const PlanOptions& options) {
  if (options.no_split_classes) return named_classes(survey.tree(), *options.no_split_classes);
  ClassNames stages;
  find_stages(survey, survey.root(), survey.bytes_in(survey.root()), stages);
  ClassNames blocks;
  find_blocks(survey, survey.root(), stages, blocks);
  return blocks;
}

ClassNames classes_under(const Survey& survey, const DeviceMap& map, const PlanOptions& options,
                         const MaxMemory& budgets) {
  ClassNames whole = whole_classes(survey, options);
  if (options.no_split_classes) return whole;
  const bool splits = std::ranges::any_of(layers_in(survey.root(), whole), [&](const Part* layer) {
    const auto next = map.lower_bound(layer->path + ".");
    return layer->child_count > 0 && next != map.end() && is_within(next->first, layer->path);
  });
  if (splits || !Footprint(survey, map, whole, options.offload_buffers).overruns(budgets).empty()) {
    whole.clear();
  }
  return whole;
}

}  // namespace muster::offload
