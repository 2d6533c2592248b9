#include "core/tensor/dataless/layouts.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <sstream>

#include "core/tensor/operator_call.h"

namespace muster::core {
namespace {

void append_signature(std::string& key, const c10::IValue& value) {
  const auto add = [&](std::int64_t number) {
    key.append(reinterpret_cast<const char*>(&number), sizeof number);
  };
  key += static_cast<char>(value.isTensor() + (2 * value.isList()) + (4 * value.isInt()));
  if (value.isInt()) {
    add(value.toInt());
  } else if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add((tensor.dim() * 512) + (2 * static_cast<std::int64_t>(tensor.scalar_type())) +
        tensor.unsafeGetTensorImpl()->is_wrapped_number());
    std::ranges::for_each(tensor.sizes(), add);
    if (tensor.layout() == at::kStrided) std::ranges::for_each(tensor.strides(), add);
  } else if (value.isList()) {
    add(static_cast<std::int64_t>(value.toListRef().size()));
    for (const c10::IValue& element : value.toListRef()) append_signature(key, element);
  } else if (!value.isNone() && !value.isTensor() && !value.isGenerator()) {
    key += (std::ostringstream() << value).str();
  }
}

std::string signature_of(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  std::string key = op.operator_name().name + "." + op.operator_name().overload_name;
  for (const c10::IValue& argument : arguments) append_signature(key, argument);
  return key;
}

c10::Stack on_meta(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  c10::Stack moved = map_tensors(arguments, [](const at::Tensor& tensor) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    return at::Tensor(
        at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  });
  for (std::size_t i = 0; i < moved.size(); ++i) {
    if (op.schema().arguments()[i].name() == "device") moved[i] = c10::Device(c10::kMeta);
    if (moved[i].isGenerator()) moved[i] = c10::IValue();
  }
  return moved;
}

// The rules are for operators that would take long to run, and have no kernel for `meta`.
using ShapeRule = c10::Stack (*)(const c10::Stack& given);

at::Tensor dense_like(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return {};
  return at::empty_like(value.toTensor(), at::MemoryFormat::Contiguous);
}

at::Tensor statistics(const at::Tensor& input, at::IntArrayRef sizes) {
  return at::empty(sizes, input.options().dtype(at::promoteTypes(input.scalar_type(), at::kFloat)));
}

/// The last argument says which of these gradients are wanted.
c10::Stack wanted_of(const c10::Stack& given, c10::Stack gradients) {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!given.back().toListRef()[i].toBool()) gradients[i] = at::Tensor();
  }
  return gradients;
}

/// Attention's kernels lay their results out as [batch, length, heads, width].
at::Tensor by_position(const at::Tensor& heads) {
  return dense_like(heads.transpose(1, 2)).transpose(1, 2);
}

c10::Stack convolution_rule(const c10::Stack& given) {
  const at::Tensor& input = given[0].toTensor();
  const at::Tensor& weight = given[1].toTensor();
  const auto each = [&](int index) {
    std::vector<std::int64_t> values = given[index].toIntVector();
    values.resize(input.dim() - 2, values.front());
    return values;
  };
  return {at::empty(
      given[6].toBool()
          ? at::native::conv_input_size(input.sizes(), weight.sizes(), each(4), each(7), each(3),
                                        each(5), given[8].toInt())
          : at::native::conv_output_size(input.sizes(), weight.sizes(), each(4), each(3), each(5)),
      input.options())};
}

ShapeRule shape_rule_for(const c10::OperatorHandle& op) {
  using Given = const c10::Stack&;
  static const std::unordered_map<std::string_view, ShapeRule> rules = {
      {"aten::_scaled_dot_product_flash_attention_for_cpu",
       [](Given given) -> c10::Stack {
         const at::Tensor& query = given[0].toTensor();
         return {at::empty_like(query), statistics(query, query.sizes().slice(0, 3))};
       }},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
       [](Given given) -> c10::Stack {
         return {by_position(given[1].toTensor()), by_position(given[2].toTensor()),
                 by_position(given[3].toTensor())};
       }},
      {"aten::embedding",
       [](Given given) -> c10::Stack {
         std::vector<std::int64_t> sizes = given[1].toTensor().sizes().vec();
         sizes.push_back(given[0].toTensor().size(1));
         return {at::empty(sizes, given[0].toTensor().options())};
       }},
      {"aten::embedding_dense_backward",
       [](Given given) -> c10::Stack {
         const at::Tensor& rows = given[0].toTensor();
         return {at::empty({given[2].toInt(), rows.size(-1)}, rows.options())};
       }},
      {"aten::index_select",
       [](Given given) -> c10::Stack {
         const at::Tensor& input = given[0].toTensor();
         std::vector<std::int64_t> sizes = input.sizes().vec();
         if (!sizes.empty()) {
           sizes[at::maybe_wrap_dim(given[1].toInt(), input.dim())] = given[2].toTensor().numel();
         }
         return {at::empty(sizes, input.options())};
       }},
      {"aten::native_dropout",
       [](Given given) -> c10::Stack {
         return {at::empty_like(given[0].toTensor()),
                 at::empty_like(given[0].toTensor(), at::kBool)};
       }},
      {"aten::native_dropout_backward",
       [](Given given) -> c10::Stack { return {at::empty_like(given[0].toTensor())}; }},
      {"aten::native_layer_norm",
       [](Given given) -> c10::Stack {
         const at::Tensor& input = given[0].toTensor();
         std::vector<std::int64_t> sizes = input.sizes().vec();
         std::fill_n(sizes.rbegin(), given[1].toListRef().size(), 1);
         return {dense_like(input), statistics(input, sizes), statistics(input, sizes)};
       }},
      {"aten::native_layer_norm_backward",
       [](Given given) {
         return wanted_of(given,
                          {dense_like(given[1]), dense_like(given[5]), dense_like(given[6])});
       }},
      {"aten::native_batch_norm",
       [](Given given) -> c10::Stack {
         const at::Tensor& input = given[0].toTensor();
         return {at::empty_like(input), statistics(input, {input.size(1)}),
                 statistics(input, {input.size(1)})};
       }},
      {"aten::native_batch_norm_backward",
       [](Given given) {
         return wanted_of(given,
                          {dense_like(given[1]), dense_like(given[2]), dense_like(given[2])});
       }},
      {"aten::convolution", convolution_rule},
      {"aten::convolution_backward", [](Given given) {
         const at::Tensor& gradient = given[0].toTensor();
         return wanted_of(given, {dense_like(given[1]), dense_like(given[2]),
                                  at::empty({gradient.size(1)}, gradient.options())});
       }}};
  const auto found = rules.find(op.operator_name().name);
  return found != rules.end() && op.operator_name().overload_name.empty() ? found->second : nullptr;
}

bool depends_on_values(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

std::optional<ResultLayouts> infer_layouts(const c10::OperatorHandle& op,
                                           const c10::Stack& arguments) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const NoInterception own_operators;
  try {
    c10::Stack stack = on_meta(op, arguments);
    if (const ShapeRule rule = shape_rule_for(op)) return ResultLayouts::of(rule(stack));
    op.callBoxed(stack);
    return ResultLayouts::of(stack);
  } catch (const c10::Error&) {
    return std::nullopt;  // If the call is wrong, the real run says so.
  }
}

}  // namespace

std::optional<ResultLayouts> ResultLayouts::of(const c10::Stack& results) {
  const auto has_tensors = [](const c10::IValue& one) { return one.isTensor() || one.isList(); };
  bool is_plain = std::ranges::any_of(results, has_tensors);
  ResultLayouts layouts;
  at::Tensor placeholder = at::detail::empty_meta({0}, at::kFloat);
  layouts.results = map_tensors(results, [&](const at::Tensor& tensor) {
    is_plain &= tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
                !tensor._is_zerotensor();
    if (is_plain) {
      layouts.tensors.push_back(
          {tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()});
    }
    return placeholder;
  });
  return is_plain ? std::optional(layouts) : std::nullopt;
}

const ResultLayouts* LayoutCache::find(const c10::OperatorHandle& op, const c10::Stack& arguments) {
  const auto [entry, is_new] = known_.try_emplace(signature_of(op, arguments));
  if (is_new) entry->second = infer_layouts(op, arguments);
  return entry->second ? &*entry->second : nullptr;
}

void LayoutCache::remember(const c10::OperatorHandle& op, const c10::Stack& arguments,
                           ResultLayouts layouts) {
  if (!depends_on_values(op)) known_[signature_of(op, arguments)] = std::move(layouts);
}

}  // namespace muster::core
