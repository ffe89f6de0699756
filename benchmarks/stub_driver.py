"""A libcuda that computes nothing and notes each launch, so that Triton's own launcher runs without a GPU.

It stays loaded and becomes Triton's active driver, so use it in a process of its own.
"""

import ctypes
import re
import subprocess
from pathlib import Path

import triton
from triton.backends.nvidia import driver as nvidia

# A function's handle is its name. The numbers are those of cuda.h, and the limits an H100's.
ANSWERS = r"""
#include <stdio.h>
#include <string.h>
enum { MAX_THREADS = 0, WARP_SIZE = 10, PROCESSORS = 16, DEVICE_POINTER = 3, DEVICE_MEMORY = 2, INVALID_VALUE = 1 };
char launched[1 << 20];
int cuLaunchKernelEx(unsigned *grid, char *name) {
    if (!grid[0] || !grid[1] || !grid[2]) return INVALID_VALUE;
    sprintf(launched + strlen(launched), "%s ", name);
    return 0;
}
int cuModuleGetFunction(char **function, void *module, char *name) { *function = strdup(name); return 0; }
int cuModuleLoadData(void **module, void *image) { *module = image; return 0; }
int cuCtxGetCurrent(void **context) { *context = launched; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuFuncGetAttribute(int *answer, int question) { *answer = question == MAX_THREADS ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int *answer, int question) {
    *answer = question == WARP_SIZE ? 32 : question == PROCESSORS ? 132 : 227 * 1024;
    return 0;
}
int cuPointerGetAttribute(void *answer, int question, void *address) {
    if (question == DEVICE_POINTER) *(void **)answer = address;
    else *(int *)answer = DEVICE_MEMORY;
    return 0;
}
int cuPointerGetAttributes(int count, int *questions, void **answers, void *address) {
    while (count--) cuPointerGetAttribute(answers[count], questions[count], address);
    return 0;
}
"""


def load_library(folder):
    used = set(re.findall(r"\b(cu[A-Z]\w+)\(", Path(nvidia.__file__).with_suffix(".c").read_text()))
    silent = "".join(f"int {name}() {{ return 0; }}\n" for name in used if f"int {name}(" not in ANSWERS)
    source, library = Path(folder, "cuda.c"), Path(folder, "libcuda.so.1")
    source.write_text(ANSWERS + silent)
    subprocess.run(["cc", source, "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library], check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


class StubDriver(nvidia.CudaDriver):
    def __init__(self, folder):
        self.log = (ctypes.c_char * 2**20).in_dll(load_library(folder), "launched")
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        self.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(self)

    def take_launches(self):
        """The names of the kernels launched since the last call."""
        names, self.log.value = self.log.value.decode().split(), b""
        return names
