// The public process groups, with their differentiable collectives, and the device mesh.

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/ranges.h>
#include <muster/process_group.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "base/fail.h"
#include "core/autograd/backward_hooks.h"
#include "core/autograd/engine.h"
#include "core/comm/agreement.h"
#include "core/comm/mesh.h"
#include "core/io/stored_tensor.h"
#include "core/layout/sliced_tensor.h"
#include "core/text.h"

namespace muster {
namespace {

using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

/// A collective is linear, and its adjoint is another, which is differentiable in turn.
struct LinearMap : torch::CustomClassHolder {
  LinearMap(TensorFunction map, TensorFunction its_adjoint)
      : forward(std::move(map)), adjoint(std::move(its_adjoint)) {}

  TensorFunction forward;
  TensorFunction adjoint;
};

struct CollectiveFunction : torch::autograd::Function<CollectiveFunction> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<LinearMap>& map) {
    context->saved_data["map"] = c10::IValue::make_capsule(map);
    // Autograd would not let the program change a view that is made here.
    return map->forward(core::unsliced(input, "all-gathering the argument of a collective"))
        .variable_data();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const auto& map = static_cast<LinearMap&>(*context->saved_data["map"].toCapsule());
    return {map.adjoint(incoming.front()), {}};
  }
};

at::Tensor run_differentiably(const char* function, const at::Tensor& input, TensorFunction forward,
                              TensorFunction adjoint) {
  if (!input.defined()) fail("{}() was given an undefined tensor", function);
  at::Tensor result = CollectiveFunction::apply(
      input, c10::make_intrusive<LinearMap>(std::move(forward), std::move(adjoint)));
  core::mark_as_collective(result);
  return result;
}

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled();
}

/// Ranks must agree on whether a call has a backward pass, and on whether it is one.
std::string tag_for(const std::string& call, const at::Tensor& tensor) {
  if (core::in_backward_pass()) return call + " in a backward pass";
  return needs_gradient(tensor) ? call + " with a gradient" : call;
}

/// A rank that gives only a placeholder must take part in the backward pass too.
at::Tensor in_graph_if(bool others_are, const at::Tensor& tensor) {
  return others_are && !tensor.requires_grad() ? tensor.detach().requires_grad_() : tensor;
}

at::Tensor dense_copy(const at::Tensor& tensor) {
  return tensor.to_dense().clone(at::MemoryFormat::Contiguous);
}

void refuse_gradient(const at::Tensor& tensor, const char* subject) {
  if (!needs_gradient(tensor)) return;
  fail("{} has no gradient, but the tensor needs one; detach() it first", subject);
}

void require_gradient_of(Reduction reduction, const at::Tensor& tensor) {
  if (reduction == Reduction::kMin || reduction == Reduction::kMax) {
    refuse_gradient(tensor, "a minimum or a maximum over ranks");
  }
}

std::int64_t dimension_of(const char* function, const at::Tensor& tensor, std::int64_t dim) {
  if (!tensor.defined()) fail("{}() was given an undefined tensor", function);
  if (-tensor.dim() <= dim && dim < tensor.dim()) return dim < 0 ? dim + tensor.dim() : dim;
  fail("{}() works along dimension {}, which a tensor of shape {} lacks", function, dim,
       core::shape_text(tensor.sizes()));
}

std::int64_t equal_part(const char* function, const at::Tensor& tensor, std::int64_t dim,
                        int ranks) {
  if (tensor.size(dim) % ranks == 0) return tensor.size(dim) / ranks;
  fail("{}() cannot divide dimension {} of the shape {} among {} ranks; pad it to a multiple of {}",
       function, dim, core::shape_text(tensor.sizes()), ranks, ranks);
}

core::Mesh mesh_of(core::ProcessGroup& ranks, const std::vector<DeviceMesh::Axis>& axes) {
  std::vector<core::Mesh::Axis> own;
  own.reserve(axes.size());
  for (const auto& [name, size] : axes) own.push_back({name, size});
  return {ranks, std::move(own)};
}

/// The type, whether it is on the CPU, the number of dimensions, and the sizes.
constexpr std::int64_t kSentFacts = 3 + core::kMaxDimensions;

}  // namespace

int ProcessGroup::rank() const { return group_->rank(); }
int ProcessGroup::size() const { return group_->size(); }
const std::vector<int>& ProcessGroup::ranks() const { return group_->members().ranks; }

ProcessGroup ProcessGroup::split(int color, int key) const {
  return ProcessGroup(group_->split(color, key));
}

void ProcessGroup::barrier() const { group_->run(core::barrier("barrier()")); }

at::Tensor ProcessGroup::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  require_gradient_of(reduction, tensor);
  return run_differentiably(
      "all_reduce", tensor,
      [group = group_, reduction, tag = tag_for("all_reduce()", tensor)](const at::Tensor& own) {
        at::Tensor result = dense_copy(own);
        group->run_in_stream(core::all_reduce(tag, result, reduction));
        return result;
      },
      [*this, reduction](const at::Tensor& gradient) { return all_reduce(gradient, reduction); });
}

at::Tensor ProcessGroup::all_gather(const at::Tensor& tensor, std::int64_t dim) const {
  dim = dimension_of("all_gather", tensor, dim);
  return run_differentiably(
      "all_gather", tensor,
      [group = group_, dim,
       tag = tag_for(fmt::format("all_gather() along {}", dim), tensor)](const at::Tensor& own) {
        std::vector<std::int64_t> sizes = own.sizes().vec();
        sizes.insert(sizes.begin(), group->size());
        const at::Tensor all = at::empty(sizes, own.options());
        all[group->rank()].copy_(own);
        group->run_in_stream(core::all_gather(tag, all));
        return all.movedim(0, dim).flatten(dim, dim + 1);
      },
      [*this, dim](const at::Tensor& gradient) { return reduce_scatter(gradient, dim); });
}

at::Tensor ProcessGroup::reduce_scatter(const at::Tensor& tensor, std::int64_t dim,
                                        Reduction reduction) const {
  require_gradient_of(reduction, tensor);
  dim = dimension_of("reduce_scatter", tensor, dim);
  const std::int64_t each = equal_part("reduce_scatter", tensor, dim, size());
  return run_differentiably(
      "reduce_scatter", tensor,
      [group = group_, dim, each, reduction,
       tag =
           tag_for(fmt::format("reduce_scatter() along {}", dim), tensor)](const at::Tensor& own) {
        const at::Tensor parts =
            dense_copy(own.unflatten(dim, {group->size(), each}).movedim(dim, 0));
        at::Tensor result = at::empty(parts.sizes().slice(1), parts.options());
        group->run_in_stream(core::reduce_scatter(tag, parts, result, reduction));
        return result;
      },
      [*this, dim, reduction](const at::Tensor& gradient) {
        return all_gather(reduction == Reduction::kMean ? gradient / size() : gradient, dim);
      });
}

at::Tensor ProcessGroup::broadcast(const at::Tensor& tensor, int source) const {
  if (!tensor.defined()) fail("broadcast() was given an undefined tensor");
  std::vector<std::uint8_t> has_gradient = {static_cast<std::uint8_t>(needs_gradient(tensor))};
  if (tensor.is_floating_point() || tensor.is_complex()) {
    core::any_rank(*group_, "broadcast()", has_gradient);
  }
  const at::Tensor input = in_graph_if(has_gradient.front() != 0, tensor);
  return run_differentiably(
      "broadcast", input,
      [group = group_, source, tag = tag_for("broadcast()", input)](const at::Tensor& own) {
        at::Tensor result = dense_copy(own);
        group->run_in_stream(core::broadcast(tag, result, source));
        return result;
      },
      [*this, source](const at::Tensor& gradient) {
        // The others stay in the graph, since a second derivative is collective too.
        const at::Tensor sum = all_reduce(gradient);
        return sum.masked_fill(at::scalar_tensor(rank() != source, sum.options().dtype(at::kBool)),
                               0);
      });
}

at::Tensor ProcessGroup::all_to_all(const at::Tensor& tensor) const {
  const std::int64_t each =
      equal_part("all_to_all", tensor, dimension_of("all_to_all", tensor, 0), size());
  return all_to_all(tensor, std::vector<std::int64_t>(size(), each));
}

at::Tensor ProcessGroup::all_to_all(const at::Tensor& tensor, const std::vector<std::int64_t>& rows,
                                    std::vector<std::int64_t>* received) const {
  dimension_of("all_to_all", tensor, 0);
  if (std::ssize(rows) != size() || std::ranges::min(rows) < 0 ||
      std::accumulate(rows.begin(), rows.end(), std::int64_t{0}) != tensor.size(0)) {
    fail(
        "all_to_all() was given the row counts {} for {} rows and {} ranks; it needs a count for "
        "each rank, and they must add up to the rows",
        rows, tensor.size(0), size());
  }
  const std::string call =
      fmt::format("all_to_all() of rows of shape {}", core::shape_text(tensor.sizes().slice(1)));
  std::vector<std::size_t> numbers(rows.begin(), rows.end());
  numbers.push_back(needs_gradient(tensor) ? 1 : 0);
  auto by_receiver = core::gather_numbers(*group_, call, numbers);
  const at::Tensor input = in_graph_if(std::ranges::max(by_receiver.back()) != 0, tensor);
  by_receiver.pop_back();
  const std::vector<std::int64_t> incoming(by_receiver[rank()].begin(), by_receiver[rank()].end());
  if (received != nullptr) *received = incoming;
  return run_differentiably(
      "all_to_all", input,
      [group = group_, tag = tag_for(call, input), by_receiver, incoming](const at::Tensor& own) {
        std::vector<std::int64_t> sizes = own.sizes().vec();
        sizes.front() = 1;
        std::vector<std::int64_t> counts;
        for (int from = 0; from < group->size(); ++from) {
          for (const std::vector<std::size_t>& senders : by_receiver) {
            counts.push_back(static_cast<std::int64_t>(senders[from]) *
                             c10::multiply_integers(sizes));
          }
        }
        sizes.front() = std::accumulate(incoming.begin(), incoming.end(), std::int64_t{0});
        at::Tensor result = at::empty(sizes, own.options());
        group->run_in_stream(core::all_to_all(tag, dense_copy(own), result, std::move(counts)));
        return result;
      },
      [*this, incoming](const at::Tensor& gradient) { return all_to_all(gradient, incoming); });
}

void ProcessGroup::send(const at::Tensor& tensor, int destination) const {
  if (!tensor.defined()) fail("send() was given an undefined tensor");
  refuse_gradient(tensor, "send()");
  const at::Tensor data =
      dense_copy(core::unsliced(tensor, "all-gathering a tensor to send").detach());
  std::vector<std::int64_t> facts = {static_cast<std::int64_t>(data.scalar_type()),
                                     data.is_cpu() ? 1 : 0, data.dim()};
  facts.insert(facts.end(), data.sizes().begin(), data.sizes().end());
  if (std::ssize(facts) > kSentFacts) {
    fail("send() takes tensors of up to {} dimensions, and not {}", core::kMaxDimensions,
         data.dim());
  }
  facts.resize(kSentFacts);
  group_->send("send()", at::from_blob(facts.data(), {kSentFacts}, at::kLong), destination).wait();
  group_->send("send()", data, destination).wait();
}

at::Tensor ProcessGroup::receive(int source) const {
  std::vector<std::int64_t> facts(kSentFacts);
  group_->receive("send()", at::from_blob(facts.data(), {kSentFacts}, at::kLong), source).wait();
  at::Tensor data = at::empty(at::IntArrayRef(facts).slice(3, facts[2]),
                              at::device(facts[1] != 0 ? c10::Device(c10::kCPU) : group_->device())
                                  .dtype(static_cast<at::ScalarType>(facts[0])));
  group_->receive("send()", data, source).wait();
  return data;
}

DeviceMesh::DeviceMesh(ProcessGroup ranks, std::vector<Axis> axes)
    : ranks_(ranks), axes_(std::move(axes)) {
  mesh_of(*ranks_.group_, axes_);
}

ProcessGroup DeviceMesh::group_along(const std::vector<std::string>& axes) const {
  return ProcessGroup(mesh_of(*ranks_.group_, axes_).group({axes.begin(), axes.end()}));
}

}  // namespace muster
