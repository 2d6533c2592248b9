function(muster_example target source)
  add_executable(${target} ${source})
  muster_torch_target(${target})
  target_link_libraries(${target} PRIVATE muster::runtime)
endfunction()

muster_example(muster-example minimal.cpp)
muster_example(muster-example-lora lora.cpp)
muster_example(muster-example-big-model big_model.cpp)
