#pragma once

#include <muster/muster.h>

#include "core/comm/agreement.h"
#include "core/trace.h"
#include "runtime/ranks/job.h"
#include "tests/mock/device.h"
#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

namespace muster::test {

namespace nn = torch::nn;
using torch::Tensor;

inline constexpr std::int64_t kWidth = 17;
inline constexpr double kTolerance = 1e-5;

/// Under the tests' FSDP settings each block is a unit, and the heads are in the root unit.
struct Net : nn::Module {
  nn::ModuleList blocks = register_module("blocks", nn::ModuleList());
  nn::ModuleDict heads = register_module("heads", nn::ModuleDict());

  Net() {
    for (int i = 0; i < 4; ++i) blocks->push_back(nn::Linear(kWidth, kWidth));
    for (const char* name : {"a", "b", "c"}) heads->update({{name, nn::Linear(kWidth, 3).ptr()}});
  }

  nn::LinearImpl& block(std::size_t index) { return blocks->at<nn::LinearImpl>(index); }
  Tensor apply_block(std::size_t index, const Tensor& x) { return block(index).forward(x).tanh(); }
  Tensor loss(Tensor x, const std::string& head = "a",
              const std::vector<std::size_t>& route = {0, 1, 2, 3}) {
    for (const std::size_t index : route) x = apply_block(index, x);
    return (heads->at<nn::LinearImpl>(head).forward(x) - 1).square().mean();
  }
};

inline c10::Device device() { return detail::Job::of_this_process().world->device(); }

/// The same on every rank, and different for each pair of arguments.
inline Tensor input(int rank, int step) {
  const auto seed = (static_cast<std::uint64_t>(step) * 100) + static_cast<std::uint64_t>(rank);
  return torch::randn({5, kWidth}, at::detail::createCPUGenerator(seed)).to(device());
}

template <typename Model>
std::shared_ptr<Model> seeded(int seed = 0) {
  torch::manual_seed(static_cast<std::uint64_t>(seed));
  return std::make_shared<Model>();
}

/// The same, where it can run without being prepared.
template <typename Model>
std::shared_ptr<Model> reference(int seed = 0) {
  auto model = seeded<Model>(seed);
  model->to(device());
  return model;
}

using MakeOptimizer =
    std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<Tensor>&)>;

template <typename Type, typename Options>
MakeOptimizer optimizer_with(const Options& options) {
  return [options](const std::vector<Tensor>& parameters) {
    return std::make_unique<Type>(parameters, options);
  };
}

/// It shows a gradient of the wrong size, and its decay one that should not be there.
inline MakeOptimizer decaying_sgd() {
  return optimizer_with<torch::optim::SGD>(
      torch::optim::SGDOptions(0.1).momentum(0.5).weight_decay(0.1));
}

class RankTest : public testing::Test {
 protected:
  /// How a training step reaches its gradients and its optimizer.
  struct Trainer {
    /// Takes each rank's loss as a function of the rank.
    std::function<void(const std::function<Tensor(int)>&)> backward;
    std::function<void()> step;
    std::function<void(bool)> zero_grad;
    torch::optim::Optimizer& optimizer;

    void update(const std::function<Tensor(int)>& loss) const {
      backward(loss);
      step();
      zero_grad(true);
    }
  };

  void TearDown() override {
    accelerator.wait_for_everyone();
    EXPECT_THAT(mock::take_races(), testing::IsEmpty());
  }

  /// The same on all ranks.
  std::filesystem::path folder() {
    if (rank == 0 && !folder_) folder_ = std::make_unique<TempDir>();
    return core::broadcast_text(process_group, "naming a folder",
                                folder_ ? folder_->path().string() : "");
  }

  std::filesystem::path write_checkpoint(const TensorMap& tensors) {
    std::filesystem::path path = folder();
    if (rank == 0) save_tensors(tensors, path / "model.safetensors");
    accelerator.wait_for_everyone();
    return path;
  }

  static std::vector<std::string> names_in(const std::filesystem::path& path) {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      names.push_back(entry.path().filename());
    }
    std::ranges::sort(names);
    return names;
  }

  /// The tags of the collectives that `body` has started.
  std::vector<std::string> collectives_of(const std::function<void()>& body) {
    core::start_trace();
    body();
    process_group.run(core::barrier("the end"));
    std::vector<std::string> tags;
    for (const core::Span& span : core::stop_trace()) {
      const bool is_asked_for = span.name != "the end" && !span.name.starts_with("the mock");
      if (span.activity == core::Activity::kCommunication && is_asked_for) {
        tags.push_back(span.name.substr(0, span.name.find(", for model")));
      }
    }
    return tags;
  }

  /// Runs `train_step` on a prepared model, and on a plain one that sees all ranks' losses. Each
  /// rank builds its model from a seed of its own, so rank 0's weights must win.
  template <typename Model>
  void expect_like_plain(const std::function<void(Model&, const Trainer&, int)>& train_step,
                         const MakeOptimizer& make_optimizer = decaying_sgd()) {
    const auto plain = reference<Model>();
    std::vector<Tensor> distinct;
    for (const Tensor& parameter : plain->parameters()) {
      if (std::ranges::none_of(distinct,
                               [&](const Tensor& other) { return other.is_same(parameter); })) {
        distinct.push_back(parameter);
      }
    }
    const auto plain_optimizer = make_optimizer(distinct);
    const Trainer plain_trainer{[&](const auto& loss) {
                                  for (int r = 0; r < data_ranks; ++r) {
                                    (loss(r) / data_ranks).backward();
                                  }
                                },
                                [&] { plain_optimizer->step(); },
                                [&](bool none) { plain_optimizer->zero_grad(none); },
                                *plain_optimizer};

    const auto model = seeded<Model>(rank);
    const auto raw = make_optimizer(model->parameters());
    Optimizer optimizer = accelerator.prepare(model, *raw, prepare_options);
    const Trainer trainer{[&](const auto& loss) { accelerator.backward(loss(data_rank)); },
                          [&] { optimizer.step(); }, [&](bool none) { optimizer.zero_grad(none); },
                          *raw};

    const TensorMap before = state_of(*plain);
    for (int step = 0; step < 4; ++step) {
      train_step(*plain, plain_trainer, step);
      train_step(*model, trainer, step);
    }
    const TensorMap after = state_of(*plain);
    EXPECT_FALSE(std::ranges::all_of(after, [&](const auto& item) -> bool {
      return close(item.second, before.at(item.first), 100 * kTolerance);
    })) << "the reference did not train";
    expect_close(state_of(*model), after, kTolerance);
    accelerator.free_memory();
  }

  Accelerator accelerator;
  core::ProcessGroup& process_group = *detail::Job::of_this_process().world;
  const int rank = accelerator.process_index();
  const int ranks = accelerator.num_processes();
  // The same, unless the job is tensor-parallel.
  const int data_rank = accelerator.data_parallel_group().rank();
  const int data_ranks = accelerator.data_parallel_group().size();
  /// For `expect_like_plain`.
  PrepareOptions prepare_options;

 private:
  std::unique_ptr<TempDir> folder_;
};

}  // namespace muster::test
