#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

// Note [Autocast follows the tensors]
// A C++ module has no hook round its `forward`, and LibTorch's autocast is a switch of the thread.
// So a model's tensors carry a dispatch key for its half type instead. An operator that is given
// one runs under autocast, and hands the key on to its results. Other work on the thread never
// sees it. The keys are those of autocast for devices that Muster does not run on: every guard
// against autocast excludes them too, and so does a thread by default.
namespace muster::core {

/// Empty: the tensor is left to the thread's autocast.
void set_model_autocast(const at::Tensor& tensor, std::optional<c10::ScalarType> dtype);
/// From now on, this thread heeds what tensors carry.
void heed_model_autocast();

/// What an operator would compute in for these arguments, by the thread's autocast or their own.
std::optional<c10::ScalarType> autocast_type_for(const at::Tensor& input, const at::Tensor& weight);
/// Whether a call with these keys is cast by a rule of autocast, for either reason.
bool is_autocast_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

}  // namespace muster::core
