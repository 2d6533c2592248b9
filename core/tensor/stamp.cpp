#include "core/tensor/stamp.h"

#include <mutex>
#include <unordered_map>

#include "core/tensor/data_calls.h"
#include "core/torch/interposed.h"

namespace muster::core {

/// Each has a version of its own, which is how `data()` hides its writes from autograd.
class Stamp::Aliases {
 public:
  explicit Aliases(const c10::Storage& storage) : storage_(storage.getWeakStorageImpl()) {}
  Aliases(const Aliases&) = delete;
  Aliases& operator=(const Aliases&) = delete;
  ~Aliases() {
    const std::scoped_lock lock(table().mutex);
    const auto found = table().by_storage.find(storage());
    if (found != table().by_storage.end() && found->second.expired()) {
      table().by_storage.erase(found);
    }
  }

  static std::shared_ptr<Aliases> watch(const c10::Storage& storage) {
    const std::scoped_lock lock(table().mutex);
    std::weak_ptr<Aliases>& entry = table().by_storage[storage.unsafeGetStorageImpl()];
    std::shared_ptr<Aliases> aliases = entry.lock();
    if (!aliases) entry = aliases = std::make_shared<Aliases>(storage);
    return aliases;
  }

  /// Null if no stamp watches it.
  static std::shared_ptr<Aliases> find(const c10::Storage& storage) {
    const std::scoped_lock lock(table().mutex);
    const auto found = table().by_storage.find(storage.unsafeGetStorageImpl());
    return found != table().by_storage.end() ? found->second.lock() : nullptr;
  }

  const c10::StorageImpl* storage() const { return storage_._unsafe_get_target(); }

  void add(const c10::VariableVersion& version) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(live_, [&](const c10::VariableVersion& earlier) {
      const bool has_ended = earlier.unique();
      if (has_ended) writes_of_ended_ += earlier.current_version();
      return has_ended;
    });
    live_.push_back(version);
  }

  std::int64_t writes() const {
    const std::scoped_lock lock(mutex_);
    std::int64_t writes = writes_of_ended_;
    for (const c10::VariableVersion& version : live_) writes += version.current_version();
    return writes;
  }

 private:
  struct Table {
    std::mutex mutex;
    std::unordered_map<const void*, std::weak_ptr<Aliases>> by_storage;
  };

  /// Never destroyed: stamps may outlive it.
  static Table& table() {
    static auto* const instance = new Table;
    return *instance;
  }

  /// It keeps another storage from being given the same address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  mutable std::mutex mutex_;
  std::vector<c10::VariableVersion> live_;
  std::int64_t writes_of_ended_ = 0;
};

Stamp::Stamp(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  tensor_ = tensor.unsafeGetTensorImpl();
  if (!tensor.has_storage()) return;
  aliases_ = Aliases::watch(tensor.storage());
  offset_ = tensor.storage_offset();
  writes_ = writes_to(tensor);
}

bool Stamp::is_of(const at::Tensor& tensor) const {
  return aliases_ && tensor.unsafeGetTensorImpl() == tensor_ && tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == aliases_->storage() &&
         tensor.storage_offset() == offset_;
}

bool Stamp::matches(const at::Tensor& tensor) const {
  return tensor.defined() ? is_of(tensor) && writes_to(tensor) == 0 : tensor_ == nullptr;
}

std::int64_t Stamp::writes_to(const at::Tensor& tensor) const {
  if (!is_of(tensor)) return 0;
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  return (version.enabled() ? version.current_version() : 0) + aliases_->writes() - writes_;
}

}  // namespace muster::core

// See Note [Interposing LibTorch].
at::TensorBase at::TensorBase::data() const {
  static auto* const libtorchs =
      muster::core::original<TensorBase(const TensorBase*)>("_ZNK2at10TensorBase4dataEv");
  muster::core::DataCallWatcher::announce(*this);
  TensorBase alias = libtorchs(this);
  const c10::VariableVersion& version = alias.unsafeGetTensorImpl()->version_counter();
  if (alias.has_storage() && version.enabled()) {
    if (const auto aliases = muster::core::Stamp::Aliases::find(alias.storage())) {
      aliases->add(version);
    }
  }
  return alias;
}
