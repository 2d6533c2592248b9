#pragma once

#include <muster/tensor_file.h>

#include <string>

#include <muster/models/language_model.h>

namespace muster::hub {

/// Checks a file of input as a whole, so that a bad row cannot end a run halfway.
class InputCheck {
 public:
  /// `preface` starts each message, and names the file.
  explicit InputCheck(std::string preface) : preface_(std::move(preface)) {}

  const at::Tensor& find(const TensorMap& tensors, const std::string& name) const;
  /// As int64 [rows, length], where the first sizes must be `sizes`.
  at::Tensor whole_numbers(const TensorMap& tensors, const std::string& name,
                           at::IntArrayRef sizes = {}) const;
  /// As bool. Undefined if there is none.
  at::Tensor mask(const TensorMap& tensors, const std::string& name, const at::Tensor& ids) const;

  void require_only(const TensorMap& tensors, const std::vector<std::string>& known) const;
  void require_no_empty_row(const at::Tensor& mask) const;
  void require_in_vocabulary(const char* what, const at::Tensor& ids,
                             const models::TextTraits& model) const;
  void require_positions(std::int64_t length, const models::TextTraits& model) const;
  /// For training, where a model has to keep to the length that it is made for, too.
  void require_context(std::int64_t length, const models::TextTraits& model) const;

  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  std::string preface_;
};

}  // namespace muster::hub
