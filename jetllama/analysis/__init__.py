"""Questions asked before serving: does it fit, is it accurate, do the kernels work."""
