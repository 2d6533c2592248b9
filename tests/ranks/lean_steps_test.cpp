// Steps in the backward pass, optimizer state in bf16 and on disk, and shards that are read in
// place.

#include <sys/resource.h>
#include <thread>

#include "runtime/optim/state/state_file.h"
#include "tests/ranks/state.h"

namespace muster::test {
namespace {

/// Its tied table has several pieces of state, and is large enough for a head's late gradient.
struct TiedWords : nn::Module {
  static constexpr std::int64_t kWords = 16'500;

  nn::Embedding words = register_module("words", nn::Embedding(kWords, kWidth));
  std::shared_ptr<Net> net = register_module("net", std::make_shared<Net>());

  TiedWords() { words->weight.detach().div_(4); }

  Tensor loss(int reader, int step, bool is_plain) {
    const Tensor ids = input(reader, step).argmax(1).mul(900);
    const Tensor x = net->apply_block(0, words(ids) + words(ids.roll(1)));
    return is_plain ? nn::functional::cross_entropy(x.mm(words->weight.t()), ids.flip(0))
                    : linear_cross_entropy(x, words->weight, ids.flip(0));
  }
};

/// A large epsilon, or rounding would decide the steps of gradients near zero.
MakeOptimizer steady_adamw() {
  return optimizer_with<torch::optim::AdamW>(
      torch::optim::AdamWOptions(0.01).eps(1e-3).amsgrad(true));
}

class ToolkitLean : public ToolkitState {
 protected:
  void step_in_backward() {
    settings.fsdp_step_in_backward = true;
    renew();
  }
  void keep_state_on_disk() {
    settings.optimizer_state_dir = folder() / "state";
    renew();
  }

  static const Tensor& first_moment(Twins<Net>& twins) {
    const Tensor& stepped = twins.raw->param_groups().front().params().front();
    return static_cast<torch::optim::AdamWParamState&>(
               *twins.raw->state().at(stepped.unsafeGetTensorImpl()))
        .exp_avg();
  }

  void expect_all_optimizers_like_plain() {
    namespace optim = torch::optim;
    for (const MakeOptimizer& make :
         {decaying_sgd(), steady_adamw(),
          optimizer_with<optim::RMSprop>(
              optim::RMSpropOptions(0.01).eps(1e-2).momentum(0.5).centered(true)),
          optimizer_with<optim::Adagrad>(optim::AdagradOptions(0.05).eps(1e-2))}) {
      // Ranks use different heads, and a block is left out of a step.
      expect_like_plain<Net>(
          [](Net& net, const Trainer& trainer, int step) {
            trainer.backward([&](int r) {
              return net.loss(input(r, step), r % 2 == 0 ? "a" : "b",
                              step == 2 ? std::vector<std::size_t>{0, 1, 3}
                                        : std::vector<std::size_t>{0, 1, 2, 1, 3});
            });
            trainer.step();
            trainer.zero_grad(step != 1);
          },
          make);
    }
  }
};

class ToolkitLeanShards : public ToolkitLean {};

TEST_P(ToolkitLean, StateOnDiskGivesLibTorchsSteps) {
  keep_state_on_disk();
  expect_all_optimizers_like_plain();
  Twins<Net> twins(accelerator, steady_adamw());
  train(twins, 0);
  EXPECT_TRUE(first_moment(twins).numel() == 0 || detail::StateFile::holds(first_moment(twins)));
  EXPECT_THAT(names_in(settings.optimizer_state_dir), testing::IsEmpty());
}

TEST_P(ToolkitLean, ATiedTableTrainsAsWithAPlainLoss) {
  for (const bool is_lean : {false, true}) {
    if (is_lean) keep_state_on_disk();
    if (is_lean && is_sharded()) step_in_backward();
    Twins<TiedWords> twins(accelerator);
    for (int step = 0; step < 3; ++step) {
      for (int r = 0; r < ranks; ++r) (twins.plain->loss(r, step, true) * 3 / ranks).backward();
      twins.step_plain();
      accelerator.backward(twins.model->loss(rank, step, /*is_plain=*/step == 1) * 3);
      twins.step();
    }
    twins.expect_equal();
    accelerator.free_memory();
  }
}

TEST_P(ToolkitLean, StateInBf16StaysNearAndResumesToTheSameBits) {
  settings.optimizer_state_dtype = StateDtype::kBf16;
  const std::filesystem::path checkpoints = folder() / "checkpoints";
  TensorMap unbroken;
  for (const int first : {0, 2}) {
    first == 0 ? renew() : keep_state_on_disk();
    Twins<Net> twins(accelerator, steady_adamw());
    if (first > 0) accelerator.load_state(checkpoints);
    for (int step = first; step < 4; ++step) {
      train(twins, step);
      if (step == 1) accelerator.save_state(checkpoints);
    }
    EXPECT_EQ(first_moment(twins).scalar_type(), at::kBFloat16);
    if (first == 0) {
      // Each of four steps of 0.01 is off by less than one part in 128.
      twins.expect_equal(4 * 0.01 / 128);
      unbroken = state_of(*twins.model);
    }
    expect_close(state_of(*twins.model), unbroken, 0);
    accelerator.free_memory();
  }
}

TEST_P(ToolkitLean, ACheckpointMovesBetweenStateInMemoryAndOnDisk) {
  const std::filesystem::path checkpoints = folder() / "checkpoints";
  const auto plain = reference<Net>();
  const auto plain_optimizer = steady_adamw()(plain->parameters());
  for (int step = 0; step < 3; ++step) {
    settings.optimizer_state_dir.clear();
    step == 1 ? keep_state_on_disk() : renew();
    Twins<Net> twins(accelerator, steady_adamw());
    if (step > 0) accelerator.load_state(checkpoints);
    train(twins, step);
    accelerator.save_state(checkpoints);
    for (int r = 0; r < ranks; ++r) (plain->loss(input(r, step)) / ranks).backward();
    plain_optimizer->step();
    plain_optimizer->zero_grad();
    expect_close(state_of(*twins.model), state_of(*plain), kTolerance);
    accelerator.free_memory();
  }
}

TEST_P(ToolkitLean, AFullDiskChangesNoWeightAndTheStepCanBeTakenOnceThereIsRoom) {
  keep_state_on_disk();
  Twins<Net> twins(accelerator, steady_adamw());
  for (int r = 0; r < ranks; ++r) (twins.plain->loss(input(r, 0)) / ranks).backward();
  twins.step_plain();
  accelerator.backward(twins.model->loss(input(rank, 0)));

  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{1000, usual.rlim_max};
  std::string error;
  ::setrlimit(RLIMIT_FSIZE, &full);
  try {
    twins.optimizer.step();
  } catch (const Error& refusal) {
    error = refusal.what();
  }
  ::setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_THAT(error, mentions(settings.optimizer_state_dir, "weights are as they were"));
  expect_close(state_of(*twins.model), twins.initial, 0);
  twins.step();
  twins.expect_equal();
}

TEST_P(ToolkitLeanShards, AStepInTheBackwardPassGivesLibTorchsSteps) {
  step_in_backward();
  expect_all_optimizers_like_plain();
  keep_state_on_disk();
  expect_all_optimizers_like_plain();
}

TEST_P(ToolkitLeanShards, WhatCouldTellThatTheStepCameEarlyIsRefused) {
  const auto after_backward = [&](const std::function<void(Twins<Net>&)>& misuse) {
    step_in_backward();
    Twins<Net> twins(accelerator);
    accelerator.backward(twins.model->loss(input(rank, 0)));
    EXPECT_THAT([&] { misuse(twins); }, fails_with("--fsdp-step-in-backward"));
    accelerator.free_memory();
  };
  after_backward(
      [&](Twins<Net>& twins) { accelerator.clip_grad_norm_(twins.model->parameters(), 1); });
  after_backward([](Twins<Net>& twins) { twins.model->block(0).weight.grad().sum(); });
  after_backward([&](Twins<Net>& twins) { twins.model->loss(input(rank, 1)); });
  after_backward([](Twins<Net>& twins) { twins.model->heads->parameters().front().grad().sum(); });
  after_backward([&](Twins<Net>& twins) { accelerator.save_model(twins.model, "never written"); });
  after_backward([](Twins<Net>& twins) { twins.optimizer.zero_grad(); });
  after_backward([](Twins<Net>& twins) {
    twins.raw->param_groups().front().options().set_lr(0.5);
    twins.optimizer.step();
  });
  after_backward([&](Twins<Net>& twins) {
    twins.optimizer.step();
    accelerator.backward(twins.model->loss(input(rank, 1)));
  });
}

TEST_P(ToolkitLeanShards, ARankThatStepsFirstDoesNotChangeWhatASlowerOneReads) {
  // A forward pass between backward() and step() leaves units unsharded.
  expect_like_plain<Net>([&](Net& net, const Trainer& trainer, int step) {
    trainer.backward([&](int r) { return net.loss(input(r, step)); });
    const torch::NoGradGuard no_grad;
    const Tensor before = net.block(3).weight.clone();
    if (rank == step % ranks) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_TRUE(same(net.block(3).weight.clone(), before));
    trainer.step();
    trainer.zero_grad(true);
    EXPECT_FALSE(same(net.block(3).weight.clone(), before));
  });
}

INSTANTIATE_TEST_SUITE_P(Toolkit, ToolkitLean, testing::Values("ddp", "full", "hybrid", "offload"),
                         ToolkitTest::name_of);
INSTANTIATE_TEST_SUITE_P(Toolkit, ToolkitLeanShards,
                         testing::Values("full", "gathering", "grad_op", "hybrid", "offload"),
                         ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
