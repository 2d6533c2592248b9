#include "core/io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "core/io/bad_file.h"
#include "core/text.h"

namespace muster::core {
namespace {

using nlohmann::json;
using enum c10::ScalarType;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::string_view kMetadataKey = "__metadata__";

using DtypeName = std::pair<std::string_view, c10::ScalarType>;
constexpr std::array kDtypes = std::to_array<DtypeName>({{"BOOL", Bool},
                                                         {"U8", Byte},
                                                         {"I8", Char},
                                                         {"U16", UInt16},
                                                         {"I16", Short},
                                                         {"U32", UInt32},
                                                         {"I32", Int},
                                                         {"U64", UInt64},
                                                         {"I64", Long},
                                                         {"F8_E4M3", Float8_e4m3fn},
                                                         {"F8_E5M2", Float8_e5m2},
                                                         {"F8_E8M0", Float8_e8m0fnu},
                                                         {"F16", Half},
                                                         {"BF16", BFloat16},
                                                         {"F32", Float},
                                                         {"F64", Double},
                                                         {"C64", ComplexFloat}});

std::uint64_t header_length(const InputFile& file) {
  const std::string start = file.read_text(0, kLengthBytes + 1);
  if (start.size() <= kLengthBytes) refuse_cut_off(file, kLengthBytes + 1);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  const bool is_too_long = length > kLargestJsonBytes;
  if (is_too_long && start.back() == '{' && length <= file.size() - kLengthBytes) {
    fail("{} has a header of {} bytes, more than {}; save its tensors in several files",
         file.path().string(), length, kLargestJsonBytes);
  }
  if (is_too_long || start.back() != '{') {
    refuse_stand_ins(file);
    fail("{} is not a safetensors file; check the path", file.path().string());
  }
  if (kLengthBytes + length > file.size()) refuse_cut_off(file, kLengthBytes + length);
  return length;
}

/// Empty unless `entry[key]` is a list of whole numbers that fit a signed size.
std::optional<std::vector<std::int64_t>> sizes_at(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<std::int64_t> sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || size.get<std::int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

/// The offset in the result is from the start of the data.
StoredTensor parse_entry(const std::shared_ptr<const InputFile>& file, const std::string& name,
                         const json& entry) {
  const auto shape = sizes_at(entry, "shape");
  const auto offsets = sizes_at(entry, "data_offsets");
  const auto dtype = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || dtype == entry.end() || !dtype->is_string()) {
    refuse_damaged(*file, fmt::format("'{}' lacks a valid dtype, shape or data_offsets", name));
  }
  if (shape->size() > kMaxDimensions) {
    fail("'{}' in {} has {} dimensions, more than {}; reshape it and save it again", name,
         file->path().string(), shape->size(), kMaxDimensions);
  }
  const auto& dtype_name = dtype->get_ref<const std::string&>();
  const auto* known = std::ranges::find(kDtypes, dtype_name, &DtypeName::first);
  if (known == kDtypes.end()) {
    fail("'{}' in {} has the type {}, which Muster cannot read; save it in another", name,
         file->path().string(), dtype_name);
  }
  TensorSpec spec{name, known->second, *shape};
  const std::int64_t stored = offsets->back() - offsets->front();
  if (spec.overflows() || std::cmp_not_equal(stored, spec.bytes())) {
    refuse_damaged(*file, fmt::format("'{}' is {} {} but takes {} bytes", name,
                                      dtype_text(spec.dtype), shape_text(spec.shape), stored));
  }
  return {std::move(spec), file, static_cast<std::uint64_t>(offsets->front())};
}

}  // namespace

bool starts_like_safetensors(const InputFile& file) {
  return file.read_text(kLengthBytes, 1) == "{";
}

std::vector<StoredTensor> read_header(const std::shared_ptr<const InputFile>& file) {
  const std::uint64_t length = header_length(*file);
  const std::string text = file->read_text(kLengthBytes, length);
  if (const auto excess = json_excess(text, kWeightsJsonLimits)) {
    refuse_damaged(*file, "its header " + *excess);
  }
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) refuse_damaged(*file, "its header is not valid JSON");
  if (header.size() - header.count(kMetadataKey) > kMaxTensors) {
    fail("{} holds more than {} tensors; save them in several files", file->path().string(),
         kMaxTensors);
  }

  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) tensors.push_back(parse_entry(file, name, entry));
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.offset, tensor.spec.bytes());
  });
  std::uint64_t end = kLengthBytes + length;
  for (StoredTensor& tensor : tensors) {
    tensor.offset += kLengthBytes + length;
    if (tensor.offset != end) {
      refuse_damaged(*file,
                     fmt::format("'{}' does not follow the tensor before it", tensor.spec.name));
    }
    end += tensor.spec.bytes();
  }
  if (end > file->size()) refuse_cut_off(*file, end);
  if (end < file->size()) {
    refuse_damaged(*file, fmt::format("{} bytes follow its last tensor", file->size() - end));
  }
  return tensors;
}

std::string make_header(const std::vector<TensorSpec>& tensors) {
  // Transformers refuses files that lack this.
  json header = {{kMetadataKey, {{"format", "pt"}}}};
  std::uint64_t offset = 0;
  for (const TensorSpec& spec : tensors) {
    const auto* known = std::ranges::find(kDtypes, spec.dtype, &DtypeName::second);
    if (known == kDtypes.end()) {
      fail("cannot save '{}': safetensors has no {}; convert the tensor first", spec.name,
           dtype_text(spec.dtype));
    }
    if (spec.name == kMetadataKey) {
      fail("safetensors reserves the name '{}'; use another", spec.name);
    }
    header[spec.name] = {{"dtype", known->first},
                         {"shape", spec.shape},
                         {"data_offsets", {offset, offset + spec.bytes()}}};
    offset += spec.bytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::type_error& error) {
    fail("cannot save a tensor whose name is not UTF-8: {}", error.what());
  }
  // Readers that map the file want the data aligned.
  text.append(-text.size() % kLengthBytes, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

}  // namespace muster::core
