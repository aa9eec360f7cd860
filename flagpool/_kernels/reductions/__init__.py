"""How the cells of a window become a result. The kernels know a reduction by the functions of `dispatch` alone."""
