// Runs a grid on the calling thread, one block after another. A warp runs up to its next barrier before another
// warp starts, and callers vary the order, so a missing barrier causes a wrong result.
//
// Each CUDA thread is a fiber, which suspends at barriers, shuffles and tensor-core instructions. As C++20
// coroutines, kernels take four times as long to compile.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <span>

#include "device.hpp"

Dimension threadIdx, blockIdx, blockDim, gridDim;
float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, static_cast<_Float16>(value)); }

namespace {

constexpr unsigned WARP_SIZE = 32, MAX_BLOCK_SIZE = 1024;
constexpr size_t STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16, CACHE_LINE_BYTES = 64;

// Why a thread has suspended. For an mma or a shuffle, `sums` is where the scheduler leaves the result.
struct Request {
  enum Kind { EXIT, BARRIER_WAIT, SHUFFLE, MMA_F16, MMA_TF32 } kind;
  int right_register_count;
  float4 sums;
  Word operands[6];
};

using Context = void *[5];
struct Thread {
  Request request;
  Context context;
  char *stack;
};

Thread thread_pool[MAX_BLOCK_SIZE], *current_thread;
Context scheduler_context;
void (*current_kernel)(const long long *);
const long long *current_arguments;

// Unlike swapcontext, these make no system call. GCC forbids both built-ins in one function.
[[gnu::noipa]] void restore_context(Context context) { __builtin_longjmp(context, 1); }
[[gnu::noipa]] void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) restore_context(to);
}

float4 suspend_thread(const Request &request) {
  current_thread->request = request;
  switch_context(current_thread->context, scheduler_context);
  return current_thread->request.sums;
}

void run_fiber() {
  for (;;) suspend_thread({Request::EXIT}), current_kernel(current_arguments);
}

// Leaves the thread suspended before the start of a kernel.
[[gnu::noipa]] void reset_thread(Thread &thread) {
  if (!thread.stack) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    thread.stack = static_cast<char *>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
    mprotect(thread.stack, GUARD_BYTES, PROT_NONE);
  }
  ucontext_t context;
  getcontext(&context);
  // The offset spreads the stacks over the sets of the CPU's caches.
  context.uc_stack = {thread.stack, 0, STACK_BYTES - (&thread - thread_pool) * 3 * CACHE_LINE_BYTES};
  makecontext(&context, run_fiber, 0);
  current_thread = &thread;
  if (!__builtin_setjmp(scheduler_context)) setcontext(&context);
}

bool has_exited(const Thread &thread) { return thread.request.kind == Request::EXIT; }
bool awaits_warp(const Thread &thread) { return thread.request.kind >= Request::SHUFFLE; }

void execute_shuffle(std::span<Thread> warp) {
  for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
    Request &request = warp[lane].request;
    request.sums.x = __int_as_float(warp[lane ^ request.operands[1]].request.operands[0]);
  }
}

// Follows the fragment tables of the PTX ISA manual for mma.m16n8k8 and mma.m16n8k16.
template <bool IS_HALF> void execute_mma(std::span<Thread> warp) {
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  const int register_count = warp[0].request.right_register_count, per_word = IS_HALF ? 2 : 1;
  float left[16][16];
  Row right[16], products[16] = {};
  for (unsigned lane = 0; lane < WARP_SIZE; lane++)
    for (int index = 0; index < register_count; index++)
      for (int element = 0; element < per_word; element++) {
        auto decode = [&](int operand) {
          const Word word = warp[lane].request.operands[operand];
          return IS_HALF ? from_half(word >> 16 * element) : __int_as_float(word & 0xFFFFE000);
        };
        const int row = lane / 4, k = (4 * index + lane % 4) * per_word + element;
        left[row][k] = decode(2 * index);
        left[row + 8][k] = decode(2 * index + 1);
        right[k][row] = decode(2 * register_count + index);
      }
  for (int k = 0; k < 4 * register_count * per_word; k++)
    for (int row = 0; row < 16; row++) products[row] += left[row][k] * right[k];
  for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
    const Row &upper = products[lane / 4], &lower = products[lane / 4 + 8];
    const int column = lane % 4 * 2;
    float4 &c = warp[lane].request.sums;
    c = {c.x + upper[column], c.y + upper[column + 1], c.z + lower[column], c.w + lower[column + 1]};
  }
}

// Returns false if only some threads of the warp execute an mma or a shuffle.
bool run_to_barrier(std::span<Thread> warp, unsigned first_thread, bool is_reversed) {
  for (;;) {
    for (unsigned step = 0; step < warp.size(); step++) {
      const unsigned lane = is_reversed ? warp.size() - 1 - step : step;
      threadIdx.x = first_thread + lane, current_thread = &warp[lane];
      switch_context(scheduler_context, current_thread->context);
    }
    const auto waiting_count = std::ranges::count_if(warp, awaits_warp);
    if (waiting_count != WARP_SIZE) return waiting_count == 0;
    const auto kind = warp[0].request.kind;
    if (kind == Request::SHUFFLE) execute_shuffle(warp);
    else (kind == Request::MMA_F16 ? execute_mma<true> : execute_mma<false>)(warp);
  }
}

}  // namespace

void __syncthreads() { suspend_thread({Request::BARRIER_WAIT}); }
float __shfl_xor_sync(Word, float value, Word lane_mask) {
  return suspend_thread({Request::SHUFFLE, 0, {}, {__builtin_bit_cast(Word, value), lane_mask}}).x;
}
float4 mma_m16n8k8_f16(Word a0, Word a1, Word b0, float4 c) {
  return suspend_thread({Request::MMA_F16, 1, c, {a0, a1, b0}});
}
float4 mma_m16n8k16_f16(Word a0, Word a1, Word a2, Word a3, Word b0, Word b1, float4 c) {
  return suspend_thread({Request::MMA_F16, 2, c, {a0, a1, a2, a3, b0, b1}});
}
float4 mma_m16n8k8_tf32(Word a0, Word a1, Word a2, Word a3, Word b0, Word b1, float4 c) {
  return suspend_thread({Request::MMA_TF32, 2, c, {a0, a1, a2, a3, b0, b1}});
}

// Returns false if the threads of a block diverge at a barrier, an mma or a shuffle.
extern "C" bool run_grid(void (*kernel)(const long long *), const long long *arguments, unsigned block_count,
                         unsigned block_size, unsigned image, bool is_reversed) {
  current_kernel = kernel, current_arguments = arguments;
  blockIdx.y = image, gridDim.x = block_count, blockDim.x = block_size;
  const unsigned warp_count = (block_size + WARP_SIZE - 1) / WARP_SIZE;
  const auto threads = std::span(thread_pool).first(block_size);
  for (Thread &thread : threads)
    if (!thread.stack || !has_exited(thread)) reset_thread(thread);
  for (unsigned block = 0; block < block_count; block++) {
    blockIdx.x = is_reversed ? block_count - 1 - block : block;
    do
      for (unsigned step = 0; step < warp_count; step++) {
        const unsigned first = WARP_SIZE * (is_reversed ? warp_count - 1 - step : step);
        const auto warp = threads.subspan(first, std::min(WARP_SIZE, block_size - first));
        if (!run_to_barrier(warp, first, is_reversed)) return false;
      }
    while (std::ranges::none_of(threads, has_exited));
    if (!std::ranges::all_of(threads, has_exited)) return false;
  }
  return true;
}
