// The code of the manual's pages, round a small classifier. It writes into the working folder.

#include <muster/muster.h>
#include <torch/torch.h>

#include <iostream>

namespace {

constexpr std::int64_t kWidth = 16;
constexpr std::int64_t kClasses = 2;

struct NetImpl : torch::nn::Module {
  NetImpl() {
    for (int i = 0; i < 2; ++i) {
      blocks.emplace_back(register_module(std::to_string(i), torch::nn::Linear(kWidth, kWidth)));
    }
  }

  torch::Tensor forward(torch::Tensor x) {
    for (auto& block : blocks) x = muster::maybe_checkpoint(block, x);
    return head(x);
  }

  std::vector<torch::nn::Linear> blocks;
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, kClasses));
};
TORCH_MODULE(Net);

/// The class is the sign of the first value.
struct Signs {
  torch::data::Example<> get(std::size_t index) const {
    const torch::Tensor row = rows[static_cast<std::int64_t>(index)];
    return {row, (row[0] > 0).to(torch::kLong)};
  }
  std::size_t size() const { return static_cast<std::size_t>(rows.size(0)); }

  torch::Tensor rows = torch::randn({203, kWidth});
};

torch::Tensor loss_fn(const torch::Tensor& logits, const torch::Tensor& target) {
  return torch::nn::functional::cross_entropy(logits, target);
}

struct Console : muster::Tracker {
  void log(const muster::LogValues& values, std::int64_t step) override {
    std::cout << step << ": " << std::get<double>(values.at("loss").get()) << '\n';
  }
};

/// Training, Data, Across ranks, Trackers and Checkpoints.
void train(muster::Accelerator& accelerator, std::size_t batch_size) {
  muster::set_seed(0);
  const Signs dataset;
  Net model;
  torch::optim::AdamW adamw(model->parameters(), 0.02);
  auto optimizer = accelerator.prepare(model, adamw);
  muster::WarmupLR warmup(adamw, {.warmup_steps = 2});
  auto scheduler = accelerator.prepare(warmup, optimizer);

  auto loader = accelerator.prepare(dataset, {.batch_size = 8, .shuffle = true, .num_workers = 2});
  while (loader.epoch() < 3) {
    for (auto& batch : loader) {
      const auto window = accelerator.accumulate();
      accelerator.backward(loss_fn(model(batch.data), batch.target));
      accelerator.clip_grad_norm_(model->parameters(), 1.0);
      optimizer.step();
      optimizer.zero_grad();
      scheduler.step();
    }
  }

  const auto train_on = [&](const torch::data::Example<>& batch) {
    const torch::Tensor loss = loss_fn(model(batch.data), batch.target);
    accelerator.backward(loss);
    optimizer.step();
    optimizer.zero_grad();
    return loss.item<double>();
  };
  int batches_seen = 0;
  for (auto& batch : accelerator.join_uneven_inputs(loader)) {
    train_on(batch);
    if (!loader.batch_info().is_filler()) ++batches_seen;
  }
  accelerator.local_sgd(8, [&] {
    for (auto& batch : loader) train_on(batch);
  });

  double best_loss = INFINITY;
  accelerator.register_for_checkpointing(
      "best", [&] { return muster::TensorMap{{"loss", torch::tensor(best_loss, torch::kDouble)}}; },
      [&](const muster::TensorMap& state) { best_loss = state.at("loss").item<double>(); });

  const std::uint64_t epochs = 8;
  // First prepare the models, optimizers, schedulers and loaders.
  accelerator.load_state_if_any("checkpoints/");
  while (loader.epoch() < epochs) {
    for (auto& batch : loader) {
      train_on(batch);
      const bool must_stop = accelerator.preempted();
      if (must_stop || (accelerator.sync_gradients() && optimizer.steps() % 100 == 0)) {
        accelerator.save_state("checkpoints/", {.total_limit = 3});
      }
      if (must_stop) return;
    }
  }

  const double loss = train_on(*loader.begin());
  const std::int64_t step = batches_seen;
  accelerator.init_trackers("signs", {.log_with = {"jsonl", "tensorboard"},
                                      .logging_dir = "runs",
                                      .config = {{"lr", 3e-4}, {"data", "wiki"}}});
  accelerator.log({{"loss", loss}, {"epoch", loader.epoch()}}, step);
  accelerator.end_training();

  accelerator.init_trackers("signs", {.custom = {std::make_shared<Console>()}});
  accelerator.log({{"loss", loss}}, step);
  accelerator.end_training();

  const torch::NoGradGuard no_grad;
  auto validation = accelerator.prepare(dataset, {.batch_size = batch_size});
  std::int64_t correct = 0;
  for (auto& batch : validation) {
    auto [guess, truth] = accelerator.gather_for_metrics(
        std::pair(model->forward(batch.data).argmax(1), batch.target));
    correct += (guess == truth).sum().item<std::int64_t>();
  }
  accelerator.print(correct, " of ", dataset.size(), " are right");
  accelerator.save_model(model, "pretrained/");
}

struct Pair {
  torch::Tensor image, caption;
};
auto tie_members(Pair& pair) { return std::tie(pair.image, pair.caption); }

struct Captions {
  static Pair get(std::size_t index) {
    return {torch::ones({4}), torch::ones({static_cast<std::int64_t>(1 + (index % 5))})};
  }
  static std::size_t size() { return 32; }
};

Pair pad(const std::vector<Pair>& examples) {
  std::vector<torch::Tensor> images;
  std::vector<torch::Tensor> captions;
  for (const auto& [image, caption] : examples) {
    images.push_back(image);
    captions.push_back(caption);
  }
  return {torch::stack(images), torch::nn::utils::rnn::pad_sequence(captions, true)};
}

void collate(muster::Accelerator& accelerator) {
  const Captions dataset;
  auto loader = accelerator.prepare(dataset, {.batch_size = 8}, pad);
  accelerator.print("captions of ", loader.begin()->caption.sizes());
}

void predict_words(muster::Accelerator& accelerator) {
  torch::nn::Embedding embedding(1000, kWidth);
  accelerator.prepare(embedding);
  const torch::Tensor labels = torch::randint(1000, {4, 9}).to(accelerator.device());
  const torch::Tensor states = embedding(labels.roll(1, 1));

  // states is [rows, length, width], the weight [words, width], and labels [rows, length].
  accelerator.backward(
      muster::linear_cross_entropy(states, embedding->weight, labels, {.label_smoothing = 0.1}));
}

void copy_weights(muster::Accelerator& accelerator) {
  auto model = muster::init_empty_weights([] { return Net(); });  // takes no memory
  accelerator.prepare(model, {.weights = "pretrained/"});         // each rank gets its part
  accelerator.save_model(model, "trained/");
}

void load_nested(muster::Accelerator& accelerator) {
  // Stands in for Python's file: the format goes by the contents, and the names are the same.
  if (accelerator.is_main_process()) {
    muster::TensorMap nested = {{"optimizer.step", torch::ones({})}};
    for (auto& [name, tensor] : muster::load_tensors("trained/")) nested["model." + name] = tensor;
    muster::save_tensors(nested, "last.pt");
  }
  accelerator.wait_for_everyone();
  Net model;
  const auto strip = [](const std::string& name) {
    return name.starts_with("model.") ? name.substr(6) : name;
  };
  accelerator.prepare(model, {.weights = "last.pt", .rename = strip, .ignore = {"optimizer.*"}});
}

void move_a_run(muster::Accelerator& accelerator) {
  Net net;
  torch::optim::Adam adam(net->parameters());
  if (accelerator.is_main_process()) {
    torch::save(net, "model.pt");
    torch::save(adam, "optimizer.pt");
  }
  accelerator.wait_for_everyone();

  auto optimizer = accelerator.prepare(net, adam, {.weights = "model.pt"});
  torch::load(optimizer, "optimizer.pt");

  accelerator.save_archive(net, "model.pt");
  accelerator.save_archive(optimizer, "optimizer.pt");

  torch::optim::StepLR decay(optimizer, 10, 0.5);
  auto scheduler = accelerator.prepare(decay, optimizer);
  accelerator.free_memory();
}

void fit_points(muster::Accelerator& accelerator) {
  const auto options = torch::device(accelerator.device()).requires_grad(true);
  std::vector<torch::Tensor> points = {torch::randn({100, 3}, options)};
  torch::optim::SGD sgd(points, 0.1);
  auto optimizer = accelerator.prepare(points, sgd);

  const torch::data::datasets::TensorDataset dataset(torch::eye(3));
  const torch::Tensor weights = torch::tensor({1.0, 1.0, 8.0});
  auto loader =
      accelerator.prepare(dataset, muster::WeightedRandomSampler(weights, 1000), {.batch_size = 8});
  for (auto& batch : loader) {
    (points[0] - batch.data.mean(0)).square().sum().backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  accelerator.free_memory();
}

void dispatch() {
  auto model = muster::init_empty_weights([] { return Net(); });
  const muster::PlanOptions options{.max_memory = muster::parse_max_memory("cpu=30GiB")};
  const muster::DeviceMap map = muster::make_device_map(model, "auto", options);
  std::cout << muster::describe_plan(model, map, options);
  muster::load_checkpoint_and_dispatch(model, map, {.weights = "pretrained/"});
}

}  // namespace

int main() {
  return muster::run([] {
    muster::Accelerator accelerator;
    accelerator.find_executable_batch_size([&](std::size_t batch_size) {
      accelerator.free_memory();
      train(accelerator, batch_size);  // Makes and prepares the model, optimizer and loader.
    });
    accelerator.free_memory();
    collate(accelerator);
    predict_words(accelerator);
    copy_weights(accelerator);
    load_nested(accelerator);
    move_a_run(accelerator);
    fit_points(accelerator);
    if (accelerator.is_main_process()) dispatch();
  });
}
