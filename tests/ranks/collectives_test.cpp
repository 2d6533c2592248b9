#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

using enum c10::ScalarType;

const std::vector<c10::ScalarType> kAllTypes = {
    Bool,          Byte,          Char,        Short,           Int,
    Long,          UInt16,        UInt32,      UInt64,          Half,
    BFloat16,      Float,         Double,      ComplexHalf,     ComplexFloat,
    ComplexDouble, Float8_e4m3fn, Float8_e5m2, Float8_e4m3fnuz, Float8_e5m2fnuz};

class Collectives : public RankTest {
 protected:
  /// Zeros, ones and twos, whose sums over four ranks every type holds exactly.
  static Tensor values(int owner, std::int64_t count) {
    return torch::randint(3, {count},
                          at::detail::createCPUGenerator(static_cast<std::uint64_t>(owner)), Float);
  }

  /// One row per rank.
  Tensor everyones(std::int64_t count) const {
    std::vector<Tensor> rows;
    rows.reserve(static_cast<std::size_t>(ranks));
    for (int r = 0; r < ranks; ++r) rows.push_back(values(r, count));
    return torch::stack(rows);
  }

  /// Calls `check(count, place)` for sizes from nothing to several staging areas. `place` puts a
  /// tensor in private memory, in the process group's, or in one or the other according to the
  /// rank.
  void for_each_layout(
      const std::function<void(std::int64_t, const std::function<Tensor(const Tensor&)>&)>& check) {
    for (const std::int64_t count : {0, 1, 7, 1000, 600'001}) {
      for (const bool shared : {false, true, rank % 2 == 0}) {
        SCOPED_TRACE(testing::Message() << count << (shared ? " shared" : " private"));
        check(count, [&](const Tensor& tensor) {
          return shared ? process_group.allocate(tensor.numel(), tensor.scalar_type()).copy_(tensor)
                        : tensor.clone();
        });
      }
    }
  }
};

TEST_F(Collectives, AllReduce) {
  for_each_layout([&](std::int64_t count, const auto& place) {
    const Tensor data = place(values(rank, count));
    process_group.run(core::all_reduce("test", data, Reduction::kSum));
    EXPECT_TRUE(same(data, everyones(count).sum(0)));
  });
}

TEST_F(Collectives, ReduceScatterStoresOrAdds) {
  for_each_layout([&](std::int64_t count, const auto& place) {
    const Tensor data = place(values(rank, count * ranks));
    const Tensor expected = everyones(count * ranks).sum(0).narrow(0, rank * count, count);
    const Tensor result = torch::full({count}, NAN, data.device());
    process_group.run(core::reduce_scatter("test", data, result, Reduction::kSum));
    EXPECT_TRUE(same(result, expected));
    process_group.run(
        core::reduce_scatter("test", data, result, Reduction::kSum, /*accumulate=*/true));
    EXPECT_TRUE(same(result, 2 * expected));
  });
}

TEST_F(Collectives, AllGather) {
  for_each_layout([&](std::int64_t count, const auto& place) {
    const Tensor data = place(torch::full({count * ranks}, NAN));
    data.narrow(0, rank * count, count).copy_(values(rank, count));
    process_group.run(core::all_gather("test", data));
    EXPECT_TRUE(same(data, everyones(count).flatten()));
  });
}

TEST_F(Collectives, BroadcastAndTransfer) {
  for_each_layout([&](std::int64_t count, const auto& place) {
    const Tensor data = place(values(rank, count));
    process_group.run(core::transfer("test", data, ranks - 1, 0));
    EXPECT_TRUE(same(data, values(rank == 0 ? ranks - 1 : rank, count)));
    process_group.run(core::broadcast("test", data, ranks - 1));
    EXPECT_TRUE(same(data, values(ranks - 1, count)));
  });
}

TEST_F(Collectives, EveryTypeWithEveryReductionThatItHas) {
  const Tensor all = everyones(2500);
  for (const c10::ScalarType dtype : kAllTypes) {
    SCOPED_TRACE(c10::toString(dtype));
    const Tensor own = all[rank].to(dtype).to(device());
    EXPECT_TRUE(same(accelerator.gather(own), all.flatten().to(dtype)));
    EXPECT_TRUE(same(accelerator.reduce(own), all.sum(0).to(dtype)));
    if (!c10::isIntegralType(dtype, true)) {
      EXPECT_TRUE(same(accelerator.reduce(own, Reduction::kMean),
                       (all.sum(0, false, Double) / ranks).to(dtype)));
    }
    if (!c10::isComplexType(dtype)) {
      EXPECT_TRUE(same(accelerator.reduce(own, Reduction::kMin), all.amin(0).to(dtype)));
      EXPECT_TRUE(same(accelerator.reduce(own, Reduction::kMax), all.amax(0).to(dtype)));
    }
  }
}

TEST_F(Collectives, ReduceScatterTakesNarrowTypesToo) {
  for (const c10::ScalarType dtype : {BFloat16, Short, ComplexFloat}) {
    const Tensor result = torch::ones({50}, dtype).to(device());
    process_group.run(
        core::reduce_scatter("test", values(rank, std::int64_t{50} * ranks).to(dtype).to(device()),
                             result, Reduction::kSum, /*accumulate=*/true));
    EXPECT_TRUE(same(
        result, (everyones(std::int64_t{50} * ranks).sum(0).chunk(ranks)[rank] + 1).to(dtype)));
  }
}

TEST_F(Collectives, ProgressWhileTheRankComputes) {
  if (device() == mock::kDevice) {
    GTEST_SKIP() << "looks at a tensor in flight, which the mock takes for a race";
  }
  const Tensor data = process_group.allocate(3'000'000, Float).fill_(1);
  core::Work work = process_group.start(core::all_reduce("test", data, Reduction::kSum));
  EXPECT_TRUE(eventually([&] { return data.eq(ranks).all().item<bool>(); }));
  work.wait();
}

TEST_F(Collectives, KeepPrecision) {
  // Added up in bfloat16, 256 + 1 + 1 would stay 256.
  const Tensor small = torch::full({1}, rank == 0 ? 256 : 1, BFloat16);
  EXPECT_TRUE(same(accelerator.reduce(small), torch::full({1}, 255 + ranks, Float).to(BFloat16)));
  constexpr std::int64_t kHuge = (std::int64_t{1} << 60) + 1;
  EXPECT_EQ(accelerator.reduce(torch::tensor(kHuge)).item<std::int64_t>(), kHuge * ranks);
}

TEST_F(Collectives, ANanOnAnyRankWinsAComparison) {
  const Tensor own = torch::where(torch::arange(ranks) == rank, NAN, 1.0);
  for (const Reduction reduction : {Reduction::kMin, Reduction::kMax}) {
    EXPECT_TRUE(accelerator.reduce(own, reduction).isnan().all().item<bool>());
  }
}

TEST_F(Collectives, StartedOnesRunInOrderAmongBlockingOnes) {
  const Tensor data = torch::ones({3}, Double).to(device());
  for (int round = 0; round < 200; ++round) {
    process_group.start(core::all_reduce("dropped", torch::ones({9}), Reduction::kSum));
    core::Work work = process_group.start(core::all_reduce("first", data, Reduction::kSum));
    process_group.run(core::all_reduce("second", data, Reduction::kSum));
    work.wait();
    data.div_(ranks * ranks).add_(1);
  }
  EXPECT_TRUE(same(data, torch::full({3}, 201, Double)));
}

TEST_F(Collectives, GatherAndReduceTakeAnyLayoutAndLeaveTheirInputAlone) {
  EXPECT_TRUE(same(accelerator.gather(torch::tensor(rank)), torch::arange(ranks)));
  const Tensor all = everyones(6).view({ranks, 2, 3}).transpose(1, 2);
  const Tensor own = all[rank].clone().requires_grad_();
  EXPECT_TRUE(same(accelerator.gather(own), all.flatten(0, 1)));
  EXPECT_TRUE(same(accelerator.reduce(own), all.sum(0)));
  EXPECT_TRUE(same(own, all[rank]));
}

TEST_F(Collectives, MeaninglessReductionsAreRefusedAndDoNoHarm) {
  EXPECT_THAT([&] { accelerator.reduce(torch::tensor(1), Reduction::kMean); },
              fails_with("int64", "floating-point"));
  EXPECT_THAT([&] { accelerator.reduce(torch::ones({1}, ComplexFloat), Reduction::kMax); },
              fails_with("no order"));
  EXPECT_EQ(accelerator.reduce(torch::tensor(1)).item<int>(), ranks);
}

/// It takes 2 GiB on each rank, so it has a job of its own.
TEST_F(Collectives, PastTwoBillionElements) {
  constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 12;
  const Tensor data = torch::full({kCount}, rank + 1, torch::dtype(Byte).device(device()));
  process_group.run(core::all_reduce("test", data, Reduction::kSum));
  for (const Tensor& bound : {data.min(), data.max()}) {
    EXPECT_EQ(bound.item<int>(), ranks * (ranks + 1) / 2);
  }
  data.fill_(rank);
  process_group.run(core::broadcast("test", data, ranks - 1));
  EXPECT_EQ(data.min().item<int>(), ranks - 1);
}

}  // namespace
}  // namespace muster::test
