#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <caffe2/serialize/read_adapter_interface.h>
#include <muster/big_model.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include <map>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "core/io/archived.h"
#include "core/io/bad_file.h"
#include "core/io/pytorch/torch_file.h"
#include "core/io/pytorch/zip.h"
#include "core/tensor/interceptor.h"
#include "core/tensor/views.h"
#include "core/text.h"
#include "core/torch/cpu_allocator.h"
#include "core/torch/interposed.h"

// LibTorch's loader reads each storage into new memory, and at once puts a tensor on it with
// `set_`. Here the reading is left out, and at the `set_` that untouched memory is exchanged for a
// provider.
namespace muster::offload {
namespace {

using core::Archived;
using core::pytorch::Extent;

/// The size of each storage of the module, by its offset.
std::map<std::uint64_t, std::uint64_t> find_storages(const InputFile& file) {
  using core::pytorch::kZipSignature;
  const auto refuse = [&] {
    fail("{} is not a TorchScript file; write one with torch.jit.save, not torch.save",
         file.path().string());
  };
  if (file.read_text(0, kZipSignature.size()) != kZipSignature) {
    core::refuse_stand_ins(file);
    refuse();
  }
  const core::pytorch::ZipArchive zip(file);
  const std::string& folder = zip.top_folder();
  if (!zip.contains(folder + "constants.pkl")) refuse();
  core::pytorch::require_little_endian(file, zip);
  for (const core::Checksum& checksum : zip.checksums()) checksum.verify(file);
  std::map<std::uint64_t, std::uint64_t> storages;
  for (std::size_t key = 0; zip.contains(fmt::format("{}data/{}", folder, key)); ++key) {
    const Extent extent = zip.locate(fmt::format("{}data/{}", folder, key));
    if (extent.bytes > 0) storages.emplace(extent.offset, extent.bytes);
  }
  return storages;
}

/// Of all tensors in the file, those that are constants in its code too.
std::uint64_t tensor_bytes(const InputFile& file) {
  const core::pytorch::ZipArchive zip(file);
  std::uint64_t bytes = 0;
  for (const char* kind : {"data", "constants"}) {
    const auto name = [&](std::size_t key) {
      return fmt::format("{}{}/{}", zip.top_folder(), kind, key);
    };
    for (std::size_t key = 0; zip.contains(name(key)); ++key) bytes += zip.locate(name(key)).bytes;
  }
  return bytes;
}

class SkippingReader final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit SkippingReader(const std::filesystem::path& path)
      : file_(std::make_shared<const InputFile>(path)), storages_(find_storages(*file_)) {}

  std::size_t size() const override { return file_->size(); }

  std::size_t read(std::uint64_t offset, void* buffer, std::size_t bytes,
                   const char* /*what*/) const override {
    if (const auto storage = storages_.find(offset);
        storage != storages_.end() && storage->second == bytes) {
      require_all_claimed();
      skipped_ = {buffer, {offset, bytes}};
      return bytes;
    }
    const std::size_t count = std::min<std::uint64_t>(bytes, size() - std::min(offset, size()));
    file_->read(offset, {static_cast<std::byte*>(buffer), count});
    return count;
  }

  /// Ends the call, and returns true, if it is the `set_` for the storage that was skipped last.
  bool claim(core::OperatorCall& call) {
    if (!skipped_ || call.name() != "aten::set_" || call.arguments().size() < 2 ||
        !call.arguments()[1].isStorage()) {
      return false;
    }
    const c10::Storage storage = call.arguments()[1].toStorage();
    if (storage.data() != skipped_->buffer) return false;
    const Extent extent = std::exchange(skipped_, {})->extent;
    if (storage.nbytes() > extent.bytes) core::refuse_damaged(*file_, "a storage is too short");
    call.run();
    Archived::leave_pending(storage, std::make_shared<Archived>(file_, extent.offset));
    claimed_.push_back(core::make_view(storage, {0}, {1}, 0, at::kByte));
    return true;
  }

  void require_all_claimed() const {
    if (!skipped_) return;
    fail(
        "this version of LibTorch cannot leave the weights of {} in the file; use torch::jit::load",
        file_->path().string());
  }

  /// A tensor on each storage.
  std::vector<at::Tensor> take_claimed() { return std::move(claimed_); }

 private:
  struct Skipped {
    const void* buffer;
    Extent extent;
  };

  std::shared_ptr<const InputFile> file_;
  std::map<std::uint64_t, std::uint64_t> storages_;
  mutable std::optional<Skipped> skipped_;
  std::vector<at::Tensor> claimed_;
};

/// No device map places the tensors that a module keeps as plain attributes. Returns the bytes
/// that stay in the file.
std::uint64_t read_attributes(const torch::jit::Module& module,
                              const std::vector<at::Tensor>& claimed) {
  std::set<const void*> weights;
  const auto note = [&](const at::Tensor& tensor) {
    if (tensor.defined() && tensor.has_storage()) {
      weights.insert(tensor.storage().unsafeGetStorageImpl());
    }
  };
  for (const at::Tensor& tensor : module.parameters()) note(tensor);
  for (const at::Tensor& tensor : module.buffers()) note(tensor);
  std::uint64_t left = 0;
  for (const at::Tensor& tensor : claimed) {
    const auto archived = Archived::of(tensor);
    if (!archived) continue;
    if (weights.contains(tensor.storage().unsafeGetStorageImpl())) {
      left += tensor.storage().nbytes();
    } else {
      archived->acquire(tensor);
    }
  }
  return left;
}

void mention_unplaced(const std::filesystem::path& file, std::uint64_t weight_bytes) {
  const std::uint64_t others = tensor_bytes(InputFile(file)) - weight_bytes;
  if (others < std::max<std::uint64_t>(weight_bytes / 10, 1 << 20)) return;
  core::warn(
      fmt::format("{} of {} are neither parameters nor buffers, so they stay in memory whatever "
                  "the device map. "
                  "To offload them, export the model without freezing or quantising it",
                  size_text(others), file.string()));
}

}  // namespace

}  // namespace muster::offload

// `torch::save` and a module's `save()` end here. LibTorch would empty the file before it met a
// weight without memory. See Note [Interposing LibTorch].
void torch::jit::ExportModule(const Module& module, const std::string& filename,
                              const ExtraFilesMap& metadata, bool bytecode_format,
                              bool save_mobile_debug_info, bool use_flatbuffer) {
  static auto* const write = muster::core::original<void(const Module&, const std::string&,
                                                         const ExtraFilesMap&, bool, bool, bool)>(
      "_ZN5torch3jit12ExportModuleERKNS0_6ModuleERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaI"
      "cEEERKSt13unordered_mapIS9_S9_St4hashIS9_ESt8equal_toIS9_ESaISt4pairISA_S9_EEEbbb");
  for (const c10::IValue& attribute : module.attributes()) {
    if (attribute.isTensor() && muster::core::provider_of(attribute.toTensor())) {
      std::ignore = attribute.toTensor().storage().data();  // Throws if it is hollow.
    }
  }
  write(module, filename, metadata, bytecode_format, save_mobile_debug_info, use_flatbuffer);
}

torch::jit::Module muster::load_torchscript(const std::filesystem::path& file) {
  const auto reader = std::make_shared<offload::SkippingReader>(file);
  const auto load = [&] {
    const core::HandlerScope scope([&](core::OperatorCall& call) { return reader->claim(call); });
    try {
      return torch::jit::load(reader, c10::Device(c10::kCPU));
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      fail("cannot load {}: {}", file.string(), core::plain_message(error));
    }
  };
  torch::jit::Module module = load();
  reader->require_all_claimed();
  offload::mention_unplaced(file, offload::read_attributes(module, reader->take_claimed()));
  core::trim_cpu_allocator();
  return module;
}
