#pragma once

#include "tests/ranks/harness.h"

namespace muster::test {

/// Runs under each way to train that it is instantiated with, whatever the launcher was told.
class ToolkitTest : public RankTest, public testing::WithParamInterface<std::string> {
 public:
  static auto all_strategies() {
    return testing::Values("ddp", "full", "grad_op", "no_shard", "hybrid", "hybrid_zero2",
                           "offload", "hybrid_offload", "ignoring", "post", "no_prefetch",
                           "gathering");
  }
  static std::string name_of(const testing::TestParamInfo<std::string>& test) { return test.param; }

 protected:
  void SetUp() override {
    const std::string& name = GetParam();
    if (name.ends_with("offload") && device().is_cpu()) GTEST_SKIP() << "nothing to offload from";
    if (name == "gathering" && !device().is_cpu()) GTEST_SKIP() << "it is the same as full";
    if ((name == "hybrid" && ranks < 3) || (name == "hybrid_zero2" && ranks < 4)) {
      GTEST_SKIP() << "shard groups of one rank are the same as no_shard";
    }
    settings.ddp_bucket_cap_mib = 0.002;
    settings.use_fsdp = name != "ddp";
    settings.fsdp_min_num_params = 200;
    if (name == "grad_op") settings.fsdp_sharding = Sharding::kShardGradOp;
    if (name == "no_shard") settings.fsdp_sharding = Sharding::kNoShard;
    if (name.starts_with("hybrid")) {
      settings.fsdp_sharding =
          name == "hybrid_zero2" ? Sharding::kHybridShardZero2 : Sharding::kHybridShard;
      settings.fsdp_shard_size = shard_ranks();
    }
    settings.fsdp_offload_params = name.ends_with("offload");
    if (name == "ignoring") settings.fsdp_ignored_modules = R"((blocks\.)?1|heads\.b)";
    settings.fsdp_shared_memory = name != "gathering";
    if (name == "post") settings.fsdp_backward_prefetch = BackwardPrefetch::kPost;
    if (name == "no_prefetch") {
      settings.fsdp_backward_prefetch = BackwardPrefetch::kNone;
      settings.fsdp_forward_prefetch = false;
    }
    renew();
  }

  void TearDown() override {
    accelerator.free_memory();
    RankTest::TearDown();
    settings = launched_with_;
  }

  void renew(const AcceleratorOptions& options = {}) {
    accelerator.free_memory();
    accelerator = Accelerator(options);
  }

  bool is_sharded() const { return GetParam() != "ddp" && GetParam() != "no_shard"; }
  /// How many ranks share a replica.
  int shard_ranks() const {
    if (GetParam().starts_with("hybrid")) return ranks % 2 == 0 && ranks > 2 ? 2 : 1;
    return is_sharded() ? ranks : 1;
  }

  Settings& settings = detail::Job::of_this_process().settings;

 private:
  Settings launched_with_ = settings;
};

/// A prepared model with its optimizer, beside a plain twin.
template <typename Model>
struct Twins {
  explicit Twins(Accelerator& accelerator, const MakeOptimizer& make = decaying_sgd(), int seed = 0)
      : plain(reference<Model>(seed)),
        plain_optimizer(make(plain->parameters())),
        model(seeded<Model>(seed)),
        raw(make(model->parameters())),
        optimizer(accelerator.prepare(model, *raw)) {}

  void step_plain() const {
    plain_optimizer->step();
    plain_optimizer->zero_grad();
  }
  void step() {
    optimizer.step();
    optimizer.zero_grad();
  }
  void expect_equal(double tolerance = kTolerance) const {
    const TensorMap expected = state_of(*plain);
    EXPECT_FALSE(std::ranges::all_of(expected, [&](const auto& item) -> bool {
      return close(item.second, initial.at(item.first), 100 * kTolerance);
    })) << "the reference did not train";
    expect_close(state_of(*model), expected, tolerance);
  }

  std::shared_ptr<Model> plain;
  TensorMap initial = state_of(*plain);
  std::unique_ptr<torch::optim::Optimizer> plain_optimizer;
  std::shared_ptr<Model> model;
  std::unique_ptr<torch::optim::Optimizer> raw;
  Optimizer optimizer;
};

/// One vector, whose gradient a test chooses: that of `dot(g)` is `g`.
struct Vector : nn::Module {
  Tensor weight = register_parameter("weight", torch::zeros({2}));
  // So that the pattern of ignored modules finds one.
  nn::Identity spare = register_module("1", nn::Identity());

  Tensor dot(float first, float second) const {
    return (weight * torch::tensor({first, second}).to(device())).sum();
  }
};

inline MakeOptimizer unit_sgd() {
  return optimizer_with<torch::optim::SGD>(torch::optim::SGDOptions(1));
}

}  // namespace muster::test
