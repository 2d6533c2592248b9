#include "core/io/pytorch/globals.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/fail.h"
#include "base/text.h"

namespace muster::core::pytorch {
namespace {

using Dtype = c10::ScalarType;

constexpr std::array kRoles = std::to_array<std::pair<std::string_view, Role>>({
    {"collections.OrderedDict", Role::kOrderedDict},
    {"torch._utils._rebuild_tensor", Role::kTensor},
    {"torch._utils._rebuild_tensor_v2", Role::kTensor},
    {"torch._utils._rebuild_tensor_v3", Role::kTensorWithDtype},
    {"torch._utils._rebuild_parameter", Role::kWrapper},
    {"torch._utils._rebuild_parameter_with_state", Role::kWrapper},
    {"torch._utils._rebuild_device_tensor_from_cpu_tensor", Role::kWrapper},
    {"torch.nn.parameter.Parameter", Role::kWrapper},
    {"torch.Tensor", Role::kWrapper},
    {"torch._tensor._rebuild_from_type_v2", Role::kTensorWithAttributes},
    {"torch.Size", Role::kOther},
    {"torch.device", Role::kOther},
    {"collections.Counter", Role::kOther},
    {"torch.serialization._get_layout", Role::kOther},
    // Protocol 2 has Python 2's name for the module.
    {"__builtin__.complex", Role::kOther},
    {"builtins.complex", Role::kOther},
    {"__builtin__.bytearray", Role::kOther},
    {"builtins.bytearray", Role::kOther},
    // How the older protocols spell bytes and sets.
    {"_codecs.encode", Role::kOther},
    {"__builtin__.bytes", Role::kOther},
    {"__builtin__.set", Role::kOther},
    {"builtins.set", Role::kOther},
});

struct DtypeNames {
  Dtype dtype;
  std::string_view name;
  /// The newer types have no class of storage.
  std::string_view storage{};
};

constexpr std::array kDtypeNames = std::to_array<DtypeNames>({
    {Dtype::Bool, "bool", "BoolStorage"},
    {Dtype::Byte, "uint8", "ByteStorage"},
    {Dtype::Char, "int8", "CharStorage"},
    {Dtype::Short, "int16", "ShortStorage"},
    {Dtype::Int, "int32", "IntStorage"},
    {Dtype::Long, "int64", "LongStorage"},
    {Dtype::Half, "float16", "HalfStorage"},
    {Dtype::BFloat16, "bfloat16", "BFloat16Storage"},
    {Dtype::Float, "float32", "FloatStorage"},
    {Dtype::Double, "float64", "DoubleStorage"},
    {Dtype::ComplexFloat, "complex64", "ComplexFloatStorage"},
    {Dtype::ComplexDouble, "complex128", "ComplexDoubleStorage"},
    {Dtype::ComplexHalf, "complex32"},
    {Dtype::UInt16, "uint16"},
    {Dtype::UInt32, "uint32"},
    {Dtype::UInt64, "uint64"},
    {Dtype::Float8_e4m3fn, "float8_e4m3fn"},
    {Dtype::Float8_e4m3fnuz, "float8_e4m3fnuz"},
    {Dtype::Float8_e5m2, "float8_e5m2"},
    {Dtype::Float8_e5m2fnuz, "float8_e5m2fnuz"},
    {Dtype::Float8_e8m0fnu, "float8_e8m0fnu"},
});

std::string_view remedy_for(std::string_view name) {
  if (name == "torch._utils._rebuild_sparse_tensor") return "Save sparse tensors with to_dense()";
  if (name == "torch._utils._rebuild_qtensor") return "Save quantised tensors with dequantize()";
  if (name == "torch._utils._rebuild_meta_tensor_no_storage") {
    return "A tensor on the meta device has no values; load the weights before you save them";
  }
  if (name.starts_with("torch.float") || name.starts_with("torch.bits")) {
    return "Convert the tensors of this type to another";
  }
  return "If the file holds a whole model or a trainer's state, save the weights alone, with "
         "torch.save(model.state_dict(), path)";
}

constexpr std::size_t kLongestNameShown = 200;

}  // namespace

Global look_up_global(const InputFile& file, std::string_view name) {
  for (const auto& [known, role] : kRoles) {
    if (name == known) return {role};
  }
  if (name.starts_with("__torch__.") && !name.starts_with("__torch__.torch.classes.")) {
    return {Role::kModule};
  }
  // These give the types of TorchScript's lists and dicts, which are no weights of a module.
  if (name.starts_with("torch.jit._pickle.")) return {Role::kOther};
  if (name == "torch.storage.UntypedStorage") return {Role::kStorage, Dtype::Byte};
  const std::size_t dot = name.rfind('.');
  const std::string_view scope = name.substr(0, dot);
  const std::string_view last = name.substr(dot + 1);
  if ((scope == "torch" || scope == "torch.cuda") && !last.empty()) {
    for (const DtypeNames& known : kDtypeNames) {
      if (last == known.name) return {Role::kDtype, known.dtype};
      if (last == known.storage) return {Role::kStorage, known.dtype};
    }
  }
  fail("{} needs Python's {}, but Muster reads only tensors and plain data, and runs nothing. {}",
       file.path().string(), printable(name.substr(0, kLongestNameShown)), remedy_for(name));
}

}  // namespace muster::core::pytorch
