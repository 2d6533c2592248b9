#pragma once

#include <muster/accelerator.h>
#include <muster/c_api.h>
#include <muster/exported.h>
#include <torch/csrc/jit/api/module.h>

#include <list>

// What the C interface's pointers point to. An accelerator owns the others.

struct MusterGroup {
  MusterAccelerator* owner;
  muster::ProcessGroup group;
};

struct MusterModel {
  MusterAccelerator* owner = nullptr;
  /// An exported model, or one with the caller's tensors or those of `script`.
  std::shared_ptr<torch::nn::Module> module;
  std::optional<torch::jit::Module> script{};
  std::unique_ptr<torch::optim::Optimizer> own_optimizer{};
  std::optional<muster::Optimizer> optimizer{};

  bool is_file() const { return script || module->as<muster::ExportedModule>() != nullptr; }
};

struct MusterAccelerator {
  /// First, so that they outlive the accelerator.
  std::list<MusterModel> models;
  std::list<MusterGroup> groups;
  muster::Accelerator accelerator;
  /// The model that had the latest batch.
  const MusterModel* accumulating = nullptr;
};
