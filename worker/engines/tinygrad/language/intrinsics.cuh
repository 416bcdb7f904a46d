// The instructions of NVIDIA's GPUs that tinygrad has no word for. arrays.py and packed.py say what each does.
#define INTRINSIC __device__ __forceinline__
typedef unsigned int uint;

INTRINSIC void load2(uint* to, const uint* from) {
  uint2 words = *(const uint2*)from;
  to[0] = words.x; to[1] = words.y;
}

INTRINSIC void load4(uint* to, const uint* from) {
  uint4 words = *(const uint4*)from;
  to[0] = words.x; to[1] = words.y; to[2] = words.z; to[3] = words.w;
}

INTRINSIC void store2(uint* to, uint x, uint y) { *(uint2*)to = make_uint2(x, y); }

INTRINSIC void store4(uint* to, uint x, uint y, uint z, uint w) { *(uint4*)to = make_uint4(x, y, z, w); }

INTRINSIC float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INTRINSIC float low_half(uint word) {
  float value;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}" : "=f"(value) : "r"(word));
  return value;
}

INTRINSIC float high_half(uint word) {
  float value;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high;}" : "=f"(value) : "r"(word));
  return value;
}

INTRINSIC uint pack_halves(float first, float second) {
  uint word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
#else
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(word) : "f"(first), "f"(second));
#endif
  return word;
}

INTRINSIC uint multiply_add_halves(uint first, uint second, uint addend) {
  uint word;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(first), "r"(second), "r"(addend));
  return word;
}

INTRINSIC uint permute_bytes(uint first, uint second, uint selector) {
  uint word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(first), "r"(second), "r"(selector));
  return word;
}

INTRINSIC int dot_bytes(uint first, uint second, int total) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(first), "r"(second));
  return total;
}

INTRINSIC void multiply_tiles(float* totals, uint left0, uint left1, uint left2, uint left3, uint right0, uint right1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3])
      : "r"(left0), "r"(left1), "r"(left2), "r"(left3), "r"(right0), "r"(right1));
#else  // Turing's tiles are half as deep
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3])
      : "r"(left0), "r"(left1), "r"(left2), "r"(left3), "r"(right0), "r"(right1));
#endif
}
