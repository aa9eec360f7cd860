"""From a problem and its schedule to the kernel that is compiled and the integers that are passed."""
