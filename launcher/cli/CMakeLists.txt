add_executable(muster
  command_line.cpp completion.cpp config_commands.cpp display.cpp estimate.cpp inspector.cpp main.cpp
  prompter.cpp report.cpp surroundings.cpp terminal.cpp training_memory.cpp wizard.cpp)
muster_target(muster)
target_link_libraries(muster PRIVATE
  muster-config muster-launcher CLI11::CLI11 nlohmann_json::nlohmann_json)
add_executable(muster::launcher ALIAS muster)
