#include "core/torch/scheduler_fields.h"

namespace muster::core {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

// An explicit instantiation may name private members.
unsigned& exposed_count(LRScheduler& scheduler);
PlateauFields exposed_fields(Plateau& scheduler);
template <auto Count, auto... Fields>
struct ExposeSchedulers {
  friend unsigned& exposed_count(LRScheduler& scheduler) { return scheduler.*Count; }
  friend PlateauFields exposed_fields(Plateau& scheduler) { return {scheduler.*Fields...}; }
};
template struct ExposeSchedulers<&LRScheduler::step_count_, &Plateau::best,
                                 &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                                 &Plateau::last_epoch>;

}  // namespace

unsigned& step_count_of(LRScheduler& scheduler) { return exposed_count(scheduler); }
PlateauFields fields_of(Plateau& scheduler) { return exposed_fields(scheduler); }

}  // namespace muster::core
