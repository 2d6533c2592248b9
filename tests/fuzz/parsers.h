#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

// All that reads text or bytes from outside, for libFuzzer and for the seeded test.
namespace muster::test {

struct Parser {
  /// Valid inputs to start from.
  std::function<std::vector<std::string>()> samples;
  /// Returns if it takes the input, and throws `muster::Error` if not. Anything else is a fault.
  std::function<void(const std::string& input)> read;
};

const std::map<std::string, Parser>& parsers();

}  // namespace muster::test
