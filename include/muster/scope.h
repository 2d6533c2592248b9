#pragma once

#include <memory>
#include <utility>

namespace muster {

/// Keeps something in force for as long as it lives. Its end involves no other rank.
class [[nodiscard]] Scope {
 public:
  /// Lets go of `held` when it ends.
  explicit Scope(std::shared_ptr<void> held) : held_(std::move(held)) {}
  Scope(Scope&&) noexcept = default;
  Scope& operator=(Scope&&) noexcept = default;
  // Written out, so that compilers do not take a scope for an unused variable.
  ~Scope() { held_.reset(); }

 private:
  std::shared_ptr<void> held_;
};

}  // namespace muster
