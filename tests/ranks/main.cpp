// Under muster launch, every rank runs the tests together. With `scenario NAME [ARGUMENT]`, it
// plays out a scenario for a test that watches the job from outside. `TEST_DEVICE` is `mock` for
// the mock of a GPU, and `gpu` for a real one. `TEST_TP_SIZE` sets that in code.

#include "base/text.h"
#include "core/comm/device/gpus.h"
#include "tests/ranks/harness.h"
#include "tests/ranks/scenarios.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  int status = 0;
  const int error = muster::run([&] {
    const auto device = muster::environment_variable("TEST_DEVICE");
    if (device == "gpu" && muster::core::usable_gpus() == 0) {
      std::cout << "skipped: there is no GPU\n";
      status = kSkipped;
      return;
    }
    if (device == "mock") muster::detail::Job::of_this_process(muster::test::mock::connect);
    // The oracle computes in full float32.
    at::globalContext().setAllowTF32CuDNN(false);

    const std::vector<std::string> words(argv + 1, argv + argc);
    if (!words.empty() && words.front() == "scenario") {
      muster::test::play_scenario(words.at(1), words.back());
      return;
    }
    const auto tp_size = muster::integer_variable("TEST_TP_SIZE", 1, INT_MAX);
    GTEST_FLAG_SET(brief, !muster::Accelerator({.tp_size = tp_size}).is_main_process());
    testing::InitGoogleTest(&argc, argv);
    status = RUN_ALL_TESTS();
    if (testing::UnitTest::GetInstance()->test_to_run_count() == 0) {
      throw muster::Error("no test was selected");
    }
  });
  return error != 0 ? error : status;
}
