#include <chrono>
#include "runtime/replicas/parameter_check.h"
#include "tests/ranks/harness.h"
namespace muster::test {
using Measure = RankTest;
TEST_F(Measure, Check) {
  std::vector<detail::Replicated> all = {{"wte", torch::randn({50257, 768})},
                                         {"wpe", torch::randn({1024, 768})}};
  for (int i = 0; i < 12; ++i) {
    for (std::int64_t n :
         {768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768})
      all.push_back({"x", torch::randn({n})});
  }
  for (auto& e : all) e.tensor.set_requires_grad(true);
  const torch::NoGradGuard no_grad;
  detail::ParameterCheck check(communicator, {.size = ranks}, all, false);
  core::Rider rider;
  const auto meet = [&](bool save) {
    rider.start();
    check.report(rider);
    rider.arrive(communicator, "m");
    check.settle(rider, save);
  };
  const auto cpu = [] { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; };
  accelerator.wait_for_everyone();
  double t = cpu();
  for (int s = 0; s < 32; ++s) {
    meet(false);
    check.rotate();
    meet(false);
  }
  std::cerr << "cpu ms per step " << (cpu() - t) * 1000 / 32 << "\n";
  t = cpu();
  meet(true);
  std::cerr << "cpu ms full " << (cpu() - t) * 1000 << "\n";
  const Tensor x = torch::randn({512, 768});
  const Tensor w = torch::randn({768, 3072});
  x.mm(w);
  t = cpu();
  for (int s = 0; s < 10; ++s) x.mm(w);
  std::cerr << "cpu s of 6*124M*512 flops " << (cpu() - t) / 10 / (2.0 * 768 * 3072) * 6 * 124e6
            << "\n";
}
}  // namespace muster::test
