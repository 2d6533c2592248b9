#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

struct Numbers : torch::data::Dataset<Numbers> {
  explicit Numbers(std::size_t examples) : count(examples) {}
  torch::data::Example<> get(std::size_t index) override {
    const Tensor number = torch::tensor(static_cast<std::int64_t>(index));
    return {number, -number};
  }
  std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
};

class Data : public RankTest {
 protected:
  /// One epoch of all ranks, in the order of the global batches.
  template <typename Loader>
  Tensor epoch(Loader& loader) {
    std::vector<Tensor> batches;
    for (auto& batch : loader) {
      EXPECT_TRUE(same(batch.target, -batch.data));
      batches.push_back(accelerator.gather(batch.data));
    }
    EXPECT_EQ(batches.size(), loader.size());
    return torch::cat(batches);
  }
};

TEST_F(Data, WithoutShufflingTheRanksReadInOrder) {
  auto loader =
      accelerator.prepare(Numbers(24).map(torch::data::transforms::Stack<>()), {.batch_size = 2});
  EXPECT_TRUE(same(epoch(loader), torch::arange(24)));
}

TEST_F(Data, RanksWithDifferentSeedsShuffleAlikeAndAnewEachEpoch) {
  const auto make_loader = [&] {
    torch::manual_seed(static_cast<std::uint64_t>(rank));
    return accelerator.prepare(Numbers(24), {.batch_size = 2, .shuffle = true});
  };
  auto loader = make_loader();
  const Tensor first = epoch(loader);
  const Tensor second = epoch(loader);
  EXPECT_FALSE(same(first, second));
  for (const Tensor& order : {first, second}) {
    EXPECT_TRUE(same(std::get<0>(order.sort()), torch::arange(24)));
  }

  auto again = make_loader();
  again.set_epoch(1);
  EXPECT_TRUE(same(epoch(again), second));
}

TEST_F(Data, BadOptionsAndUnequalDatasetsAreRefused) {
  EXPECT_THAT([&] { std::ignore = accelerator.prepare(Numbers(4), {.batch_size = 0}); },
              fails_with("batch_size is 0"));
  if (ranks == 1) return;
  EXPECT_THAT([&] { std::ignore = accelerator.prepare(Numbers(rank == 1 ? 5 : 4)); },
              fails_with("4 examples", "rank 1 has 5 examples"));
}

}  // namespace
}  // namespace muster::test
