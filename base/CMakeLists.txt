add_library(muster-base STATIC
  cgroup.cpp codec.cpp conflict.cpp connection.cpp elastic.cpp error_channel.cpp file.cpp gate.cpp gpu_files.cpp
  json_limits.cpp memory.cpp mesh_sizes.cpp network.cpp secret.cpp secret_file.cpp settings.cpp slurm.cpp table.cpp
  text.cpp)
muster_target(muster-base)
target_include_directories(muster-base PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(muster-base
  PRIVATE LibSodium::LibSodium $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
