"""The kernel's side: seccomp, procfs and the native shim. The only home of ctypes and C."""
