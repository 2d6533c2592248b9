add_library(muster-settings STATIC error_channel.cpp settings.cpp)
muster_target(muster-settings)
target_include_directories(muster-settings PUBLIC "${PROJECT_SOURCE_DIR}/include")
