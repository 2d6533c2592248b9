#include "tests/ranks/toolkit.h"

namespace muster::test {
namespace {

using ToolkitRecomputation = ToolkitTest;

/// Block 1 is used twice, and the last one reaches a tensor that it was not given.
template <typename Run>
Tensor noisy_loss(Net& net, int rank, int step, const Run& run) {
  // The seed is this rank's own, whichever rank's loss it is for.
  const int own = PartialState().process_index();
  set_seed((std::uint64_t{10} * step) + rank - own, {.device_specific = true});
  const auto block = [&](const Tensor& x, std::size_t index) {
    return torch::dropout(net.apply_block(index, x), 0.3, /*train=*/true);
  };
  Tensor x = input(rank, step);
  for (const std::size_t index : {0, 1, 2, 1}) x = run(block, x, index);
  x = run([&net, x](const Tensor& y) { return net.apply_block(3, y) * x; }, x);
  return net.loss(x.to(torch::kFloat), "a", {}).to(torch::kFloat);
}

TEST_P(ToolkitRecomputation, GivesTheGradientsAndTheRandomStateOfAPlainPass) {
  const auto directly = [](const auto& block, const auto&... arguments) {
    return block(arguments...);
  };
  const auto checkpointed = [](const auto& block, const auto&... arguments) {
    return checkpoint(block, arguments...);
  };
  Twins<Net> twins(accelerator);
  for (int step = 0; step < 3; ++step) {
    Tensor next;
    for (int r = 0; r < ranks; ++r) {
      (noisy_loss(*twins.plain, r, step, directly) / ranks).backward();
      if (r == rank) next = torch::rand({3}, device());
    }
    twins.step_plain();
    accelerator.backward(noisy_loss(*twins.model, rank, step, checkpointed));
    EXPECT_TRUE(same(torch::rand({3}, device()), next));
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitRecomputation, FollowsTheSwitchAndKeepsAutocast) {
  for (const bool is_on : {false, true}) {
    settings.activation_checkpointing = is_on;
    renew({.mixed_precision = MixedPrecision::kBf16});
    const Twins<Net> twins(accelerator);
    std::vector<torch::Dtype> calls;
    const auto block = [&](const Tensor& x) {
      Tensor y = twins.model->apply_block(0, x);
      calls.push_back(y.scalar_type());
      return y;
    };
    accelerator.backward(maybe_checkpoint(block, input(rank, 0)).sum());
    EXPECT_EQ(calls, std::vector(is_on ? 2 : 1, torch::kBFloat16));
  }
}

TEST_P(ToolkitRecomputation, ABlockFindsItsBuffersAsTheyWere) {
  struct Doubling : Vector {
    Tensor factor = register_buffer("factor", torch::ones({}));
    Tensor cache = register_buffer("cache", torch::ones({2}));

    Tensor forward(const Tensor& x) {
      factor.mul_(2);
      if (cache.numel() < 3) cache.set_data(torch::ones({3}, x.device()));
      return (weight * x * factor.clone()).sum();
    }
  };
  Twins<Doubling> twins(accelerator, unit_sgd());
  const Tensor x = torch::ones({2}, device());
  const Tensor first = checkpoint(twins.model, x);
  accelerator.backward(first + checkpoint(twins.model, x));
  twins.step();
  EXPECT_TRUE(same(twins.model->weight, torch::tensor({-6.0F, -6.0F})));
  EXPECT_EQ(twins.model->factor.item<float>(), 4);
}

TEST_P(ToolkitRecomputation, EachAcceleratorHasItsOwnSwitch) {
  const auto calls_of = [&](Accelerator& owner, Net& net) {
    int calls = 0;
    const auto block = [&](const Tensor& x) {
      ++calls;
      return net.apply_block(0, x);
    };
    owner.backward(maybe_checkpoint(block, input(rank, 0)).sum());
    return calls;
  };
  for (const bool first_is_on : {false, true}) {
    settings.activation_checkpointing = first_is_on;
    renew();
    const Twins<Net> first(accelerator);
    settings.activation_checkpointing = !first_is_on;
    Accelerator other;
    const Twins<Net> second(other);
    EXPECT_EQ(calls_of(accelerator, *first.model), first_is_on ? 2 : 1);
    EXPECT_EQ(calls_of(other, *second.model), first_is_on ? 1 : 2);
  }
}

TEST_P(ToolkitRecomputation, StoredLossesAndGradientPenaltiesTrainAsInAPlainPass) {
  const auto loss_of = [](Net& net, const Tensor& batch, bool checkpoints) {
    std::vector<Tensor> stored(4);
    const auto block = [&](const Tensor& x, std::size_t index) {
      const Tensor hidden = net.apply_block(index, x);
      stored[index] = hidden.square().mean();
      return hidden + x;
    };
    const Tensor& start = batch.requires_grad_();
    Tensor x = start;
    for (std::size_t i = 0; i < 4; ++i) x = checkpoints ? checkpoint(block, x, i) : block(x, i);
    const Tensor loss = net.loss(x, "a", {}) + torch::stack(stored).sum();
    const Tensor slope = torch::autograd::grad({loss}, {start}, {}, true, /*create_graph=*/true)[0];
    (loss + slope.square().sum()).backward();
  };
  Twins<Net> twins(accelerator);
  for (int step = 0; step < 2; ++step) {
    for (int r = 0; r < ranks; ++r) loss_of(*twins.plain, input(r, step), false);
    for (const Tensor& parameter : twins.plain->parameters()) {
      if (parameter.grad().defined()) parameter.grad().div_(ranks);
    }
    twins.step_plain();
    loss_of(*twins.model, input(rank, step), true);
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitRecomputation, RanksMayCheckpointInsideAUnitUnequallyOften) {
  const auto loss_of = [](Net& net, int r, int step, bool checkpoints) {
    const auto block = [&net](const Tensor& x) { return net.apply_block(1, x); };
    Tensor x = block(net.apply_block(0, input(r, step)));
    for (int i = 0; i < (r + step) % 3; ++i) x = checkpoints ? checkpoint(block, x) : block(x);
    return net.loss(x, "a", {2, 3});
  };
  Twins<Net> twins(accelerator);
  for (int step = 0; step < 3; ++step) {
    for (int r = 0; r < ranks; ++r) (loss_of(*twins.plain, r, step, false) / ranks).backward();
    twins.step_plain();
    accelerator.backward(loss_of(*twins.model, rank, step, true));
    twins.step();
  }
  twins.expect_equal();
}

TEST_P(ToolkitRecomputation, TakesNoCollectiveMoreThanAPlainPassAndKeepsNoActivation) {
  for (const MixedPrecision precision : {MixedPrecision::kNo, MixedPrecision::kBf16}) {
    std::vector<std::vector<std::string>> tags;
    for (const bool checkpoints : {false, true}) {
      renew({.mixed_precision = precision});
      Twins<Net> twins(accelerator);
      std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
      const auto block = [&](const Tensor& x, std::size_t index) {
        const Tensor hidden = twins.model->apply_block(index, x);
        activation = hidden.storage().getWeakStorageImpl();
        return hidden + x;
      };
      const auto train = [&] {
        Tensor x = input(rank, 0).requires_grad_();
        for (std::size_t i = 0; i < 4; ++i) x = checkpoints ? checkpoint(block, x, i) : block(x, i);
        EXPECT_EQ(activation && activation->expired(), checkpoints);
        twins.model->loss(x, "a", {}).backward();
        twins.step();
      };
      train();
      train();
      tags.push_back(collectives_of(train));
    }
    EXPECT_EQ(tags[1], tags[0]);
  }
}

INSTANTIATE_TEST_SUITE_P(, ToolkitRecomputation, ToolkitTest::all_strategies(),
                         ToolkitTest::name_of);

}  // namespace
}  // namespace muster::test
