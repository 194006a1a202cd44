// Inline PTX. The emulator in tests/ has its own definition of each function.
#ifndef EMULATED
#ifndef LOAD_HINT
#define LOAD_HINT ""
#endif

INLINE void* get_shared_memory() {
  extern __shared__ __align__(128) uint4 shared_memory[];
  return shared_memory;
}

// Volatile, so that the compiler issues the load where the loop has it: an iteration before its
// use.
INLINE uint4 load_vector(const uint4* address) {
  uint4 vector;
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.nc" LOAD_HINT ".v4.u32 {%0,%1,%2,%3}, [%4];"
#else
  asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
#endif
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(address));
  return vector;
}

// Computes all three outputs, the mask too, so that each is defined here in the register where a
// matrix instruction needs it. A register move after wgmma.fence would serialise every wgmma.
INLINE void split_word(u32 code, u32 mask, u32& ones, u32& zeros, u32& mask_copy) {
  asm volatile("and.b32 %0, %3, %4; xor.b32 %1, %0, %4; add.u32 %2, %0, %1;"
               : "=&r"(ones), "=&r"(zeros), "=&r"(mask_copy)
               : "r"(code), "r"(mask));
}

// Returns `value`, but the compiler cannot reuse or hoist expressions that depend on the result.
INLINE int copy_opaquely(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// accumulators[row][column] += popcount(a[row] & b[column]), for 16 rows, 8 columns and 256 bits.
INLINE void mma_and_popcount(int* accumulators, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(accumulators[0]), "+r"(accumulators[1]), "+r"(accumulators[2]), "+r"(accumulators[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// accumulators[row][column] += popcount(a[row] ^ b[column]), for 8 rows, 8 columns and 128 bits.
INLINE void mma_xor_popcount(int* accumulators, u32 a, u32 b) {
  asm("mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.xor.popc {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(accumulators[0]), "+r"(accumulators[1])
      : "r"(a), "r"(b));
}

// accumulators[row][column] += dot(a[row], b[column]), for 16 rows, 8 columns and 32 signed bytes.
INLINE void mma_int8(int* accumulators, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(accumulators[0]), "+r"(accumulators[1]), "+r"(accumulators[2]), "+r"(accumulators[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#ifdef WGMMA_INSTRUCTION

// Starts a copy from global to shared memory.
INLINE void copy_async(uint4* target, const uint4* source) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
               :
               : "r"((u32)__cvta_generic_to_shared(target)), "l"(__cvta_generic_to_global(source))
               : "memory");
}

// Groups the copies that this thread has started since the last call.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest PENDING_COUNT groups.
template <int PENDING_COUNT>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_COUNT) : "memory");
}

// Makes this thread's stores to shared memory visible to wgmma. __syncthreads must follow.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void wait_for_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

INLINE u32 get_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts mma_and_popcount for 64 rows and all column blocks. The descriptor of the B operand comes
// as two halves, which avoids 64-bit additions between instructions. kernels.py generates the
// instruction's text, because it lists every accumulator.
template <int COUNT>
INLINE void issue_wgmma(int (&accumulators)[COUNT], const u32 (&a)[4], u32 descriptor_low,
                        u32 descriptor_high, int keep_accumulators) {
  asm volatile(WGMMA_INSTRUCTION
               : WGMMA_ACCUMULATORS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(descriptor_low),
                 "r"(descriptor_high), "r"(keep_accumulators));
}

// Compiler fence: reads of `accumulators` cannot move above the preceding wait_for_wgmma.
template <int COUNT>
INLINE void fence_accumulators(int (&accumulators)[COUNT]) {
  asm volatile("" : WGMMA_ACCUMULATORS::"memory");
}

#endif
#endif
