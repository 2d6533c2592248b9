#include "runtime/state/manifest.h"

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

TEST_F(ManifestText, NestingIsLimited) {
  for (int level = 0; level < 32; ++level) manifest.state = nlohmann::json::array({manifest.state});
  EXPECT_THAT(parsing(), fails_with("nested more than 32 deep"));
}

}  // namespace
}  // namespace muster::test
