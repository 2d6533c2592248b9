#include <muster/muster.h>
#include <sys/resource.h>

#include <sstream>

#include "core/tensor/storage.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

/// Large enough to be deferred.
constexpr std::int64_t kSide = 100;

bool is_deferred(const Tensor& tensor) { return core::provider_of(tensor) != nullptr; }

/// Expects a deterministic constructor to give the same tensor inside the scope as outside.
void expect_like_eager(const std::function<Tensor()>& make, bool stays_deferred = true) {
  nn::Module model;
  const Tensor tensor = model.register_buffer("tensor", init_empty_weights(make));
  EXPECT_TRUE(is_deferred(tensor) || !stays_deferred);
  Accelerator().prepare(model);
  EXPECT_FALSE(is_deferred(tensor));
  EXPECT_TRUE(same(tensor, make()));
}

TEST(EmptyInit, AHundredGigabytesOfStockLayersTakeNoMemory) {
  const auto peak_mib = [] {
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss / 1024;
  };
  const auto make = [](std::int64_t width) {
    nn::TransformerEncoder encoder(
        nn::TransformerEncoderLayer(
            nn::TransformerEncoderLayerOptions(width, 2).dim_feedforward(4 * width)),
        32);
    encoder->to(torch::kCPU);
    encoder->to(torch::kDouble);
    encoder->to(torch::kCPU, torch::kFloat);
    return encoder;
  };
  init_empty_weights([&] { return make(128); });
  const auto before = peak_mib();
  const nn::TransformerEncoder huge = init_empty_weights([&] { return make(8192); });
  std::size_t bytes = 0;
  for (const Tensor& parameter : huge->parameters()) {
    EXPECT_TRUE(parameter.is_cpu() && parameter.requires_grad());
    bytes += parameter.nbytes();
  }
  EXPECT_GT(bytes, 100'000'000'000U);
  EXPECT_LT(peak_mib() - before, 32);
}

TEST(EmptyInit, ConstructionIsOrdinaryAgainAfterAnException) {
  EXPECT_THROW(init_empty_weights([]() -> int { throw std::logic_error("on purpose"); }),
               std::logic_error);
  EXPECT_FALSE(is_deferred(nn::Linear(kSide, kSide)->weight));
}

TEST(EmptyInit, ReplaysViewsCastsAndChangesInTheirOrder) {
  expect_like_eager(
      [] { return torch::ones({kSide, kSide}).tril().to(torch::kBool).view({1, kSide, kSide}); });
  expect_like_eager([] {
    Tensor table = torch::zeros({kSide, kSide});
    const Tensor angles =
        torch::arange(kSide).unsqueeze(1) * torch::arange(0, kSide, 2).mul(-0.1).exp();
    table.slice(1, 0, kSide, 2).copy_(angles.sin());
    table.index_put_({torch::indexing::Slice(), torch::indexing::Slice(1, kSide, 2)}, angles.cos());
    return table.t();
  });
  expect_like_eager([] {
    const Tensor source = torch::full({kSide, kSide}, 2.0);
    const Tensor step = torch::ones({1});
    Tensor result = torch::cat({source + step, source.to(torch::kHalf) * 0.5});
    source.zero_();  // Too late to matter.
    step.zero_();
    return result.add_(result.clone());
  });
}

TEST(EmptyInit, ConstructorsMayReadValuesAndFillFreshTensorsByHand) {
  expect_like_eager([] {
    return torch::full({kSide, kSide}, torch::linspace(0, 1, kSide * kSide)[7].item<double>());
  });
  expect_like_eager(
      [] {
        return torch::tensor({{1, 2}, {3, 4}}) * at::tensor(std::vector<float>(10'000, 3)).sum();
      },
      false);
  expect_like_eager(
      [] {
        const Tensor table = torch::zeros({kSide, kSide});
        table.accessor<float, 2>()[90][1] = 5;
        return table.add_(1);
      },
      false);
  expect_like_eager([] { return torch::eye(kSide).nonzero(); }, false);
}

TEST(EmptyInit, APointerKeptAcrossARecordedOperatorIsAnError) {
  nn::Module model;
  model.register_buffer("table", init_empty_weights([] {
                          const Tensor table = torch::zeros({kSide, kSide});
                          auto* elements = table.data_ptr<float>();
                          table.fill_(-1);
                          elements[5] = 1;
                          return table.t();
                        }));
  EXPECT_THAT([&] { Accelerator().prepare(model); }, fails_with("then used the pointer"));
}

TEST(EmptyInit, AConstructorMayRunItsOwnLayersToLearnAShape) {
  const nn::Linear head = init_empty_weights([] {
    nn::Sequential features(nn::Conv2d(3, 40, 5), nn::BatchNorm2d(40), nn::ReLU(), nn::MaxPool2d(2),
                            nn::Flatten());
    return nn::Linear(features->forward(torch::zeros({2, 3, 32, 32})).size(1), 10);
  });
  EXPECT_EQ(head->weight.size(1), 40 * 14 * 14);
}

TEST(EmptyInit, RandomValuesFollowTheSeedAndTheirDistributionAndLeaveTheGeneratorAlone) {
  const auto make = [](std::uint64_t seed) {
    torch::manual_seed(seed);
    nn::Sequential model = init_empty_weights([] {
      nn::Sequential layers(nn::Linear(kSide, kSide), nn::Linear(kSide, kSide),
                            nn::Embedding(kSide, kSide), nn::Linear(kSide, kSide));
      nn::init::orthogonal_(layers->at<nn::LinearImpl>(3).weight);
      return layers;
    });
    const Tensor generator_state = at::detail::getDefaultCPUGenerator().get_state();
    Accelerator().prepare(model);
    EXPECT_TRUE(same(at::detail::getDefaultCPUGenerator().get_state(), generator_state));
    return state_of(*model);
  };
  const TensorMap state = make(1);
  expect_close(make(1), state, 0);
  EXPECT_FALSE(close(make(2).at("0.weight"), state.at("0.weight"), 0.1));
  EXPECT_FALSE(close(state.at("1.weight"), state.at("0.weight"), 0.1));
  EXPECT_NEAR(state.at("0.weight").abs().max().item<double>(), 0.1, 0.001);
  EXPECT_NEAR(state.at("2.weight").std().item<double>(), 1, 0.05);
  EXPECT_TRUE(close(state.at("3.weight").mm(state.at("3.weight").t()), torch::eye(kSide), 1e-5));
}

TEST(EmptyInit, ACopyOfRandomWeightsIsEqualToThem) {
  const nn::Sequential pair = init_empty_weights([] {
    const nn::Linear online(kSide, kSide);
    return nn::Sequential(online, std::dynamic_pointer_cast<nn::LinearImpl>(online->clone()));
  });
  Accelerator().prepare(pair);
  const TensorMap state = state_of(*pair);
  EXPECT_TRUE(same(state.at("0.weight"), state.at("1.weight")));
}

TEST(EmptyInit, InitialisingAndCastingAfterTheScopeAreRecordedToo) {
  nn::Linear layer = init_empty_weights([] { return nn::Linear(kSide, kSide); });
  nn::init::constant_(layer->weight, 0.3);
  layer->to(torch::kBFloat16);
  torch::optim::Adagrad adagrad(layer->parameters(),
                                torch::optim::AdagradOptions(1).initial_accumulator_value(3));
  EXPECT_TRUE(is_deferred(layer->weight));

  Accelerator accelerator;
  Optimizer optimizer = accelerator.prepare(layer, adagrad);
  EXPECT_TRUE(same(layer->weight, torch::full({kSide, kSide}, 0.3, torch::kBFloat16)));
  accelerator.backward(layer->weight.sum());
  optimizer.step();
  EXPECT_NEAR(layer->weight[0][0].item<double>(), 0.3 - 0.5, 0.01);
}

TEST(EmptyInit, WhatFollowsTheScopeGivesWhatItGivesAnOrdinaryModel) {
  using Change = std::function<void(nn::Linear&)>;
  const Tensor mask = torch::ones({kSide, kSide}).tril();
  const std::vector<std::pair<Change, bool>> changes = {
      {[](nn::Linear& layer) { nn::init::constant_(layer->weight, 0.3); }, true},
      {[](nn::Linear& layer) { nn::init::zeros_(layer->weight.narrow(0, 2, 5)); }, true},
      {[](nn::Linear& layer) { layer->weight.data().t()[3].fill_(7); }, true},
      {[](nn::Linear& layer) { layer->weight.set_data(layer->weight * 0.5 + 1); }, true},
      {[&](nn::Linear& layer) { layer->weight.set_data(layer->weight * mask); }, true},
      {[](nn::Linear& layer) { layer->weight.set_data(layer->weight.t().contiguous()); }, true},
      {[](nn::Linear& layer) { layer->bias.data().copy_(layer->weight[4]); }, true},
      {[](nn::Linear& layer) {
         const torch::NoGradGuard no_grad;
         layer->weight.div_(layer->weight.norm());
       },
       true},
      {[](nn::Linear& layer) {
         layer->to(torch::kHalf);
         layer->weight.data().mul_(2);
         layer->to(torch::kFloat);
       },
       true},
      {[](nn::Linear& layer) {
         layer->bias.set_data(torch::zeros({kSide}));
         layer->bias.data().copy_(layer->weight[4]);
       },
       false},
      {[](nn::Linear& layer) { nn::init::eye_(layer->weight); }, false},
      {[](nn::Linear& layer) { layer->weight.set_data(layer->weight.data() * 3); }, false}};
  const auto make = [] {
    nn::Linear layer(kSide, kSide);
    layer->weight.data().copy_(torch::arange(kSide * kSide).view({kSide, kSide}));
    nn::init::ones_(layer->bias);
    return layer;
  };
  for (const auto dtype : {torch::kFloat, torch::kDouble}) {
    for (std::size_t i = 0; i < changes.size(); ++i) {
      SCOPED_TRACE(testing::Message() << dtype << ", change " << i);
      const auto& [change, stays_deferred] = changes[i];
      nn::Linear eager = make();
      nn::Linear layer = init_empty_weights(make);
      for (nn::Linear each : {eager, layer}) {
        each->to(dtype);
        change(each);
      }
      EXPECT_TRUE(is_deferred(layer->weight) || !stays_deferred);
      Accelerator().prepare(layer);
      expect_close(state_of(*layer), state_of(*eager), 0);
    }
  }
}

TEST(EmptyInit, RandomInitialisersAndArchivesWorkAfterACast) {
  nn::Sequential model = init_empty_weights([] {
    return nn::Sequential(nn::Linear(kSide, kSide), nn::Linear(kSide, kSide),
                          nn::Linear(kSide, kSide), nn::Linear(kSide, kSide));
  });
  model->to(torch::kDouble);
  const auto weight = [&](std::size_t i) { return model->at<nn::LinearImpl>(i).weight; };
  nn::init::normal_(weight(0), 0, 3);
  nn::init::orthogonal_(weight(1));
  nn::init::sparse_(weight(2), 0.5);
  nn::Linear saved(kSide, kSide);
  saved->to(torch::kDouble);
  std::stringstream archive;
  torch::save(saved, archive);
  nn::Linear loaded(model->ptr<nn::LinearImpl>(3));
  torch::load(loaded, archive);

  Accelerator().prepare(model);
  EXPECT_NEAR(weight(0).std().item<double>(), 3, 0.1);
  EXPECT_TRUE(close(weight(1).mm(weight(1).t()), torch::eye(kSide, torch::kDouble), 1e-5));
  EXPECT_EQ(weight(2).count_nonzero().item<int>(), kSide * kSide / 2);
  expect_close(state_of(*loaded), state_of(*saved), 0);
}

TEST(EmptyInit, WhatIsComputedFromEmptyWeightsCannotBeRead) {
  const nn::Linear layer = init_empty_weights([] { return nn::Linear(kSide, kSide); });
  const torch::NoGradGuard no_grad;
  EXPECT_THAT([&] { (layer->weight * 2).sum().item(); }, fails_with("Accelerator::prepare"));
  EXPECT_THAT([&] { layer->weight.mv(torch::ones({kSide})); }, fails_with("Accelerator::prepare"));
}

TEST(EmptyInit, AnUnregisteredMemberIsComputedOnFirstUse) {
  const Tensor mask = init_empty_weights([] { return torch::ones({kSide, kSide}).triu(); });
  EXPECT_TRUE(is_deferred(mask));
  EXPECT_TRUE(
      same(mask.slice(0, 0, 2) * 2, torch::full({kSide, kSide}, 2.0).triu().slice(0, 0, 2)));
  EXPECT_FALSE(is_deferred(mask));
}

TEST(EmptyInit, AModelThatWasNeverPreparedRefusesToRun) {
  nn::Linear layer = init_empty_weights([] { return nn::Linear(kSide, 3); });
  EXPECT_THAT([&] { layer(torch::ones({kSide})); }, fails_with("Accelerator::prepare"));
  EXPECT_THAT([&] { layer->weight.to(torch::kDouble).sum(); }, fails_with("Accelerator::prepare"));
  EXPECT_THAT([&] { layer->weight.data_ptr(); },
              testing::ThrowsMessage<c10::Error>(mentions("init_empty_weights")));
}

TEST(EmptyInit, InterceptionEndsWithTheLastHollowTensor) {
  const nn::Linear layer = init_empty_weights([] { return nn::Linear(kSide, kSide); });
  Accelerator().prepare(layer);
  EXPECT_EQ(torch::ones({2}).sum().item<int>(), 2);
  EXPECT_FALSE(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::DeferredInit));
}

}  // namespace
}  // namespace muster::test
