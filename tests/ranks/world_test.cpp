// Accelerators on ranks that the program has brought together itself.

#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "base/network.h"
#include "tests/ranks/harness.h"

namespace muster::test {
namespace {

class Worlds : public RankTest {
 protected:
  void SetUp() override {
    if (!device().is_cpu()) GTEST_SKIP() << "a World is on real devices";
  }

  /// Of the ranks with this one's parity.
  World half(const WorldSettings& settings = {}) {
    const ProcessGroup group = accelerator.world_group().split(rank % 2);
    const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
    const Tensor port = group.broadcast(torch::tensor(Address::local_end(reservation).port()), 0);
    return World::from_address(
        {.rank = group.rank(), .size = group.size(), .port = port.item<int>()}, settings);
  }
};

/// A model on some ranks, beside a plain twin that sees the rows of them all.
struct Learner {
  explicit Learner(const World& world) : accelerator(world) {}

  void step(int number) {
    const int readers = accelerator.num_processes();
    for (int r = 0; r < readers; ++r) (plain->loss(input(r, number)) / readers).backward();
    model->loss(input(accelerator.process_index(), number)).backward();
    for (torch::optim::Optimizer* each : {plain_optimizer.get(), raw.get()}) {
      each->step();
      each->zero_grad();
    }
  }
  void expect_equal() const { expect_close(state_of(*model), state_of(*plain), kTolerance); }

  Accelerator accelerator;
  std::shared_ptr<Net> plain = seeded<Net>();
  std::unique_ptr<torch::optim::Optimizer> plain_optimizer = decaying_sgd()(plain->parameters());
  std::shared_ptr<Net> model = seeded<Net>(accelerator.process_index());
  std::unique_ptr<torch::optim::Optimizer> raw = decaying_sgd()(model->parameters());
  Optimizer optimizer = accelerator.prepare(model, *raw);
};

TEST_F(Worlds, TrainSideBySideAndEachSavesItsOwn) {
  Learner all(World::from_launcher());
  Learner some(half({{"use-fsdp", "true"}, {"fsdp_min_num_params", "200"}}));
  Learner one(World::alone());
  EXPECT_EQ(some.accelerator.num_processes(), (ranks + 1 - (rank % 2)) / 2);
  // No other world's checkpoint has this loader.
  const torch::data::datasets::TensorDataset rows(torch::arange((4 * ranks) + 1));
  auto loader = one.accelerator.prepare(rows, {.batch_size = 2});
  int number = 0;
  for (; number < 2; ++number) {
    for (Learner* learner : {&all, &some, &one}) learner->step(number);
  }
  for (const auto& batch :
       some.accelerator.prepare(rows, {.batch_size = 2 * static_cast<std::size_t>(ranks)})) {
    const torch::NoGradGuard no_grad;
    EXPECT_THAT([&] { one.accelerator.gather_for_metrics(batch.data); },
                fails_with("outside of a loop"));
  }
  const std::filesystem::path own = folder() / std::to_string(rank % 2);
  const auto manifest = read_file(some.accelerator.save_state(own) / "muster-checkpoint.json");
  EXPECT_THAT(nlohmann::json::parse(manifest).dump(), testing::HasSubstr(R"("loaders":[])"));
  some.accelerator.backward(some.model->loss(input(0, 9)));
  some.optimizer.step();
  some.accelerator.load_state(own);
  for (Learner* learner : {&all, &some, &one}) {
    learner->step(number);
    learner->expect_equal();
  }
  all.accelerator.free_memory();
}

TEST_F(Worlds, ComeOneAfterAnotherThroughAStoreAndLeaveNothingOpen) {
  const auto store = c10::make_intrusive<c10d::FileStore>(folder() / "store", -1);
  std::vector<std::size_t> open_files;
  std::optional<ProcessGroup> group;
  for (int turn = 0; turn < 3; ++turn) {
    {
      Learner learner(World::from_store(store, ranks - 1 - rank, ranks));
      EXPECT_EQ(learner.accelerator.local_process_index(), ranks - 1 - rank);
      learner.step(turn);
      learner.expect_equal();
      group = learner.accelerator.world_group();
    }
    open_files.push_back(names_in("/proc/self/fd").size());
  }
  EXPECT_EQ(open_files[2], open_files[0]);
  EXPECT_THAT([&] { group->barrier(); }, fails_with("have parted"));
}

TEST_F(Worlds, OfDifferentSizesShareAStore) {
  const auto store = c10::make_intrusive<c10d::FileStore>(folder() / "store", -1);
  for (int size = 2; size <= ranks; ++size) {
    if (rank >= size) continue;
    const PartialState state(World::from_store(store, rank, size));
    EXPECT_EQ(state.world_group().all_reduce(torch::ones({})).item<int>(), size);
  }
}

TEST_F(Worlds, LeaveEachRankNoiseOfItsOwn) {
  const auto distinct_draws = [&] {
    const auto draws = accelerator.gather_object(torch::rand({}, torch::kDouble).item<double>());
    return std::ssize(std::set(draws.begin(), draws.end()));
  };
  Learner all(World::from_launcher());
  Learner some(half());
  torch::manual_seed(1);
  some.step(0);
  all.step(0);
  EXPECT_EQ(distinct_draws(), ranks);

  const World alone = World::alone();
  set_seed(1, {.device_specific = true});
  EXPECT_EQ(distinct_draws(), ranks);
  all.accelerator.free_memory();
}

TEST(WorldsOnDevices, FreeTheirPortWithAndWithoutAnError) {
  if (device() != mock::kDevice) GTEST_SKIP() << "it connects the mock";
  const detail::Job* const launchers = &detail::Job::of_this_process();
  const Descriptor reservation = Address::resolve(kLoopback, 0).bind();
  const ProcessGroup everyone = PartialState().world_group();
  core::Membership place = launchers->membership;
  place.port =
      everyone.broadcast(torch::tensor(Address::local_end(reservation).port()), 0).item<int>();
  for (const bool after_error : {false, true, false}) {
    detail::Job* const job = &detail::Job::join(launchers->settings, place, mock::connect);
    job->world->run(core::barrier("a test"));
    everyone.barrier();
    job->transport->close(after_error);
    EXPECT_THAT([&] { job->world->run(core::barrier("a test")); }, fails_with("have parted"));
    everyone.barrier();
  }
}

TEST_F(Worlds, ARankThatHasLeftIsNamed) {
  if (ranks < 3) GTEST_SKIP() << "it takes three ranks";
  std::optional<Accelerator> left(half());
  const Tensor kept = [&] {
    const auto model = seeded<Net>();
    left->prepare(model);
    left->backward(model->loss(input(0, 0)));
    return model->block(0).weight.grad();
  }();
  if (left->is_main_process() && left->num_processes() > 1) {
    EXPECT_THAT([&] { left->wait_for_everyone(); }, fails_with("rank 1 ended"));
  }
  left.reset();
  accelerator.wait_for_everyone();
  EXPECT_TRUE(kept.isfinite().all().item<bool>());
}

}  // namespace
}  // namespace muster::test
