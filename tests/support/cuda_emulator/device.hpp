// What besra's CUDA C needs in order to compile for the host. It includes no header, as each kernel would parse it.
using Word = unsigned;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct float4 { float x, y, z, w; };
struct Dimension { unsigned x, y; };

// scheduler.cpp defines these.
extern Dimension threadIdx, blockIdx, blockDim, gridDim;
float from_half(unsigned short bits);
unsigned short to_half(float value);
void __syncthreads();
float __shfl_xor_sync(Word members, float value, Word lane_mask);
float4 mma_m16n8k8_f16(Word a0, Word a1, Word b0, float4 c);
float4 mma_m16n8k16_f16(Word a0, Word a1, Word a2, Word a3, Word b0, Word b1, float4 c);
float4 mma_m16n8k8_tf32(Word a0, Word a1, Word a2, Word a3, Word b0, Word b1, float4 c);

#define __global__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((aligned(16)))
inline uint2 make_uint2(Word x, Word y) { return {x, y}; }
inline uint4 make_uint4(Word x, Word y, Word z, Word w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline Word pack_pair(unsigned short low, unsigned short high) { return low | Word{high} << 16; }
inline void wait_for_dependencies(Word = 0) {}
inline float native_reciprocal(float x) { return 1 / x; }
inline float native_exp2(float x) { return __builtin_exp2f(x); }
inline int atomicAdd(int *address, int value) { return (*address += value) - value; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
#define __ffsll __builtin_ffsll
#define __popcll __builtin_popcountll

// Including <cmath> would double the time of each compilation.
#define MATH_FUNCTION(name) \
  template <class T, class... Rest> T emulate_##name(T x, Rest... rest) { \
    if constexpr (sizeof x == 4) return __builtin_##name##f(x, rest...); else return __builtin_##name(x, rest...); }
MATH_FUNCTION(fma) MATH_FUNCTION(sqrt) MATH_FUNCTION(floor) MATH_FUNCTION(ceil) MATH_FUNCTION(rint) MATH_FUNCTION(fabs)
#define fma emulate_fma
#define sqrt emulate_sqrt
#define floor emulate_floor
#define ceil emulate_ceil
#define rint emulate_rint
#define fabs emulate_fabs
