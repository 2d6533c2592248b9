#include <gtest/gtest.h>
#include <muster/error.h>

#include <random>

#include "tests/fuzz/parsers.h"

namespace muster::test {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  static const std::vector<std::string> pieces = {"0",
                                                  "-1",
                                                  "9223372036854775807",
                                                  "1e999",
                                                  "null",
                                                  "[",
                                                  "]",
                                                  "{",
                                                  "}",
                                                  "\"",
                                                  ",",
                                                  ":",
                                                  "\n",
                                                  "\xff",
                                                  "..",
                                                  std::string(1, '\0')};
  for (auto edits = 1 + (random() % 3); edits > 0 && !bytes.empty(); --edits) {
    const std::size_t place = random() % bytes.size();
    const std::size_t length = random() % 4;
    switch (random() % 3) {
      case 0:
        bytes[place] = static_cast<char>(random());
        break;
      case 1:
        bytes.replace(place, length, pieces[random() % pieces.size()]);
        break;
      default:
        bytes.replace(place, length, bytes.substr(random() % bytes.size(), length));
    }
  }
  return bytes;
}

class Mutations : public testing::TestWithParam<std::pair<const std::string, Parser>> {};

TEST_P(Mutations, AreTakenOrRefusedWithOurError) {
  const Parser& parser = GetParam().second;
  const std::vector<std::string> samples = parser.samples();
  ASSERT_FALSE(samples.empty());
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  int taken = 0;
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    const std::string input = mutated(samples[round % samples.size()], random);
    try {
      parser.read(input);
      ++taken;
    } catch (const Error&) {
      ++refused;
    } catch (const std::exception& error) {
      FAIL() << error.what() << "\nfor " << testing::PrintToString(input);
    }
  }
  EXPECT_GT(taken, 0);
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Parsers, Mutations, testing::ValuesIn(parsers()),
                         [](const auto& test) { return test.param.first; });

}  // namespace
}  // namespace muster::test
