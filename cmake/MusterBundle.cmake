# An installation must outlive the folder that the scripts download into, so it gets copies of the
# libraries that lie there. Each has a folder of its own under lib/muster/: a project that takes one
# of them from there can still take the others from elsewhere.

set(MUSTER_BUNDLE_FROM "" CACHE PATH "Libraries from this folder are installed along with Muster")
set(MUSTER_BUNDLE "${CMAKE_INSTALL_LIBDIR}/muster")
set(MUSTER_BUNDLED "")

# If the library lies in that folder, installs it with what it loads from there, and adds the name
# to MUSTER_BUNDLED.
function(muster_bundle name library)
  cmake_path(IS_PREFIX MUSTER_BUNDLE_FROM "${library}" NORMALIZE is_downloaded)
  if(NOT MUSTER_BUNDLE_FROM OR NOT is_downloaded)
    return()
  endif()
  set(MUSTER_BUNDLED ${MUSTER_BUNDLED} ${name} PARENT_SCOPE)
  execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=LD_LIBRARY_PATH ldd "${library}"
    OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "=> /[^\n]* \\(0x" loaded "${listing}")
  list(TRANSFORM loaded REPLACE "^=> (.*) \\(0x$" "\\1")
  cmake_path(GET library PARENT_PATH folder)
  # ldd shows one name for each file, and conda's OpenMP is loaded by two.
  file(GLOB other_names "${library}.[0-9]*")
  if(loaded MATCHES "/libomp[.]so")
    list(APPEND other_names "${folder}/libgomp.so.1")
  endif()
  foreach(file "${library}" ${other_names} ${loaded})
    cmake_path(IS_PREFIX folder "${file}" NORMALIZE is_beside)
    if(is_beside)
      install(CODE "file(INSTALL [[${file}]] TYPE SHARED_LIBRARY FOLLOW_SYMLINK_CHAIN
        DESTINATION \"\${CMAKE_INSTALL_PREFIX}/${MUSTER_BUNDLE}/${name}/lib\")")
    endif()
  endforeach()
endfunction()

muster_bundle(torch "${MUSTER_TORCH_PREFIX}/lib/libtorch_cpu.so")
if(torch IN_LIST MUSTER_BUNDLED)
  if(EXISTS "${MUSTER_TORCH_PREFIX}/../nvidia")
    # A wheel loads many of its libraries by name, from its own folder and its neighbour's.
    install(DIRECTORY "${MUSTER_TORCH_PREFIX}/lib" "${MUSTER_TORCH_PREFIX}/include"
      DESTINATION ${MUSTER_BUNDLE}/torch)
    install(DIRECTORY "${MUSTER_TORCH_PREFIX}/../nvidia" DESTINATION ${MUSTER_BUNDLE})
  else()
    # MKL loads the kernels for the processor by name.
    file(GLOB kernels "${MUSTER_TORCH_PREFIX}/lib/libmkl_*")
    list(FILTER kernels INCLUDE REGEX "/libmkl_(avx|def|mc|vml)[^/]*$")
    install(PROGRAMS ${kernels} DESTINATION ${MUSTER_BUNDLE}/torch/lib)
    foreach(folder ATen c10 caffe2 torch)
      install(DIRECTORY "${MUSTER_TORCH_PREFIX}/include/${folder}"
        DESTINATION ${MUSTER_BUNDLE}/torch/include)
    endforeach()
  endif()
endif()

muster_bundle(stdcxx "${LibTorch_STANDARD_LIBRARY}")
if(MUSTER_HAS_MPI)
  muster_bundle(mpi "${MPI_mpi_LIBRARY}")
endif()
if(MUSTER_HAS_TCP)
  muster_bundle(zmq "${LibZmq_LIBRARY}")
endif()
if(NOT MUSTER_OFFLINE_DIR)
  muster_bundle(hwloc "${HWLOC_LIBRARY}")
  muster_bundle(sodium "${LibSodium_LIBRARY}")
  get_target_property(yaml_library yaml-cpp::yaml-cpp LOCATION)
  string(REGEX REPLACE "[.]so[.0-9]+$" ".so" yaml_library "${yaml_library}")
  muster_bundle(yaml-cpp "${yaml_library}")
endif()
if(sodium IN_LIST MUSTER_BUNDLED)
  install(FILES "${LibSodium_INCLUDE_DIR}/sodium.h" DESTINATION ${MUSTER_BUNDLE}/sodium/include)
endif()
