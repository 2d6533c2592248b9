#include "core/io/pytorch/state_dict.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "core/io/bad_file.h"
#include "core/text.h"

namespace muster::core::pytorch {
namespace {

constexpr std::size_t kDeepestNesting = 64;
constexpr std::size_t kLongestName = 1000;
// Shared and expanded tensors take more room loaded than stored, but not without end.
constexpr std::uint64_t kMaxGrowth = 1000;
constexpr std::uint64_t kHarmlessBytes = std::uint64_t{1} << 30;

/// A tuple whose items are checked as they are used.
class Fields {
 public:
  /// `subject` is what the tuple describes.
  Fields(const InputFile& file, const Value& tuple, std::string_view subject)
      : file_(file), tuple_(tuple), subject_(subject) {
    require(tuple.kind == Kind::kSequence);
  }

  void require(bool is_valid) const {
    if (!is_valid) refuse_damaged(file_, fmt::format("the description of {} is invalid", subject_));
  }

  bool has(std::size_t i) const {
    return i < tuple_.items.size() && tuple_.items[i]->kind != Kind::kNone;
  }

  const Value& at(std::size_t i, Kind kind) const {
    require(i < tuple_.items.size() && tuple_.items[i]->kind == kind);
    return *tuple_.items[i];
  }

  Fields tuple(std::size_t i) const { return {file_, at(i, Kind::kSequence), subject_}; }

  Fields of_call(const Value& call) const { return {file_, *call.items.front(), subject_}; }

  std::int64_t size(std::size_t i) const {
    const std::int64_t number = at(i, Kind::kInteger).number;
    require(number >= 0);
    return number;
  }

  /// The item is a number of elements.
  std::uint64_t bytes(std::size_t i, c10::ScalarType dtype) const {
    std::int64_t product = 0;
    require(!__builtin_mul_overflow(size(i), c10::elementSize(dtype), &product));
    return static_cast<std::uint64_t>(product);
  }

  std::vector<std::int64_t> sizes() const {
    require(tuple_.items.size() <= kMaxDimensions);
    std::vector<std::int64_t> all(tuple_.items.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = size(i);
    return all;
  }

  c10::ScalarType dtype(std::size_t i, Role role) const {
    const Global& global = at(i, Kind::kGlobal).global;
    require(global.role == role);
    return global.dtype;
  }

 private:
  const InputFile& file_;
  const Value& tuple_;
  std::string_view subject_;
};

/// Whether a tensor that is not empty stays within this many elements from its first.
bool fits(const StoredTensor& tensor, std::uint64_t room) {
  std::uint64_t last = 0;
  for (std::size_t i = 0; i < tensor.strides.size(); ++i) {
    std::uint64_t reach = 0;
    if (__builtin_mul_overflow(tensor.spec.shape[i] - 1, tensor.strides[i], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return last < room;
}

bool is_contiguous(const StoredTensor& tensor) {
  std::int64_t expected = 1;
  for (std::size_t i = tensor.strides.size(); i-- > 0;) {
    if (tensor.spec.shape[i] != 1 && tensor.strides[i] != expected) return false;
    expected *= tensor.spec.shape[i];
  }
  return true;
}

class TensorLister {
 public:
  TensorLister(std::shared_ptr<const InputFile> file, const LocateStorage& locate)
      : file_(std::move(file)),
        locate_(locate),
        bytes_left_(std::max(kHarmlessBytes, file_->size() * kMaxGrowth)) {}

  std::vector<StoredTensor> list(const Value& root) && {
    visit(root);
    return std::move(tensors_);
  }

 private:
  /// To an item of a dict, by its key, or else of a sequence.
  struct Step {
    const Value* key = nullptr;
    std::size_t position = 0;
  };

  void visit(const Value& value) {
    // A small pickle can hold the same list twice in a list that it holds twice, and so on.
    if (++visits_ > kMaxPickleSteps) refuse_excess(kMaxPickleSteps, "values");
    if (value.kind == Kind::kDict) {
      for (std::size_t i = 0; i < value.items.size(); i += 2) {
        enter({.key = value.items[i]}, *value.items[i + 1]);
      }
    } else if (value.kind == Kind::kSequence) {
      for (std::size_t i = 0; i < value.items.size(); ++i) enter({.position = i}, *value.items[i]);
    } else if (value.kind == Kind::kCall && value.global.role != Role::kOther) {
      add_tensor(value);
    }
  }

  void enter(Step step, const Value& value) {
    if (path_.size() == kDeepestNesting) refuse_excess(kDeepestNesting, "levels of nesting");
    path_.push_back(step);
    visit(value);
    path_.pop_back();
  }

  std::string name_here() const {
    std::string name;
    for (const auto& [key, position] : path_) {
      if (key == nullptr) {
        name += std::to_string(position);
      } else if (key->kind == Kind::kInteger) {
        name += std::to_string(key->number);
      } else if (key->kind == Kind::kText) {
        name += key->text;
      } else {
        fail("{} has a tensor whose key is neither text nor a whole number; give it a name",
             file_->path().string());
      }
      if (name.size() > kLongestName) refuse_excess(kLongestName, "bytes in a tensor's name");
      name += '.';
    }
    name.pop_back();
    return name;
  }

  void add_tensor(const Value& call) {
    if (tensors_.size() == kMaxTensors) refuse_excess(kMaxTensors, "tensors");
    const std::string name = name_here();
    if (!names_.insert(name).second) {
      fail("{} has two tensors named '{}'; rename one", file_->path().string(), name);
    }
    const std::string subject = fmt::format("'{}'", name);
    StoredTensor tensor = unwrap(call.global.role, {*file_, *call.items.front(), subject}, name, 0);
    if (tensor.spec.bytes() > bytes_left_) {
      fail(
          "with '{}', which is {}, the tensors of {} are over {} times its size; leave out those "
          "that are expanded, or make them contiguous",
          name, shape_text(tensor.spec.shape), file_->path().string(), kMaxGrowth);
    }
    bytes_left_ -= tensor.spec.bytes();
    tensors_.push_back(std::move(tensor));
  }

  StoredTensor unwrap(Role role, const Fields& arguments, const std::string& name,
                      std::size_t depth) const {
    arguments.require(depth < kDeepestNesting);
    if (role == Role::kWrapper) {
      const Value& inner = arguments.at(0, Kind::kCall);
      return unwrap(inner.global.role, arguments.of_call(inner), name, depth + 1);
    }
    if (role == Role::kTensorWithAttributes) {
      const Role inner = arguments.at(0, Kind::kGlobal).global.role;
      return unwrap(inner, arguments.tuple(2), name, depth + 1);
    }
    arguments.require(role == Role::kTensor || role == Role::kTensorWithDtype);
    const bool has_dtype = role == Role::kTensorWithDtype;
    const std::size_t flags = has_dtype ? 7 : 6;
    if (arguments.has(flags) && !arguments.at(flags, Kind::kDict).items.empty()) {
      fail("'{}' in {} is a conjugate or negative view; save its resolve_conj().resolve_neg()",
           name, file_->path().string());
    }
    const Storage storage = Storage::described_by(*file_, arguments.at(0, Kind::kExternal));
    const c10::ScalarType dtype = has_dtype ? arguments.dtype(6, Role::kDtype) : storage.dtype;
    return place({name, dtype, arguments.tuple(2).sizes()}, storage, arguments);
  }

  StoredTensor place(TensorSpec spec, const Storage& storage, const Fields& arguments) const {
    const std::uint64_t start = arguments.bytes(1, spec.dtype);
    StoredTensor tensor{std::move(spec), file_, 0, arguments.tuple(3).sizes()};
    arguments.require(!tensor.spec.overflows() &&
                      tensor.strides.size() == tensor.spec.shape.size());
    if (tensor.spec.count() == 0) return {tensor.spec, file_};

    const Extent extent = locate_(storage.key);
    if (extent.bytes != storage.bytes) {
      refuse_damaged(*file_, fmt::format("the storage of '{}' has {} bytes in place of {}",
                                         tensor.spec.name, extent.bytes, storage.bytes));
    }
    const std::uint64_t room = storage.view.bytes - std::min(start, storage.view.bytes);
    if (!fits(tensor, room / c10::elementSize(tensor.spec.dtype))) {
      refuse_damaged(*file_, fmt::format("'{}' reaches past the {} bytes of its storage",
                                         tensor.spec.name, storage.view.bytes));
    }
    tensor.offset = extent.offset + storage.view.offset + start;
    if (is_contiguous(tensor)) tensor.strides.clear();
    return tensor;
  }

  [[noreturn]] void refuse_excess(std::uint64_t limit, std::string_view unit) const {
    fail("{} has more than {} {}; save a plain state dict, in shards if it is large",
         file_->path().string(), limit, unit);
  }

  std::shared_ptr<const InputFile> file_;
  const LocateStorage& locate_;
  std::uint64_t bytes_left_;
  std::uint64_t visits_ = 0;
  std::vector<Step> path_;
  std::set<std::string> names_;
  std::vector<StoredTensor> tensors_;
};

}  // namespace

// ("storage", class, key, device, elements), and in the older format (key, first, elements) of a
// view, or None. The device makes no difference to the bytes.
Storage Storage::described_by(const InputFile& file, const Value& external) {
  const Fields fields(file, *external.items.front(), "a storage");
  fields.require(fields.at(0, Kind::kText).text == "storage");
  Storage storage{fields.at(2, Kind::kText).text, fields.dtype(1, Role::kStorage)};
  fields.require(storage.key.size() <= kLongestName);
  storage.bytes = fields.bytes(4, storage.dtype);
  storage.view = {0, storage.bytes};
  if (fields.has(5)) {
    const Fields part = fields.tuple(5);
    storage.view = {part.bytes(1, storage.dtype), part.bytes(2, storage.dtype)};
    fields.require(storage.view.offset + storage.view.bytes <= storage.bytes);
  }
  return storage;
}

std::vector<StoredTensor> list_tensors(const std::shared_ptr<const InputFile>& file,
                                       const Value& root, const LocateStorage& locate) {
  if (root.kind != Kind::kDict) {
    fail("{} holds no dict, so its tensors have no names; save a dict, such as model.state_dict()",
         file->path().string());
  }
  return TensorLister(file, locate).list(root);
}

}  // namespace muster::core::pytorch
