// What CUDA C and intrinsics.cuh give a kernel, in plain C++. The threads are in threads.cpp.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared")))
typedef unsigned int uint;
typedef uint Lanes[32][8];

extern "C" {
extern struct Place { uint x; } threadIdx, blockIdx;
void __syncthreads();
void report_misaligned();
Lanes* exchange(const uint* words, int count);
__attribute__((visibility("hidden"))) extern char __start_shared[], __stop_shared[];
__attribute__((used)) __shared__ uint never_empty;
void spoil_shared() { __builtin_memset(__start_shared, 0xFF, __stop_shared - __start_shared); }
long shared_bytes() { return __stop_shared - __start_shared - sizeof never_empty; }
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float log2(float x) { return __builtin_log2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float sqrt(float x) { return __builtin_sqrtf(x); }

inline void __syncwarp() { exchange(&threadIdx.x, 1); }
template <class T> T __shfl_sync(uint, T value, int lane) {
  uint word = __builtin_bit_cast(uint, value);
  return __builtin_bit_cast(T, (*exchange(&word, 1))[lane % 32][0]);
}
template <class T> T __shfl_xor_sync(uint all, T value, int mask) { return __shfl_sync(all, value, threadIdx.x % 32 ^ mask); }

inline void move(uint* to, const uint* from, int words, const void* in_memory) {
  if ((unsigned long)in_memory % (4 * words)) report_misaligned();
  __builtin_memcpy(to, from, 4 * words);
}
inline void load2(uint* to, const uint* from) { move(to, from, 2, from); }
inline void load4(uint* to, const uint* from) { move(to, from, 4, from); }
inline void store2(uint* to, uint x, uint y) { uint words[] = {x, y}; move(to, words, 2, to); }
inline void store4(uint* to, uint x, uint y, uint z, uint w) { uint words[] = {x, y, z, w}; move(to, words, 4, to); }

inline float low_half(uint word) { return __builtin_bit_cast(__fp16, (unsigned short)word); }
inline float high_half(uint word) { return low_half(word >> 16); }
inline uint half_bits(float value) { __fp16 half = value; return __builtin_bit_cast(unsigned short, half); }
inline uint pack_halves(float first, float second) { return half_bits(first) | half_bits(second) << 16; }
inline uint multiply_add_halves(uint x, uint y, uint z) {
  return pack_halves(low_half(x) * low_half(y) + low_half(z), high_half(x) * high_half(y) + high_half(z));
}

// A nibble's top bit asks for the sign of its byte.
inline uint permute_bytes(uint first, uint second, uint selector) {
  unsigned long both = (unsigned long)second << 32 | first;
  uint word = 0;
  for (int index = 0; index < 4; index++, selector >>= 4) {
    signed char byte = both >> 8 * (selector & 7);
    word |= (uint)(unsigned char)(selector & 8 ? byte >> 7 : byte) << 8 * index;
  }
  return word;
}

inline int dot_bytes(uint first, uint second, int total) {
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(first >> shift) * (signed char)(second >> shift);
  return total;
}

__attribute__((noinline)) inline void multiply_tiles(
    float* totals, uint left0, uint left1, uint left2, uint left3, uint right0, uint right1) {
  uint own[] = {left0, left1, left2, left3, right0, right1};
  Lanes& lanes = *exchange(own, 6);
  int lane = threadIdx.x % 32;
  for (int total = 0; total < 4; total++) {
    int column = lane % 4 * 2 + total % 2;
    for (int pair = 0; pair < 8; pair++) {
      uint left = lanes[lane / 4 * 4 + pair % 4][total / 2 + pair / 4 * 2];
      uint right = lanes[column * 4 + pair % 4][4 + pair / 4];
      totals[total] += low_half(left) * low_half(right) + high_half(left) * high_half(right);
    }
  }
}
