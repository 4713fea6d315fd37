// A warpgroup's asynchronous tensor-core product, sums[64 x N] += a[64 x K] * b[K x N] (sm_90a). K is 16 for 16-bit
// operands and 8 for TF32. Warp w holds rows 16w to 16w + 15, each 8 columns of them as mma.cuh describes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "geomops/core/half.h"

namespace geomops::ptx {

constexpr int kWarpgroupSize = 128;

// Describes an operand stored as lines of kLineBytes (64 or 128), from a 1,024-byte boundary. The 16-byte pieces of a
// line are swizzled: a piece's number is XORed with the low bits of its address over 128. An operand whose lines run
// across the depth may go on in another panel of lines, `panel_bytes` further.
template <int kLineBytes>
__device__ __forceinline__ uint64_t describe_operand(const void* first, int panel_bytes = 16) {
  static_assert(kLineBytes == 64 || kLineBytes == 128);
  constexpr uint64_t kSwizzle = kLineBytes == 128 ? 1 : 2, kEightLines = 8 * kLineBytes / 16;
  const uint32_t address = __cvta_generic_to_shared(first);
  return kSwizzle << 62 | kEightLines << 32 | (uint32_t(panel_bytes / 16) << 16 | (address & 0x3ffff) / 16);
}

// The same operand, `bytes` further on.
__device__ __forceinline__ uint64_t advance_operand(uint64_t operand, int bytes) {
  return (operand >> 32 << 32) | (uint32_t(operand) + bytes / 16);
}

// clang-format off
#define GEOMOPS_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define GEOMOPS_NAMES_64 \
  GEOMOPS_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GEOMOPS_NAMES_96 \
  GEOMOPS_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define GEOMOPS_NAMES_128 \
  GEOMOPS_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GEOMOPS_NAMES_256 \
  GEOMOPS_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define GEOMOPS_SUMS_8(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define GEOMOPS_SUMS_32(j) GEOMOPS_SUMS_8(j), GEOMOPS_SUMS_8(j + 1), GEOMOPS_SUMS_8(j + 2), GEOMOPS_SUMS_8(j + 3)
#define GEOMOPS_SUMS_64(j) GEOMOPS_SUMS_32(j), GEOMOPS_SUMS_32(j + 4)
#define GEOMOPS_SUMS_96(j) GEOMOPS_SUMS_64(j), GEOMOPS_SUMS_32(j + 8)
#define GEOMOPS_SUMS_128(j) GEOMOPS_SUMS_64(j), GEOMOPS_SUMS_64(j + 8)
#define GEOMOPS_SUMS_256(j) GEOMOPS_SUMS_128(j), GEOMOPS_SUMS_128(j + 16)
#define GEOMOPS_WGMMA_OF(n, type, operands, across)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" GEOMOPS_NAMES_##n "}, "  \
               operands ", 1, 1, 1, " across ", " across ";"                                                 \
               : GEOMOPS_SUMS_##n(0) : "l"(a), "l"(b), "n"(int{kAcross}) : "memory")
#define GEOMOPS_WGMMA(n, operands, across)                                          \
  if constexpr (8 * kBlocks == n && kHalf) GEOMOPS_WGMMA_OF(n, "f16", operands, across);  \
  if constexpr (8 * kBlocks == n && !kHalf) GEOMOPS_WGMMA_OF(n, "bf16", operands, across)
#define GEOMOPS_WGMMA_TF32(n, operands)                                                                         \
  if constexpr (8 * kBlocks == n)                                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" GEOMOPS_NAMES_##n "}, " operands ", 1, 1;" \
               : GEOMOPS_SUMS_##n(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdds}) : "memory")
// clang-format on

// 16-bit operands in shared memory. Both operands' lines run along the depth, or with kAcross, along their other axis.
template <typename T, bool kAcross, int kBlocks>
__device__ __forceinline__ void wgmma(float (&sums)[kBlocks][4], uint64_t a, uint64_t b) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  static_assert(kHalf || std::is_same_v<T, BFloat16>);
  static_assert(kBlocks == 8 || kBlocks == 12 || kBlocks == 16 || kBlocks == 32);
  GEOMOPS_WGMMA(64, "%32, %33", "%34");
  GEOMOPS_WGMMA(96, "%48, %49", "%50");
  GEOMOPS_WGMMA(128, "%64, %65", "%66");
  GEOMOPS_WGMMA(256, "%128, %129", "%130");
}

// TF32, with the first operand in registers, as mma.cuh lays it out. The second's lines run along the depth. Unless
// kAdds, the product replaces the sums.
template <bool kAdds, int kBlocks>
__device__ __forceinline__ void wgmma_tf32(float (&sums)[kBlocks][4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kBlocks == 4 || kBlocks == 8 || kBlocks == 12 || kBlocks == 16 || kBlocks == 32);
  GEOMOPS_WGMMA_TF32(32, "{%16, %17, %18, %19}, %20, %21");
  GEOMOPS_WGMMA_TF32(64, "{%32, %33, %34, %35}, %36, %37");
  GEOMOPS_WGMMA_TF32(96, "{%48, %49, %50, %51}, %52, %53");
  GEOMOPS_WGMMA_TF32(128, "{%64, %65, %66, %67}, %68, %69");
  GEOMOPS_WGMMA_TF32(256, "{%128, %129, %130, %131}, %132, %133");
}

// Comes before a batch of products.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a batch.
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once all but this warp's newest kPending batches are done.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wait.
template <int kBlocks>
__device__ __forceinline__ void pin(float (&sums)[kBlocks][4]) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) asm volatile("" : GEOMOPS_SUMS_8(j)::"memory");
}

}  // namespace geomops::ptx
