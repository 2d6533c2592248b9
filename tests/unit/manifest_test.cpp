#include "runtime/checkpoint/manifest.h"

#include "tests/support/matchers.h"

namespace muster::test {
namespace {

class ManifestText : public testing::Test {
 protected:
  ManifestText() { EXPECT_NO_THROW(state::Manifest::parse(manifest.text())); }
  auto parsing() const {
    return [this] { state::Manifest::parse(manifest.text()); };
  }

  const state::SavedTensor tensor{c10::kFloat, {4}, {{"a.safetensors", 8, 0, 4}}};
  state::Manifest manifest{.id = "0a",
                           .files = {{"a.safetensors", {24, {"0"}}}},
                           .parts = {{"model", {{"weight", tensor}}}}};
};

TEST_F(ManifestText, NoFileLeavesItsFolder) {
  manifest.files["../b.safetensors"] = {1, {"0"}};
  EXPECT_THAT(parsing(), fails_with("../b.safetensors", "its own folder"));
}

TEST_F(ManifestText, NorDoesItsId) {
  manifest.id = "/../other";
  EXPECT_THAT(parsing(), fails_with("slash in its id"));
}

TEST_F(ManifestText, PiecesTakeNoMoreThanTheirFile) {
  manifest.parts["model"]["again"] = tensor;
  EXPECT_THAT(parsing(), fails_with("pieces that do not make up"));
}

TEST_F(ManifestText, ItsCountsAreWholeAndInRange) {
  using nlohmann::json;
  const json sound = json::parse(manifest.text());
  const json leaves = sound.flatten();
  int numbers = 0;
  for (const auto& [path, value] : leaves.items()) {
    if (!value.is_number() || path == "/format_version") continue;
    ++numbers;
    json changed = sound;
    changed[json::json_pointer(path)] = 1e30;
    EXPECT_THAT([&] { state::Manifest::parse(changed.dump()); }, fails_with("whole number"))
        << path;
  }
  EXPECT_GE(numbers, 7);
  EXPECT_THAT([] { state::value_as<std::uint64_t>(-1); }, fails_with("has -1 where"));
  EXPECT_THAT([] { state::value_as<int>(1U << 31); }, fails_with("has 2147483648 where"));
}

TEST_F(ManifestText, NestingIsLimited) {
  for (int level = 0; level < 32; ++level) manifest.state = nlohmann::json::array({manifest.state});
  EXPECT_THAT(parsing(), fails_with("nested more than 32 deep"));
}

}  // namespace
}  // namespace muster::test
