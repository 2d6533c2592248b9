#include "parallel/context/ring.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/logaddexp.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/format.h>

#include <limits>

#include "core/mixed_seed.h"
#include "parallel/context/blocks.h"

namespace muster::cp {
namespace {

constexpr double kUnseen = -std::numeric_limits<double>::infinity();
/// The side of a block whose scores are all held.
constexpr std::int64_t kMaxUnfusedLength = 1024;

/// Neighbouring positions of one rank.
struct Chunk {
  core::Range positions;
  /// Where they start among that rank's own.
  std::int64_t offset = 0;

  at::Tensor in(const at::Tensor& own) const { return own.narrow(2, offset, positions.count); }
};

std::vector<Chunk> chunks_of(const core::Partition& owners, int rank, std::int64_t longest) {
  std::vector<Chunk> chunks;
  std::int64_t offset = 0;
  for (const core::Range& range : owners.ranges_of(rank)) {
    for (std::int64_t first = range.first; first < range.end(); first += longest) {
      chunks.push_back({range.overlap({first, longest}), offset});
      offset += chunks.back().positions.count;
    }
  }
  return chunks;
}

/// One rank's keys and values, or their gradients, in one buffer.
struct KeyBuffer {
  at::Tensor flat;
  at::Tensor key;
  at::Tensor value;
};

/// One pass round the ring. At turn t, a rank has the keys of the member t places before it.
class Round {
 public:
  Round(const Ring& ring, const Ring::Operands& own) : ring_(ring), own_(own) {
    for (int rank = 0; rank < ring.ranks->size(); ++rank) {
      if (rank == ring.ranks->rank()) place_ = turns();
      if (ring.keys.count_of(rank) > 0) members_.push_back(rank);
    }
  }

  int turns() const { return static_cast<int>(members_.size()); }

  /// With no values yet.
  KeyBuffer buffer_for(int turn, at::ScalarType dtype) const {
    const std::int64_t length = ring_.keys.count_of(member(-turn));
    const std::int64_t vectors = own_.key.size(0) * own_.key.size(1) * length;
    const std::int64_t key_elements = vectors * own_.key.size(3);
    const at::Tensor flat =
        ring_.ranks->allocate(key_elements + (vectors * own_.value.size(3)), dtype);
    const auto shaped = [&](const at::Tensor& part) {
      return part.view({own_.key.size(0), own_.key.size(1), length, -1});
    };
    return {flat, shaped(flat.slice(0, 0, key_elements)), shaped(flat.slice(0, key_elements))};
  }

  /// Sends `held` to the next member, and fills `next` from the one before.
  core::Work pass_on(const char* what, const KeyBuffer& held, const KeyBuffer& next) const {
    const std::string tag = fmt::format("passing {} round the ring", what);
    // All ranks start their two links in one order: those that leave an even place come first.
    const auto order = [](int from) { return std::pair(from % 2, from); };
    const bool sends_first = order(place_) < order((place_ + turns() - 1) % turns());
    const auto start = [&](bool sends) {
      return sends ? ring_.ranks->send(tag, held.flat, member(1))
                   : ring_.ranks->receive(tag, next.flat, member(-1));
    };
    core::Work first = start(sends_first);
    return std::move(first).with(start(!sends_first));
  }

  /// Calls `body(turn, keys)` for each turn, while the next turn's keys are on their way.
  template <typename Body>
  void go_round(const Body& body) const {
    KeyBuffer held = buffer_for(0, own_.key.scalar_type());
    held.key.copy_(own_.key);
    held.value.copy_(own_.value);
    for (int turn = 0; turn + 1 < turns(); ++turn) {
      const KeyBuffer next = buffer_for(turn + 1, own_.key.scalar_type());
      core::Work passing = pass_on("keys", held, next);
      body(turn, held);
      passing.wait();
      held = next;
    }
    body(turns() - 1, held);
  }

  /// Calls `visit(block, queries, keys)` for each pair of chunks in which a query may see a key.
  template <typename Visit>
  void for_each_block(int turn, const KeyBuffer& held, const Visit& visit) const {
    const AttentionBlock like{own_.query, held.key, held.value, own_.mask, false, 1, ring_.dropout};
    const std::int64_t longest = like.has_fused_kernel()
                                     ? std::max(ring_.queries.size(), ring_.keys.size())
                                     : kMaxUnfusedLength;
    for (const Chunk& queries : chunks_of(ring_.queries, member(0), longest)) {
      for (const Chunk& keys : chunks_of(ring_.keys, member(-turn), longest)) {
        AttentionBlock block{.query = queries.in(own_.query),
                             .key = keys.in(held.key),
                             .value = keys.in(held.value),
                             .scale = ring_.scale,
                             .dropout = ring_.dropout,
                             .seed = core::mixed_seed(
                                 {ring_.seed, static_cast<std::uint64_t>(queries.positions.first),
                                  static_cast<std::uint64_t>(keys.positions.first)})};
        if (apply_mask(block, queries, keys.positions)) visit(block, queries, keys);
      }
    }
  }

 private:
  /// So many places after this rank.
  int member(int places) const { return members_[(place_ + places + turns()) % turns()]; }

  /// Returns false if it is known that the block is all hidden.
  bool apply_mask(AttentionBlock& block, const Chunk& queries, core::Range keys) const {
    const core::Range rows = queries.positions;
    at::Tensor mask = own_.mask;
    if (mask.defined()) {
      if (mask.size(2) > 1) mask = queries.in(mask);
      mask = mask.expand({-1, -1, -1, ring_.keys.size()}).narrow(3, keys.first, keys.count);
    } else if (ring_.is_causal && keys.end() - 1 > rows.first) {
      if (keys.first >= rows.end()) return false;
      block.is_causal = keys.first == rows.first && keys.count == rows.count;
      if (block.is_causal) return true;
      const at::TensorOptions options = block.query.options().dtype(at::kLong);
      mask = at::arange(rows.first, rows.end(), options)
                 .view({1, 1, -1, 1})
                 .ge(at::arange(keys.first, keys.end(), options));
    }
    if (!mask.defined() || mask.scalar_type() != at::kBool) {
      block.bias = mask;
      return true;
    }
    // A GPU's host would have to wait to look at it.
    const std::int64_t seen = mask.is_cpu() ? mask.count_nonzero().item<std::int64_t>() : -1;
    if (seen != 0 && seen != mask.numel()) {
      block.bias = at::full(mask.sizes(), kUnseen, block.query.options()).masked_fill_(mask, 0);
    }
    return seen != 0;
  }

  const Ring& ring_;
  const Ring::Operands& own_;
  std::vector<int> members_;
  int place_ = 0;
};

at::ScalarType sum_type(const Ring::Operands& own) {
  return at::promoteTypes(own.query.scalar_type(), at::kFloat);
}

/// With the heads of a position side by side, as LibTorch's kernels have them.
at::Tensor zeros_for_queries(const Ring::Operands& own, std::int64_t width) {
  const at::Tensor& query = own.query;
  return at::zeros({query.size(0), query.size(2), query.size(1), width},
                   query.options().dtype(sum_type(own)))
      .transpose(1, 2);
}

/// A log-sum-exp below this has lost its scores to rounding.
constexpr double kSwallows = -1e8;

/// For each query, how many keys have the largest bias.
at::Tensor least_hidden_keys(const at::Tensor& bias) {
  return bias.eq(bias.amax(-1, /*keepdim=*/true)).sum(-1);
}

/// A mask such as the lowest float swallows the scores of a query that sees nothing else, which
/// then attends to all those keys alike. It swallows the logarithm of their number too, so that is
/// kept apart. It is 0 for other queries.
class SwallowedCounts {
 public:
  explicit SwallowedCounts(const at::Tensor& log_sum_exp) : so_far_(at::zeros_like(log_sum_exp)) {}

  /// Returns what the difference of the two sums lacks.
  at::Tensor merge(const Chunk& rows, const at::Tensor& bias, const at::Tensor& its_sum,
                   const at::Tensor& sum_so_far) {
    const at::Tensor counts = least_hidden_keys(bias).to(its_sum.dtype());
    const at::Tensor is_swallowed = its_sum.lt(kSwallows);
    const at::Tensor its = at::where(is_swallowed, counts.log(), 0);
    const at::Tensor earlier = rows.in(so_far_);
    const at::Tensor lacking = its.sub(earlier);
    earlier.copy_(at::where(is_swallowed.logical_and(its_sum.eq(sum_so_far)),
                            at::logaddexp(its, earlier),
                            at::where(its_sum.gt(sum_so_far), its, earlier)));
    return lacking;
  }

 private:
  at::Tensor so_far_;
};

}  // namespace

std::pair<at::Tensor, at::Tensor> Ring::forward(const Operands& own) const {
  const at::Tensor output = zeros_for_queries(own, own.value.size(3));
  const at::Tensor log_sum_exp = zeros_for_queries(own, 1).squeeze(3).fill_(kUnseen);
  const Round round(*this, own);
  std::optional<SwallowedCounts> swallowed;
  if (own.mask.defined() && own.mask.is_floating_point()) swallowed.emplace(log_sum_exp);
  round.go_round([&](int turn, const KeyBuffer& held) {
    round.for_each_block(
        turn, held, [&](const AttentionBlock& block, const Chunk& rows, const Chunk& /*keys*/) {
          const auto [part, its_sum] = block.forward();
          const at::Tensor so_far = rows.in(log_sum_exp);
          const at::Tensor share = its_sum.sub(so_far);
          if (swallowed) share.add_(swallowed->merge(rows, block.bias, its_sum, so_far));
          share.sigmoid_().masked_fill_(its_sum.eq(kUnseen), 0);
          rows.in(output).lerp_(part.to(output.scalar_type()), share.unsqueeze(3));
          so_far.copy_(at::logaddexp(so_far, its_sum));
        });
  });
  return {output.to(own.query.scalar_type()), log_sum_exp.masked_fill_(log_sum_exp.eq(kUnseen), 0)};
}

std::array<at::Tensor, 3> Ring::backward(const Operands& own, const at::Tensor& gradient,
                                         const at::Tensor& output,
                                         const at::Tensor& log_sum_exp) const {
  const at::Tensor d_query = zeros_for_queries(own, own.query.size(3));
  // Each of those keys would count in full. It does in LibTorch's fused kernels too.
  at::Tensor d_output = gradient;
  if (own.mask.defined() && own.mask.is_floating_point() &&
      !AttentionBlock{own.query, own.key, own.value, own.mask, false, 1, dropout}
           .has_fused_kernel()) {
    const at::Tensor counts = least_hidden_keys(own.mask.expand({-1, -1, -1, keys.size()}));
    d_output = gradient.div(at::where(log_sum_exp.lt(kSwallows), counts, 1).unsqueeze(3));
  }
  const Round round(*this, own);
  // What the members before have found for the present keys, while it is on its way.
  KeyBuffer arriving;
  core::Work passing;
  round.go_round([&](int turn, const KeyBuffer& held) {
    const KeyBuffer found = round.buffer_for(turn, sum_type(own));
    found.flat.zero_();
    round.for_each_block(
        turn, held, [&](const AttentionBlock& block, const Chunk& rows, const Chunk& columns) {
          const auto parts =
              block.backward(rows.in(d_output), rows.in(output), rows.in(log_sum_exp));
          rows.in(d_query).add_(parts[0]);
          columns.in(found.key).add_(parts[1]);
          columns.in(found.value).add_(parts[2]);
        });
    passing.wait();
    if (turn > 0) found.flat.add_(arriving.flat);
    arriving = round.turns() > 1 ? round.buffer_for(turn + 1, sum_type(own)) : found;
    if (round.turns() > 1) passing = round.pass_on("the keys' gradients", found, arriving);
  });
  passing.wait();
  const at::ScalarType dtype = own.query.scalar_type();
  return {d_query.to(dtype), arriving.key.to(dtype), arriving.value.to(dtype)};
}

}  // namespace muster::cp
