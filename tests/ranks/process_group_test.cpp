#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

using testing::ElementsAreArray;

class CollectivesInGroups : public RankTest {
 protected:
  /// Small whole numbers, so that any sum of them is exact.
  static Tensor numbers(int owner, at::IntArrayRef sizes) {
    const auto generator = at::detail::createCPUGenerator(static_cast<std::uint64_t>(owner) + 1);
    return torch::randint(-8, 8, sizes, generator, torch::kFloat).to(device());
  }

  /// The odd ranks, and the even ones, each from the highest down.
  ProcessGroup half() const { return world.split(rank % 2, -rank); }

  /// Compares a collective, and its gradient, with what `plain` makes of all members' tensors for
  /// one of them.
  static void expect_like(const ProcessGroup& group, at::IntArrayRef sizes,
                          const std::function<Tensor(const Tensor&)>& collective,
                          const std::function<Tensor(const std::vector<Tensor>&, int)>& plain) {
    std::vector<Tensor> all;
    for (const int member : group.ranks()) all.push_back(numbers(member, sizes).requires_grad_());
    const auto loss_on = [](int member, const Tensor& result) {
      return (result * numbers(100 + member, result.sizes())).sum();
    };
    Tensor total = torch::zeros({}, device());
    for (int member = 0; member < group.size(); ++member) {
      total = total + loss_on(member, plain(all, member));
    }
    total.backward();
    const Tensor& twin = all.at(static_cast<std::size_t>(group.rank()));
    const Tensor own = twin.detach().clone().requires_grad_();
    const Tensor result = collective(own);
    loss_on(group.rank(), result).backward();
    EXPECT_TRUE(close(result, plain(all, group.rank()), kTolerance));
    EXPECT_TRUE(close(own.grad(), twin.grad().defined() ? twin.grad() : torch::zeros_like(own),
                      kTolerance));
    EXPECT_TRUE(same(own, twin));
  }

  const ProcessGroup world = accelerator.world_group();
};

TEST_F(CollectivesInGroups, SplitOrdersByKey) {
  std::vector<int> expected;
  for (int other = ranks - 1; other >= 0; --other) {
    if (other % 2 == rank % 2) expected.push_back(other);
  }
  const ProcessGroup group = half();
  EXPECT_THAT(group.ranks(), ElementsAreArray(expected));
  EXPECT_EQ(expected.at(static_cast<std::size_t>(group.rank())), rank);
  EXPECT_THAT(group.split(group.rank()).ranks(), testing::ElementsAre(rank));
}

TEST_F(CollectivesInGroups, GiveTheValuesAndGradientsOfOneProcess) {
  for (const ProcessGroup& group : {world, half()}) {
    const std::int64_t size = group.size();
    const auto sum = [](const std::vector<Tensor>& all) { return torch::stack(all).sum(0); };
    expect_like(
        group, {3, 5}, [&](const Tensor& own) { return group.all_reduce(own, Reduction::kMean); },
        [&](const auto& all, int /*member*/) { return sum(all) / size; });
    expect_like(
        group, {3, 5}, [&](const Tensor& own) { return group.all_gather(own, -1); },
        [](const auto& all, int /*member*/) { return torch::cat(all, 1); });
    expect_like(
        group, {3, 2 * size}, [&](const Tensor& own) { return group.reduce_scatter(own, 1); },
        [&](const auto& all, int member) {
          return sum(all).narrow(1, std::int64_t{2} * member, 2);
        });
    expect_like(
        group, {4}, [&](const Tensor& own) { return group.broadcast(own, group.size() - 1); },
        [](const auto& all, int /*member*/) { return all.back(); });
    for (const std::int64_t each : {2, 100'003}) {
      expect_like(
          group, {each * size, 3}, [&](const Tensor& own) { return group.all_to_all(own); },
          [&](std::vector<Tensor> all, int member) {
            for (Tensor& one : all) one = one.narrow(0, each * member, each);
            return torch::cat(all);
          });
    }
  }
}

TEST_F(CollectivesInGroups, AllToAllTakesUnequalParts) {
  const auto rows_between = [](int from, int to) -> std::int64_t {
    return std::int64_t{(from + (2 * to)) % 3} * 70'001;
  };
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> incoming;
  std::vector<Tensor> sent;
  std::vector<Tensor> expected;
  for (int other = 0; other < ranks; ++other) {
    rows.push_back(rows_between(rank, other));
    incoming.push_back(rows_between(other, rank));
    sent.push_back(numbers((rank * ranks) + other, {rows.back(), 2}));
    expected.push_back(numbers((other * ranks) + rank, {incoming.back(), 2}));
  }
  const Tensor own = torch::cat(sent).requires_grad_();
  std::vector<std::int64_t> received;
  const Tensor result = world.all_to_all(own, rows, &received);
  EXPECT_TRUE(same(result, torch::cat(expected)));
  EXPECT_EQ(received, incoming);
  result.square().sum().backward();
  EXPECT_TRUE(same(own.grad(), 2 * own));
}

TEST_F(CollectivesInGroups, ARankThatGivesAPlaceholderSendsItsGradientBack) {
  const Tensor own = rank == 0 ? numbers(0, {ranks, 2}).requires_grad_() : Tensor();
  const Tensor copy = world.broadcast(rank == 0 ? own : torch::empty({ranks, 2}, device()), 0);
  const Tensor row = world.all_to_all(rank == 0 ? own : torch::empty({0, 2}, device()),
                                      std::vector<std::int64_t>(ranks, rank == 0 ? 1 : 0));
  (copy.sum() + row.sum()).backward();
  if (rank == 0) {
    EXPECT_TRUE(same(own.grad(), torch::full_like(own, ranks + 1)));
  }
}

TEST_F(CollectivesInGroups, InvolveOnlyTheirMembers) {
  const ProcessGroup group = half();
  Tensor expected = torch::zeros({7}, device());
  for (const int member : group.ranks()) expected += numbers(member, {7});
  for (int round = 0; round < (rank % 2 == 0 ? 30 : 3); ++round) {
    EXPECT_TRUE(same(group.all_reduce(numbers(rank, {7})), expected));
  }
}

TEST_F(CollectivesInGroups, ReduceBetweenHostsToo) {
  for (core::ProcessGroup* group :
       {&process_group, &process_group.split(rank / 2, 0), &process_group.split(rank % 2, 0)}) {
    for (const std::int64_t count : {0, 1, 1001}) {
      const Tensor data = numbers(rank, {count}).cpu();
      group->run(core::all_reduce("test", data, Reduction::kSum).between_hosts());
      Tensor expected = torch::zeros({count});
      for (const int member : group->members().ranks) expected += numbers(member, {count}).cpu();
      EXPECT_TRUE(same(data, expected));
    }
  }
}

TEST_F(CollectivesInGroups, ATensorIsSentDownAChain) {
  const Tensor first = numbers(0, {300'001, 2}).t().to(torch::kDouble);
  const Tensor own = rank == 0 ? first : world.receive(rank - 1) + 1;
  if (rank + 1 < ranks) world.send(own, rank + 1);
  EXPECT_TRUE(same(own, first + rank));
  EXPECT_EQ(own.device(), device());
}

TEST_F(CollectivesInGroups, AMeshHasItsNeighboursAlongTheLastAxis) {
  const int inner = ranks % 2 == 0 ? 2 : 1;
  const DeviceMesh mesh(world, {{"outer", ranks / inner}, {"inner", inner}});
  EXPECT_EQ(mesh.group("inner").rank(), rank % inner);
  EXPECT_EQ(mesh.group("inner").ranks().front(), rank / inner * inner);
  EXPECT_EQ(mesh.group("outer").rank(), rank / inner);
  EXPECT_EQ(mesh.group("outer").ranks().back(), ranks - inner + (rank % inner));
  EXPECT_EQ(mesh.group_along({"inner", "outer"}).ranks(), world.ranks());
  const Tensor own = numbers(rank, {2});
  EXPECT_TRUE(same(mesh.group("outer").all_reduce(mesh.group("inner").all_reduce(own)),
                   accelerator.reduce(own)));
  EXPECT_EQ(accelerator.device_mesh().group_along({"dp_replicate", "dp_shard"}).size(), ranks);
}

TEST_F(CollectivesInGroups, BadArgumentsAreRefusedAndDoNoHarm) {
  const Tensor own = numbers(rank, {ranks + 1});
  EXPECT_THAT([&] { const DeviceMesh mesh(world, {{"dp", ranks}, {"tp", 2}}); },
              fails_with("tp 2", "multiply"));
  EXPECT_THAT([&] { accelerator.device_mesh().group("ep"); }, fails_with("'ep'", "dp_shard"));
  EXPECT_THAT([&] { world.send(own, rank); }, fails_with("cannot send to"));
  EXPECT_THAT([&] { world.all_gather(own, 1); }, fails_with("dimension 1"));
  EXPECT_THAT([&] { world.all_to_all(own, {}); }, fails_with("a count for each rank"));
  EXPECT_THAT([&] { world.all_reduce(own.clone().requires_grad_(), Reduction::kMax); },
              fails_with("no gradient"));
  if (ranks > 1) {
    EXPECT_THAT([&] { world.reduce_scatter(own); }, fails_with("pad it"));
  }
  EXPECT_EQ(world.all_reduce(torch::tensor(1)).item<int>(), ranks);
}

}  // namespace
}  // namespace muster::test
