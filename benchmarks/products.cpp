// Prints a table, with tabs, of how fast each routine multiplies the matrices of a training step.
// With the argument `peak`, prints one core's float32 operations a second.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <muster/muster.h>
#include <torch/torch.h>

#include <chrono>

#include "core/kernels/gemm.h"

namespace muster {
namespace {

using core::Gemm;

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

#ifdef __x86_64__
/// Twelve independent multiply-adds fill both units of a core, for all of their latency.
#define MUSTER_MULTIPLY_ADDS(registers)                                                          \
  asm volatile("vzeroall\n1:\n.irp r,0,1,2,3,4,5,6,7,8,9,10,11\nvfmadd231ps %%" registers        \
               "14, %%" registers "15, %%" registers "\\r\n.endr\ndec %0\njnz 1b\nvzeroupper"    \
               : "+r"(remaining)                                                                 \
               :                                                                                 \
               : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", \
                 "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

double peak_flops() {
  constexpr std::int64_t kRounds = 20'000'000;
  const core::Processor& processor = core::this_processor();
  if (!processor.has_avx2) throw Error("the peak is measured only with AVX2 or AVX-512");
  double best = 0;
  for (int run = 0; run < 20; ++run) {
    const double seconds = seconds_of([&] {
      std::int64_t remaining = kRounds;
      // NOLINTNEXTLINE(bugprone-branch-clone): it does not compare the assembly.
      if (processor.has_avx512) {
        MUSTER_MULTIPLY_ADDS("zmm");
      } else {
        MUSTER_MULTIPLY_ADDS("ymm");
      }
    });
    best = std::max(best, 2.0 * 12 * (processor.has_avx512 ? 16 : 8) * kRounds / seconds);
  }
  return best;
}
#else
double peak_flops() { throw Error("the peak is measured only on x86-64"); }
#endif

constexpr std::array kRoutines = {Gemm::kBlas, Gemm::kBlasInPanels, Gemm::kOnednn,
                                  Gemm::kOnednnInPanels};
constexpr std::array kNames = {"BLAS", "In panels", "oneDNN", "oneDNN in panels"};

/// Of a linear layer.
enum class Product : std::uint8_t { kOutput, kInputGradient, kWeightGradient };

/// As in a step, the weight or its gradient is not in the cache: each run has another copy.
void print_row(Product product, const core::GemmShape& shape) {
  constexpr int kRuns = 15;
  constexpr std::array kProducts = {"output", "input's gradient", "weight's gradient"};
  const auto [rows, inner, columns, batch, is_right_by_rows] = shape;
  const bool is_for_weight = product == Product::kWeightGradient;
  const std::int64_t weight_size = columns * (is_for_weight ? rows : inner);
  const torch::Tensor weights = torch::rand({(1 << 25) / weight_size + 1, weight_size});
  const torch::Tensor left =
      is_for_weight ? torch::rand({inner, rows}).t() : torch::rand({rows, inner});
  const torch::Tensor other = torch::rand({is_for_weight ? inner : rows, columns});
  std::array<std::vector<double>, kRoutines.size()> seconds;
  for (std::size_t turn = 0; turn < kRuns * kRoutines.size(); ++turn) {
    const Gemm routine = kRoutines.at(turn % kRoutines.size());
    if (!core::is_available(routine)) continue;
    const torch::Tensor flat = weights[static_cast<std::int64_t>(turn) % weights.size(0)];
    const torch::Tensor weight =
        is_right_by_rows ? flat.view({-1, columns}) : flat.view({columns, inner}).t();
    seconds.at(turn % kRoutines.size()).push_back(seconds_of([&] {
      core::gemm(routine, left, is_for_weight ? other : weight, is_for_weight ? weight : other);
    }));
  }
  fmt::print("{}, {}, {}\t{}", rows, inner, columns,
             kProducts.at(static_cast<std::size_t>(product)));
  for (std::vector<double>& runs : seconds) {
    std::ranges::sort(runs);
    const double giga = 2e-9 * static_cast<double>(rows * inner * columns);
    fmt::print("\t{}", runs.empty() ? "" : fmt::format("{:.0f}", giga / runs[kRuns / 2]));
  }
  const Gemm choice = core::fastest_gemm(shape, core::this_processor(), torch::get_num_threads());
  fmt::print("\t{}\n", kNames.at(std::ranges::find(kRoutines, choice) - kRoutines.begin()));
}

void print_products() {
  const PartialState with_the_allocator_of_a_job;
  fmt::print("Rows, inner, columns\tProduct\t{}\tThe rule\n", fmt::join(kNames, "\t"));
  // Tokens, and a linear layer's inputs and outputs.
  for (const auto [tokens, inputs, outputs] :
       {std::array{256, 768, 3072}, {256, 768, 50257}, {1024, 256, 1024}}) {
    print_row(Product::kOutput, {tokens, inputs, outputs, 1, /*is_right_by_rows=*/false});
    print_row(Product::kInputGradient, {tokens, outputs, inputs});
    print_row(Product::kWeightGradient, {outputs, tokens, inputs});
  }
}

}  // namespace
}  // namespace muster

int main(int argc, char** /*argv*/) {
  return muster::run(
      [&] { argc > 1 ? fmt::print("{}\n", muster::peak_flops()) : muster::print_products(); });
}
