#pragma once

#include <ATen/core/Generator.h>

#include <unordered_map>

#include "core/tensor/operator_call.h"
#include "core/torch/default_generators.h"

// Note [Replaying random numbers]
// Other threads may draw from the CPU's generator at any time, so it can neither be rewound nor be
// expected to give a block's draws in one run. Each draw is made on a copy of its generator
// instead, and the copy is kept. A device's default generator is rewound for the whole block,
// because fused kernels take no other. The second call has default generators of its own.
namespace muster::core {

/// The states in which one call of a block found its generators.
struct DrawLog {
  /// By the hash of the operator that drew, in order.
  std::unordered_map<std::size_t, std::vector<at::Generator>> copies;
  /// The default ones, before the first draw.
  at::Generator of_cpu;
  std::vector<std::pair<c10::Device, at::Tensor>> of_devices;
};

/// Whether the operator may use random numbers.
bool may_draw(const OperatorCall& call);

/// The random numbers of one call of a block.
class Draws {
 public:
  /// Fills `log`. `outer` is for the block in which this one is called, and may be null.
  static Draws recording(DrawLog& log, Draws* outer) { return {log, outer, /*replays=*/false}; }
  /// Repeats `log`, and leaves all generators as it found them.
  static Draws replaying(DrawLog& log) { return {log, nullptr, /*replays=*/true}; }

  Draws(const Draws&) = delete;
  Draws& operator=(const Draws&) = delete;
  ~Draws() = default;

  /// Call it before anything is drawn on the device.
  void note_device(c10::Device device);
  /// A handler for the interceptor.
  bool take(OperatorCall& call);

 private:
  Draws(DrawLog& log, Draws* outer, bool replays);

  /// Returns whether it has ended the call.
  bool draw_on_copy(OperatorCall& call, std::size_t position);
  /// Undefined if the log has no more.
  at::Generator next_copy(std::size_t key);
  bool rewinds(const at::Generator& generator) const;

  DrawLog& log_;
  Draws* outer_;
  bool replays_;
  /// The default generators of the devices in the log.
  std::vector<at::Generator> rewound_;
  std::unordered_map<std::size_t, std::size_t> copies_used_;
  std::optional<Generators> own_generators_;
  std::optional<GeneratorScope> own_scope_;
};

/// Where an operator runs.
c10::Device device_of(const OperatorCall& call);

}  // namespace muster::core
