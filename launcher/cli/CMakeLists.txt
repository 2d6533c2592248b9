add_executable(muster
  command_line.cpp completion.cpp config_commands.cpp display.cpp estimate.cpp inspector.cpp main.cpp
  planning.cpp prompter.cpp report.cpp surroundings.cpp terminal.cpp wizard.cpp)
muster_target(muster)
# It only reads flags and asks questions, and CLI11 is slow to optimise.
target_compile_options(muster PRIVATE -O0)
target_link_libraries(muster PRIVATE
  muster-config muster-launcher CLI11::CLI11 nlohmann_json::nlohmann_json)
add_executable(muster::launcher ALIAS muster)
