// Under --cp-size, alone or with the other axes.

#include "tests/oracle/experiment.h"
#include "tests/ranks/harness.h"
#include "tests/ranks/random_llama.h"

namespace muster::test {
namespace {

/// Whatever is to mix the positions of [rows, length, 24] stands between two layers.
struct Mixer : nn::Module {
  using Mix = std::function<Tensor(const Tensor&)>;

  nn::Embedding words = register_module("words", nn::Embedding(31, 8));
  nn::Embedding places = register_module("places", nn::Embedding(64, 8));
  nn::Linear up = register_module("up", nn::Linear(8, 24));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({24})));
  nn::Linear down = register_module("down", nn::Linear(24, 31));

  Tensor loss(int reader, int step, std::int64_t length, const Mix& mix) {
    const auto generator = at::detail::createCPUGenerator((100 * step) + reader);
    const Tensor ids = torch::randint(31, {2, length}, generator, torch::kLong).to(device());
    const Tensor x = up(words(ids) + places(torch::arange(length, device())));
    const Tensor logits = down(norm(x + mix(x)));
    return nn::functional::cross_entropy(
        logits.slice(1, 0, -1).flatten(0, 1),
        ids.slice(1, 1).masked_fill(ids.slice(1, 1) < 6, -100).flatten());
  }
};

/// Six heads of queries. `key_heads` divides that.
Tensor attend(const Tensor& x, const std::optional<Tensor>& mask, bool is_causal,
              std::int64_t key_heads = 6, double dropout = 0) {
  const Tensor query = x.unflatten(2, {6, 4}).transpose(1, 2);
  const Tensor shared = query.slice(1, 0, key_heads);
  return torch::scaled_dot_product_attention(query, shared.sin(), shared.cos(), mask, dropout,
                                             is_causal, {}, key_heads < 6)
      .transpose(1, 2)
      .flatten(2);
}

Tensor distances(const Tensor& x) {
  const Tensor places = torch::arange(x.size(1), x.device());
  return places.unsqueeze(1) - places;
}

struct WholeLlama : RandomLlama {
  Tensor loss(int reader, int step, std::int64_t length, std::int64_t rows = 3) {
    return loss_on_rows(reader, step, rows, length);
  }
};

class ContextParallel : public RankTest {
 protected:
  void SetUp() override {
    ASSERT_GT(cp_size, 1);
    prepare_options.plan.head_width = LlamaImpl::kHeadWidth;
  }

  /// Over lengths that divide, that do not, and that are too short to.
  void expect_mixes_like_plain(const std::vector<Mixer::Mix>& mixes) {
    for (std::size_t i = 0; i < mixes.size(); ++i) {
      SCOPED_TRACE(i);
      expect_like_plain<Mixer>([&](Mixer& model, const Trainer& trainer, int step) {
        const std::int64_t length = std::array{24, 19, 3, 9}.at(step);
        trainer.update([&](int reader) { return model.loss(reader, step, length, mixes[i]); });
      });
    }
  }

  const int cp_size = accelerator.device_mesh().group("cp").size();
};

TEST_F(ContextParallel, AttentionIsThatOfOneProcessWithAnyMask) {
  expect_mixes_like_plain({
      [](const Tensor& x) { return attend(x, {}, true); },
      [](const Tensor& x) { return attend(x, {}, false); },
      [](const Tensor& x) { return attend(x, {}, true, 2); },
      [](const Tensor& x) { return attend(x, distances(x).ge(0) & distances(x).lt(3), false, 1); },
      [](const Tensor& x) { return attend(x, -distances(x).abs().to(x.dtype()), false); },
      // Padding, on the right of one row and on the left of the other.
      [](const Tensor& x) {
        const Tensor is_token = torch::arange(x.size(1), x.device()) < (x.size(1) / 3) + 1;
        return attend(x, torch::stack({is_token, is_token.flip(0)}).view({2, 1, 1, -1}), false);
      },
      // Left padding, as Transformers masks it.
      [](const Tensor& x) {
        const Tensor is_seen = distances(x).ge(0) & torch::arange(x.size(1), x.device()).ge(2);
        return attend(x, is_seen.logical_not() * std::numeric_limits<float>::lowest(), false);
      },
      // The first queries see nothing.
      [](const Tensor& x) { return attend(x, distances(x).ge(2), false); },
      // A bias that is learnt.
      [](const Tensor& x) { return attend(x, x.sum(2).tanh().view({2, 1, 1, -1}), false); },
      // Other keys than queries, and wider values.
      [](const Tensor& x) {
        const Tensor keys = x.slice(1, 1).unsqueeze(1);
        return torch::scaled_dot_product_attention(x.slice(2, 0, 4).unsqueeze(1),
                                                   keys.slice(3, 4, 8), keys, {}, 0, true)
            .squeeze(1);
      },
  });
}

TEST_F(ContextParallel, AnyOtherMixingOfPositionsIsRight) {
  expect_mixes_like_plain({
      [](const Tensor& x) { return x.cumsum(1) / 8; },
      [](const Tensor& x) { return x.roll(1, 1) * x.flip(1); },
      [](const Tensor& x) {
        return x.mean(1, /*keepdim=*/true) + x.sum(1, /*keepdim=*/true).sin();
      },
      [](const Tensor& x) { return x.softmax(1) + x.select(1, -1).unsqueeze(1); },
      [](const Tensor& x) { return x.matmul(x.mT()).div(24).tril().softmax(2).matmul(x); },
      [](const Tensor& x) { return torch::avg_pool1d(x.mT(), 3, 1, 1).mT(); },
      [](const Tensor& x) { return torch::cat({x.slice(1, 1), x.slice(1, 0, 1)}, 1); },
      [](const Tensor& x) { return torch::constant_pad_nd(x, {0, 0, 1, -1}); },
      [](const Tensor& x) { return torch::layer_norm(x, {x.size(1), 24}); },
      [](const Tensor& x) { return x.flatten().roll(5).view_as(x); },
      [](const Tensor& x) {
        Tensor copy = x.clone();
        copy.select(1, 0).copy_(x.select(1, 2));
        return copy;
      },
  });
}

TEST_F(ContextParallel, ALlamaSendsOnlyItsKeysRoundTheRing) {
  const auto llama = seeded<WholeLlama>();
  accelerator.prepare(llama, prepare_options);
  const auto tags = collectives_of([&] { accelerator.backward(llama->loss(data_rank, 0, 29)); });
  const auto starting = [&](const char* start) {
    return std::ranges::count_if(tags,
                                 [&](const std::string& tag) { return tag.starts_with(start); });
  };
  // A send and a receive for each turn but the last, forward and backward.
  EXPECT_EQ(starting("passing keys round"), LlamaImpl::kLayers * 4 * (cp_size - 1));
  EXPECT_THAT(tags, testing::Not(testing::Contains(testing::HasSubstr("argument of"))));
}

TEST_F(ContextParallel, LibTorchsLinearLayerDividesRowsOfNumbers) {
  const auto model = seeded<Mixer>();
  accelerator.prepare(model);
  const Tensor rows = torch::linspace(-1, 1, std::int64_t{3} * 19 * 8, device()).view({3, 19, 8});
  const auto tags = collectives_of([&] { attend(model->up(rows), distances(rows).ge(0), false); });
  EXPECT_THAT(tags, testing::Contains(testing::StartsWith("passing keys round")));
  EXPECT_THAT(tags, testing::Not(testing::Contains(testing::HasSubstr("argument of"))));
}

TEST_F(ContextParallel, TheFusedLossAndRecomputedBlocksTrainAsInOneProcess) {
  for (const bool recomputes : {false, true}) {
    expect_like_plain<WholeLlama>([&](WholeLlama& llama, const Trainer& trainer, int step) {
      if (recomputes) {
        llama.model->call_blocks_through(&checkpoint<models::Block, std::vector<Tensor>>);
      }
      trainer.update([&](int reader) { return llama.loss(reader, step, 21 + step); });
    });
  }
}

TEST_F(ContextParallel, DropoutsBackwardPassHasTheMasksOfItsForwardPass) {
  const auto model = seeded<Mixer>();
  model->to(torch::kDouble);
  accelerator.prepare(model);
  const auto loss_at = [&](const Tensor& factor) {
    set_seed(1, {.device_specific = true});
    return model->loss(0, 0, 19, [&](const Tensor& x) {
      return torch::dropout(attend(x * factor, {}, true, 2, 0.3), 0.3, /*train=*/true);
    });
  };
  const Tensor one =
      torch::ones({}, torch::dtype(torch::kDouble).device(device())).requires_grad_();
  const Tensor slope = torch::autograd::grad({loss_at(one)}, {one}).front();
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(close(slope, (loss_at(one + 1e-5) - loss_at(one - 1e-5)) / 2e-5, 1e-7));
  EXPECT_FALSE(close(loss_at(one),
                     model->loss(0, 0, 19, [](const Tensor& x) { return attend(x, {}, true, 2); }),
                     1e-3));
}

TEST_F(ContextParallel, MixedPrecisionIsThatOfOneProcessButForRounding) {
  const auto plain = reference<WholeLlama>();
  for (int reader = 0; reader < data_ranks; ++reader) {
    (plain->loss(reader, 0, 21) / data_ranks).backward();
  }
  for (const MixedPrecision precision : {MixedPrecision::kBf16, MixedPrecision::kFp16}) {
    Accelerator mixed({.mixed_precision = precision, .loss_scale = {.initial = 256}});
    const auto llama = seeded<WholeLlama>();
    torch::optim::SGD sgd(llama->parameters(), 1);
    Optimizer optimizer = mixed.prepare(llama, sgd, prepare_options);
    EXPECT_EQ(llama->forward(torch::arange(21, device()).unsqueeze(0)).element_size(), 2);
    mixed.backward(llama->loss(data_rank, 0, 21));
    optimizer.step();
    const TensorMap after = state_of(*llama);
    for (const auto& item : plain->named_parameters()) {
      const Tensor error = item.value() - after.at(item.key()) - item.value().grad();
      EXPECT_LT((error.norm() / item.value().grad().norm()).item<double>(),
                precision == MixedPrecision::kBf16 ? 3e-2 : 4e-3)
          << item.key();
    }
  }
}

TEST_F(ContextParallel, EachRankHasItsShareOfTheActivations) {
  if (device() != mock::kDevice) GTEST_SKIP() << "only the mock counts bytes";
  const auto held_by = [](WholeLlama& llama) {
    const std::size_t before = mock::usage(device()).bytes;
    const Tensor loss = llama.loss(0, 0, 1024, 2);
    return static_cast<double>(mock::usage(device()).bytes - before);
  };
  const double whole = held_by(*reference<WholeLlama>());
  const auto llama = seeded<WholeLlama>();
  accelerator.prepare(llama, prepare_options);
  EXPECT_LT(held_by(*llama), 1.2 * whole / cp_size);
}

TEST_F(ContextParallel, RanksThatReadDifferentRowsAreFoundOut) {
  const auto model = seeded<Mixer>();
  accelerator.prepare(model);
  const torch::NoGradGuard no_grad;
  EXPECT_THAT([&] { model->loss(rank, 0, 24, [](const Tensor& x) { return x; }); },
              fails_with("different values", "prepared loader"));
}

}  // namespace
}  // namespace muster::test
