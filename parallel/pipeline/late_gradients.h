#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <vector>

// Note [Splitting the backward pass]
// The stage before waits only for the gradients of a stage's inputs. So before a backward pass, the
// edge from each matrix product to its weight is cut, and a hook keeps the product's input and
// gradient. All else is freed as usual, and nothing is recomputed twice. Later, a graph of its own
// multiplies the two, and hands the result to the weight's hooks as the first would have.
namespace muster::pp {

/// See Note [Splitting the backward pass].
class LateGradients {
 public:
  /// Before the backward pass from these tensors.
  explicit LateGradients(const std::vector<at::Tensor>& roots);

  /// After it. A backward pass from the results gives the weights their gradients.
  std::vector<at::Tensor> take_roots();

  struct Products;

 private:
  std::shared_ptr<Products> products_;
};

}  // namespace muster::pp
