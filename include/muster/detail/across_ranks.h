#pragma once

#include <muster/data_loader.h>
#include <muster/detail/batch_source.h>
#include <muster/options.h>

// The parts of `PartialState`'s templates that do not depend on types. `path` tells which part of a
// nested value is meant, so that ranks cannot mix up two that are alike.
namespace muster {
struct PadOptions;
}  // namespace muster

namespace muster::detail {

struct Job;

std::shared_ptr<Loader> make_loader(Job& job, std::unique_ptr<BatchSource> source,
                                    const LoaderOptions& options);

at::Tensor gather_part(Job& job, const at::Tensor& given, const std::string& path);
at::Tensor reduce_part(Job& job, const at::Tensor& tensor, Reduction reduction,
                       const std::string& path);
/// A tensor that lacks the dimension stays as it is.
at::Tensor pad_part(Job& job, const at::Tensor& tensor, const PadOptions& options,
                    const std::string& path);

PackedObject broadcast_object(Job& job, const PackedObject& packed, int source);
std::vector<PackedObject> gather_objects(Job& job, const PackedObject& packed,
                                         const std::string& tag);

/// How many real examples each data-parallel rank has: in the present batch, or in all of
/// `loader`'s latest loop. Throws on all ranks if any has other row counts than it has examples.
std::vector<std::size_t> gather_real_rows(Job& job, const std::vector<RowCount>& counts,
                                          const Loader* loader);
/// Those of the data-parallel ranks.
std::vector<PackedObject> gather_columns(Job& job, const PackedObject& column,
                                         const std::string& path);
/// The first `rows[r]` rows of each data-parallel rank `r`.
at::Tensor gather_rows(Job& job, const at::Tensor& column, const std::vector<std::size_t>& rows,
                       const std::string& path);

template <Sendable Element>
std::vector<Element> gather_rows(Job& job, const std::vector<Element>& column,
                                 const std::vector<std::size_t>& rows, const std::string& path) {
  std::vector<Element> all;
  auto count = rows.begin();
  for (PackedObject& packed : gather_columns(job, pack_object(column), path)) {
    auto part = packed.take<std::vector<Element>>();
    part.resize(*count++);
    all.insert(all.end(), std::make_move_iterator(part.begin()),
               std::make_move_iterator(part.end()));
  }
  return all;
}

template <typename T>
T gather_real_examples(Job& job, T value, const Loader* loader) {
  const auto rows = gather_real_rows(job, row_counts<IsColumn>(value), loader);
  walk<IsColumn>(value, [&](auto& column, const std::string& path) {
    column = gather_rows(job, column, rows, path);
  });
  return value;
}

/// This rank's rows of `rows`: at least one range, which may be empty.
std::vector<RowRange> own_rows(const Job& job, std::size_t rows, bool apply_padding);

void run_in_turn(Job& job, bool goes_first, const std::function<void()>& body);

template <typename Body>
std::invoke_result_t<Body> result_in_turn(Job& job, bool goes_first, Body& body) {
  if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
    run_in_turn(job, goes_first, std::ref(body));
  } else {
    std::optional<std::invoke_result_t<Body>> result;
    run_in_turn(job, goes_first, [&] { result.emplace(body()); });
    return std::move(result).value();
  }
}

void print_line(const std::string& text);
std::string with_rank(const Job& job, const std::string& text);
void print_all_lines(Job& job, const std::string& text);

}  // namespace muster::detail
