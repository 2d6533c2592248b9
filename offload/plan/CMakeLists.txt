add_library(muster-plan STATIC
  blocks.cpp budgets.cpp describe.cpp fitting.cpp footprint.cpp map_file.cpp place.cpp places.cpp planner.cpp survey.cpp)
muster_torch_target(muster-plan)
target_link_libraries(muster-plan
  PUBLIC muster-core
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
