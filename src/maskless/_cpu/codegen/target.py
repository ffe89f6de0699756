"""Describes the processor that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another one."""

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

TRIPLE: str = binding.get_process_triple()
CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
# The triple describes this process. `platform.machine` describes the hardware, which may be emulating another.
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
IS_X86 = TRIPLE.startswith("x86_64")

HAS_MASKED_ACCESS = {"avx512bw", "avx512vl"} <= _enabled
HAS_FLOAT16_CONVERSION = IS_ARM or "f16c" in _enabled
# Intel's processors have the instruction too, but nobody has measured that it wins there.
HAS_QUICK_BFLOAT16_DOT = "avx512bf16" in _enabled and CPU_NAME.startswith("znver")
# LLVM 15 gives Zen 4 the name of Zen 3, which has no AVX-512.
_IS_ZEN_4 = CPU_NAME in ("znver3", "znver4") and "avx512f" in _enabled
# Software prefetch saves dropout of large tensors 7% on Ice Lake and a little on Zen 5, and costs 20 to 50% on Zen 4.
STREAMS_WITH_PREFETCH = not _IS_ZEN_4
# LLVM masks a load whose result may be dropped. Without prefetch, dropout then takes about twice as long on Zen 5.
AVOIDS_MASKED_LOADS = HAS_MASKED_ACCESS and not STREAMS_WITH_PREFETCH
VECTOR_BITS = 512 if HAS_MASKED_ACCESS else 256 if "avx2" in _enabled else 128
VECTOR_NAME = {512: "AVX-512", 256: "AVX2", 128: "NEON" if IS_ARM else "generic"}[VECTOR_BITS]

# A kernel's step takes this many elements: two registers of float32, or one full register of 16-bit data.
LANES = VECTOR_BITS // 16
# A draw takes this many counters. Four registers of each word hide the multiplier's latency.
PHILOX_LANES = VECTOR_BITS // 16
