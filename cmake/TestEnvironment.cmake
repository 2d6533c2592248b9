# ctest reads this, and its tests inherit the variables. So the user's own config file cannot change
# what they run, and they make a secret of their own, in the build folder.
set(ENV{MUSTER_CONFIG_FILE} none)
get_filename_component(config_home test-config ABSOLUTE)
set(ENV{XDG_CONFIG_HOME} "${config_home}")
