#include "parallel/context/blocks.h"

#include <ATen/Context.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>

#include <limits>

namespace muster::cp {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(at::promoteTypes(tensor.scalar_type(), at::kFloat));
}

std::int64_t group_of(const AttentionBlock& block) {
  return block.query.size(1) / block.key.size(1);
}

/// With a head for each of the query's.
at::Tensor repeated(const AttentionBlock& block, const at::Tensor& heads) {
  const std::int64_t group = group_of(block);
  return group == 1 ? heads : heads.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
}

/// The backward pass of that.
at::Tensor by_key_head(const AttentionBlock& block, const at::Tensor& gradient) {
  const std::int64_t group = group_of(block);
  return group == 1 ? gradient : widened(gradient).unflatten(1, {-1, group}).sum(2);
}

at::Tensor scores_of(const AttentionBlock& block) {
  at::Tensor scores =
      widened(block.query).mul(block.scale).matmul(widened(repeated(block, block.key)).mT());
  if (block.bias.defined()) scores.add_(block.bias);
  if (!block.is_causal) return scores;
  const at::Tensor future =
      at::ones(scores.sizes().slice(2), scores.options().dtype(at::kBool)).triu_(1);
  return scores.masked_fill_(future, kHidden);
}

/// Each score is multiplied by its element. The same for each call.
at::Tensor dropout_factors(const AttentionBlock& block, const at::Tensor& scores) {
  at::Generator generator = at::globalContext().defaultGenerator(scores.device()).clone();
  generator.set_current_seed(block.seed);
  return at::empty_like(scores).bernoulli_(1 - block.dropout, generator).div_(1 - block.dropout);
}

std::pair<at::Tensor, at::Tensor> forward_by_products(const AttentionBlock& block) {
  const at::Tensor scores = scores_of(block);
  const at::Tensor log_sum_exp = scores.logsumexp(-1);
  scores.sub_(log_sum_exp.masked_fill(log_sum_exp.eq(kHidden), 0).unsqueeze(-1)).exp_();
  // A huge bias rounds the log-sum-exp to the largest score.
  if (block.bias.defined()) scores.div_(scores.sum(-1, /*keepdim=*/true).clamp_min_(0.5));
  if (block.dropout > 0) scores.mul_(dropout_factors(block, scores));
  return {scores.matmul(widened(repeated(block, block.value))), log_sum_exp};
}

std::array<at::Tensor, 3> backward_by_products(const AttentionBlock& block,
                                               const at::Tensor& gradient, const at::Tensor& output,
                                               const at::Tensor& log_sum_exp) {
  const at::Tensor chances = scores_of(block).sub_(log_sum_exp.unsqueeze(-1)).exp_();
  const at::Tensor d_output = widened(gradient);
  const at::Tensor d_scores = d_output.matmul(widened(repeated(block, block.value)).mT());
  at::Tensor kept = chances;
  if (block.dropout > 0) {
    kept = dropout_factors(block, chances);
    d_scores.mul_(kept);
    kept.mul_(chances);
  }
  d_scores.sub_(d_output.mul(output).sum(-1, /*keepdim=*/true)).mul_(chances).mul_(block.scale);
  return {d_scores.matmul(widened(repeated(block, block.key))),
          by_key_head(block, d_scores.mT().matmul(widened(block.query))),
          by_key_head(block, kept.mT().matmul(d_output))};
}

std::optional<at::Tensor> bias_of(const AttentionBlock& block) {
  return block.bias.defined() ? std::optional(block.bias.contiguous()) : std::nullopt;
}

}  // namespace

bool AttentionBlock::has_fused_kernel() const {
  if (dropout > 0 || query.size(3) != value.size(3)) return false;
  if (query.is_cpu()) return true;
  return query.is_cuda() && !bias.defined() && query.size(3) % 8 == 0 &&
         query.scalar_type() != at::kDouble;
}

std::pair<at::Tensor, at::Tensor> AttentionBlock::forward() const {
  if (!has_fused_kernel()) return forward_by_products(*this);
  if (query.is_cuda()) {
    const auto [output, log_sum_exp, unused_seed, unused_offset] =
        at::_scaled_dot_product_efficient_attention(
            query, repeated(*this, key), repeated(*this, value), std::nullopt,
            /*compute_log_sumexp=*/true, 0, is_causal, scale);
    return {output, log_sum_exp.narrow(2, 0, query.size(2))};
  }
  auto [output, log_sum_exp] = at::_scaled_dot_product_flash_attention_for_cpu(
      query, key, value, 0, is_causal, bias_of(*this), scale);
  // The kernel gives 0 there.
  if (bias.defined()) log_sum_exp.masked_fill_(bias.amax(-1).eq(kHidden), kHidden);
  return {output, log_sum_exp};
}

std::array<at::Tensor, 3> AttentionBlock::backward(const at::Tensor& gradient,
                                                   const at::Tensor& output,
                                                   const at::Tensor& log_sum_exp) const {
  if (!has_fused_kernel()) return backward_by_products(*this, gradient, output, log_sum_exp);
  if (query.is_cpu()) {
    const auto [d_query, d_key, d_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, output, log_sum_exp, 0, is_causal, bias_of(*this), scale);
    return {d_query, d_key, d_value};
  }
  // The kernel reads it in whole tiles of 32.
  const at::Tensor padded =
      at::constant_pad_nd(log_sum_exp, {0, (32 - (query.size(2) % 32)) % 32}, -kHidden)
          .contiguous();
  const at::Tensor no_seed = at::empty({}, at::kLong);
  const auto [d_query, d_key, d_value, d_bias] =
      at::_scaled_dot_product_efficient_attention_backward(
          gradient, query, repeated(*this, key), repeated(*this, value), {},
          output.transpose(1, 2).contiguous().transpose(1, 2), padded, no_seed, no_seed, 0,
          {true, true, true, false}, is_causal, scale);
  return {d_query, by_key_head(*this, d_key), by_key_head(*this, d_value)};
}

}  // namespace muster::cp
