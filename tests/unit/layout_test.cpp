// Which rank has which elements, beside a table that lists the owner of each.

#include "core/layout/layout.h"

#include <random>

#include "core/comm/device/sequence_check.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace muster::test {
namespace {

TEST(Layout, RunsFollowTheFlatBuffer) {
  const core::FlatPlace place{.first = 13, .per_rank = 10};
  const std::vector<std::pair<std::int64_t, std::int64_t>> expected = {
      {0, 0}, {0, 7}, {7, 10}, {17, 3}, {20, 0}};
  for (std::size_t rank = 0; rank < expected.size(); ++rank) {
    const core::Range range = place.range_at(static_cast<int>(rank), 20);
    EXPECT_EQ(std::pair(range.first, range.count), expected[rank]);
  }
}

/// A random layout, with the elements of each part written out.
struct ListedLayout {
  explicit ListedLayout(std::mt19937& random) {
    const auto below = [&](std::int64_t limit) {
      return static_cast<int>(random() % static_cast<std::uint64_t>(limit));
    };
    layout.slice_count = 1 + below(4);
    layout.run_count = 1 + below(3);
    std::vector<int> owners;
    for (int runs = 1 + below(6); runs > 0; --runs) {
      const int count = 1 + below(5);
      const int owner = below(layout.slice_count);
      owners.insert(owners.end(), static_cast<std::size_t>(count), owner);
      if (layout.slice_count > 1) layout.slices.append(count, owner);
    }
    layout.count = std::ssize(owners) * (1 + below(5));
    parts.resize(static_cast<std::size_t>(layout.parts()));
    for (int slice = 0; slice < layout.slice_count; ++slice) {
      std::vector<std::int64_t> own;
      for (std::int64_t i = 0; i < layout.count; ++i) {
        if (owners[i % std::ssize(owners)] == slice) own.push_back(i);
      }
      const std::int64_t first = below(7);
      const std::int64_t per_rank = ((first + std::ssize(own)) / layout.run_count) + 1 + below(3);
      if (layout.run_count > 1) layout.runs.push_back({first, per_rank});
      for (std::int64_t i = 0; i < std::ssize(own); ++i) {
        parts[((first + i) / per_rank * layout.slice_count) + slice].push_back(own[i]);
      }
    }
  }

  core::Layout layout;
  std::vector<std::vector<std::int64_t>> parts;
};

TEST(Layout, ReadsAndWritesTheElementsOfEachPart) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int round = 0; round < 500; ++round) {
    SCOPED_TRACE(round);
    const ListedLayout listed(random);
    const core::Layout& layout = listed.layout;
    const torch::Tensor whole = torch::arange(layout.count);
    const auto first =
        static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(layout.count));
    const core::Range window{first, (layout.count - first + 1) / 2};
    const torch::Tensor joined = torch::full({window.count}, -1, torch::kLong);
    for (int part = 0; part < layout.parts(); ++part) {
      const torch::Tensor expected = at::tensor(listed.parts[part], torch::kLong);
      ASSERT_EQ(layout.count_of(part), expected.numel());
      const std::int64_t skipped = expected.numel() / 3;
      const torch::Tensor rest = torch::empty({expected.numel() - skipped}, torch::kLong);
      layout.read(part, skipped, rest, [&](std::int64_t from, const torch::Tensor& out) {
        out.copy_(whole.narrow(0, from, out.numel()));
      });
      ASSERT_TRUE(same(rest, expected.slice(0, skipped)));
      const core::Range inside = layout.within(part, window);
      layout.write(part, expected.narrow(0, inside.first, inside.count), window.first, joined);
    }
    ASSERT_TRUE(same(joined, whole.narrow(0, window.first, window.count)));
  }
}

TEST(CallHistory, ExpectsAllCallsOfAStepThatRepeats) {
  using enum core::device::CallHistory::Match;
  core::device::CallHistory history;
  const auto step = [&] {
    std::vector<core::device::CallHistory::Match> matches;
    for (const char* call : {"gather 0", "sum", "sum", "gather 1", "sum", "sum", "scatter"}) {
      matches.push_back(history.add(call));
    }
    return matches;
  };
  EXPECT_THAT(step(), testing::Each(kNew));
  step();
  EXPECT_THAT(step(), testing::Each(kExpected));
  EXPECT_EQ(history.add("save"), kUnexpected);
}

}  // namespace
}  // namespace muster::test
