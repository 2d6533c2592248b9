// Plans and places models as a user would, for tests that compare the results with Python's.

#include <muster/run.h>

#include <string>
#include <vector>

#include "base/fail.h"
#include "tests/placement/plans.h"
#include "tests/placement/runs.h"

int main(int argc, char** argv) {
  return muster::run([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.at(0) == "plan") {
      muster::test::print_plans(words.at(1));
    } else if (words.at(0) == "run") {
      muster::test::run_placed(words.at(1));
    } else {
      muster::fail("there is no probe '{}'", words.at(0));
    }
  });
}
