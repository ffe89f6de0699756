"""How a kernel's work is described, compiled and launched."""
