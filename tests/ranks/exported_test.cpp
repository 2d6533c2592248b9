#include "tests/support/exported.h"

#include <ATen/record_function.h>
#include <torch/csrc/jit/api/module.h>

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

class FromPython : public RankTest {
 protected:
  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
  }

  /// This rank's part of the rows.
  Tensor own(const Tensor& all) {
    const ProcessGroup group = accelerator.data_parallel_group();
    return all.tensor_split(group.size())[group.rank()].to(device());
  }

  void step(ExportedModule& model, Optimizer& optimizer) {
    const auto [loss, labels, is_sum] =
        model.loss({{"ids", own(batch.at("ids"))}, {"labels", own(batch.at("labels"))}});
    const Scope window = accelerator.accumulate(labels.item<double>());
    accelerator.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
  }

  void expect_saved(ModuleRef model, const TensorMap& expected) {
    const std::filesystem::path output = folder() / "trained";
    accelerator.save_model(model, output, {.repeat_tied_weights = true});
    expect_close(load_tensors(output), expected, kTolerance);
  }

  const TensorMap batch = eager_results("language", "batch");
};

TEST_F(FromPython, AnExportedModelTrainsAsInPyTorchThroughAResume) {
  const std::filesystem::path checkpoints = folder() / "checkpoints";
  for (const bool resumes : {false, true}) {
    accelerator.free_memory();
    const auto model = load_exported(exported_file("language"));
    torch::optim::SGD sgd(model->parameters(), 0.1);
    Optimizer optimizer = accelerator.prepare(model, sgd);
    if (resumes) accelerator.load_state(checkpoints);
    step(*model, optimizer);
    if (resumes) {
      expect_saved(model, eager_results("language", "after"));
    } else {
      accelerator.save_state(checkpoints);
    }
  }
}

TEST_F(FromPython, OneFromTheMetaDeviceTakesItsWeightsFromAFolderAndCheckpointsItsBlocks) {
  bool& checkpoints = detail::Job::of_this_process().settings.activation_checkpointing;
  const bool as_launched = std::exchange(checkpoints, true);
  accelerator = Accelerator();
  checkpoints = as_launched;
  EXPECT_THAT([&] { accelerator.prepare(load_exported(exported_file("language-meta"))); },
              fails_with("meta device"));
  TensorMap weights = eager_results("language", "before");
  weights.erase("head.weight");
  const auto model = load_exported(exported_file("language-meta"));
  torch::optim::SGD sgd(model->parameters(), 0.1);
  Optimizer optimizer = accelerator.prepare(model, sgd, {.weights = write_checkpoint(weights)});
  static int activations;
  activations = 0;
  const auto counting = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        activations += std::string_view(call.name()) == "aten::gelu" ? 1 : 0;
        return nullptr;
      }));
  const TensorMap rows = {{"ids", own(batch.at("ids"))}, {"labels", own(batch.at("labels"))}};
  model->loss(rows);
  const int of_forward = std::exchange(activations, 0);
  step(*model, optimizer);
  at::removeCallback(counting);
  EXPECT_GT(of_forward, 0);
  EXPECT_EQ(activations, 2 * of_forward);
  step(*model, optimizer);
  expect_saved(model, eager_results("language", "after"));
}

TEST_F(FromPython, TorchScriptTrainsAsPlainLibTorchDoes) {
  torch::manual_seed(0);
  const Tensor weight = (torch::randn({kWidth, kWidth}) / 4).requires_grad_();
  const Tensor x = torch::randn({12, kWidth});
  torch::jit::Module written("Layer");
  written.register_parameter("weight", weight.detach().clone().requires_grad_(), false);
  written.register_buffer("calls", torch::zeros({}));
  written.define(
      "def forward(self, x):\n  self.calls += 1\n  return (x @ self.weight).tanh().exp().mean()\n");
  const std::filesystem::path file = folder() / "layer.pt";
  if (rank == 0) written.save(file);
  accelerator.wait_for_everyone();

  torch::jit::Module script = load_torchscript(file);
  torch::optim::SGD sgd({script.attr("weight").toTensor()}, 0.1);
  torch::optim::SGD plain({weight}, 0.1);
  Optimizer optimizer = accelerator.prepare(script, sgd);
  // The executor would fuse operators after its first calls.
  for (int i = 0; i < 4; ++i) {
    accelerator.backward(script.forward({own(x)}).toTensor());
    optimizer.step();
    optimizer.zero_grad();
    x.mm(weight).tanh().exp().mean().backward();
    plain.step();
    plain.zero_grad();
  }
  expect_saved(script, {{"weight", weight}, {"calls", torch::full({}, 4.0)}});

  written.define("def count(self):\n  self.calls = self.calls + 1\n");
  EXPECT_THAT([&] { accelerator.prepare(written); }, fails_with("'calls'", "in place"));
}

}  // namespace
}  // namespace muster::test
