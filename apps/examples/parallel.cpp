// The code of the manual's pages on tensor parallelism and process groups.

#include <muster/muster.h>
#include <torch/torch.h>

namespace {

constexpr std::int64_t kWidth = 16;

struct MlpImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return x + down(torch::gelu(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * kWidth, kWidth));
};
TORCH_MODULE(Mlp);

void train_with_a_plan(muster::Accelerator& accelerator) {
  Mlp model;
  muster::ParallelPlan plan;
  plan.tensor_styles = {{"up", muster::TensorStyle::kColumnwise},
                        {"down", muster::TensorStyle::kRowwise}};
  accelerator.prepare(model, {.plan = plan});

  muster::Muon muon({model->up->weight, model->down->weight}, 0.02);
  torch::optim::AdamW adamw({model->up->bias, model->down->bias}, 1e-3);
  std::array optimizers = {accelerator.prepare(muon), accelerator.prepare(adamw)};

  const torch::data::datasets::TensorDataset dataset(torch::randn({1024, kWidth}));
  std::vector<double> losses;
  for (auto& batch : accelerator.prepare(dataset, {.batch_size = 8})) {
    const torch::Tensor loss = torch::mse_loss(model(batch.data), 2 * batch.data);
    accelerator.backward(loss);
    for (muster::Optimizer& optimizer : optimizers) {
      optimizer.step();
      optimizer.zero_grad();
    }
    losses.push_back(accelerator.reduce(loss, muster::Reduction::kMean).item<double>());
  }
  accelerator.print(losses.back() < losses.front() / 2 ? "it has learnt" : "it has not learnt");
}

void prepare_a_gan(muster::Accelerator& accelerator) {
  const Mlp generator;
  const Mlp critic;
  accelerator.prepare(generator, {.plan = {.dp_shard_size = muster::ParallelPlan::kAllRanks}});
  accelerator.prepare(critic, {.plan = {.dp_shard_size = 1}});
}

void contrast(muster::Accelerator& accelerator) {
  const torch::Tensor embeddings = torch::randn({4, kWidth}, accelerator.device()).requires_grad_();
  const muster::ProcessGroup readers = accelerator.data_parallel_group();
  const torch::Tensor scores = embeddings.mm(readers.all_gather(embeddings).t());

  scores.logsumexp(1).mean().backward();
  accelerator.print("scores of ", scores.sizes());
}

void lay_out(muster::Accelerator& accelerator) {
  const muster::ProcessGroup world = accelerator.world_group();
  const muster::DeviceMesh mesh(world, {{"stage", 2}, {"data", world.size() / 2}});
  const muster::ProcessGroup stages = mesh.group("stage");
  if (stages.rank() == 0) stages.send(torch::arange(3), 1);
  if (stages.rank() == 1) accelerator.print_with_rank("received ", stages.receive(0).numel());
}

}  // namespace

int main() {
  return muster::run([] {
    muster::Accelerator accelerator;
    torch::manual_seed(0);
    train_with_a_plan(accelerator);
    accelerator.free_memory();
    prepare_a_gan(accelerator);
    contrast(accelerator);
    if (accelerator.num_processes() % 2 == 0) lay_out(accelerator);
  });
}
