// Places, budgets and maps as people write them, and plans as they read them.

#include <filesystem>

#include "base/memory.h"
#include "tests/device_maps/models.h"
#include "tests/support/subprocess.h"

namespace muster::test {
namespace {

DeviceMap map_from(const std::string& text, const PlanOptions& options = {}) {
  const TempDir folder;
  write_file(folder / "map.json", text);
  return make_device_map(language_model(), folder / "map.json", options);
}

TEST(Places, AreReadInEverySpelling) {
  for (const char* name : {"0", "cuda", "cuda:0", " CUDA:0 "}) EXPECT_EQ(Place(name), Place(0));
  EXPECT_EQ(Place("Disk"), Place::disk());
  EXPECT_EQ(Place("cpu:0"), Place());
  EXPECT_TRUE(Place(2) < Place(10) && Place(10) < Place() && Place() < Place::disk());
  for (const char* bad : {"", "gpu", "-1", "256", "cuda:", "cuda:256", "meta", "0.5", "disk:0"}) {
    EXPECT_THAT([&] { Place{bad}; }, fails_with("is no place for weights")) << bad;
  }
}

TEST(Budgets, AreReadAsPeopleTypeThem) {
  const MaxMemory expected{{0, std::uint64_t{10} << 30}, {"cpu", 1'500'000'000}};
  for (const char* text :
       {"0=10GiB,cpu=1.5GB", " CPU = 1.5 gb , cuda:0 = 10 gib , ", "0:10GiB,cpu:1500000000",
        R"({0: "10GiB", 'cpu': '1.5GB'})", R"({"cuda:0": 10737418240, "cpu": 1.5e9})"}) {
    EXPECT_EQ(parse_max_memory(text), expected) << text;
  }
  EXPECT_EQ(parse_max_memory(" "), MaxMemory{});
}

TEST(Budgets, NameThePartThatIsWrong) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"10GiB", "'10GiB'", "as in 0=10GiB"},
      {"cuda:0", "'cuda:0'", "as in 0=10GiB"},
      {"cpu=1,5GB", "'5GB'", "cpu=1.5GiB"},
      {"0=1GB;cpu=2GB", "'0=1GB;cpu=2GB'", "commas"},
      {"0=1GB,cpu=-2GB", "'cpu=-2GB'", "such as 500MB"},
      {"cpu=", "'cpu='", "such as 500MB"},
      {"gpu=1GB", "'gpu'", "no place"},
      {"0=1GB,cuda:0=2GB", "'cuda:0=2GB'", "has a budget already"}};
  for (const auto& [text, part, cause] : cases) {
    EXPECT_THAT([&] { parse_max_memory(text); }, fails_with(part, cause)) << text;
  }
}

TEST(MapChoice, IsAPlaceANameOrAFile) {
  EXPECT_EQ(make_device_map(small_net(), "cuda:1"), (DeviceMap{{"", 1}}));
  EXPECT_EQ(make_device_map(small_net(), "disk"), (DeviceMap{{"", "disk"}}));
  EXPECT_THAT([] { make_device_map(small_net(), "balance"); },
              fails_with("the nearest is 'balanced'"));
  EXPECT_THAT([] { make_device_map(small_net(), "absent.json"); },
              fails_with("absent.json", "No such file"));
}

TEST(MapFile, IsReadAsPeopleSaveIt) {
  const DeviceMap expected{{"", 0}, {"h.1", "cpu"}, {"h.2.mlp.weight", "disk"}};
  for (const char* text :
       {R"({"": 0, "h.1": "cpu", "h.2.mlp.weight": "disk"})",
        "\xEF\xBB\xBF{\r\n\"\": \"0\", // GPU\r\n\"h.1 \": \"CPU\", \"h.2.mlp.weight\": "
        "\"disk\"}\r\n",
        R"({"hf_device_map": {"": 0.0, "h.1": "cpu", "h.2.mlp.weight": "disk"}, "other": 1})"}) {
    EXPECT_EQ(map_from(text), expected) << text;
  }
}

TEST(MapFile, NamesWhatIsWrongWithIt) {
  const std::vector<std::array<const char*, 2>> cases = {
      {"", "is not JSON"},
      {"{'': 0}", "json.dump"},
      {"[0, 1]", "holds a JSON array"},
      {R"({"": 0, "": "cpu"})", "twice"},
      {R"(/* " */ [[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[)", "nested more than 32 deep"},
      {R"({"": 0, "h": null})", "at the key 'h', 'null' is no place"},
      {R"({"": 0, "h": {"0": 1}})", "at the key 'h', 'an object' is no place"},
      {R"({"": 0, "haed": 1})", "'haed' (the nearest is 'head')"},
      {R"({"": 0, "model.h.1": 1})", "'model.h.1' (the nearest is 'h.1')"},
      {R"({"embed": 0, "h.0": 0, "h.1": 0, "h.3.mlp": 1})", "no place to 'h.2', 'h.3.attention'."},
      {"{}", "no place to 'embed', 'h'."}};
  for (const auto& [text, cause] : cases) {
    EXPECT_THAT([&] { map_from(text); }, fails_with(cause)) << text;
  }
}

TEST(MapFile, WithHugePartsIsRefusedInAFewLines) {
  std::string dotted;
  for (int i = 0; i < 1'000'000; ++i) dotted += "h.";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"": 0, ")" + dotted + R"(": 1})", "a key of 2000000 characters"},
      {R"({"": ")" + dotted + R"("})", "is no place"},
      {R"({")" + dotted + R"(": null})", "is no place"},
      {R"({")" + dotted, "missing closing quote"}};
  const auto length = [](const char* message) { return std::string_view(message).size(); };
  for (const auto& [text, cause] : cases) {
    EXPECT_THAT([&] { map_from(text); }, fails_with(cause));
    EXPECT_THAT([&] { map_from(text); },
                testing::Throws<Error>(testing::Property(
                    &Error::what, testing::ResultOf(length, testing::Lt(1000U)))));
  }
  EXPECT_THAT([&] { describe_plan(language_model(), {{"", 0}, {dotted, 1}}); },
              fails_with("a key of 2000000 characters"));
}

TEST(MapFile, MayLeaveOutATiedLayerAndNameOneThatOnlyPythonHas) {
  EXPECT_EQ(map_from(R"({"embed": 0, "dropout": 0, "h": 1})"),
            (DeviceMap{{"embed", 0}, {"dropout", 0}, {"h", 1}}));
}

TEST(MapFile, OverItsBudgetIsUsedWithAWarning) {
  EXPECT_THAT(warnings_of([] { map_from(R"({"": "cpu"})", {.max_memory = {{"cpu", 4000}}}); }),
              mentions("used as it is", "800 B over its budget"));
}

TEST(PlanText, IsATableInTheOrderOfTheModel) {
  const PlanOptions options{.max_memory = {{0, 2000}, {"cpu", 2000}}};
  const ModulePtr model = language_model();
  EXPECT_EQ(describe_plan(model, infer_auto_device_map(model, options), options),
            R"(Module  Place     Size
embed   cuda:0   800 B
h.0     cpu     1000 B
h.1     disk    1000 B
h.2     disk    1000 B
h.3     disk    1000 B
head    cuda:0     0 B  tied to embed

Place    Weights  Buffers    Room     Total    Budget
cuda:0     800 B      0 B  1000 B  1.76 KiB  1.95 KiB
cpu       1000 B      0 B  1000 B  1.95 KiB  1.95 KiB
disk    2.93 KiB      0 B     0 B  2.93 KiB         -

The model takes 4.69 KiB.
Kept whole: Block.
Offloaded layers run on cuda:0, which keeps room for the largest, 'h.0'.
Layers from the disk pass through cpu, which keeps room for the largest, 'h.1'.
)");
}

TEST(PlanText, SaysWhyAPlaceIsEmpty) {
  const PlanOptions options{.max_memory = {{0, 700}, {1, 9000}}};
  const ModulePtr model = language_model();
  EXPECT_THAT(describe_plan(model, infer_auto_device_map(model, options), options),
              mentions("No weights are on cuda:0", "'embed', of 800 B", "largest takes 1000 B"));
}

TEST(PlanText, AsJsonIsAMapFile) {
  const PlanOptions options{.max_memory = {{0, 2000}, {"cpu", 2000}}};
  const ModulePtr model = language_model();
  const DeviceMap map = infer_auto_device_map(model, options);
  const std::string json = describe_plan(model, map, options, PlanFormat::kJson);
  EXPECT_EQ(map_from(json), map);
  EXPECT_THAT(json, mentions(R"("embed": 0,)", R"("model_bytes": 4800)", R"("total_bytes": 1800)",
                             R"("fits": true)"));
  EXPECT_THAT(describe_plan(model, {{"", 0}}, options, PlanFormat::kJson),
              mentions(R"("fits": false)", "Over budget: cuda:0 needs 4.69 KiB"));
}

TEST(FreeMemory, IsWhatTheTightestCgroupLeaves) {
  const TempDir root;
  std::filesystem::create_directories(root / "proc/self");
  std::filesystem::create_directories(root / "sys/fs/cgroup/job/step");
  write_file(root / "proc/meminfo", "MemTotal:  100 kB\nMemFree:  10 kB\nMemAvailable:  60 kB\n");
  write_file(root / "proc/self/cgroup", "0::/job/step\n");
  write_file(root / "sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(total_memory(root.path()), 102400U);
  EXPECT_EQ(available_memory(root.path()), 61440U);
  write_file(root / "sys/fs/cgroup/job/memory.max", "50000\n");
  write_file(root / "sys/fs/cgroup/job/memory.stat", "anon 7000\nfile 30000\nshmem 3000\n");
  EXPECT_EQ(total_memory(root.path()), 50000U);
  EXPECT_EQ(available_memory(root.path()), 40000U);
}

}  // namespace
}  // namespace muster::test
