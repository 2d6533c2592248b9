add_library(muster-plan STATIC place.cpp places.cpp)
muster_torch_target(muster-plan)
target_link_libraries(muster-plan
  PUBLIC muster-core
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
