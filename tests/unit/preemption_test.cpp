#include "runtime/checkpoint/preemption.h"

#include <gtest/gtest.h>

#include <csignal>
#include <cstdio>

namespace muster::test {
namespace {

void interrupt_twice() {
  std::signal(SIGINT, SIG_DFL);
  const auto caught = state::catch_preemption();
  std::raise(SIGINT);
  if (state::preemptions() == 1) std::fputs("noted\n", stderr);
  std::raise(SIGINT);
}

TEST(Preemption, OneInterruptIsNotedAndASecondEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(interrupt_twice(), testing::KilledBySignal(SIGINT), "noted");
}

}  // namespace
}  // namespace muster::test
