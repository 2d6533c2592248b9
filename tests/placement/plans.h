#pragma once

#include <filesystem>

namespace muster::test {

/// Each line of the file describes a model and its budgets in JSON. Prints a line of results for
/// each.
void print_plans(const std::filesystem::path& cases);

}  // namespace muster::test
