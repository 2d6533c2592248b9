#include "core/autograd/recompute/provenance.h"

#include <c10/util/hash.h>

namespace muster::core {
namespace {

std::size_t with_numbers(std::size_t hash, c10::IntArrayRef numbers) {
  for (const std::int64_t number : numbers) {
    hash = c10::hash_combine(hash, static_cast<std::size_t>(number));
  }
  return hash;
}

std::size_t argument_hash(const c10::IValue& value,
                          const std::function<std::size_t(const at::Tensor&)>& of_tensor) {
  if (value.isTensor()) return value.toTensor().defined() ? of_tensor(value.toTensor()) : 0;
  if (value.isInt() || value.isDouble() || value.isBool() || value.isString()) {
    return c10::IValue::hash(value);
  }
  std::size_t hash = 0;
  if (!value.isList()) return hash;
  for (const c10::IValue& element : value.toListRef()) {
    hash = c10::hash_combine(hash, argument_hash(element, of_tensor));
  }
  return hash;
}

}  // namespace

const c10::StorageImpl* storage_key(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

std::size_t layout_hash(const at::Tensor& tensor) {
  const std::size_t hash = c10::hash_combine(static_cast<std::size_t>(tensor.scalar_type()),
                                             std::hash<c10::Device>{}(tensor.device()));
  return tensor.is_nested() ? hash : with_numbers(hash, tensor.sizes());
}

std::size_t call_hash(const OperatorCall& call,
                      const std::function<std::size_t(const at::Tensor&)>& of_tensor) {
  std::size_t hash = std::hash<const void*>{}(&call.op().operator_name());
  for (const c10::IValue& argument : call.arguments()) {
    hash = c10::hash_combine(hash, argument_hash(argument, of_tensor));
  }
  return hash;
}

Provenance::Origin& Provenance::origin_of(const at::Tensor& tensor, std::size_t hash,
                                          bool is_made) {
  if (const auto known = origins_.find(storage_key(tensor)); known != origins_.end()) {
    return known->second;
  }
  Origin origin{tensor.storage().getWeakStorageImpl(), hash, hash, is_made};
  return origins_.emplace(storage_key(tensor), std::move(origin)).first->second;
}

std::size_t Provenance::of(const at::Tensor& tensor) {
  const std::size_t layout = layout_hash(tensor);
  if (!tensor.has_storage() || tensor.is_nested()) return layout;
  // `from_blob` is no operator, and gives each call another storage.
  const bool has_identity = (tensor.storage().resizable() || tensor.requires_grad()) &&
                            !tensor.unsafeGetTensorImpl()->is_wrapped_number();
  const std::size_t identity = has_identity ? std::hash<const void*>{}(storage_key(tensor)) : 0;
  const std::size_t values = origin_of(tensor, identity, /*is_made=*/false).hash;
  return with_numbers(with_numbers(c10::hash_combine(layout, values), tensor.strides()),
                      tensor.storage_offset());
}

bool Provenance::has_made(const at::Tensor& tensor) const {
  const auto known = origins_.find(storage_key(tensor));
  return known != origins_.end() && known->second.is_made;
}

void Provenance::note_input(const at::Tensor& tensor, std::size_t position) {
  if (tensor.has_storage()) origin_of(tensor, position + 1, /*is_made=*/false);
}

void Provenance::note_write(const at::Tensor& tensor, std::size_t call) {
  if (tensor.has_storage()) origin_of(tensor, call, /*is_made=*/true).hash = call;
}

void Provenance::note_result(const at::Tensor& tensor, std::size_t call) {
  if (tensor.has_storage()) origin_of(tensor, call, /*is_made=*/true);
}

Provenance Provenance::for_later_call(bool rewound) const {
  Provenance later = *this;
  for (auto& [key, origin] : later.origins_) {
    if (rewound && !origin.is_made) origin.hash = origin.first_hash;
    origin.is_made = false;
  }
  return later;
}

void Provenance::forget_dead() {
  std::erase_if(origins_, [](const auto& entry) { return entry.second.storage.expired(); });
}

}  // namespace muster::core
