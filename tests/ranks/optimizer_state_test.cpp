// How optimizers and schedulers come back from a checkpoint.

#include "tests/ranks/state.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;

using ToolkitOptimizerState = ToolkitState;

TEST_P(ToolkitOptimizerState, EachOfLibTorchsOptimizersGoesOn) {
  const std::vector<MakeOptimizer> kinds = {
      decaying_sgd(),
      optimizer_with<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true)),
      optimizer_with<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1)),
      optimizer_with<optim::LBFGS>(optim::LBFGSOptions(0.1).max_iter(2))};
  const auto step = [&](Twins<Net>& twins) {
    twins.optimizer.step([&] {
      twins.optimizer.zero_grad();
      Tensor loss = twins.model->loss(input(rank, 0));
      accelerator.backward(loss);
      return loss;
    });
    return state_of(*twins.model);
  };
  for (const MakeOptimizer& kind : kinds) {
    renew();
    Twins<Net> first(accelerator, kind);
    step(first);
    const fs::path path = accelerator.save_state(folder(), {.overwrite = true});
    const TensorMap expected = step(first);
    renew();
    Twins<Net> second(accelerator, kind, 1);
    accelerator.load_state(path);
    expect_close(step(second), expected, 0);
  }
}

TEST_P(ToolkitOptimizerState, APlateauSchedulerRemembersItsBestAndItsPatience) {
  const fs::path directory = folder();
  for (const bool resumes : {false, true}) {
    renew();
    const Twins<Vector> twins(accelerator, unit_sgd());
    optim::ReduceLROnPlateauScheduler plateau(*twins.raw, optim::ReduceLROnPlateauScheduler::min,
                                              0.5, 1);
    PlateauScheduler scheduler = accelerator.prepare(plateau);
    if (resumes) {
      accelerator.load_state(directory);
    } else {
      for (const double metric : {1, 2}) scheduler.step(metric + rank);
      accelerator.save_state(directory);
    }
    scheduler.step(2 + rank);
    EXPECT_EQ(twins.raw->param_groups().front().options().get_lr(), 0.5);
  }
}

TEST_P(ToolkitOptimizerState, AnOptimizerOfOnesOwnGetsItsRateBack) {
  struct Rate : optim::OptimizerCloneableOptions<Rate> {
    double lr = 1;
    double get_lr() const override { return lr; }
    void set_lr(double rate) override { lr = rate; }
  };
  struct Own : optim::Optimizer {
    explicit Own(const std::vector<Tensor>& parameters)
        : optim::Optimizer(parameters, std::make_unique<Rate>()) {}
    Tensor step(LossClosure /*closure*/) override { return {}; }
    void save(torch::serialize::OutputArchive& /*archive*/) const override {}
    void load(torch::serialize::InputArchive& /*archive*/) override {}
  };
  const Twins<Vector> twins(accelerator,
                            [](const auto& all) { return std::make_unique<Own>(all); });
  optim::OptimizerOptions& options = twins.raw->param_groups().front().options();
  options.set_lr(0.25);
  const fs::path path = accelerator.save_state(folder());
  options.set_lr(1);
  accelerator.load_state(path);
  EXPECT_EQ(options.get_lr(), 0.25);
}

/// Its step depends on a member.
struct Slowing : optim::SGD {
  explicit Slowing(const std::vector<Tensor>& all)
      : optim::SGD(all, optim::SGDOptions(0.1).momentum(0.5)) {}
  Tensor step(LossClosure closure) override {
    param_groups().front().options().set_lr(0.1 / static_cast<double>(++calls));
    return optim::SGD::step(closure);
  }
  std::int64_t calls = 0;
};

struct SavedSlowing : Slowing {
  using Slowing::Slowing;
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("calls", c10::IValue(calls));
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("calls", value);
    calls = value.toInt();
  }
};

/// Its state is of a type of its own, and in LibTorch's layout.
struct Summing : optim::Optimizer {
  struct State : optim::OptimizerCloneableParamState<State> {
    Tensor sum;
    void serialize(torch::serialize::OutputArchive& archive) const override {
      archive.write("sum", sum, true);
    }
    void serialize(torch::serialize::InputArchive& archive) override {
      archive.read("sum", sum, true);
    }
  };

  explicit Summing(const std::vector<Tensor>& all)
      : optim::Optimizer(all, std::make_unique<optim::SGDOptions>(0.1)) {}
  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const Tensor& parameter : param_groups().front().params()) {
      if (!parameter.grad().defined()) continue;
      auto& own = state()[parameter.unsafeGetTensorImpl()];
      if (!own) own = std::make_unique<State>();
      Tensor& sum = static_cast<State&>(*own).sum;
      sum = sum.defined() ? sum + parameter.grad() : parameter.grad().clone();
      parameter.sub_(sum, 0.1);
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    optim::serialize<State, optim::SGDOptions>(archive, *this);
  }
  void load(torch::serialize::InputArchive& archive) override {
    optim::serialize<State, optim::SGDOptions>(archive, *this);
  }
};

template <typename Own>
MakeOptimizer optimizer_of_type() {
  return [](const std::vector<Tensor>& all) { return std::make_unique<Own>(all); };
}

TEST_P(ToolkitOptimizerState, AnOptimizerThatCannotSaveItsOwnStateIsRefused) {
  const Twins<Vector> twins(accelerator, optimizer_of_type<Slowing>());
  const fs::path directory = folder();
  EXPECT_THAT([&] { accelerator.load_state_if_any(directory); }, fails_with("Slowing", "save()"));
  EXPECT_THAT([&] { accelerator.save_state(directory); }, fails_with("Slowing", "save()"));
}

template <typename Own>
struct OnShards : Own, ElementWise {
  using Own::Own;
};

// On shards, each rank has an archive, as any optimizer of a program's own had in Muster 0.1.0.
TEST_P(ToolkitOptimizerState, AnOptimizersOwnStateMovesBetweenStrategies) {
  for (const auto& [whole, sharded] :
       {std::pair(optimizer_of_type<SavedSlowing>(), optimizer_of_type<OnShards<SavedSlowing>>()),
        std::pair(optimizer_of_type<Summing>(), optimizer_of_type<OnShards<Summing>>())}) {
    const fs::path directory = folder();
    renew();
    Twins<Net> twins(accelerator, sharded);
    int step = 0;
    for (const auto& [shards, make] :
         {std::pair(true, whole), std::pair(false, whole), std::pair(true, sharded)}) {
      train(twins, step++);
      accelerator.save_state(directory, {.overwrite = true});
      settings.use_fsdp = shards;
      renew();
      Twins<Net> fresh(accelerator, make, 1);
      accelerator.load_state(directory);
      twins.model = fresh.model;
      twins.optimizer = fresh.optimizer;
      twins.raw = std::move(fresh.raw);
    }
    train(twins, step);
    twins.expect_equal();
  }
}

TEST_P(ToolkitOptimizerState, NoArchiveIsOpenedForAStockOptimizer) {
  const fs::path path = [&] {
    const Twins<Vector> twins(accelerator, optimizer_with<optim::LBFGS>(optim::LBFGSOptions(1)));
    return accelerator.save_state(folder());
  }();
  renew();
  const Twins<Vector> twins(accelerator, unit_sgd());
  EXPECT_THAT([&] { accelerator.load_state(path); }, fails_with("L-BFGS", "SGD"));
}

INSTANTIATE_TEST_SUITE_P(, ToolkitOptimizerState, testing::Values("full"), ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
