// Built with no instruction-set flags, so that it can run before we know what the CPU has.
#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

// The builds of the kernels that this CPU can run, fastest first.
extern "C" __attribute__((visibility("default"))) const char* jetllama_instruction_sets() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
  const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  if (!wide) return "avx2";
  return __builtin_cpu_supports("avx512vnni") ? "avx512 avx512bw avx2" : "avx512bw avx2";
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "neon" : "";
#elif defined(__aarch64__) && defined(__APPLE__)
  return "neon";
#else
  return "";
#endif
}
