add_library(muster-settings STATIC
  codec.cpp conflict.cpp error_channel.cpp memory.cpp network.cpp settings.cpp slurm.cpp table.cpp
  text.cpp)
muster_target(muster-settings)
target_include_directories(muster-settings PUBLIC "${PROJECT_SOURCE_DIR}/include")
