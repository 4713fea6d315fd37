// A warp loads 8x8 matrices of 16-bit values from shared memory, one a register, in the layout that mma takes.
// Lanes 8m to 8m + 7 give the addresses of matrix m's rows, each 16 aligned bytes. Lane l receives elements
// 2 * (l % 4) and the next of row l / 4, or of that column when transposed.
#pragma once

#include <cstdint>

namespace geomops::ptx {

__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(uint32_t(__cvta_generic_to_shared(row))));
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(uint32_t(__cvta_generic_to_shared(row))));
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&matrices)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(matrices[0]), "=r"(matrices[1])
               : "r"(uint32_t(__cvta_generic_to_shared(row))));
}

}  // namespace geomops::ptx
