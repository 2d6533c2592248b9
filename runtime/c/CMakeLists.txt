add_library(muster-c SHARED accelerator.cpp boundary.cpp groups.cpp models.cpp)
muster_torch_target(muster-c)
target_link_libraries(muster-c PRIVATE muster::runtime muster-core nlohmann_json::nlohmann_json)
# A C program needs none of what the library is made with.
set_target_properties(muster-c PROPERTIES OUTPUT_NAME muster DEFINE_SYMBOL "" EXPORT_NAME c
  INTERFACE_LINK_LIBRARIES "" INTERFACE_COMPILE_FEATURES ""
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
target_include_directories(muster-c INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
add_library(muster::c ALIAS muster-c)
