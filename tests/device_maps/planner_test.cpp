// Sizes, ties and plans, with values worked out by hand.

#include <torch/csrc/jit/api/module.h>

#include "tests/device_maps/models.h"

namespace muster::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::IsSupersetOf;
using testing::Pair;

TEST(ModuleSizes, AddUpParametersAndBuffers) {
  EXPECT_THAT(compute_module_sizes(small_net()),
              IsSupersetOf({Pair("", 236U), Pair("linear1", 64U), Pair("linear1.bias", 16U),
                            Pair("batchnorm", 72U), Pair("linear2", 100U)}));
  // The count of batches is a whole number, and keeps its 8 bytes.
  EXPECT_EQ(compute_module_sizes(small_net(), at::kHalf).at(""), 122U);
  EXPECT_EQ(compute_module_sizes(small_net(), at::kDouble).at(""), 464U);
  EXPECT_THAT([] { compute_module_sizes(small_net(), at::kInt); }, fails_with("int32", "floating"));
}

TEST(ModuleSizes, CountATiedPairOnceAndLookAlikesTwice) {
  const ModulePtr model = language_model();
  model->register_module("a", layer(800));
  model->register_module("b", layer(800));
  EXPECT_THAT(find_tied_parameters(model), ElementsAre(Names{"embed.weight", "head.weight"}));
  EXPECT_THAT(compute_module_sizes(model),
              IsSupersetOf({Pair("", 6400U), Pair("embed", 800U), Pair("head", 0U), Pair("a", 800U),
                            Pair("b", 800U)}));
}

TEST(ModuleSizes, TakeViewsOfOneStorageForTied) {
  const at::Tensor both = at::zeros({2, 100});
  const ModulePtr model = module_of(
      "Net", {{"a", layer(both[0].detach())}, {"b", layer(400)}, {"c", layer(both[1].detach())}});
  EXPECT_THAT(find_tied_parameters(model), ElementsAre(Names{"a.weight", "c.weight"}));
  EXPECT_EQ(compute_module_sizes(model).at(""), 1200U);
  EXPECT_EQ(infer_auto_device_map(model, {.max_memory = {{0, 800}, {1, 800}}}),
            (DeviceMap{{"a", 0}, {"b", 1}, {"c", 0}}));
}

TEST(Planner, FillsThePlacesInOrder) {
  const std::vector<std::pair<MaxMemory, DeviceMap>> cases = {
      {{{0, 200}, {1, 200}}, {{"linear1", 0}, {"batchnorm", 0}, {"linear2", 1}}},
      {{{0, 236}, {1, 200}}, {{"", 0}}},
      {{{2, 200}, {10, 200}}, {{"linear1", 2}, {"batchnorm", 2}, {"linear2", 10}}},
      {{{0, 200}, {"cpu", 200}}, {{"linear1", 0}, {"batchnorm", "cpu"}, {"linear2", "cpu"}}},
      {{{0, 210}}, {{"linear1", 0}, {"batchnorm", "disk"}, {"linear2", "disk"}}},
      {{{"cpu", 235}}, {{"linear1", "cpu"}, {"batchnorm", "disk"}, {"linear2", "disk"}}},
      {{{"cpu", 140}}, {{"", "disk"}}}};
  for (const auto& [budgets, map] : cases) {
    // The buffers of batchnorm take 40 bytes.
    EXPECT_EQ(infer_auto_device_map(small_net(), {.max_memory = budgets, .offload_buffers = true}),
              map)
        << testing::PrintToString(budgets);
  }
}

TEST(Planner, SplitsAModuleUnlessItsClassIsNamed) {
  const ModulePtr model = list_of(3, small_net);
  PlanOptions options{.max_memory = {{0, 400}, {1, 500}}, .no_split_classes = Names{}};
  EXPECT_EQ(
      infer_auto_device_map(model, options),
      (DeviceMap{{"0", 0}, {"1.linear1", 0}, {"1.batchnorm", 0}, {"1.linear2", 1}, {"2", 1}}));
  for (const char* name : {"Net", " my::NetImpl "}) {
    options.no_split_classes = Names{name};
    EXPECT_EQ(infer_auto_device_map(model, options), (DeviceMap{{"0", 0}, {"1", 1}, {"2", 1}}));
  }
  options.no_split_classes = Names{"Nett"};
  EXPECT_THAT([&] { infer_auto_device_map(model, options); },
              fails_with("'Nett' is not in the model", "the nearest is 'Net'"));
}

TEST(Planner, KeepsRepeatedBlocksWholeWithNoHint) {
  EXPECT_EQ(infer_auto_device_map(module_of("Net", {{"h", list_of(3, block)}}),
                                  {.max_memory = {{0, 1500}, {1, 1500}, {2, 1500}}}),
            (DeviceMap{{"h.0", 0}, {"h.1", 1}, {"h.2", 2}}));
}

TEST(Planner, DoesNotTakeAnEncoderAndADecoderForBlocks) {
  const auto stack = [] { return module_of("Stack", {{"h", list_of(2, block)}}); };
  EXPECT_EQ(infer_auto_device_map(module_of("Net", {{"encoder", stack()}, {"decoder", stack()}}),
                                  {.max_memory = {{"cpu", 2500}}}),
            (DeviceMap{{"encoder.h.0", "cpu"}, {"encoder.h.1", "disk"}, {"decoder", "disk"}}));
}

TEST(Planner, SplitsBlocksThatFitNowhereOnlyIfNobodyNamedThem) {
  const ModulePtr model = list_of(3, block);
  PlanOptions options{.max_memory = {{"cpu", 700}}};
  EXPECT_THAT(warnings_of([&] {
                EXPECT_EQ(infer_auto_device_map(model, options), (DeviceMap{{"", "disk"}}));
              }),
              mentions("no room for a whole Block"));
  options.no_split_classes = Names{"Block"};
  EXPECT_THAT(
      [&] { infer_auto_device_map(model, options); },
      fails_with("300 B over its budget", "cpu=1000B", "take Block out of no_split_classes"));
}

TEST(Planner, KeepsTiedLayersTogether) {
  EXPECT_EQ(infer_auto_device_map(language_model(), {.max_memory = {{"cpu", 3000}}}),
            (DeviceMap{{"embed", "cpu"},
                       {"h.0", "cpu"},
                       {"h.1", "disk"},
                       {"h.2", "disk"},
                       {"h.3", "disk"},
                       {"head", "cpu"}}));
}

TEST(Planner, PlacesTensorsThatSitDirectlyOnAParent) {
  const ModulePtr inner = module_of("Inner", {{"a", layer(400)}, {"b", layer(400)}});
  inner->register_parameter("token", sized(40));
  inner->register_buffer("mask", sized(20));
  // Accelerate leaves the buffer out.
  EXPECT_EQ(infer_auto_device_map(module_of("Net", {{"inner", inner}}),
                                  {.max_memory = {{0, 600}, {1, 900}}}),
            (DeviceMap{{"inner.token", 0}, {"inner.a", 0}, {"inner.b", 1}, {"inner.mask", 1}}));
}

TEST(Planner, KeepsRoomForAnOffloadedParameterOfAParent) {
  const ModulePtr tail = module_of("Tail", {{"norm", layer(4)}});
  tail->register_parameter("table", sized(1000));
  const ModulePtr model =
      module_of("Net", {{"h", list_of(3, [] { return layer(100); })}, {"tail", tail}});
  // Accelerate keeps room for 100 bytes only, and leaves all of `h` on the CPU.
  EXPECT_EQ(infer_auto_device_map(model, {.max_memory = {{"cpu", 1150}}}),
            (DeviceMap{{"h.0", "cpu"}, {"h.1", "disk"}, {"h.2", "disk"}, {"tail", "disk"}}));
}

TEST(Planner, TakesTiedParametersOfTheRoot) {
  const at::Tensor shared = sized(400);
  const ModulePtr model = module_of("Net", {{"a", layer(400)}, {"b", layer(400)}});
  model->register_parameter("one", shared);
  model->register_parameter("other", shared);
  EXPECT_EQ(infer_auto_device_map(model, {.max_memory = {{"cpu", 800}}}),
            (DeviceMap{{"one", "cpu"}, {"other", "cpu"}, {"a", "disk"}, {"b", "disk"}}));
}

TEST(Planner, CountsTheBuffersOfOffloadedModules) {
  const ModulePtr model = list_of(10, [] { return layer(100, 900); });
  for (const Place& main : {Place(0), Place()}) {
    PlanOptions options{.max_memory = {{"cpu", 5000}}};
    options.max_memory[main] = 2000;
    EXPECT_THAT([&] { infer_auto_device_map(model, options); },
                fails_with(main.str() + " needs", "buffers", "set offload_buffers"));
    options.offload_buffers = true;
    const DeviceMap map = infer_auto_device_map(model, options);
    EXPECT_EQ(map.at("0"), main);
    EXPECT_NE(map.at("1"), main);
  }
  // 9000 for all buffers and 100 of room leave 200 for parameters.
  const DeviceMap map = infer_auto_device_map(model, {.max_memory = {{"cpu", 9300}}});
  EXPECT_EQ(map.at("1"), "cpu");
  EXPECT_EQ(map.at("2"), "disk");
}

TEST(Planner, SaysWhatATinyBudgetLacks) {
  EXPECT_THAT([] { infer_auto_device_map(language_model(), {.max_memory = {{"cpu", 1}}}); },
              fails_with("cpu needs 800 B", "'embed'", "799 B over its budget of 1 B", "cpu=800B"));
  EXPECT_THAT(
      [] {
        infer_auto_device_map(language_model(), {.max_memory = {{"cpu", 2000}, {"disk", 10}}});
      },
      fails_with("disk needs", "more in another place"));
  EXPECT_THAT(
      warnings_of([] {
        EXPECT_EQ(infer_auto_device_map(language_model(), {.max_memory = {{0, 1}, {"cpu", 9000}}}),
                  (DeviceMap{{"", "cpu"}}));
      }),
      mentions("uses no GPU", "1 B on cuda:0"));
}

TEST(Planner, PlansInTheTypeThatWeightsWillHave) {
  PlanOptions options{.max_memory = {{0, 3000}, {1, 20000}}, .dtype = at::kBFloat16};
  EXPECT_EQ(infer_auto_device_map(list_of(4, block), options), (DeviceMap{{"", 0}}));
  // Accelerate would plan for float32, and put two blocks on the first GPU.
  options.dtype = at::kDouble;
  EXPECT_EQ(infer_auto_device_map(list_of(4, block), options),
            (DeviceMap{{"0", 0}, {"1", 1}, {"2", 1}, {"3", 1}}));
}

TEST(Planner, TakesModelsWithNoWeightsOrNoChildren) {
  EXPECT_EQ(infer_auto_device_map(module_of("Net"), {.max_memory = {{0, 8}}}),
            (DeviceMap{{"", 0}}));
  EXPECT_EQ(infer_auto_device_map(torch::nn::Linear(3, 4), {.max_memory = {{"cpu", 200}}}),
            (DeviceMap{{"", "cpu"}}));
}

TEST(Planner, UsesTheFreeMemoryOfThisMachineByDefault) {
  EXPECT_FALSE(make_device_map(small_net(), "auto").at("").is_disk());
  const ModulePtr huge = list_of(200, [] { return layer(std::int64_t{1} << 46); });
  EXPECT_THAT([&] { make_device_map(huge, "auto"); }, fails_with("cpu needs 64.00 TiB"));
}

TEST(Planner, TreatsTorchScriptAlike) {
  const auto script_layer = [](const char* class_name, std::int64_t bytes) {
    torch::jit::Module module(class_name);
    module.register_parameter("weight", sized(bytes), /*is_buffer=*/false);
    return module;
  };
  torch::jit::Module model("__torch__.Net");
  for (const char* name : {"first", "second", "third"}) {
    torch::jit::Module part("__torch__.my.___torch_mangle_3.Block");
    part.register_module("attention", script_layer("Attention", 400));
    part.register_module("mlp", script_layer("Mlp", 600));
    model.register_module(name, part);
  }
  EXPECT_EQ(compute_module_sizes(model).at("second.mlp"), 600U);
  EXPECT_EQ(infer_auto_device_map(model, {.max_memory = {{"cpu", 2500}}}),
            (DeviceMap{{"first", "cpu"}, {"second", "disk"}, {"third", "disk"}}));
}

TEST(BalancedMemory, CapsEveryGpuButTheLast) {
  const auto balanced = [](const MaxMemory& budgets, bool low_zero = false) {
    return get_balanced_memory(small_net(), {.max_memory = budgets}, low_zero);
  };
  // Of the layers of 64, 72 and 100 bytes, the first two go together.
  EXPECT_EQ(balanced({{0, 300}, {1, 300}}), (MaxMemory{{0, 136}, {1, 300}}));
  EXPECT_EQ(balanced({{0, 0}, {1, 300}, {2, 300}}), (MaxMemory{{0, 0}, {1, 136}, {2, 300}}));
  EXPECT_EQ(balanced({{0, 300}, {1, 300}, {"disk", 9}}),
            (MaxMemory{{0, 136}, {1, 300}, {"disk", 9}}));
  EXPECT_EQ(balanced({{0, 300}, {1, 90}}), (MaxMemory{{0, 236}, {1, 90}}));
  EXPECT_EQ(balanced({{0, 130}, {1, 130}}), (MaxMemory{{0, 130}, {1, 130}}));
  EXPECT_EQ(balanced({{0, 300}, {"cpu", 300}}), (MaxMemory{{0, 300}, {"cpu", 300}}));
  EXPECT_EQ(balanced({{2, 300}, {5, 200}}, true), (MaxMemory{{2, 64}, {5, 200}}));
}

TEST(NamedMaps, SpreadAModelThatWouldFitOneGpu) {
  const auto counts = [](const char* choice) {
    const DeviceMap map = make_device_map(list_of(12, block), choice,
                                          {.max_memory = {{0, 20000}, {1, 20000}, {2, 20000}}});
    std::vector<int> blocks(3);
    for (const auto& [key, place] : map) blocks.at(place.device().index()) += key.empty() ? 12 : 1;
    return blocks;
  };
  EXPECT_THAT(counts("sequential"), ElementsAre(12, 0, 0));
  EXPECT_THAT(counts("auto"), ElementsAre(4, 4, 4));
  EXPECT_THAT(counts(" Balanced "), ElementsAre(4, 4, 4));
  EXPECT_THAT(counts("balanced-low-0"), ElementsAre(0, 6, 6));
  EXPECT_THAT(warnings_of([&] { counts("balanced_low_0"); }), IsEmpty());
}

}  // namespace
}  // namespace muster::test
