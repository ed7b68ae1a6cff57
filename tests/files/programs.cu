// Whole programs that nvcc builds. Each starts with `////`, the kernel to launch on one thread, and
// the integer that it stores.

//// k = 7
// Host code of every kind, around a kernel.
#include <cublas_v2.h>
#include <strings.h>
#include <sys/time.h>
#include <iostream>
#include <map>
#include <string>
#include <vector>
#include <chrono>
using namespace std::chrono;
using std::cout;
#define CHECK(call) do { if ((call) != cudaSuccess) { std::cerr << #call "}" << '{'; exit(1); } } while (0)
struct Timer { timeval start; cudaEvent_t event; Timer() : start{}, event(nullptr) { gettimeofday(&start, 0); } };
static std::map<std::string, std::vector<int>> results = {{"a", {1, 2}}};
const char* names[] = {"a", R"x(}" )x"};
int counter = 0, *last = &counter;
typedef std::vector<float> Floats;
template <class T> std::ostream& operator<<(std::ostream& to, const std::vector<T>& v) { return to << v.size(); }
void (*callback)(int) = nullptr;
auto twice = [](int x) { return 2 * x; };
enum Mode { quiet = 3, loud } mode = quiet;
__global__ void k(int* out);
int launch(int* out) try { k<<<1, 1>>>(out); CHECK(cudaGetLastError()); return 0; } catch (...) { return 1; }
__global__ void k(int* out) { register int counter = quiet, results = loud; *out = counter + results; }
int main() {
#pragma omp parallel for
    for (int i = 0; i < 2; ++i) cout << i;
}

//// k = 4321
// Overloads and specialisations are chosen as nvcc chooses, even where only a template names them.
struct Tag {};
template <class T> struct Weight { static const int value = 0; };
template <> struct Weight<Tag> { static const int value = 1; };
template <class T> struct Weight<T*> { static const int value = 20; };
template <class T> __device__ int rank(T) { return 0; }
template <> int rank<float>(float) { return 300; }
template <class T> __device__ int late(T value) { return found_by_argument(value); }
__device__ int found_by_argument(Tag) { return 4000; }
__global__ void k(int* out) { *out = Weight<Tag>::value + Weight<int*>::value + rank(1.f) + late(Tag()); }
int main() {}

//// k = 111
// `int64_t` is `long`, as under nvcc, and needs no header.
template <class T> struct Is { static const int value = 0; };
template <> struct Is<long> { static const int value = 1; };
template <> struct Is<long long> { static const int value = 2; };
template <> struct Is<size_t> { static const int value = 10; };
#include <cstdint>
__global__ void k(int32_t* out) { *out = Is<int64_t>::value + Is<std::uint64_t>::value + 100 * Is<decltype(INT64_C(1))>::value; }

//// k = 5
// A source may have its own `uint64_t`, `min` and `uint`.
typedef unsigned long long uint64_t;
namespace mine { typedef unsigned char uint; template <class T> __device__ T min(T, T) { return 3; } }
__global__ void k(int* out) { *out = sizeof(mine::uint) + mine::min(1, 2) + uint64_t(1); }

//// k = 63
// Version macros and the platform's are nvcc's. Only <cuda.h> defines `CUDA_VERSION`.
#ifndef CUDA_VERSION
const int before = 1;
#endif
#include <cuda.h>
__global__ void k(int* out) {
    *out = before + 2 * (CUDA_VERSION == CUDART_VERSION);
#if CUDA_VERSION >= 12000 && __CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10 == CUDART_VERSION
    *out += 4;
#endif
#if defined(__linux__) && defined __NVCC__ && __GNUC__ > 4 && !defined(_WIN32)
    *out += 8;
#endif
#if __CUDA_ARCH__ >= 700 && __cplusplus >= 201703L && defined(M_PI) && __has_include(<cuda_fp16.h>) && !__has_include("none.h")
    *out += 16;
#endif
#ifndef __forceinline__
#error
#elif -1 > 0u && (2 || 1 / 0) && '\n' == 10 && 0x10 >> 2 == 04 && (1 ? 1 : 0)
    *out += 32;
#endif
}

//// k = 2
// A macro of a toolkit's header decides a branch, which only the compiler can know.
#include <math_constants.h>
#ifndef CUDART_PI_F
#error "no constants"
__global__ void k(int* out) { *out = 1; }
#elif defined(CUDART_NO_SUCH)
#include "missing.h"
#else
__global__ void k(int* out) { *out = CUDART_PI_F - 1; }
#endif
int main() {}

//// k_float = 44
// One macro makes a kernel and its launcher, and the branches of an `#if` open the same bracket.
#include <vector>
#define JOIN2(a, b) a##b
#define JOIN(a, b) JOIN2(a, b)
#define COUNT(...) (0 __VA_OPT__(+ 1))
#define FIRST(first, rest...) first
#define SUM(a, ...) sum(a, ##__VA_ARGS__)
#define TEXT(x) #x
#define BOTH __host__ __device__
BOTH int sum(int a, int b = 0) { return a + b; }
const int self = 10;
#define self (self + 1)
#define MAKE(T)                                                                                  \
    __global__ void JOIN(k_, T)(int* out) {                                                      \
        _Pragma("unroll") for (int i = 0; i < 2; ++i) *out += self;                              \
        *out += sizeof(T) + COUNT() + COUNT(a, b) + FIRST(2, 3, 4) + SUM(1) + SUM(1, 2) + sizeof(TEXT(a  "\n")) + JOIN(, 4); \
    }                                                                                            \
    void JOIN(launch_, T)(std::vector<T> v) { JOIN(k_, T)<<<1, 1>>>(nullptr); }
MAKE(float) MAKE(double)
#ifdef OLD
void host(int a) {
#else
void host(long a) {
#endif
}

//// k = 21
// Macros are pushed and popped, and counted where the host code counts too.
#define N 1
#pragma push_macro("N")
#undef N
#define N 20
const int inner = N;
#pragma pop_macro("N")
int host = __COUNTER__;
const int next = __COUNTER__;
__global__ void k(int* out) { *out = inner + N * next; }

//// k = 48
// A class keeps its layout without its host members.
#include <iostream>
#include <string>
struct Base { int a; char b; Base() { a = rand(); } };
struct Derived : Base { char c; };
struct Shape { virtual void draw(std::ostream& to) const = 0; virtual ~Shape() {} int sides; };
#pragma pack(push, 1)
struct Packed { char a; int b; std::string name() const { return "p"; } };
#pragma pack(pop)
struct Log { std::string text; };
class Point {
    float x;
    Log* log;
    static int made;
public:
    typedef std::string Name;
    Point() {}
    Point(const Name& text);
    __device__ int get() const;
    friend std::ostream& operator<<(std::ostream& to, const Point& p) { return to << p.x; }
};
int Point::made = 0;
Point::Point(const Name& text) : x(text.size()) { ++made; }
__device__ int Point::get() const { return 3; }
__constant__ Point origin;
__global__ void k(int* out) { *out = sizeof(Derived) + sizeof(Shape) + sizeof(Packed) + sizeof(Point) + origin.get(); }

//// k = 9
// Host things that share a name with the kernel's own are no obstacle.
#include <string>
#include <cstdlib>
#include <vector>
const std::string name = "x";
const int seed = rand();
struct data { std::vector<int> values; };
template <class T> struct Traits { static const int size = sizeof(T); };
template <> struct Traits<std::string> { static const int size = 0; };
__device__ int scale(int x) { return 2 * x; }
void scale(std::vector<int>& all);
void scale(int* all, int n) { for (int i = 0; i < n; ++i) all[i] *= 2; }
__global__ void k(int* out) { int name = 1, seed = 2, data = Traits<short>::size; *out = name + scale(seed + data); }

//// k = 16
// Constants and `constexpr` functions need no qualifier.
const float scale = 1.25f, inverse = 1.0 / scale;
static const double table[] = {scale * 4, 1};
constexpr int tile(int n) { return n ? 2 * tile(n - 1) : 1; }
struct Sizes { static constexpr int rows() { return tile(2); } };
const int rows = Sizes::rows(), columns = tile(3);
static_assert(rows < columns, "");
__constant__ float weight = scale * 4;
__global__ void k(int* out) { __shared__ int s[rows][columns]; *out = sizeof s / 32 + inverse * 5 + weight + 3; }

//// k = 19
// The standard library's traits, limits and maths.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>
using namespace std;
template <class T, enable_if_t<is_integral_v<T>, int> = 0> __device__ T half_of(T x) { return x >> 1; }
template <class T, enable_if_t<is_floating_point<T>::value, int> = 0> __device__ T half_of(T x) { return x / 2; }
template <size_t... I> __device__ int sum(index_sequence<I...>) { return (0 + ... + I); }
template <int N, bool Small = N < 4> __device__ int small() { return Small; }
static_assert(is_same_v<decay_t<const int&>, make_signed_t<unsigned>> && is_same_v<common_type_t<int, float>, float>, "");
static_assert(is_convertible_v<int, float> && !is_signed_v<size_t> && is_trivially_copyable_v<float2>, "");
static_assert(numeric_limits<short>::min() == -32768 && numeric_limits<unsigned>::max() == ~0u && numeric_limits<long>::digits10 == 18, "");
constexpr float endless = numeric_limits<float>::infinity();
__constant__ float odd[] = {INFINITY, NAN, -endless};
__global__ void k(int* out) {
    *out = half_of(5) + half_of(3.f) * 2 + sum(make_index_sequence<4>()) + small<3>() + min(1, 2) + round(2) + pow(2.f, 0.0);
    *out += numeric_limits<float>::digits - FLT_MANT_DIG + std::isnan(odd[1]) + std::lround(0.6f) + (odd[2] < -FLT_MAX);
}

//// k = 11
// Operators are found without being named, and declarations of C linkage are read.
extern "C" {
typedef struct { int x, y; } Pair;
int host_function(Pair*);
extern __shared__ int dynamic[];
}
__device__ Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
inline Pair operator-(Pair a, Pair b) { return {host_function(&a), b.y}; }
inline __host__ __device__ float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
struct Twice { __device__ int operator()(int x) const { return 2 * x; } };
namespace deep::er { typedef int (*Step)(int); __device__ int next(int x) { return x + 1; } __device__ Step step = next; }
namespace d = deep::er;
__global__ void k(int* out) { *out = (Pair{1, 2} + Pair{.x = 3, .y = 4}).y + (make_float2(1, 1) * 2).x + d::step(Twice()(1)); }

//// fill<32> = 32
// A launcher's own instance of a template is found.
template <int N> __global__ void fill(int* out) { *out = N; }
void launch(int* out) { fill<32><<<1, 1>>>(out); }

//// lib::sized<real, TILE> = 24
// So is one whose arguments are named by a macro and from inside a namespace.
#define TILE 3
namespace lib {
typedef double real;
template <class T, unsigned N = 1> __global__ void sized(int* out) { *out = sizeof(T) * N; }
void launch(int* out) { sized<real, TILE><<<1, 1>>>(out); }
}

//// tiled<float, 128, true> = 133
// And one whose arguments are the launcher's constants.
template <class T, int N, bool B> __global__ void tiled(int* out) { *out = sizeof(T) + N + B; }
template <class T> void generic(int* out) { tiled<T, 1, false><<<1, 1>>>(out); }
void launch(int* out, bool small) {
    using Real = float;
    if (small) { const int rows = 8; tiled<Real, rows, false><<<1, 1>>>(out); }
    else { constexpr int half = 64, rows = 2 * half; tiled<Real, rows, true><<<1, 1>>>(out); }
}

//// k<M::b, unsigned> = 2
// A specialisation needs no qualifier, and its arguments are spelled as in the source.
enum class M { a, b };
template <M m, class T> __global__ void k(int* out) { *out = 1; }
template <> void k<M::b, unsigned>(int* out) { *out = 2; }
template __global__ void k<M::a, unsigned>(int*);

//// a::max = 3
// A kernel may be in an inline namespace, and be named like a function.
namespace a { inline namespace v1 { __device__ int max(int) { return 3; } __global__ void max(int* out) { *out = max(0); } } }
__global__ void exp(float*, int) {}
__global__ void norm(float*) {}

//// ns::k = 6
// C linkage inside a namespace, and parameters without names.
namespace ns {
extern "C" { __device__ int v = 6; }
extern "C" __global__ void k(int* __restrict__ const out) { *out = v; }
static __global__ void unnamed(const float[], unsigned, struct Opaque*, void (*)(int), float (*rows)[3], long long = 0) {}
}

//// k(int*) = 1
// An overload is told by its parameters.
__global__ void k(int* out) { *out = 1; }
__global__ void k(const float*, unsigned) {}

//// k = 8
// The small floats, complex numbers and groups, also through a host library's header.
#include <cublas_v2.h>
#include <cooperative_groups.h>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;
__global__ void k(int* out) {
    const __half2 pair = __floats2half2_rn(1, 2);
    *out = __high2float(pair) + __bfloat162float(__float2bfloat16(0)) + cuCabsf(make_cuComplex(3, 4)) + cg::this_thread_block().size();
}
int main() {}

//// k = 127
// Host members still count for layouts, traits and overloads.
#include <cstdio>
#include <string>
#include <type_traits>
struct Buffer { float* values; int len; ~Buffer() { puts("gone"); } };
struct Image : Buffer { int width; };
struct Named { int id = rand(); std::string name() const; int size() const; bool operator==(const Named&) const; };
template <class T> struct Has {
    template <class U> static char test(decltype(&U::name));
    template <class U> static long test(...);
    static const bool name = sizeof(test<T>(0)) == 1;
};
template <class T, class = void> struct Equal : std::false_type {};
template <class T> struct Equal<T, decltype(void(std::declval<T>() == std::declval<T>()))> : std::true_type {};
struct Copied { int x; Copied(const Copied& other) : x(other.x + 1) { puts("copied"); } ~Copied() { puts("gone"); } };
int host_only(int x) { return puts("x"); }
struct Both { __host__ __device__ int a() { return 32; } __host__ __device__ int b() { return host_only(1); } };
__host__ __device__ int unused(int x) { return host_only(x); }
__global__ void by_value(Copied copied, Image image) { *image.values = copied.x; }
__global__ void k(int* out) {
    *out = (sizeof(Image) == 16) + 2 * Has<Named>::name + 4 * !Has<Image>::name + 8 * Equal<Named>::value;
    *out += 16 * !std::is_trivially_copyable<Copied>::value + Both().a() + 64 * !std::is_trivially_destructible<Image>::value;
}

//// k = 37
// Specialisations stay, wherever and however they are written.
#include <complex>
#include <string>
#include <tuple>
namespace lib { template <class T> struct Size { static const int value = 0; }; }
template <> struct ::lib::Size<int> { static const int value = 3; static inline const std::string name = "int"; };
template <class T> struct Real { typedef T type; }; template <class T> struct Real<std::complex<T>> { typedef T type; };
struct Swapped { int a, b; template <size_t I> __device__ int get() const { return I ? a : b; } };
namespace std {
template <> struct tuple_size<Swapped> : integral_constant<size_t, 2> {};
template <size_t I> struct tuple_element<I, Swapped> { using type = int; };
}
__global__ void k(int* out) { auto [x, y] = Swapped{1, 3}; *out = lib::Size<int>::value + sizeof(Real<float>::type) + 10 * x; }

//// k = 255
// What NVRTC by itself reads differently.
#include <stdint.h>
#include <stdio.h>
#include <sys/param.h>
#include <stdexcept>
#define COUNT(...) (0 __VA_OPT__(+ 1))
struct Empty {};
struct Slim { [[no_unique_address]] Empty empty; int x; };
constexpr int checked(int x) { if (x < 0) throw std::invalid_argument("negative"); return x; }
__global__ void k(int* out) {
    constexpr int one = checked(1);
    *out = (sizeof pow(2.f, *out) == 8) + 2 * (sizeof(Slim) == 4) + 4 * (L'é' == 233) + 8 * COUNT(a) + 16 * int((__int128)one << 100 >> 100);
#if __BYTE_ORDER == __LITTLE_ENDIAN && __BYTE_ORDER != __BIG_ENDIAN && __WORDSIZE == 64 && defined(EOF) && defined MIN
    *out += 32 + 64 * MIN(1, 2) + 128 * (sizeof fma(1.f, 2, 3) == 8);
#endif
}

//// t<8> = 8
// An instance is made only from what its names mean in the launcher, and spoils no other.
const int N = 8;
template <int M> __global__ void t(int* out) { static_assert(M != 5, ""); *out = M; }
struct Launcher { static const int B = 2; void run(); };
void Launcher::run() { t<B><<<1, 1>>>(0); }
template <class T> void never() { t<5 + 0 * sizeof(T)><<<1, 1>>>(0); }
void local() { enum { N = 3 }; t<N><<<1, 1>>>(0); }
void closed() { { const int N = 2; } t<N><<<1, 1>>>(0); }

//// k = 4354
// The system's headers define macros, whether the source includes them or nvcc does.
#include <sys/user.h>
#ifndef PAGE_SIZE
#define PAGE_SIZE 65536
#endif
#ifndef NAME_MAX
#define NAME_MAX 14
#endif
#if defined(__cpp_exceptions) && !defined(O_RDONLY) && _POSIX_C_SOURCE >= 200809L
#define MORE 3
#endif
#ifndef htobe32
#error it has no value, but it is there
#endif
__global__ void k(int* out) { *out = PAGE_SIZE + NAME_MAX + MORE; }

//// k = 5
// These give a `bool`.
#include <cmath>
__device__ int kind(bool) { return 1; }
__device__ int kind(int) { return 100; }
__device__ float2 isnan(float2 x) { return x; }
__global__ void k(int* out) {
    const double x = *out - 2.0;
    *out = kind(isnan(x)) + kind(::isinf((float)x)) + kind(::std::isfinite(x)) + (std::signbit(x) == true) + isnan(float2{1, 2}).x;
}

//// k = 11
// A trait sees a member type that involves the host's libraries.
#include <chrono>
#include <type_traits>
#include <vector>
struct Mesh { using host_type = std::vector<int>; typedef std::chrono::seconds unit; int n; };
template <class T, class = void> struct has_host : std::false_type {};
template <class T> struct has_host<T, std::void_t<typename T::host_type, typename T::unit>> : std::true_type {};
__global__ void k(int* out) { *out = 10 * has_host<Mesh>::value + !has_host<int2>::value; }

//// k = 711
// A universal character name is UTF-8 in a narrow string.
__global__ void k(int* out) { const char text[] = "\u00e9\\u\U000000e9"; *out = 100 * sizeof text + 10 * (text[0] == '\xc3') + (text[3] == 'u'); }

//// twice<int> = 4
template <class T> __global__ void twice(T* __restrict__ const x) { *x = 4; }
template __global__ void twice<int>(int*);

//// k = 1
#include <cublas_v2.h>
__global__ void k(int* x) { cudaGridDependencySynchronize(); cudaTriggerProgrammaticLaunchCompletion(); *x = 1; }

//// k = 2
struct Word { __extension__ union { unsigned whole; unsigned short halves[2]; }; };
__global__ void k(int* out) { Word word; word.whole = 0x20001; *out = __extension__ word.halves[1]; }

//// k = 7
// Types and constants in a class that only the host can have.
#include <vector>
class Scaler {
    std::vector<int> items;
public:
    static constexpr int most = 4;
    enum Way { up = 1 };
    struct Settings { int by = 2; Way way = up; };
    static __device__ int apply(Settings settings) { return settings.by + settings.way; }
    void add(int item) { items.push_back(item); }
};
__global__ void k(int* out) { *out = Scaler::apply(Scaler::Settings()) + Scaler::most; }
int main() { Scaler().add(1); }

//// k = 3
// A fallback for older GPUs takes the place of the CPU backend's own function.
#include <cuda_fp16.h>
#if __CUDA_ARCH__ < 800
__device__ inline __half __hmax_nan(__half x, __half y) { return __hmax(x, y); }
__device__ int __reduce_add_sync(unsigned, int x) { return x; }
#endif
__global__ void k(int* out) { *out = __reduce_add_sync(1, (int)__half2float(__hmax_nan(__float2half(3), __float2half(1)))); }

//// negate<int> = -1
// A PyTorch extension, whose kernel's instance is deduced.
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
template <class T> __global__ void negate(T* x) { *x = -1; }
torch::Tensor negated(torch::Tensor t) { negate<<<1, 32>>>(t.data_ptr<int>()); return t; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("negated", &negated); }

//// bump<int> = 1
template <class T> __global__ void bump(T* x) { ++*x; }
void run() { int n = 1, *first, *second; cudaMalloc(&second, 4); bump<<<n, 1>>>(second + 1); }

//// put<3, int, false> = 3
// The arguments come through two launching templates.
template <int N, class T, bool Unused = false> __global__ void put(T* x) { *x = N; }
template <int N, class U> void inner(U* x) { put<N + 1><<<1, 1>>>(x); }
template <class V> void outer(void* x) { auto typed = static_cast<V*>(x); inner<2>(typed); }
template void outer<int>(void*);

//// k = 6
// A reference is passed as a pointer.
__global__ void k(int& out) { out = 6; }

//// fill<int> = 9
#include <torch/extension.h>
template <class scalar_t> __global__ void fill(scalar_t* x) { *x = 9; }
void filled(torch::Tensor t) { AT_DISPATCH_ALL_TYPES(t.scalar_type(), "fill", ([&] { fill<scalar_t><<<1, 1>>>(t.data_ptr<scalar_t>()); })); }

//// inner<int> = 1
// A variable in a block that has ended is another.
template <class T> __global__ void inner(T* x) { *x = 1; }
void run(int* x) { { float* x = nullptr; } inner<<<1, 1>>>(x); }

//// k = 2
#include <vector>
struct Holder { std::vector<int> items; struct Part { int size = 2; }; };
__global__ void k(int* out) { *out = Holder::Part().size; }

//// k = 13
// What only looks like a cast or a shift, and calls that are changed inside a macro of the compiler's.
#include <assert.h>
#define AREA(a, b) ((a) * (b) + (a) - 1)
template <class T> struct Box { T value; };
template <class T> __device__ T same(T x) { return x; }
__global__ void k(int* out) {
    const int T = 3 + *out;
    const Box<Box<int>> box = same<Box<Box<int>>>({{T}});
    assert(!isnan((float)T) && (int)(T * 1.f) << T == 24);
    *out = AREA(T, box.value.value) + 2 * (T < 4 && 8 >> T > 0);
}

//// k = 1
extern "C" __device__ int printf(const char*, ...);
__global__ void k(int* out) { if (++*out > 1) printf("again"); }
