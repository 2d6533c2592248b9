#include "tests/ranks/scenarios.h"

#include <csignal>
#include <thread>

#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

std::int64_t status_mib(const std::string& field) {
  const std::string status = read_file("/proc/self/status");
  return std::stoll(status.substr(status.find(field + ":") + field.size() + 1)) / 1024;
}

/// Prints how far each rank's peak memory rises while it loads, and then saves, 16 blocks of 16
/// MiB.
void load_and_save(Accelerator& accelerator, const std::filesystem::path& folder, LoadMode mode) {
  const auto make = [](std::int64_t width) {
    nn::Sequential blocks;
    for (int i = 0; i < 16; ++i) {
      blocks->push_back(nn::Linear(nn::LinearOptions(width, width).bias(false)));
    }
    return blocks;
  };
  // A first round brings in the pages of LibTorch's code, which count as resident too.
  accelerator.prepare(init_empty_weights([&] { return make(8); }));
  const std::int64_t before = status_mib("VmRSS");
  const nn::Sequential model = init_empty_weights([&] { return make(2048); });
  accelerator.prepare(model, {.weights = folder, .load_mode = mode});
  accelerator.save_model(model, folder / "saved");
  std::cout << status_mib("VmHWM") - before << '\n';
}

/// Rank 1 goes wrong in the named way while the others train.
void disturb_training(Accelerator& accelerator, const std::string& name,
                      const std::string& argument) {
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(0, 0)));
  if (name == "rank-0-stalls" && accelerator.is_main_process()) std::raise(SIGSTOP);
  if (accelerator.process_index() == 1) {
    if (name == "returns") return;
    if (name == "throws") model->loss(torch::ones({2, 3}, device()));
    if (name == "is-killed") std::raise(SIGKILL);
    // A signal also stops the thread that may still be sending the last collective's bytes, so only
    // a rank that sleeps is sure to be missed in the next one.
    if (name == "stalls") std::raise(SIGSTOP);
    if (name == "sleeps") std::this_thread::sleep_for(std::chrono::hours(1));
    if (name == "skips-a-block") accelerator.backward(model->loss(input(0, 0), "a", {0, 2, 3}));
    if (name == "checkpoints-alone") accelerator.save_state(argument);
    if (name == "saves-alone") accelerator.save_model(model, argument);
  }
  // The next collective is then one between the hosts.
  const Scope window = argument == "weighted" ? accelerator.accumulate(1) : Scope();
  accelerator.backward(model->loss(input(0, 0)));
}

void read_a_cast_weight_alone() {
  Accelerator accelerator({.mixed_precision = MixedPrecision::kBf16});
  const auto model = seeded<Net>();
  accelerator.prepare(model);
  accelerator.backward(model->loss(input(0, 0)));
  Tensor loss = model->loss(input(0, 0));
  if (accelerator.process_index() == 1) loss = loss + model->block(3).weight.sum();
  accelerator.backward(loss);
}

/// After calls that repeat, ranks 1 and 2 go wrong in their own group, while rank 0 waits for them.
void disturb_a_group(Accelerator& accelerator, const std::string& how) {
  const int rank = accelerator.process_index();
  const ProcessGroup group = accelerator.world_group().split(rank == 0 ? 0 : 1);
  const Tensor values = torch::ones({2}, device());
  for (int round = 0; round < 20; ++round) group.all_reduce(values).cpu();
  if (rank == 2 && how == "stalls") std::raise(SIGSTOP);
  if (rank == 2 && how == "leaves") accelerator.wait_for_everyone();
  (rank == 2 ? group.all_gather(values) : group.all_reduce(values)).cpu();
  if (rank == 0 && how == "stalls") std::this_thread::sleep_for(std::chrono::hours(1));
  accelerator.wait_for_everyone();
}

/// The second of three stages stops in its second micro-batch.
void stall_a_stage(Accelerator& accelerator) {
  const nn::Sequential model(nn::Linear(kWidth, kWidth), nn::Linear(kWidth, kWidth),
                             nn::Linear(kWidth, kWidth));
  Layers layers =
      layers_of(model, [](const Tensor& output, const Tensor& /*target*/) { return output.sum(); });
  int calls = 0;
  layers.list[1].run = [&, run = layers.list[1].run](TensorMap& values) {
    if (++calls == 2) std::raise(SIGSTOP);
    run(values);
  };
  accelerator.prepare_pipeline(model, layers)
      .step({{"input", input(0, 0)}, {"target", input(0, 0)}});
}

/// Rank 1 pauses in each step, or only in one.
void train_with_a_slow_rank(Accelerator& accelerator, bool is_steady) {
  const auto model = seeded<Net>();
  torch::optim::SGD sgd(model->parameters(), 0);
  Optimizer optimizer = accelerator.prepare(model, sgd);
  for (int step = 0; step < 22; ++step) {
    if (accelerator.process_index() == 1 && (is_steady || step == 8)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(is_steady ? 150 : 1000));
    }
    accelerator.backward(model->loss(input(accelerator.process_index(), step)));
    optimizer.step();
  }
}

}  // namespace

void play_scenario(const std::string& name, const std::string& argument) {
  Accelerator accelerator;
  if (name == "gathers-other-shapes") {
    accelerator.gather(accelerator.is_main_process() ? torch::ones({2, 3}) : torch::ones({3, 2}));
  } else if (name == "gathers-other-types") {
    accelerator.gather(
        torch::ones({2}, accelerator.is_main_process() ? torch::kFloat : torch::kInt));
  } else if (name.ends_with("-another-model")) {
    const std::array models = {seeded<Net>(1), seeded<Net>(2)};
    for (const auto& model : models) accelerator.prepare(model);
    const auto& own = models.at(static_cast<std::size_t>(accelerator.process_index()));
    if (name == "saves-another-model") accelerator.save_model(own, argument);
    own->loss(input(0, 0));
  } else if (name == "makes-other-calls") {
    accelerator.is_main_process() ? accelerator.gather(torch::ones({2}))
                                  : accelerator.reduce(torch::ones({4}));
  } else if (name == "ends-a-window-alone") {
    const auto model = seeded<Net>();
    accelerator.prepare(model);
    accelerator.set_gradient_accumulation_steps(accelerator.is_main_process() ? 1 : 2);
    const Scope scope = accelerator.accumulate();
    accelerator.backward(model->loss(input(0, 0)));
  } else if (name == "disturbs-a-group") {
    disturb_a_group(accelerator, argument);
  } else if (name == "is-slow") {
    train_with_a_slow_rank(accelerator, argument == "steadily");
  } else if (name == "stalls-a-stage") {
    stall_a_stage(accelerator);
  } else if (name == "reads-a-cast-weight-alone") {
    read_a_cast_weight_alone();
  } else if (name == "is-stuck-in-the-driver") {
    if (accelerator.is_main_process()) {
      detail::Job::of_this_process().world->start(core::barrier("a lonely barrier"));
    }
    std::this_thread::sleep_for(std::chrono::hours(1));
  } else if (name.starts_with("saves-and-")) {
    accelerator.prepare(seeded<Net>());
    accelerator.save_state(argument, {.asynchronous = true});
    if (name == "saves-and-exits") std::exit(0);
    if (name == "saves-and-throws" && accelerator.is_main_process()) throw Error("on purpose");
    if (name != "saves-and-returns") accelerator.wait_for_everyone();
  } else if (name == "throws-escapes") {
    throw Error("a \x1b[2J name\nand a line");
  } else if (name.starts_with("loads-")) {
    load_and_save(accelerator, argument,
                  name == "loads-sliced" ? LoadMode::kSliced : LoadMode::kRank0);
  } else {
    disturb_training(accelerator, name, argument);
  }
}

}  // namespace muster::test
