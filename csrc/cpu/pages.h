// Advice to the operating system about freshly allocated results.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace sparse_attn {

// On many small problems, faulting the results in 4 KiB at a time takes as long as computing them.
// NumPy gives its large arrays the same advice. It changes no contents, and a refusal does no harm.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kWorthACall = 1 << 20;
  if (bytes < kWorthACall) return;
  static const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<std::uintptr_t>(memory);
  madvise(reinterpret_cast<void*>(start / page * page), bytes + start % page, MADV_HUGEPAGE);
#endif
}

}  // namespace sparse_attn
