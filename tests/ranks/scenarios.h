#pragma once

#include <string>

namespace muster::test {

void play_scenario(const std::string& name, const std::string& argument);

}  // namespace muster::test
