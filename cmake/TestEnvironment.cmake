# ctest reads this, and its tests inherit the variable. So the user's own config file cannot change
# what they run.
set(ENV{MUSTER_CONFIG_FILE} none)
