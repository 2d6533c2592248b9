#include "core/io/pytorch/torch_file.h"

#include <map>

#include "base/fail.h"
#include "core/io/bad_file.h"
#include "core/io/pytorch/state_dict.h"

namespace muster::core::pytorch {
namespace {

bool starts_like_zip(const InputFile& file) {
  return file.read_text(0, kZipSignature.size()) == kZipSignature;
}

bool starts_like_pickle(const InputFile& file) {
  const std::string start = file.read_text(0, 2);
  return start.size() == 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
}

[[noreturn]] void refuse_big_endian(const InputFile& file) {
  fail("{} is from a big-endian machine; load it in Python on this one, and save it again",
       file.path().string());
}

[[noreturn]] void refuse_other_format(const InputFile& file) {
  constexpr std::uint64_t kTarSignatureOffset = 257;
  refuse_stand_ins(file);
  if (file.size() < kZipSignature.size()) refuse_cut_off(file, kZipSignature.size());
  if (file.read_text(kTarSignatureOffset, 5) == "ustar") {
    fail(
        "{} is a tar archive; unpack it, or if PyTorch 0.1 wrote it, load it in Python and save it "
        "again",
        file.path().string());
  }
  fail("{} is neither safetensors nor from torch.save with pickle protocol 2 to 5; check the path",
       file.path().string());
}

WeightFile read_zip_format(const std::shared_ptr<const InputFile>& file) {
  const ZipArchive zip(*file);
  const std::string& folder = zip.top_folder();
  if (!zip.contains(folder + "data.pkl")) {
    fail("{} is a zip file with no data.pkl, so not from torch.save; unpack it, or check the path",
         file->path().string());
  }
  require_little_endian(*file, zip);
  zip.verify(folder + "data.pkl");
  ByteReader input(*file, zip.locate(folder + "data.pkl"));
  const Pickle pickle(input);
  const auto locate = [&](std::string_view key) {
    return zip.locate(fmt::format("{}data/{}", folder, key));
  };
  return {file, list_tensors(file, pickle.root(), locate), zip.checksums()};
}

/// Three pickles: a magic number, the format's version, and facts about the machine.
void check_legacy_preamble(ByteReader& input) {
  constexpr std::string_view kMagicNumber = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  constexpr std::int64_t kVersion = 1001;
  if (Pickle(input).root().text != kMagicNumber || Pickle(input).root().number != kVersion) {
    refuse_other_format(input.file());
  }
  const Pickle machine(input);
  const std::vector<const Value*>& facts = machine.root().items;
  for (std::size_t i = 0; i + 1 < facts.size(); i += 2) {
    if (facts[i]->text == "little_endian" && facts[i + 1]->number == 0) {
      refuse_big_endian(input.file());
    }
  }
}

/// A pickled list of keys, then for each its number of elements and the elements. Only `contents`
/// tells how large an element is. The keys of the result live as long as it does.
std::map<std::string_view, Extent> find_legacy_storages(ByteReader& input, const Pickle& contents) {
  const InputFile& file = input.file();
  std::map<std::string_view, Storage> storages;
  for (const Value& value : contents.values()) {
    if (value.kind != Kind::kExternal) continue;
    const Storage storage = Storage::described_by(file, value);
    storages.emplace(storage.key, storage);
  }
  std::map<std::string_view, Extent> extents;
  const Pickle keys(input);
  for (const Value* key : keys.root().items) {
    const auto found = storages.find(key->text);
    if (found == storages.end()) refuse_damaged(file, "it lists a storage that it does not use");
    const Storage& storage = found->second;
    if (input.number(8) != storage.bytes / c10::elementSize(storage.dtype)) {
      refuse_damaged(file, fmt::format("the storage at byte {} does not have its {} bytes",
                                       input.position(), storage.bytes));
    }
    extents.emplace(storage.key, input.skip(storage.bytes));
  }
  return extents;
}

std::vector<StoredTensor> read_legacy_format(const std::shared_ptr<const InputFile>& file) {
  ByteReader input(*file, {0, file->size()});
  check_legacy_preamble(input);
  const Pickle contents(input);
  const auto extents = find_legacy_storages(input, contents);
  return list_tensors(file, contents.root(), [&](std::string_view key) {
    const auto found = extents.find(key);
    if (found == extents.end()) refuse_damaged(*file, "it lacks a storage that it uses");
    return found->second;
  });
}

}  // namespace

void require_little_endian(const InputFile& file, const ZipArchive& zip) {
  const std::string entry = zip.top_folder() + "byteorder";
  if (!zip.contains(entry)) return;
  ByteReader order(file, zip.locate(entry));
  const std::string_view name = order.text(std::min<std::uint64_t>(order.left(), 8));
  if (name == "big") refuse_big_endian(file);
  if (name != "little") refuse_damaged(file, "its byte order is neither little nor big");
}

bool is_torch_file(const InputFile& file) {
  const std::filesystem::path extension = file.path().extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth" ||
         starts_like_zip(file) || starts_like_pickle(file);
}

WeightFile read_torch_file(const std::shared_ptr<const InputFile>& file) {
  if (starts_like_zip(*file)) return read_zip_format(file);
  if (starts_like_pickle(*file)) return {file, read_legacy_format(file)};
  refuse_other_format(*file);
}

}  // namespace muster::core::pytorch
