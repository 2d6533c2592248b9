add_custom_target(muster-examples)

function(muster_example target source)
  add_executable(${target} ${source})
  muster_torch_target(${target})
  target_link_libraries(${target} PRIVATE muster::runtime)
  add_dependencies(muster-examples ${target})
endfunction()

muster_example(muster-example minimal.cpp)
muster_example(muster-example-lora lora.cpp)
muster_example(muster-example-big-model big_model.cpp)
muster_example(muster-example-manual manual.cpp)
muster_example(muster-example-plain plain.cpp)
