#include "parallel/context/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "base/fail.h"
#include "parallel/context/context_parallel.h"
#include "parallel/context/ring.h"
#include "parallel/context/row_rules.h"

namespace muster::cp {
namespace {

using OptionalMask = std::optional<at::Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr std::int64_t kPositionsDim = 2;
constexpr const char* kGatherTag = "all-gathering an argument of attention";

// The ring is two operators like LibTorch's fused ones, so that a rank's heads reach it as they
// would those if they are sliced too.
thread_local const Ring* running_ring = nullptr;

std::tuple<at::Tensor, at::Tensor> ring_kernel(const at::Tensor& query, const at::Tensor& key,
                                               const at::Tensor& value, const OptionalMask& mask,
                                               double /*dropout*/) {
  return running_ring->forward({query, key, value, mask.value_or(at::Tensor())});
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> ring_backward_kernel(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const OptionalMask& mask, double /*dropout*/, const at::Tensor& gradient,
    const at::Tensor& output, const at::Tensor& log_sum_exp) {
  return std::tuple_cat(running_ring->backward({query, key, value, mask.value_or(at::Tensor())},
                                               gradient, output, log_sum_exp));
}

struct RingCall : torch::CustomClassHolder {
  Ring ring;

  core::Slicing slicing(const core::Partition& owners) const {
    return {ring.ranks, kPositionsDim, owners, core::SliceAxis::kContext};
  }
  /// Collective. This rank's part, with its last dimension dense, as the kernels need it.
  at::Tensor own(const at::Tensor& tensor, const core::Partition& owners) const {
    const at::Tensor part = core::local_part(tensor, slicing(owners), kGatherTag);
    return part.stride(-1) == 1 ? part : part.contiguous();
  }

  /// Collective. `whole` has the query, the key, the value and the mask.
  c10::Stack operands(const variable_list& whole) const {
    c10::Stack stack = {own(whole[0], ring.queries), own(whole[1], ring.keys),
                        own(whole[2], ring.keys), c10::IValue(), ring.dropout};
    if (at::Tensor mask = whole[3]; mask.defined()) {
      while (mask.dim() < 4) mask = mask.unsqueeze(0);
      stack[3] = mask.size(kPositionsDim) > 1
                     ? core::local_part(mask, slicing(ring.queries), kGatherTag)
                     : core::unsliced(mask, kGatherTag);
    }
    return stack;
  }

  bool takes_part() const { return ring.queries.count_of(ring.ranks->rank()) > 0; }

  void run(const char* name, c10::Stack& stack) const {
    const auto restore = c10::make_scope_exit([] { running_ring = nullptr; });
    running_ring = &ring;
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  }

  /// With the heads of a position side by side.
  at::Tensor sliced(const c10::IValue& part, const core::Partition& owners) const {
    const at::Tensor& local = part.toTensor();
    const std::int64_t vector = local.size(1) * local.size(3);
    return core::make_sliced(local, slicing(owners),
                             {owners.size() * vector, local.size(3), vector, 1});
  }
};

struct RingAttention : torch::autograd::Function<RingAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const OptionalMask& mask, const c10::intrusive_ptr<RingCall>& call) {
    variable_list saved = {query, key, value, mask.value_or(at::Tensor())};
    {
      const core::AxisScope outer_slices(core::SliceAxis::kContext);
      const core::LocalOperators local;
      if (call->ring.dropout > 0) call->ring.seed = next_common_seed(query.device());
      c10::Stack stack = call->operands(saved);
      if (call->takes_part()) {
        call->run("muster::_scaled_dot_product_ring", stack);
      } else {
        const at::Tensor none = query.new_empty({query.size(0), query.size(1), 0, value.size(3)});
        stack = {none, none};
      }
      saved.insert(saved.end(), {call->sliced(stack[0], call->ring.queries), stack[1].toTensor()});
    }
    context->save_for_backward(saved);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return saved[4];
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    if (c10::GradMode::is_enabled()) {
      fail("under context parallelism attention has no second derivative; leave out --cp-size");
    }
    const auto& call = static_cast<RingCall&>(*context->saved_data["call"].toCapsule());
    const Ring& ring = call.ring;
    const variable_list saved = context->get_saved_variables();
    const core::AxisScope outer_slices(core::SliceAxis::kContext);
    const core::LocalOperators local;
    c10::Stack stack = call.operands(saved);
    stack.insert(stack.end(), {call.own(incoming.front(), ring.queries),
                               call.own(saved[4], ring.queries), saved[5]});
    // If not, its empty operands stand for their gradients.
    if (call.takes_part()) call.run("muster::_scaled_dot_product_ring_backward", stack);
    return {call.sliced(stack[0], ring.queries),
            call.sliced(stack[1], ring.keys),
            call.sliced(stack[2], ring.keys),
            {},
            {}};
  }
};

/// False for all that is wrong too, so that LibTorch gives its usual error.
bool fits_ring(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const at::Tensor& mask, double dropout, bool is_causal, bool has_groups) {
  const auto is_like_query = [&](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.numel() > 0 && tensor.size(0) == query.size(0) &&
           tensor.dtype() == query.dtype() && tensor.device() == query.device();
  };
  if (!is_like_query(query) || !is_like_query(key) || !is_like_query(value) ||
      key.sizes().slice(0, 3) != value.sizes().slice(0, 3) || query.size(3) != key.size(3) ||
      (has_groups ? query.size(1) % key.size(1) != 0 : query.size(1) != key.size(1)) ||
      std::isnan(dropout) || dropout < 0 || dropout >= 1) {
    return false;
  }
  return !mask.defined() || (!is_causal && !(mask.requires_grad() && c10::GradMode::is_enabled()) &&
                             (mask.scalar_type() == at::kBool || mask.dtype() == query.dtype()) &&
                             at::is_expandable_to(mask.sizes(), {query.size(0), query.size(1),
                                                                 query.size(2), key.size(2)}));
}

/// Who is to have the queries and the keys. Empty if they are not worth a ring.
std::optional<Ring> ring_for(const at::Tensor& query, const at::Tensor& key) {
  const std::array slices = {core::context_slice_of(query), core::context_slice_of(key)};
  if (!slices[0] && !slices[1]) return std::nullopt;
  core::ProcessGroup& ranks = *(slices[0] ? slices[0] : slices[1])->slicing.group;
  std::array<core::Partition, 2> owners;
  for (std::size_t i = 0; i < owners.size(); ++i) {
    const auto slicing =
        slices.at(i) && slices.at(i)->slicing.dim == kPositionsDim
            ? slices.at(i)->slicing
            : sequence_slicing(ranks, kPositionsDim, (i == 0 ? query : key).size(2));
    if (!slicing) return std::nullopt;
    owners.at(i) = slicing->owners;
  }
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if ((owners[0].count_of(rank) > 0) != (owners[1].count_of(rank) > 0)) return std::nullopt;
  }
  return Ring{&ranks, owners[0], owners[1]};
}

at::Tensor attention_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const OptionalMask& mask, double dropout, bool is_causal,
                            std::optional<double> scale, bool has_groups) {
  const at::Tensor given = mask.value_or(at::Tensor());
  const auto ring = fits_ring(query, key, value, given, dropout, is_causal, has_groups)
                        ? ring_for(query, key)
                        : std::nullopt;
  if (!ring) {
    // Where LibTorch multiplies the scores out, each rank then has those of its own queries.
    for (const at::Tensor* seen : {&key, &value}) {
      const core::AxisScope outer_slices(core::SliceAxis::kContext);
      core::unsliced(*seen, kGatherTag);
    }
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal,
                                                    scale, has_groups);
  }
  const auto call = c10::make_intrusive<RingCall>();
  call->ring = *ring;
  call->ring.is_causal = is_causal;
  call->ring.scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  call->ring.dropout = dropout;
  return RingAttention::apply(query, key, value, given.defined() ? mask : std::nullopt, call);
}

}  // namespace

void install_attention() {
  using Key = c10::DispatchKey;
  // Never destroyed: operators may still run while the process exits.
  static auto* const own =
      new torch::Library(torch::Library::FRAGMENT, "muster", {}, __FILE__, __LINE__);
  const std::string operands =
      "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p";
  own->def(("_scaled_dot_product_ring(" + operands + ") -> (Tensor, Tensor)").c_str());
  own->def(("_scaled_dot_product_ring_backward(" + operands +
            ", Tensor grad_out, Tensor out, Tensor logsumexp) -> (Tensor, Tensor, Tensor)")
               .c_str());
  own->impl("_scaled_dot_product_ring",
            torch::dispatch(Key::CompositeExplicitAutograd, &ring_kernel));
  own->impl("_scaled_dot_product_ring_backward",
            torch::dispatch(Key::CompositeExplicitAutograd, &ring_backward_kernel));

  static auto* const aten =
      new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  // Inference mode goes past autograd's keys.
  for (const Key key :
       {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradPrivateUse1, core::kSlicedKey}) {
    aten->impl("scaled_dot_product_attention", torch::dispatch(key, &attention_kernel));
  }
}

}  // namespace muster::cp
