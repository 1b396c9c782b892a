"""The definitions that make the C code generator's output valid CUDA C or OpenCL C."""

from typing import Literal

from besra.jit.mma import MMA_SHAPES, MmaShape

Dialect = Literal["cuda", "opencl"]


def _define_mma(shape: MmaShape) -> str:
    count = shape.right_register_count
    words = [f"w{index}" for index in range(3 * count)]
    slots = (f"%{index}" for index in range(4 + len(words)))
    sums, left, right = ("{" + ", ".join(next(slots) for _ in range(n)) + "}" for n in (4, 2 * count, count))
    opcode = f"mma.sync.aligned.m16n8k{shape.k}.row.col.f32.{shape.element}.{shape.element}.f32"
    inputs = ", ".join(f'"r"({word})' for word in words)
    return f"""__device__ inline float4 {shape.name}(u32 {", u32 ".join(words)}, float4 c) {{
  asm volatile("{opcode} {sums}, {left}, {right}, {sums};"
    : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) : {inputs});
  return c; }}
"""


_TYPES = """typedef signed char i8; typedef unsigned char u8; typedef short i16; typedef unsigned short u16;
typedef int i32; typedef unsigned int u32; typedef float f32;
"""

PTX_FUNCTIONS = """__device__ inline float from_half(u16 bits) {
  float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
__device__ inline u16 to_half(float x) {
  u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
__device__ inline float native_reciprocal(float x) {
  float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
__device__ inline float native_exp2(float x) {
  float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
__device__ inline u32 pack_pair(u16 low, u16 high) {
  u32 bits; asm("mov.b32 %0, {%1, %2};" : "=r"(bits) : "h"(low), "h"(high)); return bits; }
__device__ inline void wait_for_dependencies(u32 operand = 0) {
#if __CUDA_ARCH__ >= 900
  // Grids have two axes, so this is always true, but the assembler must compute the operand first.
  if (!(operand & (gridDim.z - 1))) asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
""" + "".join(map(_define_mma, MMA_SHAPES))
"""The part of CUDA's prelude that only a GPU can run."""

_CUDA = """typedef long long i64; typedef unsigned long long u64;
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__)
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define BARRIER __syncthreads()
#define THREAD_INDEX threadIdx.x
#define BLOCK_SIZE blockDim.x
#define BLOCK_INDEX blockIdx.x
#define BLOCK_COUNT gridDim.x
#define IMAGE_INDEX blockIdx.y
#define ATOMIC_ADD atomicAdd
#define FMA fma
#define LOWEST_BIT(x) (__ffsll(x) - 1)
#define popcount __popcll
#define shuffle_xor(x, lane_mask) __shfl_xor_sync(0xFFFFFFFF, x, lane_mask)
#define as_float __int_as_float
#define as_int __float_as_int
#define as_double __longlong_as_double
#define as_long __double_as_longlong
"""

_OPENCL = """#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long i64; typedef unsigned long u64;
#define KERNEL(...) __kernel
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define THREAD_INDEX get_local_id(0)
#define BLOCK_SIZE get_local_size(0)
#define BLOCK_INDEX get_group_id(0)
#define BLOCK_COUNT get_num_groups(0)
#define IMAGE_INDEX get_group_id(1)
#define ATOMIC_ADD atomic_add
#define FMA fma
#define LOWEST_BIT(x) (63 - clz((x) & -(x)))
#define make_uint2 (uint2)
#define make_uint4 (uint4)
#define pack_pair(low, high) ((u32)(low) | (u32)(high) << 16)
#define wait_for_dependencies(...)
float from_half(ushort bits) { return vload_half(0, (half *)&bits); }
ushort to_half(float x) { ushort bits; vstore_half_rte(x, 0, (half *)&bits); return bits; }
"""

PRELUDES: dict[Dialect, str] = {"cuda": _TYPES + _CUDA + PTX_FUNCTIONS, "opencl": _TYPES + _OPENCL}
