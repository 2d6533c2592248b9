#pragma once

// The end of muster/partial_state.h, which is the header to include.

#include <muster/detail/across_ranks.h>

namespace muster {

template <Dataset Data, typename Collate>
DataLoader<detail::BatchOf<Data, Collate>> PartialState::prepare(Data dataset,
                                                                 const LoaderOptions& options,
                                                                 Collate collate) {
  using Source = detail::DatasetSource<Data, Collate>;
  return DataLoader<detail::BatchOf<Data, Collate>>(detail::make_loader(
      *job_, std::make_unique<Source>(std::move(dataset), std::move(collate)), options));
}

template <typename Batch>
DataLoader<Batch> PartialState::skip_first_batches(DataLoader<Batch> loader, std::size_t count) {
  loader.skipped_batches_ += count;
  return loader;
}

template <typename Batch>
DataLoader<Batch> PartialState::join_uneven_inputs(DataLoader<Batch> loader) {
  loader.is_joined_ = true;
  return loader;
}

template <detail::OnlyTensors T>
T PartialState::gather(T tensors) {
  detail::walk<detail::IsTensor>(tensors, [&](at::Tensor& tensor, const std::string& path) {
    tensor = detail::gather_part(*job_, tensor, path);
  });
  return tensors;
}

template <detail::HasRows T>
T PartialState::gather_for_metrics(T rows) {
  return detail::gather_real_examples(*job_, std::move(rows), nullptr);
}

template <detail::HasRows T>
T PartialState::gather_for_metrics(T rows, const DataLoaderBase& loader) {
  return detail::gather_real_examples(*job_, std::move(rows), loader.loader_.get());
}

template <detail::Sendable T>
std::vector<T> PartialState::gather_object(const T& value) {
  std::vector<T> all;
  for (auto& packed :
       detail::gather_objects(*job_, detail::pack_object(value), "gather_object()")) {
    all.push_back(packed.template take<T>());
  }
  return all;
}

template <detail::Sendable T>
T PartialState::broadcast(const T& value, int from_process) {
  return detail::broadcast_object(*job_, detail::pack_object(value), from_process)
      .template take<T>();
}

template <detail::OnlyTensors T>
T PartialState::reduce(T tensors, Reduction reduction) {
  detail::walk<detail::IsTensor>(tensors, [&](at::Tensor& tensor, const std::string& path) {
    tensor = detail::reduce_part(*job_, tensor, reduction, path);
  });
  return tensors;
}

template <detail::HoldsTensors T>
T PartialState::pad_across_processes(T tensors, const PadOptions& options) {
  detail::walk<detail::IsTensor>(tensors, [&](at::Tensor& tensor, const std::string& path) {
    tensor = detail::pad_part(*job_, tensor, options, path);
  });
  return tensors;
}

template <detail::HasRows T>
T PartialState::split_between_processes(T rows, bool apply_padding) const {
  const std::size_t count = detail::common_rows(detail::row_counts<detail::IsList>(rows),
                                                "what split_between_processes() is given");
  const std::vector<detail::RowRange> ranges = detail::own_rows(*job_, count, apply_padding);
  return detail::join_rows<detail::IsList>(std::vector<T*>(ranges.size(), &rows), ranges);
}

template <std::invocable Body>
std::invoke_result_t<Body> PartialState::main_process_first(Body body) {
  return detail::result_in_turn(*job_, is_main_process(), body);
}

template <std::invocable Body>
std::invoke_result_t<Body> PartialState::local_main_process_first(Body body) {
  return detail::result_in_turn(*job_, is_local_main_process(), body);
}

void PartialState::print(const auto&... parts) const {
  if (is_local_main_process()) detail::print_line(c10::str(parts...));
}

void PartialState::print_with_rank(const auto&... parts) const {
  detail::print_line(detail::with_rank(*job_, c10::str(parts...)));
}

void PartialState::print_in_order(const auto&... parts) {
  detail::print_all_lines(*job_, c10::str(parts...));
}

}  // namespace muster
