// A LoRA fine-tune: small float32 adapters learn beside frozen bfloat16 weights. Under FSDP both
// lie in the same units, and only the adapters get gradients and optimizer state.

#include <muster/muster.h>
#include <torch/torch.h>

namespace {

constexpr std::int64_t kWidth = 256;

struct Block : torch::nn::Module {
  torch::nn::Linear base = register_module("base", torch::nn::Linear(kWidth, kWidth));

  Block() { base->to(torch::kBFloat16); }

  torch::Tensor forward(const torch::Tensor& x) { return x + base(x.to(torch::kBFloat16)).tanh(); }
};

}  // namespace

/// An argument names pretrained weights.
int main(int argc, char** argv) {
  return muster::run([&] {
    muster::Accelerator accelerator;
    muster::set_seed(0);
    const torch::data::datasets::TensorDataset dataset(
        torch::randn({512, 4}).mm(torch::randn({4, kWidth})) / 4);
    auto model =
        muster::init_empty_weights([] { return torch::nn::Sequential(Block(), Block(), Block()); });
    muster::add_lora(model, {.rank = 8});
    torch::optim::AdamW adamw(model->parameters(), 0.01);
    auto optimizer = accelerator.prepare(model, adamw, {.weights = argc > 1 ? argv[1] : ""});

    for (auto& batch : accelerator.prepare(dataset, {.batch_size = 8, .shuffle = true})) {
      const auto window = accelerator.accumulate();
      const torch::Tensor loss = torch::mse_loss(model->forward(batch.data), batch.data / 2);
      accelerator.backward(loss);
      optimizer.step();
      optimizer.zero_grad();
      accelerator.print("loss ", accelerator.reduce(loss, muster::Reduction::kMean).item<double>());
    }
    accelerator.save_model(model, "tuned");
  });
}
