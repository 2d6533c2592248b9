#pragma once

#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"

namespace muster::test {

inline Command shell(const std::string& script) { return {"sh", "-c", script}; }

}  // namespace muster::test
