#pragma once

#include <memory>
#include <mutex>

#include "core/tensor/init/pending.h"
#include "core/tensor/init/tape.h"

// Note [Deferred tensors]
// A tensor made under `init_empty_weights` is in one of two states.
// - Blank: it has memory that the system has promised but not yet supplied, and reads as zeros. So
//   a constructor may still fill it through a raw pointer, which makes it an ordinary tensor.
// - Hollow: an operator was recorded on it before anything touched that memory. Its values are now
//   only on the tape. See Note [Hollow tensors].
namespace muster::core {

class Deferred final : public Pending {
 public:
  /// Null for any other tensor.
  static std::shared_ptr<Deferred> of(const at::Tensor& tensor);
  /// New tensors with the layout of `like`.
  static at::Tensor make_blank(const at::Tensor& like);
  static at::Tensor make_recorded(const at::Tensor& like, bool lost_autograd);

  /// Guards the tape, which all deferred tensors share so that one operator can mix any of them.
  static std::recursive_mutex& mutex();

  Deferred(std::size_t bytes, bool lost_autograd);

  Tape& tape() const { return *tape_; }
  bool is_hollow() const { return !blank_; }
  /// False once a raw pointer has been used on a blank tensor.
  bool can_record() const;
  /// Whether it was computed from a parameter, with the gradient's path left out.
  bool lost_autograd() const { return lost_autograd_; }
  void lose_autograd() { lost_autograd_ = true; }

  /// Makes it hollow, and returns where `tensor` is on the tape.
  Tape::View record(const at::Tensor& tensor);

  at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) const override;
  void materialise(const at::Tensor& tensor) override;
  at::Tensor values(const at::Tensor& tensor) const override;
  bool take_over(OperatorCall& call) override;
  void acquire(const at::Tensor& tensor) override;

 private:
  c10::Storage replay() const;
  void require_no_late_access() const;

  std::shared_ptr<Tape> tape_;
  std::size_t bytes_;
  std::size_t cell_;
  c10::DataPtr blank_;
  /// The memory that it had while blank, to which a constructor may have kept a pointer.
  c10::DataPtr retired_;
  bool lost_autograd_;
};

/// The values of any tensor that is whole on this rank. A pending one stays so.
at::Tensor values_of(const at::Tensor& tensor);

/// Gives a pending tensor memory; any other is left alone. Without `keep_values`, the caller is
/// about to overwrite it.
void materialise(const at::Tensor& tensor, bool keep_values);

}  // namespace muster::core
