#pragma once

#include <memory>
#include <utility>

namespace muster {
namespace detail {

struct Held {
  std::shared_ptr<void> resource;
};

}  // namespace detail

/// Keeps something in force for as long as it lives. Its end involves no other rank.
class [[nodiscard]] Scope {
 public:
  /// Keeps nothing in force.
  Scope() = default;
  /// For Muster's own use.
  explicit Scope(detail::Held held) : held_(std::move(held.resource)) {}
  Scope(Scope&&) noexcept = default;
  Scope& operator=(Scope&&) noexcept = default;
  // Written out, so that compilers do not take a scope for an unused variable.
  ~Scope() { held_.reset(); }

 private:
  std::shared_ptr<void> held_;
};

}  // namespace muster
