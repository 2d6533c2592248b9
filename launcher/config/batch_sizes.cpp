#include "launcher/config/batch_sizes.h"

#include <climits>

#include "base/fail.h"
#include "launcher/config/entries.h"

namespace muster::configuration {

void BatchSizes::fit_accumulation(int ranks, Layer& layer, Warnings& warnings) const {
  const std::string name = "gradient_accumulation_steps";
  const std::int64_t total = whole_number(step_rows, 1, INT_MAX);
  const std::int64_t rows = whole_number(batch_rows, 1, INT_MAX);
  const std::int64_t together = rows * ranks;
  const std::string sizes = fmt::format("{} and {}, with {} rank{}", stated(step_rows),
                                        stated(batch_rows), ranks, ranks == 1 ? "" : "s");
  if (total % together != 0) {
    fail("{}; make the first a multiple of {} or \"auto\", or change --num-processes", sizes,
         together);
  }
  const std::int64_t steps = total / together;
  const auto [given, is_derived] =
      layer.try_emplace(name, Given{fmt::to_string(steps), step_rows.origin});
  if (const int named = settings_of(layer, {name}).gradient_accumulation_steps; named != steps) {
    fail("{}, which makes {} {}, but {} is {}; change one of them, or make the first \"auto\"",
         sizes, name, steps, given->second.origin.describe(), named);
  }
  if (is_derived) warnings.push_back(fmt::format("{}, so {} is {}", sizes, name, steps));
}

}  // namespace muster::configuration
