// Trains an image classifier made of LibTorch's stock layers, and writes metrics as muster-train
// does. It shows that the speed-ups are the runtime's, and not the reference models'.

#include <fmt/format.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <chrono>
#include <fstream>

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kWidth = 512;
constexpr std::int64_t kClasses = 100;
constexpr std::int64_t kBatch = 8;
constexpr int kSteps = 8;

struct Classifier : nn::Module {
  nn::Conv2d patches =
      register_module("patches", nn::Conv2d(nn::Conv2dOptions(3, kWidth, 8).stride(8)));
  nn::TransformerEncoder encoder = register_module(
      "encoder",
      nn::TransformerEncoder(
          nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(kWidth, 8).dropout(0)),
          6));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kClasses));

  torch::Tensor forward(const torch::Tensor& images) {
    return head(encoder(patches(images).flatten(2).permute({2, 0, 1})).mean(0));
  }
};

void train(const std::string& metrics_file) {
  muster::Accelerator accelerator;
  muster::set_seed(0, {.device_specific = true});
  const auto model = std::make_shared<Classifier>();
  torch::optim::AdamW adamw(model->parameters(), 1e-5);
  muster::Optimizer optimizer = accelerator.prepare(model, adamw);
  std::ofstream metrics;
  if (accelerator.is_main_process()) metrics.open(metrics_file);
  for (int step = 0; step < kSteps; ++step) {
    const torch::Tensor images = torch::randn({kBatch, 3, 64, 64}).to(accelerator.device());
    const torch::Tensor labels = torch::randint(kClasses, {kBatch}).to(accelerator.device());
    const auto start = std::chrono::steady_clock::now();
    const torch::Tensor loss = nn::functional::cross_entropy(model->forward(images), labels);
    accelerator.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
    const auto mean = accelerator.reduce(loss.detach(), muster::Reduction::kMean).item<double>();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    metrics << fmt::format("{{\"loss\": {}, \"seconds\": {}}}\n", mean, taken.count())
            << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  return muster::run([&] {
    if (argc != 3) throw muster::Error("the arguments are --metrics FILE");
    train(argv[2]);
  });
}
