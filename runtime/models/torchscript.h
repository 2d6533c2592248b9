#pragma once

#include <muster/module_ref.h>

#include <memory>

namespace muster::detail {

/// A `torch::nn` module with the script's names, classes and tensors, to be prepared in its place.
std::shared_ptr<torch::nn::Module> mirror_of(const torch::jit::Module& script);

/// Makes the script's methods call each operator through the dispatcher, and moves the tensors
/// that are neither parameters nor buffers. Throws if a method would replace a buffer.
void make_trainable(const torch::jit::Module& script, c10::Device device);

/// A fused kernel would read hollow weights past the dispatcher, and ignore autocast.
void keep_kernels_unfused(const torch::jit::Module& script);

}  // namespace muster::detail
