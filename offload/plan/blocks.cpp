#include "offload/plan/blocks.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "offload/plan/footprint.h"

namespace muster::offload {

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
  return core::repeated_blocks(survey.tree());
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
