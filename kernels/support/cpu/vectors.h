// CUDA's vector types, with its alignments.
#pragma once

#define DEVSESSION_VECTORS(T, name)                                                          \
    struct name##1 { T x; };                                                                 \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                       \
    struct name##3 { T x, y, z; };                                                           \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };            \
    inline name##1 make_##name##1(T x) { return {x}; }                                       \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                               \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                       \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DEVSESSION_VECTORS(signed char, char)
DEVSESSION_VECTORS(unsigned char, uchar)
DEVSESSION_VECTORS(short, short)
DEVSESSION_VECTORS(unsigned short, ushort)
DEVSESSION_VECTORS(int, int)
DEVSESSION_VECTORS(unsigned, uint)
DEVSESSION_VECTORS(long, long)
DEVSESSION_VECTORS(unsigned long, ulong)
DEVSESSION_VECTORS(long long, longlong)
DEVSESSION_VECTORS(unsigned long long, ulonglong)
DEVSESSION_VECTORS(float, float)
DEVSESSION_VECTORS(double, double)
#undef DEVSESSION_VECTORS

// Since CUDA 13, vectors of 32 bytes name their alignment. NVRTC has no `make_` for those of `long`.
#define DEVSESSION_WIDE(T, name)                      \
    struct alignas(16) name##4_16a { T x, y, z, w; }; \
    struct alignas(32) name##4_32a { T x, y, z, w; };
#define DEVSESSION_MADE(T, name)                                                       \
    DEVSESSION_WIDE(T, name)                                                           \
    inline name##4_16a make_##name##4_16a(T x, T y, T z, T w) { return {x, y, z, w}; } \
    inline name##4_32a make_##name##4_32a(T x, T y, T z, T w) { return {x, y, z, w}; }
DEVSESSION_WIDE(long, long)
DEVSESSION_WIDE(unsigned long, ulong)
DEVSESSION_MADE(long long, longlong)
DEVSESSION_MADE(unsigned long long, ulonglong)
DEVSESSION_MADE(double, double)
#undef DEVSESSION_MADE
#undef DEVSESSION_WIDE

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 axes) : x(axes.x), y(axes.y), z(axes.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};
