// Under --tp-size, alone or with DDP or FSDP.

#include "tests/oracle/experiment.h"
#include "tests/ranks/harness.h"
#include "tests/ranks/random_llama.h"

namespace muster::test {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;

constexpr const char* kProductSum = "adding up a tensor-parallel product";

/// Small enough to try many things on. Neither 2, 3, 4 nor 6 divides its sizes.
struct Perceptron : nn::Module {
  static constexpr std::int64_t kInner = 53;

  nn::Linear up = register_module("up", nn::Linear(kWidth, kInner));
  nn::Linear down = register_module("down", nn::Linear(kInner, kWidth));
  nn::Linear head = register_module("head", nn::Linear(kWidth, 3));

  Tensor loss(
      const Tensor& x, const std::function<Tensor(const Tensor&)>& between =
                           [](const Tensor& inner) { return inner.tanh(); }) {
    return (head(down(between(up(x)))).to(torch::kFloat) - 1).square().mean();
  }
};

struct SmallLlama : RandomLlama {
  Tensor loss(int reader, int step) { return loss_on_rows(reader, step, 2, 8); }
};

class TensorParallel : public RankTest {
 protected:
  void SetUp() override {
    ASSERT_GT(tp_size, 1);
    prepare_options.plan.head_width = LlamaImpl::kHeadWidth;
  }

  /// Those of tensor parallelism that `body` starts, but for the spot checks.
  std::vector<std::string> collectives_in(const std::function<void()>& body) {
    std::vector<std::string> tags = collectives_of(body);
    std::erase_if(tags, [](const std::string& tag) {
      const bool is_fsdps =
          tag.starts_with("all-gathering unit") || tag.starts_with("all-gathering the root unit");
      if (is_fsdps) return true;
      return !tag.starts_with(kProductSum) && !tag.starts_with("all-gathering ");
    });
    return tags;
  }

  const int tp_size = ranks / data_ranks;
};

TEST_F(TensorParallel, ALlamaBlockTakesTwoAllReducesEachWay) {
  const auto llama = seeded<SmallLlama>();
  accelerator.prepare(llama, prepare_options);
  const Tensor ids = torch::arange(7, device()).unsqueeze(0);
  Tensor states;
  const auto forward = collectives_in([&] { states = llama->model->last_states({ids}); });
  // One more is the embedding's.
  EXPECT_EQ(forward.size(), (2 * LlamaImpl::kLayers) + 1);
  EXPECT_THAT(forward, Each(kProductSum));
  const auto backward = collectives_in([&] { accelerator.backward(states.square().mean()); });
  EXPECT_EQ(backward.size(), 2 * LlamaImpl::kLayers);
  EXPECT_THAT(backward, Each(kProductSum));
}

TEST_F(TensorParallel, EachRankHasItsShareOfWeightsGradientsAndState) {
  const std::size_t before = device() == mock::kDevice ? mock::usage(device()).bytes : 0;
  const auto llama = init_empty_weights([] {
    return models::make_llama({{"vocab_size", 1001},
                               {"hidden_size", 192},
                               {"intermediate_size", 513},
                               {"num_hidden_layers", 2},
                               {"num_attention_heads", 24},
                               {"num_key_value_heads", 12}});
  });
  torch::optim::AdamW adamw(llama->parameters());
  Optimizer optimizer = accelerator.prepare(llama, adamw, prepare_options);
  accelerator.backward(llama->logits({torch::arange(5, device()).unsqueeze(0)}).square().mean());
  optimizer.step();

  double whole = 0;
  for (const Tensor& parameter : llama->parameters()) {
    whole += 4.0 * static_cast<double>(parameter.nbytes());
  }
  std::size_t own = 0;
  for (const Tensor& stepped : adamw.param_groups().front().params()) {
    const auto& state = static_cast<torch::optim::AdamWParamState&>(
        *adamw.state().at(stepped.unsafeGetTensorImpl()));
    own += stepped.nbytes() + stepped.grad().nbytes() + state.exp_avg().nbytes() +
           state.exp_avg_sq().nbytes();
  }
  const int holders = accelerator.device_mesh().group_along({"dp_shard", "tp"}).size();
  EXPECT_LE(static_cast<double>(own), 1.15 * whole / holders);
  if (device() == mock::kDevice) {
    EXPECT_LE(static_cast<double>(mock::usage(device()).bytes - before), 1.15 * whole / holders);
  }
}

TEST_F(TensorParallel, TheFusedLossAndRecomputedBlocksTrainAsInOneProcess) {
  for (const bool recomputes : {false, true}) {
    expect_like_plain<SmallLlama>([&](SmallLlama& llama, const Trainer& trainer, int step) {
      if (recomputes) {
        llama.model->call_blocks_through(&checkpoint<models::Block, std::vector<Tensor>>);
      }
      trainer.update([&](int reader) { return llama.loss(reader, step); });
    });
  }
}

TEST_F(TensorParallel, AnyOperatorGivesTheRightResult) {
  const std::vector<std::function<Tensor(const Tensor&)>> operators = {
      [](const Tensor& x) { return x.cumsum(1); },
      [](const Tensor& x) { return x.softmax(1) + x.softmax(0); },
      [](const Tensor& x) { return x.flip(1) * x; },
      [](const Tensor& x) { return x.relu_().mul(2).add_(x); },
      [](const Tensor& x) { return x - x.mean(0) + x.sum(1, /*keepdim=*/true).tanh(); },
      [](const Tensor& x) { return torch::layer_norm(x, {Perceptron::kInner}); },
      [](const Tensor& x) { return torch::cat({x.slice(1, 20), x.slice(1, 0, 20).sin()}, 1); },
      [](const Tensor& x) { return torch::stack({x, x.cos()}).select(0, 1).t().contiguous().t(); },
      [](const Tensor& x) { return torch::cat({torch::empty({0}, x.device()), x}, -2); },
      [](const Tensor& x) { return x.flatten().roll(3).view_as(x); },
      [](const Tensor& x) { return x.matmul(x.t()).tanh().matmul(x); },
      [](const Tensor& x) { return x * x[0][1].item<double>(); },
      [](const Tensor& x) {
        return torch::where(x > 0, x, x.to(torch::kDouble).exp().to(torch::kFloat));
      },
      [](const Tensor& x) { return x.index_select(1, std::get<1>(x[0].sort())); },
      [](const Tensor& x) {
        Tensor copy = x.clone();
        copy.slice(1, 5, 40).zero_();
        copy[1] = x[2];
        return copy;
      }};
  for (std::size_t i = 0; i < operators.size(); ++i) {
    SCOPED_TRACE(i);
    expect_like_plain<Perceptron>([&](Perceptron& model, const Trainer& trainer, int step) {
      trainer.update([&](int reader) { return model.loss(input(reader, step), operators[i]) / 4; });
    });
  }
}

TEST_F(TensorParallel, AProfileShowsWhereAnOperatorHadNoRule) {
  const auto model = seeded<Perceptron>();
  accelerator.prepare(model);
  const torch::NoGradGuard no_grad;
  EXPECT_THAT(collectives_in([&] { model->loss(input(0, 0)); }), testing::ElementsAre(kProductSum));
  EXPECT_THAT(collectives_in(
                  [&] { model->loss(input(0, 0), [](const Tensor& x) { return x.cumsum(1); }); }),
              Contains(HasSubstr("a sliced argument of aten::cumsum")));
}

TEST_F(TensorParallel, SlicedTensorsCanBeSentAndCopiedOut) {
  const auto plain = reference<Perceptron>();
  const auto model = seeded<Perceptron>();
  accelerator.prepare(model);
  const auto inner = [](Perceptron& of) { return of.up(input(0, 0)).tanh(); };
  const Tensor expected = inner(*plain).detach();
  EXPECT_TRUE(close(accelerator.reduce(inner(*model), Reduction::kMean), expected, kTolerance));
  EXPECT_TRUE(close(accelerator.broadcast(inner(*model)), expected, kTolerance));
  EXPECT_TRUE(same(accelerator.broadcast(model->up->weight), plain->up->weight));
  EXPECT_TRUE(close(accelerator.gather_object(inner(*model)).back(), expected, kTolerance));
  const Tensor half = model->up->weight.detach().to(torch::kHalf);
  if (rank == 0) {
    EXPECT_TRUE(same(half, plain->up->weight.to(torch::kHalf)));
  }
}

TEST_F(TensorParallel, AutocastAndAKeyValueCacheAllGatherNothing) {
  Accelerator mixed({.mixed_precision = MixedPrecision::kBf16});
  const auto model = seeded<Perceptron>();
  mixed.prepare(model);
  const torch::NoGradGuard no_grad;
  const auto cached = [](const Tensor& x) {
    return torch::cat({torch::empty({0}, x.options()), x});
  };
  EXPECT_THAT(collectives_in([&] { model->loss(input(0, 0), cached); }),
              testing::ElementsAre(kProductSum));
}

TEST_F(TensorParallel, TheSizeOfAGroupIsSetOnce) {
  EXPECT_THAT([] { const Accelerator other({.tp_size = 1}); }, fails_with("first Accelerator"));
}

TEST_F(TensorParallel, AnyPlanGivesTheRightResult) {
  using enum TensorStyle;
  for (const TensorStyle first : {kReplicated, kColumnwise, kRowwise, kVocabulary}) {
    for (const TensorStyle others : {kColumnwise, kRowwise, kVocabulary}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(first) << static_cast<int>(others));
      prepare_options.plan.tensor_styles = {{"up", first}, {"*", others}};
      expect_like_plain<Perceptron>([&](Perceptron& model, const Trainer& trainer, int step) {
        trainer.update([&](int reader) { return model.loss(input(reader, step)); });
      });
    }
  }
}

TEST_F(TensorParallel, APlanThatDoesNotFitIsRefused) {
  const auto prepare_with = [&](const ModuleStyle& style) {
    return [this, style] {
      accelerator.prepare(seeded<Perceptron>(), {.plan = {.tensor_styles = std::vector{style}}});
    };
  };
  EXPECT_THAT(prepare_with({"upp", TensorStyle::kColumnwise}),
              fails_with("'upp'", "up, down, head"));
  EXPECT_THAT(prepare_with({"up", TensorStyle::kColumnwise, {1, 1}}),
              fails_with("53 features of 'up'"));
}

TEST_F(TensorParallel, GradientsAccumulateAndWeightsCanBeReadAndWritten) {
  expect_like_plain<Perceptron>([&](Perceptron& model, const Trainer& trainer, int step) {
    trainer.backward([&](int reader) {
      return model.loss(input(reader, step)) + (model.up->weight.square().sum() / 100);
    });
    trainer.backward([&](int reader) { return model.loss(input(reader, step + 9)); });
    nn::utils::clip_grad_norm_(model.parameters(), 0.5);
    trainer.step();
    trainer.zero_grad(step % 2 == 0);
    const torch::NoGradGuard no_grad;
    model.down->weight.clamp_(-0.1, 0.1);
    model.up->weight[3].copy_(model.up->weight[50]);
  });
}

TEST_F(TensorParallel, LibTorchClipsTheOptimizersGroupsByTheWholeNorm) {
  for (const double type : {2.0, std::numeric_limits<double>::infinity()}) {
    expect_like_plain<Perceptron>([&](Perceptron& model, const Trainer& trainer, int step) {
      trainer.backward([&](int reader) { return model.loss(input(reader, step)); });
      EXPECT_GT(nn::utils::clip_grad_norm_(trainer.optimizer.param_groups()[0].params(), 0.1, type),
                0.1);
      trainer.step();
      trainer.zero_grad(step % 2 == 0);
    });
  }
}

TEST_F(TensorParallel, ChangesThatDifferWithinAGroupAreFoundOut) {
  const int own = accelerator.device_mesh().group("tp").rank();
  const std::vector<std::function<void(const Tensor& weight, const Tensor& slice)>> changes = {
      [&](const Tensor& weight, const Tensor& /*slice*/) { weight.fill_(own); },
      [&](const Tensor& weight, const Tensor& /*slice*/) { weight.grad().mul_(own + 2); },
      [&](const Tensor& /*weight*/, const Tensor& slice) { slice.grad().mul_(own + 2); },
      [&](const Tensor& weight, const Tensor& /*slice*/) {
        weight.mutable_grad() = torch::full(weight.sizes(), own + 1.0, device());
      }};
  for (std::size_t i = 0; i < changes.size(); ++i) {
    SCOPED_TRACE(i);
    const auto model = seeded<Perceptron>();
    torch::optim::SGD sgd(model->parameters(), 0.1);
    Optimizer optimizer = accelerator.prepare(model, sgd);
    accelerator.backward(model->loss(input(data_rank, 0)));
    const auto change_and_step = [&] {
      const torch::NoGradGuard no_grad;
      changes[i](model->up->weight, sgd.param_groups()[0].params()[0]);
      optimizer.step();
    };
    EXPECT_THAT(change_and_step, fails_with("'up.weight'", "in different ways"));
    accelerator.free_memory();
  }
}

TEST_F(TensorParallel, DropoutDrawsTheMasksOfOneProcess) {
  expect_like_plain<Perceptron>([&](Perceptron& model, const Trainer& trainer, int step) {
    trainer.update([&](int reader) {
      // The option adds the data-parallel rank, and keeps Muster from parting the streams itself.
      set_seed(static_cast<std::uint64_t>(((step + 1) * 100) + reader - data_rank),
               {.device_specific = true});
      return model.loss(input(reader, step),
                        [](const Tensor& x) { return torch::dropout(x, 0.5, /*train=*/true); });
    });
  });
}

TEST_F(TensorParallel, MixedPrecisionIsThatOfOneProcessButForRounding) {
  for (const MixedPrecision precision : {MixedPrecision::kBf16, MixedPrecision::kFp16}) {
    const auto plain = reference<SmallLlama>();
    for (int reader = 0; reader < data_ranks; ++reader) {
      (plain->loss(reader, 0) / data_ranks).backward();
    }

    Accelerator mixed({.mixed_precision = precision, .loss_scale = {.initial = 256}});
    const auto llama = seeded<SmallLlama>();
    torch::optim::SGD sgd(llama->parameters(), 1);
    Optimizer optimizer = mixed.prepare(llama, sgd, prepare_options);
    const TensorMap before = state_of(*llama);
    EXPECT_EQ(llama->forward(torch::arange(3, device()).unsqueeze(0)).element_size(), 2);
    mixed.backward(llama->loss(data_rank, 0));
    optimizer.step();
    const TensorMap after = state_of(*llama);
    for (const auto& item : plain->named_parameters()) {
      const Tensor& expected = item.value().grad();
      const Tensor error = before.at(item.key()) - after.at(item.key()) - expected;
      EXPECT_LT((error.norm() / expected.norm()).item<double>(),
                precision == MixedPrecision::kBf16 ? 3e-2 : 4e-3)
          << item.key();
    }
  }
}

TEST_F(TensorParallel, RanksThatReadDifferentRowsAreFoundOut) {
  const auto model = seeded<Perceptron>();
  accelerator.prepare(model);
  const torch::NoGradGuard no_grad;
  EXPECT_THAT([&] { model->loss(input(rank, 0)); },
              fails_with("different values", "'up.weight'", "prepared loader"));
}

TEST_F(TensorParallel, AGroupReadsTheSameRowsAndMetricsCountThemOnce) {
  torch::manual_seed(static_cast<std::uint64_t>(rank));
  const ProcessGroup twins = accelerator.device_mesh().group("tp");
  for (const bool dispatches : {false, true}) {
    const torch::data::datasets::TensorDataset dataset(
        torch::arange(dispatches && rank > 0 ? 1 : 23));
    std::vector<Tensor> seen;
    for (const auto& batch : accelerator.prepare(
             dataset, {.batch_size = 4, .shuffle = true, .dispatch_batches = dispatches})) {
      EXPECT_TRUE(same(twins.broadcast(batch.data, 0), batch.data));
      seen.push_back(accelerator.gather_for_metrics(batch.data).cpu());
      const auto as_vector = [](const Tensor& rows) {
        const auto* first = rows.const_data_ptr<std::int64_t>();
        return std::vector(first, first + rows.numel());
      };
      EXPECT_EQ(accelerator.gather_for_metrics(as_vector(batch.data.cpu())),
                as_vector(seen.back()));
    }
    EXPECT_TRUE(same(std::get<0>(torch::cat(seen).sort()), torch::arange(23)));
  }
}

}  // namespace
}  // namespace muster::test
