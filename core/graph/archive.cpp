#include "core/graph/archive.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include "base/fail.h"
#include "base/json_limits.h"
#include "core/io/archived.h"
#include "core/io/bad_file.h"
#include "core/io/pytorch/torch_file.h"

namespace muster::core::graph {
namespace {

constexpr const char* kExportAgain = "export the model again with PyTorch 2.11 to 2.14";

/// Of a tensor that was fake, or on the meta device. A checkpoint has to supply them.
class Valueless final : public Pending {
 public:
  Valueless(std::string name, std::filesystem::path file)
      : name_(std::move(name)), file_(std::move(file)) {}

  at::Tensor converted(const at::Tensor& tensor, at::ScalarType dtype) const override {
    at::Tensor result = make_hollow(tensor.sizes(), tensor.strides(), dtype, c10::kCPU);
    Archived::leave_pending(result.storage(), std::make_shared<Valueless>(name_, file_));
    return result;
  }

  at::Tensor values(const at::Tensor& /*tensor*/) const override { refuse(); }
  void materialise(const at::Tensor& /*tensor*/) override { refuse(); }
  void acquire(const at::Tensor& /*tensor*/) override { refuse(); }

 private:
  [[noreturn]] void refuse() const {
    fail(
        "'{}' has no values in {}, because it was exported from the meta device or as a fake "
        "tensor; give weights that have it",
        name_, file_.string());
  }

  std::string name_;
  std::filesystem::path file_;
};

std::shared_ptr<const InputFile> require_exported(std::shared_ptr<const InputFile> file) {
  if (is_exported_program(*file)) return file;
  refuse_stand_ins(*file);
  fail("it is not from torch.export.save; check the path");
}

}  // namespace

bool is_exported_program(const InputFile& file) {
  if (!file.read_text(0, 4).starts_with(pytorch::kZipSignature)) return false;
  const pytorch::ZipArchive zip(file);
  return zip.contains(zip.top_folder() + "archive_format") ||
         zip.contains("serialized_exported_program.json");
}

Archive::Archive(std::shared_ptr<const InputFile> file)
    : file_(require_exported(std::move(file))), zip_(*file_) {
  const std::string weights = "data/weights/model_weights_config.json";
  if (!zip_.contains(zip_.top_folder() + weights)) {
    fail("it is from an older PyTorch, or holds only compiled code; {}", kExportAgain);
  }
  pytorch::require_little_endian(*file_, zip_);
  program_ = read_json("models/model.json");
  const std::int64_t major = read_integer(program_.at("schema_version").at("major"));
  const std::int64_t minor = read_integer(program_.at("schema_version").at("minor"));
  if (major != kSchemaMajor || minor > kSchemaMinor) {
    fail("its schema is {}.{}, but this Muster reads {}.0 to {}.{}; {}", major, minor, kSchemaMajor,
         kSchemaMajor, kSchemaMinor, kExportAgain);
  }
  weights_ = read_json(weights).at("config");
  constants_ = read_json("data/constants/model_constants_config.json").at("config");
  if (weights_.size() + constants_.size() > kMaxTensors) {
    fail("it has over {} tensors", kMaxTensors);
  }
  for (const Checksum& checksum : zip_.checksums()) checksums_.emplace(checksum.offset, checksum);
}

Json Archive::read_json(const std::string& name) const {
  const pytorch::Extent extent = zip_.locate(zip_.top_folder() + name);
  if (extent.bytes > kMaxJsonBytes) fail("its {} has over {} MiB", name, kMaxJsonBytes >> 20);
  zip_.verify(zip_.top_folder() + name);
  const std::string text = file_->read_text(extent.offset, extent.bytes);
  if (const auto excess = json_excess(text, {.values = kMaxJsonValues, .depth = kMaxJsonDepth})) {
    fail("its {} {}", name, *excess);
  }
  return Json::parse(text);
}

const Json& Archive::meta_of(const std::string& name) const {
  const Json& entry = (is_saved(name) ? weights_ : constants_).at(name);
  if (entry.at("use_pickle") != false) {
    fail("'{:.200}' is pickled, as a tensor subclass is; export the model with plain tensors",
         name);
  }
  return entry.at("tensor_meta");
}

const std::string& Archive::device_of(const std::string& name) const {
  return read_string(meta_of(name).at("device").at("type"));
}

std::string Archive::entry_of(const std::string& name) const {
  return fmt::format(
      "{}data/{}/{}", zip_.top_folder(), is_saved(name) ? "weights" : "constants",
      read_string((is_saved(name) ? weights_ : constants_).at(name).at("path_name")));
}

bool Archive::has_values(const std::string& name) const {
  return zip_.locate(entry_of(name)).bytes > 0 ||
         std::ranges::count(read_sizes(meta_of(name).at("sizes")), 0) > 0;
}

at::Tensor Archive::tensor(const std::string& name) {
  const Json& meta = meta_of(name);
  read_constant("as_layout", meta.at("layout"));
  const ValueInfo info = read_tensor_info(meta);
  const std::vector<std::int64_t> strides = read_sizes(meta.at("strides"));
  const std::int64_t offset = read_integer(meta.at("storage_offset").at("as_int"));
  const auto is_negative = [](std::int64_t number) { return number < 0; };
  if (strides.size() != info.sizes.size() || offset < 0 ||
      std::ranges::any_of(info.sizes, is_negative) || std::ranges::any_of(strides, is_negative) ||
      TensorSpec{name, info.dtype, info.sizes}.overflows()) {
    fail("'{:.200}' has no valid shape", name);
  }
  const bool requires_grad = meta.at("requires_grad").get<bool>();
  if (!has_values(name)) {
    const at::Tensor hollow =
        make_hollow(info.sizes, c10::contiguous_strides(info.sizes), info.dtype, c10::kCPU);
    Archived::leave_pending(hollow.storage(), std::make_shared<Valueless>(name, file_->path()));
    return hollow.set_requires_grad(requires_grad);
  }

  const std::string path = entry_of(name);
  at::Tensor& tensor = tensors_[path + meta.dump()];
  if (tensor.defined()) return tensor;
  const pytorch::Extent extent = zip_.locate(path);
  const std::size_t needed = at::detail::computeStorageNbytes(
      info.sizes, strides, c10::elementSize(info.dtype), static_cast<std::size_t>(offset));
  if (needed == 0) {
    return tensor = at::empty(info.sizes, info.dtype).set_requires_grad(requires_grad);
  }
  if (needed > extent.bytes) fail("'{:.200}' is larger than its data", name);
  c10::Storage& storage = storages_[path];
  if (!storage) {
    storage =
        make_hollow({static_cast<std::int64_t>(extent.bytes)}, {1}, at::kByte, c10::kCPU).storage();
    const auto checksum = checksums_.find(extent.offset);
    Archived::leave_pending(
        storage,
        std::make_shared<Archived>(
            file_, extent.offset,
            checksum != checksums_.end() ? std::optional(checksum->second) : std::nullopt));
  }
  tensor = make_view(storage, info.sizes, strides, offset, info.dtype);
  return tensor.set_requires_grad(requires_grad);
}

}  // namespace muster::core::graph
