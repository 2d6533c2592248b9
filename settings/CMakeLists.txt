add_library(muster-settings STATIC error_channel.cpp network.cpp settings.cpp slurm.cpp)
muster_target(muster-settings)
target_include_directories(muster-settings PUBLIC "${PROJECT_SOURCE_DIR}/include")
