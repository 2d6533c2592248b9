// merge_weights, on the checkpoints of real jobs.

#include <nlohmann/json.hpp>

#include "tests/ranks/state.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using ToolkitMerging = ToolkitState;

TEST_P(ToolkitMerging, GivesTheWholeModelInShards) {
  const Twins<Vector> first(accelerator);
  const Twins<Net> second(accelerator);
  const fs::path directory = folder();
  const fs::path path = accelerator.save_state(directory);
  on_rank_0([&] {
    write_file(directory / "model-files/config.json", R"({"dtype": "float32", "n": 1})");
    write_file(directory / "model-files/templates/a.jinja", "text");
    merge_weights(directory, directory / "merged", {.max_shard_bytes = 2000}, 1);
    merge_weights(directory, directory / "first");
    merge_weights(path / "", directory / "first", {.dtype = torch::kHalf});
  });
  EXPECT_THAT(names_in(directory / "first"),
              ElementsAre("config.json", "model.safetensors", "templates"));
  EXPECT_EQ(read_file(directory / "first/templates/a.jinja"), "text");
  EXPECT_EQ(nlohmann::json::parse(read_file(directory / "first/config.json")),
            (nlohmann::json{{"dtype", "float16"}, {"n", 1}}));
  EXPECT_FALSE(fs::exists(directory / "merged/config.json"));
  EXPECT_TRUE(fs::exists(directory / "merged/model.safetensors.index.json"));
  expect_close(load_tensors(directory / "merged"), second.initial, 0);
  EXPECT_THAT([&] { merge_weights(path, directory / "other", {}, 2); }, fails_with("no model 2"));
  EXPECT_THAT([&] { merge_weights(path, path); }, fails_with("another folder"));
}

TEST_P(ToolkitMerging, KeepsAReadmeAndRefusesAnotherModelsFiles) {
  const Twins<Vector> twins(accelerator);
  const fs::path directory = folder();
  const fs::path out = directory / "out";
  accelerator.save_state(directory);
  on_rank_0([&] {
    for (const char* name : {"README.md", "config.json"}) {
      write_file(directory / "model-files" / name, "new");
    }
    for (const char* name :
         {"README.md", "config.json", "tokenizer.json", "adapter_config.json", "notes"}) {
      write_file(out / name, "old");
    }
    EXPECT_THAT([&] { merge_weights(directory, out); },
                fails_with(": adapter_config.json, tokenizer.json."));
    EXPECT_FALSE(fs::exists(out / "model.safetensors"));
    EXPECT_EQ(read_file(out / "config.json"), "old");
    for (const char* name : {"tokenizer.json", "adapter_config.json"}) fs::remove(out / name);
    merge_weights(directory, out);
    EXPECT_EQ(read_file(out / "README.md"), "old");
    EXPECT_EQ(read_file(out / "config.json"), "new");
  });
}

INSTANTIATE_TEST_SUITE_P(, ToolkitMerging, testing::Values("full"), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
