# ctest reads this, and its tests inherit the variables. So the user's own config file cannot change
# what they run, and they make a secret of their own, in the build folder.
set(ENV{MUSTER_CONFIG_FILE} none)
execute_process(COMMAND pwd OUTPUT_VARIABLE build_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
set(ENV{XDG_CONFIG_HOME} "${build_folder}/test-config")
# UCX's hooks on mmap double the time that a process takes to start, and serve only its networks.
set(ENV{UCX_MEM_EVENTS} no)
# Tests run side by side, so an idle OpenMP thread that spins takes a core from another.
set(ENV{OMP_WAIT_POLICY} passive)
