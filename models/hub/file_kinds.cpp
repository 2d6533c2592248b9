#include "models/hub/file_kinds.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include "base/fail.h"
#include "core/io/pytorch/zip.h"

namespace muster::hub {

namespace fs = std::filesystem;

namespace {

struct Signature {
  std::string_view bytes;
  const char* name;
  const char* preparation = "";
};

constexpr const char* kUnpack = "unpack it";
constexpr const char* kExport = "export it as JSON Lines or CSV";
constexpr std::array kSignatures = {
    Signature{"\x1f\x8b", "compressed by gzip"},
    Signature{"BZh91AY", "compressed by bzip2"},
    Signature{"\xfd\x37zXZ", "compressed by xz"},
    Signature{"\x28\xb5\x2f\xfd", "compressed by Zstandard", kUnpack},
    Signature{"PK\x03\x04", "a zip archive", "unpack it, or export a spreadsheet as CSV"},
    Signature{"\x93NUMPY", "a NumPy array"},
    Signature{"PAR1\x15", "a Parquet file"},
    Signature{"ARROW1", "an Arrow file", kExport},
    Signature{"\xff\xff\xff\xff", "an Arrow file", kExport},
    Signature{"%PDF-", "a PDF file", "save it as plain text"},
    Signature{"\xff\xfe", "UTF-16 text"},
    Signature{"\xfe\xff", "UTF-16 text"}};

std::string lower_extension(const fs::path& file) {
  std::string extension = file.extension().string();
  for (char& letter : extension) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return extension;
}

bool is_tensor_file(const InputFile& file, const std::string& start) {
  const std::string extension = lower_extension(file.path());
  const bool may_be_pickled =
      start.starts_with(core::pytorch::kZipSignature) || start.starts_with('\x80');
  // A Git LFS pointer goes to the reader of tensors, which explains it.
  return extension == ".safetensors" || start.starts_with("version https://git-lfs") ||
         (start.size() > 8 && start.compare(4, 5, std::string("\0\0\0\0{", 5)) == 0) ||
         file.path().string().ends_with(".index.json") ||
         (may_be_pickled && (extension == ".pt" || extension == ".pth" || extension == ".bin"));
}

}  // namespace

DataKind DataKind::of(const fs::path& file) {
  static const std::map<std::string, std::string> records = {
      {".jsonl", "JSON Lines"}, {".ndjson", "JSON Lines"}, {".json", "JSON"},
      {".csv", "a CSV table"},  {".tsv", "a TSV table"},   {".parquet", "a Parquet file"}};
  if (std::error_code absent; fs::is_directory(file, absent)) return {Form::kTensors};
  const InputFile input(file);
  const std::string start = input.read_text(0, std::uint64_t{64} << 10);
  if (is_tensor_file(input, start)) return {Form::kTensors};
  const std::string extension = lower_extension(file);
  if (extension == ".npz") {
    return {Form::kOther, "a NumPy archive", "save its arrays as safetensors"};
  }
  for (const auto& [bytes, title, step] : kSignatures) {
    if (start.starts_with(bytes)) return {*step == 0 ? Form::kRecords : Form::kOther, title, step};
  }
  if (records.contains(extension)) return {Form::kRecords, records.at(extension)};
  if (start.find('\0') != std::string::npos) {
    return {Form::kOther, "binary data", "save it as UTF-8 text, or its ids as a .npy file"};
  }
  if (start.starts_with("{\"") && extension != ".txt") return {Form::kRecords, "JSON"};
  return {Form::kPlainText, "text"};
}

void refuse_other_model_formats(const fs::path& file) {
  const std::string extension = lower_extension(file);
  if (extension == ".safetensors" || extension == ".json" ||
      file.filename() == "pytorch_model.bin") {
    fail("{} is only a part of a model; give --model its folder", file.string());
  }
  const char* format = nullptr;
  if (extension == ".gguf") format = "a GGUF file";
  if (extension == ".onnx") format = "an ONNX file";
  if (format == nullptr) return;
  fail(
      "{} is {}, which this program cannot run; give --model a folder from save_pretrained(), or a "
      "file from torch.export.save() or torch.jit.save()",
      file.string(), format);
}

}  // namespace muster::hub
