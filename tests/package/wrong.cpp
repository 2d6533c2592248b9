// Each of these must stop the compiler with one short message.

#include <muster/muster.h>
#include <torch/torch.h>

void prepare_wrongly(muster::Accelerator& accelerator, torch::nn::Linear& model) {
  auto sgd = std::make_shared<torch::optim::SGD>(model->parameters(), 0.1);
  accelerator.prepare(model, sgd);
  accelerator.prepare(model->parameters());
  accelerator.prepare(model->weight, {.batch_size = 8});
}
