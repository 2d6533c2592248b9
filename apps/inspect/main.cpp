#include <ATen/Version.h>
#include <muster/run.h>
#include <muster/state.h>
#include <torch/version.h>

#include <muster/build_info.h>
#include <muster/error.h>
#include <iostream>

#include "apps/inspect/estimate.h"
#include "apps/inspect/self_test.h"

namespace {

nlohmann::json describe_build() {
  return {{"libtorch", TORCH_VERSION},
          {"cpu_kernels", at::get_cpu_capability()},
          {"gpus", muster::available_gpus()},
          {"backends", muster::available_backends()}};
}

/// The checkpoint, the folder, the largest shard's bytes, the type or nothing, and the model.
void merge(const std::vector<std::string>& words) {
  static const std::map<std::string, std::optional<c10::ScalarType>> types = {
      {"", std::nullopt},     {"float32", at::kFloat}, {"bfloat16", at::kBFloat16},
      {"float16", at::kHalf}, {"fp32", at::kFloat},    {"bf16", at::kBFloat16},
      {"fp16", at::kHalf}};
  const auto type = types.find(words.at(3));
  if (type == types.end()) {
    throw muster::Error("--dtype is '" + words.at(3) + "'; choose float32, bfloat16 or float16");
  }
  muster::merge_weights(words.at(0), words.at(1),
                        {.max_shard_bytes = std::stoull(words.at(2)), .dtype = type->second},
                        std::stoull(words.at(4)));
  std::cout << "saved to " << words.at(1) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return muster::run([&] {
    const std::string job = argc > 1 ? argv[1] : "";
    if (job == "test" && argc == 4) {
      muster::inspect::run_self_test({.block_class = argv[2], .head_path = argv[3]});
    } else if (job == "build" && argc == 2) {
      std::cout << describe_build() << '\n';
    } else if (job == "estimate" && argc == 4) {
      std::cout << muster::inspect::estimate(argv[2], nlohmann::json::parse(argv[3])) << '\n';
    } else if (job == "merge" && argc == 7) {
      merge({argv + 2, argv + argc});
    } else {
      throw muster::Error(
          "this program serves muster test, env, estimate-memory and merge-weights");
    }
  });
}
