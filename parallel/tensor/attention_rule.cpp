// LibTorch's fused attention kernels, forward and backward, on each rank's heads.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <mutex>

#include "core/text.h"
#include "parallel/tensor/own_rules.h"

namespace muster::tp {
namespace {

/// Arguments are [batch, heads, length, width].
constexpr std::int64_t kHeadsDim = 1;

/// The rank of each key head, if each has its whole group of query heads with it.
std::optional<core::Slicing> key_slicing(const core::Slicing& queries, std::int64_t key_heads) {
  const std::int64_t group = queries.owners.size() / key_heads;
  core::Slicing keys{queries.group, kHeadsDim, {}};
  for (std::int64_t head = 0; head < key_heads; ++head) {
    keys.owners.append(1, queries.owners.run_at(head * group).owner);
  }
  return keys.owners.scaled(group) == queries.owners ? std::optional(keys) : std::nullopt;
}

void mention_cut_heads(const core::ProcessGroup& group, const at::Tensor& query) {
  static std::once_flag once;
  if (group.members().ranks[group.rank()] != 0) return;
  std::call_once(once, [&] {
    core::warn(fmt::format(
        "the tensor-parallel plan cuts through attention heads, so they are all-gathered, which is "
        "slower; set head_width = {} in the model's ParallelPlan",
        query.size(-1)));
  });
}

/// The order in memory that the kernel gives a result. It must not depend on a rank's head count.
std::vector<std::int64_t> result_strides(const at::Tensor& like, at::IntArrayRef sizes) {
  if (!like.is_cpu()) {
    return sizes.size() == 4 ? at::infer_dense_strides(sizes, like.strides())
                             : std::vector<std::int64_t>();
  }
  // The heads of a position lie side by side.
  const std::int64_t width = sizes.size() == 4 ? sizes[3] : 1;
  std::vector<std::int64_t> strides = {sizes[1] * sizes[2] * width, width, sizes[1] * width, 1};
  strides.resize(sizes.size());
  return strides;
}

}  // namespace

bool attention_rule(core::OperatorCall& call) {
  const c10::FunctionSchema& schema = call.op().schema();
  c10::Stack arguments(call.arguments().begin(), call.arguments().end());
  const auto argument = [&](const char* name) {
    return arguments.at(schema.argumentIndexWithName(name).value());
  };
  const at::Tensor query = argument("query").toTensor();
  const at::Tensor key = argument("key").toTensor();
  // A kernel's own dropout would draw differently for each number of heads.
  if (query.dim() != 4 || key.dim() != 4 || key.numel() == 0 ||
      query.size(kHeadsDim) % key.size(kHeadsDim) != 0 || argument("dropout_p").toDouble() != 0) {
    return false;
  }
  const auto slice = rules::activation_slice(query);
  const auto keys = slice && slice->slicing.dim == kHeadsDim
                        ? key_slicing(slice->slicing, key.size(kHeadsDim))
                        : std::nullopt;
  if (!keys) {
    const auto values = core::SlicedStorage::of(argument("value").toTensor());
    if (values && !core::slice_of(argument("value").toTensor())) {
      mention_cut_heads(values->group(), query);
    }
    return false;
  }
  const core::Slicing& queries = slice->slicing;

  // The kernels divide by the number of heads, so a rank that has none computes one for nothing.
  const bool has_no_heads = queries.own_count() == 0;
  const std::string tag = rules::gather_tag(call);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const at::Tensor tensor = arguments[i].toTensor();
    const std::string& name = schema.arguments()[i].name();
    const bool is_key = name == "key" || name == "value";
    // A mask may leave out leading dimensions.
    const std::int64_t dim = name.starts_with("attn_") ? tensor.dim() - 3 : kHeadsDim;
    if (tensor.dim() < 3 || (!is_key && tensor.size(dim) != query.size(kHeadsDim))) {
      arguments[i] = core::unsliced(tensor, tag);
      continue;
    }
    at::Tensor part = core::local_part(tensor, (is_key ? *keys : queries).along(dim), tag);
    if (has_no_heads) {
      std::vector<std::int64_t> sizes = part.sizes().vec();
      sizes[dim] = 1;
      part = at::zeros(sizes, part.options());
    }
    arguments[i] = part;
  }
  const at::Tensor value = call.arguments()[*schema.argumentIndexWithName("value")].toTensor();
  c10::Stack results = rules::run_on(call, std::move(arguments));

  // Forward, the output and the log-sum-exp. Backward, the gradients of the first arguments.
  const bool is_backward = call.name().ends_with("_backward");
  for (std::size_t i = 0; i < (is_backward ? results.size() : 2); ++i) {
    at::Tensor local = results[i].toTensor();
    if (!local.defined() || local.dim() < 3) continue;
    const bool is_key = is_backward && (i == 1 || i == 2);
    const core::Slicing& slicing = is_key ? *keys : queries;
    if (has_no_heads) local = local.narrow(kHeadsDim, 0, 0);
    std::vector<std::int64_t> sizes = local.sizes().vec();
    sizes[kHeadsDim] = slicing.owners.size();
    const at::Tensor& of_keys = i == 1 ? key : value;
    const bool is_plain = i == 3 || (!is_backward && i == 1 && !query.is_cpu());
    results[i] = core::make_sliced(
        local, slicing,
        is_plain ? std::vector<std::int64_t>() : result_strides(is_key ? of_keys : query, sizes));
  }
  call.answer(std::move(results));
  return true;
}

}  // namespace muster::tp
