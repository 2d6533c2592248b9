# Finds ZeroMQ's library, which has no package file on Debian, and defines ZeroMQ::ZeroMQ.

find_library(LibZmq_LIBRARY zmq)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibZmq REQUIRED_VARS LibZmq_LIBRARY)

if(LibZmq_FOUND AND NOT TARGET ZeroMQ::ZeroMQ)
  add_library(ZeroMQ::ZeroMQ INTERFACE IMPORTED GLOBAL)
  target_link_libraries(ZeroMQ::ZeroMQ INTERFACE "${LibZmq_LIBRARY}")
endif()
