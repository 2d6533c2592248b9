# What `cmake --install` and CPack give: programs, libraries, headers, completions and the files
# behind find_package(muster).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(MusterBundle)

set(programs muster muster-c muster-inspect muster-infer muster-train)
# They find LibTorch beside themselves, or else where it was when they were built.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY "${CMAKE_INSTALL_FULL_BINDIR}"
  OUTPUT_VARIABLE to_libraries)
set(search_path "$ORIGIN/${to_libraries}")
foreach(name ${MUSTER_BUNDLED})
  list(APPEND search_path "$ORIGIN/${to_libraries}/muster/${name}/lib")
endforeach()
foreach(library "${MUSTER_TORCH_PREFIX}/lib/libtorch_cpu.so" "${LibTorchCuda_RUNTIME}"
                ${LibTorchCuda_NVRTC})
  cmake_path(GET library PARENT_PATH folder)
  # A wheel has CUDA beside it, wherever it lies.
  if(folder MATCHES "/nvidia/([^/]+/lib)$")
    foreach(torch "$ORIGIN/${to_libraries}/.." "$ORIGIN/${to_libraries}/muster/torch")
      list(APPEND search_path "${torch}/../nvidia/${CMAKE_MATCH_1}")
    endforeach()
  endif()
  # INSTALL_RPATH_USE_LINK_PATH passes over folders in the checkout, such as a .venv.
  cmake_path(IS_PREFIX CMAKE_SOURCE_DIR "${folder}" NORMALIZE is_in_source)
  cmake_path(IS_PREFIX CMAKE_BINARY_DIR "${folder}" NORMALIZE is_in_build)
  if(is_in_source OR is_in_build)
    list(APPEND search_path "${folder}")
  endif()
endforeach()
list(REMOVE_DUPLICATES search_path)
# They are built that way too: CMake would else make room with empty entries, which the loader takes
# for the working folder.
set_target_properties(${programs} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "${search_path}" INSTALL_RPATH_USE_LINK_PATH ON)

set_target_properties(muster PROPERTIES EXPORT_NAME launcher)
set_target_properties(muster-runtime PROPERTIES EXPORT_NAME runtime)
set_target_properties(muster-models PROPERTIES EXPORT_NAME models)
install(TARGETS muster muster-c muster-models muster-runtime EXPORT muster
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
set(parts base core plan offload ddp fsdp parallel ranks plain-models)
if(MUSTER_OFFLINE_DIR)
  list(APPEND parts sodium)
else()
  cmake_path(GET LibSodium_INCLUDE_DIR PARENT_PATH sodium_prefix)
endif()
cmake_path(SET zmq_prefix NORMALIZE "${LibZmq_LIBRARY}/../..")
set(torch_prefix "${MUSTER_TORCH_PREFIX}")
foreach(name ${MUSTER_BUNDLED})
  set(${name}_prefix "\${muster_folder}/${MUSTER_BUNDLE}/${name}")
endforeach()
foreach(part ${parts})
  set_target_properties(muster-${part} PROPERTIES EXPORT_NAME private-${part})
  install(TARGETS muster-${part} EXPORT muster)
endforeach()
install(TARGETS muster-inspect muster-infer muster-train)
install(PROGRAMS apps/text/muster-text TYPE BIN)
set(helper_folder ${CMAKE_INSTALL_BINDIR}/../share/muster/python)
cmake_path(NORMAL_PATH helper_folder)
install(DIRECTORY apps/text/muster_text DESTINATION ${helper_folder} PATTERN __pycache__ EXCLUDE)
install(FILES apps/examples/export.py apps/text/requirements.txt DESTINATION ${helper_folder})
install(DIRECTORY include/muster TYPE INCLUDE)
install(DIRECTORY docs configs TYPE DOC)
# The manual links to these.
install(DIRECTORY apps/examples DESTINATION ${CMAKE_INSTALL_DOCDIR}/apps PATTERN __pycache__ EXCLUDE)
install(DIRECTORY packaging TYPE DOC)
install(FILES CHANGELOG.md CONTRIBUTING.md README.md LICENSE TYPE DOC)

set(completions "${PROJECT_BINARY_DIR}/completions")
file(MAKE_DIRECTORY "${completions}")
add_custom_command(OUTPUT "${completions}/muster" "${completions}/_muster"
  COMMAND muster completion bash >muster
  COMMAND muster completion zsh >_muster
  WORKING_DIRECTORY "${completions}"
  DEPENDS muster)
add_custom_target(muster-completions ALL DEPENDS "${completions}/muster" "${completions}/_muster")
add_dependencies(muster-programs muster-completions)
install(FILES "${completions}/muster" DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES "${completions}/_muster" DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/muster)
configure_package_config_file(cmake/muster-config.cmake.in muster-config.cmake
  INSTALL_DESTINATION ${package_folder} NO_SET_AND_CHECK_MACRO)
# A program written against one release works with every later one.
write_basic_package_version_file(muster-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT muster NAMESPACE muster:: FILE muster-targets.cmake DESTINATION ${package_folder})
install(FILES
  "${PROJECT_BINARY_DIR}/muster-config.cmake" "${PROJECT_BINARY_DIR}/muster-config-version.cmake"
  cmake/FindLibSodium.cmake cmake/FindLibTorch.cmake cmake/FindLibTorchCuda.cmake
  cmake/FindLibZmq.cmake
  DESTINATION ${package_folder})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_PACKAGE_FILE_NAME
    muster-${PROJECT_VERSION}-torch-${MUSTER_TORCH_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
