#pragma once

#include <malloc.h>
#include <muster/muster.h>

#include <fstream>

#include "tests/support/matchers.h"
#include "tests/support/subprocess.h"
#include "tests/support/tensors.h"

// Models for the tests of device maps. The reference is always the same model, built as usual.
namespace muster::test {

namespace fs = std::filesystem;
namespace nn = torch::nn;
using torch::Tensor;

/// Matrices of this width are large enough to be deferred and mapped.
inline constexpr std::int64_t kWidth = 160;
inline constexpr std::int64_t kTokens = 211;
inline constexpr std::int64_t kMegabyte = 1'000'000;
/// Kernels may add in another order on another device, or at another address.
inline constexpr double kTolerance = 1e-5;

struct Block : nn::Module {
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::MultiheadAttention attention =
      register_module("attention", nn::MultiheadAttention(kWidth, 4));
  nn::Sequential mlp = register_module(
      "mlp", nn::Sequential(nn::Linear(kWidth, kWidth), nn::GELU(), nn::Linear(kWidth, kWidth)));
  /// No checkpoint has it.
  Tensor wave = register_buffer("wave", torch::arange(40 * kWidth).sin().view({40, kWidth}));

  Tensor forward(Tensor x) {
    const Tensor normed = norm->forward(x) + wave.narrow(0, 0, x.size(0)).unsqueeze(1);
    x = x + std::get<0>(attention(normed, normed, normed));
    return mlp->forward(x).add_(x);
  }
};

/// It uses weights in all the ways that hooks on modules would miss.
struct Net : nn::Module {
  Tensor first_token = register_parameter("first_token", torch::randn({1, 1, kWidth}));
  nn::Embedding embedding = register_module("embedding", nn::Embedding(kTokens, kWidth));
  nn::Sequential blocks = register_module("blocks", nn::Sequential(Block(), Block(), Block()));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(kWidth));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kTokens));

  Net() {
    tie_weights(*head, head->weight, embedding->weight);
    norm->running_mean.normal_();
    eval();
  }

  Tensor forward(const Tensor& ids) {
    Tensor x = torch::cat({first_token.expand({1, ids.size(1), kWidth}), embedding(ids)});
    x = norm(blocks->forward(x).flatten(0, 1));
    return (head(x) + x.matmul(embedding->weight.t())) / kWidth;
  }
};

/// One weight, which a layer shares with four of its submodules.
struct SharingLayer : nn::Module {
  static constexpr std::int64_t kSide = 5000;
  static constexpr std::int64_t kBytes = 100 * kMegabyte;

  Tensor weight = register_parameter("weight", torch::empty({kSide, kSide}).uniform_(-0.02, 0.02));
  nn::Sequential parts = register_module("parts", nn::Sequential());

  SharingLayer() {
    for (int i = 0; i < 4; ++i) {
      nn::Linear part = init_empty_weights(
          [] { return nn::Linear(nn::LinearOptions(kSide, kSide).bias(false)); });
      tie_weights(*part, part->weight, weight);
      parts->push_back(part);
    }
  }

  Tensor forward(const Tensor& x) { return parts->forward(torch::linear(x, weight)); }
};

inline nn::Sequential sharing_layers() {
  nn::Sequential layers(SharingLayer{}, SharingLayer{});
  return layers;
}

inline std::shared_ptr<Net> seeded_net() {
  torch::manual_seed(1);
  return std::make_shared<Net>();
}

inline std::shared_ptr<Net> empty_net() {
  return init_empty_weights([] { return std::make_shared<Net>(); });
}

/// Each set of values once, under its first name, and without the computed buffers.
inline void save_weights(const nn::Module& model, const fs::path& file) {
  TensorMap stored;
  std::set<const void*> seen;
  for (const auto& members : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : members) {
      if (item.key().ends_with("wave") || !seen.insert(item.value().unsafeGetTensorImpl()).second) {
        continue;
      }
      stored[item.key()] = item.value().detach();
    }
  }
  save_tensors(stored, file);
}

/// A line of /proc/self/status, in bytes.
inline std::int64_t process_bytes(const std::string& field) {
  const std::string status = read_file("/proc/self/status");
  return std::stoll(status.substr(status.find(field + ":") + field.size() + 1)) * 1024;
}

/// Makes `VmHWM` start again from the present resident size, which it returns.
inline std::int64_t restart_peak() {
  // Otherwise malloc keeps freed blocks, more or fewer by where they happen to lie.
  ::mallopt(M_MMAP_THRESHOLD, 128 << 10);
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";
  return process_bytes("VmRSS");
}

class OffloadTest : public testing::Test {
 protected:
  OffloadTest() { save_weights(*reference, checkpoint.weights); }

  std::shared_ptr<Net> loaded(const DeviceMap& map, const DispatchOptions& options = {}) const {
    auto model = empty_net();
    load_checkpoint_and_dispatch(model, map, checkpoint, options);
    return model;
  }

  /// Twice, because the second pass prefetches by what the first did.
  void expect_right(Net& model, c10::Device input_device = c10::kCPU) const {
    for (int pass = 0; pass < 2; ++pass) {
      EXPECT_TRUE(close(model.forward(ids.to(input_device)), expected, kTolerance));
    }
  }

  const torch::NoGradGuard no_grad;
  const TempDir folder;
  const PrepareOptions checkpoint{.weights = folder / "model.safetensors",
                                  .allow_missing = {"*.wave"}};
  const DeviceMap on_disk = {{"", "disk"}};
  const std::shared_ptr<Net> reference = seeded_net();
  const Tensor ids = torch::randint(kTokens, {7, 2});
  const Tensor expected = reference->forward(ids);
};

}  // namespace muster::test
