// Sources that both backends refuse. Each starts with `////`, the error, and what its message has.

//// HostCode: `twice`, at source.cu:1, is the host's, and source.cu:2
int twice(int x) { return 2 * x; }
__global__ void k(int* out) { *out = twice(1); }

//// HostCode: `total`, at source.cu:1
int total;
__global__ void k(int* out) { *out = total; }

//// HostCode: `get`, at source.cu:1
struct S { int x; int get() { return x; } };
__global__ void k(S* s) { s->x = s->get(); }

//// HostCode: `pick`, at source.cu:2
__device__ int pick(float) { return 1; }
int pick(int) { return 2; }
__global__ void k(int* out) { *out = pick(1); }

//// HostCode: `S`, at source.cu:1
struct S { int x; S() { x = 1; } };
__global__ void k(int* out) { S s; *out = s.x; }

//// Compile: flaot
struct S { flaot x; };
__global__ void k(S* s) { s->x = 1; }
int main() {}

//// Compile: mispelt
__host__ __device__ int both() { return mispelt; }
__global__ void k(int* out) { *out = both(); }
int main() {}

//// Compile: <vector>
#include <vector>
__global__ void k(int* out) { std::vector<int> v; }

//// Compile: source.cu:2: error: the header "helper.h" was not found
#include <stdio.h>
#include "helper.h"

//// Compile: source.cu:2: error: #error no doubles
#ifndef __NO_SUCH__
#error no doubles
#endif

//// Compile: source.cu:2: error: device code depends on `CUBLAS_VER_MAJOR`
#include <cublas_v2.h>
#if CUBLAS_VER_MAJOR >= 11
__global__ void k(int* out) { *out = 1; }
#endif

//// Compile: source.cu:1: error: this `{` is never closed
__global__ void k(int* out) {
    if (out) { *out = 1; }
int main() {}

//// Compile: has no `#endif`
#if 1
__global__ void k(int* out) {}

//// Unsupported: source.cu:2 launches a kernel from device code
__global__ void child(int* out) {}
__global__ void parent(int* out) { child<<<1, 2>>>(out); }

//// Compile: source.cu
__global__ void k(int* out) { int sized[*out]; sized[0] = 1; *out = sized[out[1]]; }

//// HostCode: `S`, at source.cu:1
struct S { int x; S(const S& other) : x(other.x + 1) {} };
__global__ void k(S* s) { S copy = *s; s->x = copy.x; }

//// HostCode: `operator`, at source.cu:2
enum Flag { a = 1, b = 2 };
Flag operator|(Flag, Flag) { return a; }
__global__ void k(int* out) { *out = a | b; }

//// Compile: iterator_traits
#include <iterator>
template <class T, class = void> struct Is { static const int value = 0; };
template <class T> struct Is<T, std::void_t<typename std::iterator_traits<T>::value_type>> { static const int value = 1; };
__global__ void k(int* out) { *out = Is<int*>::value; }

//// Compile: timeval
#include <sys/time.h>
struct Timed { timeval start; int size() const; };
template <class T> __device__ auto has(int) -> decltype(T().size()) { return 1; }
template <class T> __device__ int has(...) { return 0; }
__global__ void k(int* out) { *out = has<Timed>(0); }

//// HostCode: tests for `name`, at source.cu:2
#include <string>
struct S { static std::string name; int x; };
template <class T> __device__ auto has(int) -> decltype(T::name, 1) { return 1; }
template <class T> __device__ int has(long) { return 0; }
__global__ void k(S* s) { s->x = has<S>(0); }

//// HostCode: tests for `describe`, at source.cu:3
#include <string>
struct S { int x; };
std::string describe(S);
template <class T, class = decltype(describe(T()))> __device__ int has(int) { return 1; }
template <class T> __device__ int has(long) { return 0; }
__global__ void k(S* s) { s->x = has<S>(0); }

//// Compile: looks into a type from the host's libraries
#include <vector>
struct S { using list = std::vector<int>; int x; };
template <class T, class = typename T::list::value_type> __device__ int has(int) { return 1; }
template <class T> __device__ int has(long) { return 0; }
__global__ void k(S* s) { s->x = has<S>(0); }

//// Compile: `CompileOptions::link`
__device__ float force(float);
__global__ void k(float* x) { *x = force(*x); }

//// Compile: "cublas_helper.h" was not found
#include "cublas_helper.h"
__global__ void k() {}

//// Compile: "cuda/sizes.h" was not found
#include "cuda/sizes.h"
__global__ void k() {}

//// Compile: device code depends on `INADDR_ANY`
#include <netinet/in.h>
#if INADDR_ANY
__global__ void k() {}
#endif
