#include <torch/script.h>

#include "tests/mock/device.h"
#include "tests/offload/harness.h"
#include "tests/support/source_tree.h"

namespace muster::test {
namespace {

torch::jit::Module script_layer(const Tensor& weight) {
  torch::jit::Module layer("Layer");
  layer.register_parameter("weight", weight, /*is_buffer=*/false);
  layer.register_parameter("bias", torch::randn({weight.size(0)}), /*is_buffer=*/false);
  layer.define(R"(
    def forward(self, x):
        return (torch.matmul(x, self.weight) + self.bias).tanh() * 2 + x
  )");
  return layer;
}

/// It has a tied weight, a strided one, a buffer, and a tensor that is neither weight nor buffer.
torch::jit::Module script_model(std::int64_t width) {
  const Tensor tied = torch::randn({width, width}) / width;
  torch::jit::Module model("Model");
  model.register_module("a", script_layer(tied));
  model.register_module("b", script_layer((torch::randn({width, width}) / width).t()));
  model.register_module("c", script_layer(tied));
  model.register_buffer("scale", torch::rand({width}));
  model.register_attribute("shift", c10::TensorType::get(), torch::rand({width}));
  model.define(R"(
    def forward(self, x):
        hidden = self.b.forward(self.a.forward(x))
        return self.c.forward(hidden) * self.scale, {"hidden": hidden + x + self.shift}
  )");
  return model;
}

class TorchScript : public testing::Test {
 protected:
  TorchScript() { script_model(kWidth).save(file); }

  /// Several times, because the interpreter optimises a graph once it has run.
  void expect_right(torch::jit::Module& model) const {
    const auto wanted = torch::jit::load(file).forward({input}).toTuple();
    for (int pass = 0; pass < 4; ++pass) {
      const auto result = model.forward({input}).toTuple();
      EXPECT_TRUE(
          close(result->elements()[0].toTensor(), wanted->elements()[0].toTensor(), kTolerance));
      EXPECT_TRUE(close(result->elements()[1].toGenericDict().at("hidden").toTensor(),
                        wanted->elements()[1].toGenericDict().at("hidden").toTensor(), kTolerance));
    }
  }

  const TempDir folder;
  const std::string file = folder / "model.pt";
  const Tensor input = torch::randn({3, kWidth});
};

TEST_F(TorchScript, TuplesAndDictsAreRightUnderAnyMap) {
  const std::vector<DeviceMap> maps = {{{"", "cpu"}},
                                       {{"", "disk"}},
                                       {{"", "cpu"}, {"b", "disk"}},
                                       {{"", mock::device(0)}, {"b", mock::device(1)}},
                                       {{"", "disk"}, {"a", "cpu"}, {"b", mock::device(1)}}};
  for (const DeviceMap& map : maps) {
    torch::jit::Module in_file = load_torchscript(file);
    dispatch_model(in_file, map, {.offload_buffers = true});
    expect_right(in_file);
    torch::jit::Module in_memory = torch::jit::load(file);
    dispatch_model(in_memory, map, {.offload_folder = folder.path()});
    const c10::InferenceMode inference;
    expect_right(in_memory);
  }
  EXPECT_THAT(mock::take_races(), testing::IsEmpty());
}

TEST_F(TorchScript, AModuleThatIsNotDispatchedReadsItsWeightsWhenItUsesThem) {
  torch::jit::Module model = load_torchscript(file);
  expect_right(model);
}

TEST_F(TorchScript, SavingOverItsOwnFileDestroysNothing) {
  const std::string before = read_file(file);
  torch::jit::Module model = load_torchscript(file);
  EXPECT_THROW(model.save(file), c10::Error);
  dispatch_model(model, {{"", "disk"}});
  EXPECT_THAT([&] { model.save(file); },
              testing::ThrowsMessage<c10::Error>(mentions("hold_weights")));
  EXPECT_TRUE(read_file(file) == before);
  expect_right(model);
}

TEST_F(TorchScript, WeightsCanComeFromAnotherCheckpoint) {
  TensorMap weights;
  const torch::jit::Module source = torch::jit::load(file);
  for (const auto& item : source.named_parameters()) weights[item.name] = item.value;
  save_tensors(weights, folder / "model.safetensors");
  torch::jit::Module model = torch::jit::load(file);
  for (const Tensor& parameter : model.parameters()) parameter.detach().zero_();
  load_checkpoint_and_dispatch(model, {{"", "disk"}},
                               {.weights = folder.path(), .allow_missing = {"scale"}});
  expect_right(model);
  EXPECT_THAT([&] { model.to(torch::kDouble); }, fails_with("to()", "offloaded"));
}

TEST_F(TorchScript, TheWeightsAreNeverInMemoryTogether) {
  constexpr std::int64_t kSide = 4000;
  constexpr std::int64_t kMatrixBytes = kSide * kSide * 4;
  const Tensor row = torch::randn({1, kSide});
  script_model(kSide).save(file);
  const Tensor wanted = torch::jit::load(file).forward({row}).toTuple()->elements()[0].toTensor();

  const std::int64_t before = restart_peak();
  torch::jit::Module model = load_torchscript(file);
  dispatch_model(model, {{"", "disk"}});
  EXPECT_LT(process_bytes("VmHWM") - before, kMatrixBytes / 4);
  EXPECT_TRUE(close(model.forward({row}).toTuple()->elements()[0].toTensor(), wanted, kTolerance));
  EXPECT_LT(process_bytes("VmHWM") - before, kMatrixBytes * 3 / 2);
}

TEST_F(TorchScript, TensorsThatNoMapCanPlaceGetANotice) {
  for (const bool is_frozen : {false, true}) {
    torch::jit::Module model = script_layer(torch::randn({1024, 1024}));
    model.register_attribute("training", c10::BoolType::get(), false);
    (is_frozen ? torch::jit::freeze(model) : model).save(file);
    testing::internal::CaptureStderr();
    load_torchscript(file);
    EXPECT_EQ(occurrences(testing::internal::GetCapturedStderr(), "4.00 MiB of"),
              is_frozen ? 1U : 0U);
  }
}

TEST_F(TorchScript, OtherFilesAreNamedForWhatTheyAre) {
  const auto load = [&] { load_torchscript(file); };
  const std::string whole = read_file(file);
  write_file(file, whole.substr(0, whole.size() / 2));
  EXPECT_THAT(load, fails_with(file));
  write_file(file, read_file(source_file("tests/fixtures/pytorch/protocol2.bin")));
  EXPECT_THAT(load, fails_with("not a TorchScript file", "torch.jit.save"));
  write_file(file, "");
  EXPECT_THAT(load, fails_with(file));
  fs::remove(file);
  EXPECT_THAT(load, fails_with("cannot open", file));
}

}  // namespace
}  // namespace muster::test
