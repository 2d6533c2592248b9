#include <ATen/autocast_mode.h>
#include <muster/muster.h>

#include <thread>

#include "core/torch/autocast.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Checkpointable = std::function<Tensor(const Tensor&)>;
using CallVia = std::function<Tensor(const Checkpointable&, const Tensor&)>;

Tensor trainable(torch::IntArrayRef sizes) { return torch::randn(sizes, torch::requires_grad()); }

/// Runs a program with plain calls and with checkpoints. It returns the tensors to compare.
void expect_like_plain_calls(const std::function<Tensors(const CallVia&)>& program) {
  const auto run = [&](const CallVia& caller) {
    torch::manual_seed(0);
    Tensors results = program(caller);
    results.push_back(torch::rand({3}));
    return results;
  };
  const Tensors expected =
      run([](const Checkpointable& block, const Tensor& x) { return block(x); });
  const Tensors actual =
      run([](const Checkpointable& block, const Tensor& x) { return checkpoint(block, x); });
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    ASSERT_TRUE(actual[i].defined() && expected[i].defined()) << i;
    EXPECT_TRUE(same(actual[i], expected[i])) << i;
  }
}

TEST(Recomputation, AStoredTensorGetsItsGradientAlsoInALaterPass) {
  expect_like_plain_calls([](const CallVia& call) {
    const Tensor x = trainable({4});
    const Tensor weight = trainable({4});
    Tensor stored;
    const Checkpointable block = [&](const Tensor& in) {
      stored = (in * weight).square().sum();
      return in.sin();
    };
    const Tensor result = call(block, x.exp()).sum();
    const Tensor loss = result + stored;
    loss.backward({}, /*retain_graph=*/true);
    const Tensor first = weight.grad().clone();
    stored.backward();
    return Tensors{first, weight.grad(), x.grad(), stored};
  });
}

TEST(Recomputation, WhatTheLastCallStoredStays) {
  expect_like_plain_calls([](const CallVia& call) {
    const Tensor weight = trainable({4});
    Tensor first;
    Tensor second;
    const Checkpointable block = [&](const Tensor& in) {
      Tensor hidden = (in * weight).tanh();
      first = hidden.square().sum();
      second = hidden.sum();
      return hidden;
    };
    const Tensor loss = call(block, call(block, call(block, torch::ones({4})))).sum();
    const Tensor total = loss + first;
    total.backward({}, /*retain_graph=*/true);
    (first + second).backward();
    return Tensors{weight.grad(), first, second};
  });
}

TEST(Recomputation, ARunningTotalCountsEachBlockOnce) {
  for (const bool is_in_place : {false, true}) {
    expect_like_plain_calls([&](const CallVia& call) {
      const Tensor weight = trainable({4});
      Tensor total = torch::zeros({});
      const Checkpointable block = [&](const Tensor& in) {
        const Tensor hidden = (in * weight).tanh();
        total = is_in_place ? total.add_(hidden.square().sum()) : total + hidden.square().sum();
        return hidden;
      };
      const Tensor result = call(block, call(block, torch::ones({4}))).sum();
      const Tensor loss = result + total;
      loss.backward({}, /*retain_graph=*/true);
      total.backward();
      return Tensors{weight.grad(), total};
    });
  }
}

TEST(Recomputation, ABlockNeedNotReturnAnything) {
  const Tensor x = trainable({3});
  Tensor stored;
  checkpoint([&](const Tensor& in) { stored = in.exp().sum(); }, x);
  const Tensor loss = stored;
  loss.backward();
  EXPECT_TRUE(same(x.grad(), x.exp()));
}

TEST(Recomputation, WhatAModuleStoresKeepsNeitherActivationsNorTheModuleAlive) {
  struct Storing : nn::Module {
    Tensor stored;
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;

    Tensor forward(const Tensor& x) {
      const Tensor hidden = x.exp();
      activation = hidden.storage().getWeakStorageImpl();
      stored = hidden.square().sum();
      return hidden.sin();
    }
  };
  auto model = std::make_shared<Storing>();
  {
    const Tensor loss = checkpoint(model, trainable({3})).sum();
    loss.backward({}, /*retain_graph=*/true);
    EXPECT_TRUE(model->activation && model->activation->expired());
  }
  EXPECT_THAT([&] { model->stored.backward(); }, fails_with("stored", "retain_graph"));
  const std::weak_ptr<Storing> watched = std::exchange(model, nullptr);
  EXPECT_TRUE(watched.expired());
}

TEST(Recomputation, EveryKindOfBackwardPassWorks) {
  expect_like_plain_calls([](const CallVia& call) {
    const Tensor x = trainable({4});
    const Tensor weight = trainable({4});
    const Tensor captured = weight.exp();
    const Checkpointable block = [&](const Tensor& in) {
      return torch::dropout((in * captured).tanh(), 0.3, /*train=*/true) * weight;
    };
    const Tensor loss = call(block, call(block, x)).square().sum();
    const Tensor slope = torch::autograd::grad({loss}, {x}, {}, true, /*create_graph=*/true)[0];
    loss.backward({}, true, false, Tensors{weight});
    EXPECT_FALSE(x.grad().defined());
    const Tensor first = weight.grad().clone();
    (loss + slope.square().sum()).backward();
    return Tensors{slope, first, weight.grad(), x.grad()};
  });
}

TEST(Recomputation, ABlockMayTakeGradientsAndRegisterHooks) {
  expect_like_plain_calls([](const CallVia& call) {
    const Tensor x = trainable({4});
    const Checkpointable block = [](const Tensor& in) {
      in.register_hook([](const Tensor& gradient) { return gradient * 0.5; });
      const Tensor hidden = in * 2;
      return torch::autograd::grad({hidden.sin().sum()}, {hidden}, {}, true, true)[0].exp();
    };
    call(block, x * 3).sum().backward();
    return Tensors{x.grad()};
  });
}

TEST(Recomputation, NestedBlocksKeepOnlyTheOutermostInputs) {
  expect_like_plain_calls([](const CallVia& call) {
    nn::BatchNorm1d norm(4);
    const Tensor x = trainable({5, 4});
    const Checkpointable inner = [&](const Tensor& in) {
      return torch::dropout(norm(in), 0.3, true).sin();
    };
    const Checkpointable outer = [&](const Tensor& in) {
      return call(inner, call(inner, in * torch::rand_like(in))) * torch::randn({4});
    };
    call(outer, x).sum().backward();
    return Tensors{x.grad(), norm->weight.grad(), norm->running_var, norm->num_batches_tracked};
  });
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> between;
  const Checkpointable outer = [&](const Tensor& in) {
    const Tensor hidden = in * 2;
    between = hidden.storage().getWeakStorageImpl();
    return checkpoint([](const Tensor& y) { return y.sin(); }, hidden);
  };
  const Tensor result = checkpoint(outer, trainable({3}));
  EXPECT_TRUE(between && between->expired());
}

TEST(Recomputation, WhatAFunctionChangesChangesOnce) {
  expect_like_plain_calls([](const CallVia& call) {
    nn::BatchNorm1d norm(4);
    const Tensor counts = torch::ones({2, 4});
    const Tensor average = torch::ones({4});
    const Tensor x = trainable({5, 4});
    const Checkpointable block = [&](const Tensor& in) {
      counts[1].mul_(2);
      average.set_data((average + in.detach().mean(0)) / 2);
      return (norm(in.relu_()) * counts.sum(0) + average).tanh();
    };
    const Tensor first = call(block, x * 2);
    (first + call(block, x + 1)).square().sum().backward();
    return Tensors{x.grad(), counts, average, norm->running_mean, norm->num_batches_tracked};
  });
}

TEST(Recomputation, ABlockMaySetItselfUpOnFirstUseAndGrowACache) {
  expect_like_plain_calls([](const CallVia& call) {
    const Tensor gain = torch::ones({}, torch::requires_grad());
    Tensor features;
    Tensor positions = torch::empty({0});
    const Checkpointable block = [&](const Tensor& in) {
      if (!features.defined()) {
        const torch::NoGradGuard no_grad;
        features = torch::randn({});
        gain.copy_(1 / in.std());
      }
      if (positions.numel() < in.numel()) positions = torch::arange(in.numel()).cos();
      const Tensor hidden = in * gain * features * positions.narrow(0, 0, in.numel());
      return torch::dropout(hidden, 0.3, /*train=*/true).sin();
    };
    const Tensor first = call(block, torch::randn({6})).sum();
    (first + call(block, torch::randn({9})).sum()).backward();
    return Tensors{gain, gain.grad()};
  });
}

TEST(Recomputation, NoGeneratorIsDisturbed) {
  expect_like_plain_calls([](const CallVia& call) {
    const at::Generator own = at::detail::createCPUGenerator(5);
    const Tensor x = trainable({4, 2, 8});
    nn::LSTM lstm(nn::LSTMOptions(8, 8).num_layers(2).dropout(0.5));
    const Checkpointable block = [&](const Tensor& in) {
      const Tensor noisy = std::get<0>(lstm(in * torch::randn({8}, own)));
      const Tensor mixed = torch::scaled_dot_product_attention(noisy, noisy, noisy, {}, 0.3);
      return torch::rrelu(mixed, 0.1, 0.9, true).index_select(2, torch::randperm(8)) *
             torch::randint(9, {8}) * torch::bernoulli(torch::full({8}, 0.7));
    };
    const Checkpointable seeding = [](const Tensor& in) {
      torch::manual_seed(3);
      return in * torch::rand_like(in);
    };
    const Tensor loss = call(block, call(seeding, x)).square().sum();
    const Tensor between = torch::rand({2});
    loss.backward();
    return Tensors{x.grad(), between, torch::rand({2}, own)};
  });
}

TEST(Recomputation, DrawsOfOtherThreadsChangeNoGradient) {
  const std::jthread worker([](const std::stop_token& stop) {
    while (!stop.stop_requested()) torch::rand({7});
  });
  const Checkpointable block = [](const Tensor& in) {
    std::thread([] { torch::rand({7}); }).join();
    return torch::dropout(torch::dropout(in, 0.5, true), 0.5, true);
  };
  for (int i = 0; i < 50; ++i) {
    const Tensor x = torch::ones({64}, torch::requires_grad());
    const Tensor result = checkpoint(block, x);
    result.sum().backward();
    ASSERT_TRUE(same(x.grad(), result));
  }
}

TEST(Recomputation, TheSecondCallHasTheAutocastOfTheFirst) {
  expect_like_plain_calls([](const CallVia& call) {
    nn::Linear layer(4, 4);
    Tensor loss;
    {
      const core::AutocastScope half(torch::kCPU, torch::kHalf);
      loss = call([&](const Tensor& in) { return layer(in).tanh(); }, torch::randn({3, 4})).sum();
    }
    at::autocast::set_autocast_dtype(torch::kCPU, torch::kBFloat16);
    loss.backward();
    EXPECT_EQ(at::autocast::get_autocast_dtype(torch::kCPU), torch::kBFloat16);
    return Tensors{layer->weight.grad()};
  });
}

TEST(Recomputation, ANodeThatAsksTwiceRecomputesOnce) {
  struct Square : torch::autograd::Function<Square> {
    static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
      context->save_for_backward({x});
      return x * x;
    }
    static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
      return {gradients[0] *
              (context->get_saved_variables()[0] + context->get_saved_variables()[0])};
    }
  };
  const Tensor x = trainable({3});
  int calls = 0;
  const auto block = [&calls, factor = 1](const Tensor& in) mutable {
    ++calls;
    return Square::apply(in * ++factor);
  };
  checkpoint(block, x).sum().backward();
  EXPECT_EQ(calls, 2);
  EXPECT_TRUE(same(x.grad(), x * 8));
}

TEST(Recomputation, ATensorThatIsChangedTooEarlyIsAnError) {
  const Tensor x = trainable({3});
  const Tensor captured = torch::ones({3});
  for (const bool changes_input : {false, true}) {
    const Tensor input = x * 1;
    const Tensor y = checkpoint([&](const Tensor& in) { return (in + captured).sin(); }, input);
    (changes_input ? input : captured).mul_(2);
    EXPECT_THAT([&] { y.sum().backward(); }, fails_with("[3]", "was changed"));
  }
  const Tensor y = checkpoint([](const Tensor& in) { return in.sigmoid().mul_(2); }, x);
  EXPECT_THAT([&] { y.sum().backward(); }, fails_with("[3]", "in place"));
}

TEST(Recomputation, ABlockThatComputesSomethingElseIsAnError) {
  int count = 0;
  Tensor mask;
  Tensor state = torch::ones({3});
  const std::vector<Checkpointable> blocks = {
      [&](const Tensor& in) { return (in * ++count).sin(); },
      [&](const Tensor& in) { return ++count % 2 == 0 ? in.sin() : in.cos(); },
      [&](const Tensor& in) { return torch::dropout(in, 0.5, ++count % 2 == 0).sin(); },
      [&](const Tensor& in) { return (in * mask).sin(); },
      [&](const Tensor& in) { return (in * (state = state * 2)).sin(); },
      [&](const Tensor& in) {
        const Tensor filled = torch::zeros({3});
        filled.data_ptr<float>()[1] = static_cast<float>(++count);
        return (in + filled).exp();
      }};
  for (const Checkpointable& block : blocks) {
    mask = torch::ones({3});
    const Tensor y = checkpoint(block, torch::ones({3}, torch::requires_grad()));
    mask = torch::zeros({3});
    EXPECT_THAT([&] { y.sum().backward(); }, fails_with("something else"));
  }
}

}  // namespace
}  // namespace muster::test
