// libFuzzer's entry points. FUZZ_PARSER names the parser, and FUZZ_CORPUS the folder for its
// samples.

#include <muster/error.h>

#include <cstdint>
#include <cstdlib>

#include "tests/fuzz/parsers.h"
#include "tests/support/subprocess.h"

namespace {

const muster::test::Parser& chosen() {
  static const auto& parser = muster::test::parsers().at(std::getenv("FUZZ_PARSER"));
  return parser;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer names them.
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const std::filesystem::path corpus = std::getenv("FUZZ_CORPUS");
  int number = 0;
  for (const std::string& sample : chosen().samples()) {
    muster::test::write_file(corpus / ("sample-" + std::to_string(++number)), sample);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    chosen().read({data, data + size});
  } catch (const muster::Error&) {
    return 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
