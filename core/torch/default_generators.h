#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <map>

// An operator that is given no generator asks LibTorch for the default one, as does
// `torch::manual_seed`. Muster answers that question. See Note [Interposing LibTorch].
namespace muster::core {

/// A generator for each device. They are made when first used, so unused ones cost nothing.
class Generators {
 public:
  explicit Generators(std::uint64_t seed) : seed_(seed) {}
  /// With that one for the CPU.
  explicit Generators(at::Generator cpu) : seed_(cpu.current_seed()), cpu_(std::move(cpu)) {}

  const at::Generator& for_cpu();
  /// For the device that `usual` is the default generator of.
  const at::Generator& in_place_of(at::Generator usual);

 private:
  std::uint64_t seed_;
  at::Generator cpu_;
  std::map<c10::DeviceIndex, at::Generator> gpus_;
};

/// While it lives, `generators` are this thread's default ones. Other threads keep the process's.
class GeneratorScope {
 public:
  explicit GeneratorScope(Generators& generators);
  GeneratorScope(const GeneratorScope&) = delete;
  GeneratorScope& operator=(const GeneratorScope&) = delete;
  ~GeneratorScope();

  /// Whether this thread is in one.
  static bool is_open();

 private:
  Generators* outer_;
};

/// How often the process's generator for the CPU has been given a seed.
std::uint64_t seedings();
/// `listener` is called after each, on the thread that gave it. It must not use the generator.
void call_after_seeding(void (*listener)());

}  // namespace muster::core
