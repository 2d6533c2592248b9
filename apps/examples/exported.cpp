// Trains a model that Python has exported: muster-example-exported MODEL.pt2 DATA.safetensors OUT

#include <muster/muster.h>
#include <torch/torch.h>

/// Each tensor of the file has a row for each example.
struct Rows {
  muster::TensorMap columns;

  std::size_t size() const { return columns.begin()->second.size(0); }
  muster::TensorMap get(std::size_t index) const {
    muster::TensorMap row;
    for (const auto& [name, column] : columns) row[name] = column[static_cast<std::int64_t>(index)];
    return row;
  }
};

int main(int argc, char** argv) {
  return muster::run([&] {
    if (argc != 4) throw muster::Error("give a .pt2 file, its data and an output folder");
    muster::Accelerator accelerator;
    auto loader = accelerator.prepare(Rows{muster::load_tensors(argv[2])}, {.batch_size = 2});

    auto model = muster::load_exported(argv[1]);
    torch::optim::SGD sgd(model->parameters(), 0.01);
    auto optimizer = accelerator.prepare(model, sgd);
    for (auto& batch : loader) {
      accelerator.backward(model->loss(batch).value);
      optimizer.step();
      optimizer.zero_grad();
    }

    accelerator.save_model(model, argv[3]);
  });
}
