// What nvcc's implicit includes give device code from the C library and the runtime API.
//
// The files in this folder are read before every source. A declaration reaches the compiler only if
// the source uses its name, and does not declare that name itself.

#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295U
#define LONG_MAX 9223372036854775807L
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615UL
#define LLONG_MAX 9223372036854775807LL
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ULL

#define FLT_MAX 3.40282346638528860e+38f
#define FLT_MIN 1.17549435082228751e-38f
#define FLT_EPSILON 1.1920928955078125e-7f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define INFINITY DEVSESSION_INFINITY
#define NAN DEVSESSION_NAN
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 (M_PI / 2)
#define M_PI_4 (M_PI / 4)
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#define CHAR_MAX SCHAR_MAX
#define CHAR_MIN SCHAR_MIN
#define PATH_MAX 4096
#define RAND_MAX INT_MAX
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#define offsetof(type, field) DEVSESSION_OFFSET(type, field)

typedef unsigned char u_char;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef long ssize_t;
typedef long off_t;
typedef long time_t;
typedef unsigned mode_t;
typedef int pid_t;
typedef float float_t;
typedef double double_t;
typedef struct _IO_FILE FILE;

#define DEVSESSION_INTEGERS(name, type) typedef signed type name##_t; typedef unsigned type u##name##_t;
#define DEVSESSION_ALL_INTEGERS                                                                   \
    DEVSESSION_INTEGERS(int8, char) DEVSESSION_INTEGERS(int_least8, char)                         \
    DEVSESSION_INTEGERS(int16, short) DEVSESSION_INTEGERS(int_least16, short)                     \
    DEVSESSION_INTEGERS(int32, int) DEVSESSION_INTEGERS(int_least32, int)                         \
    DEVSESSION_INTEGERS(int64, DEVSESSION_INT64) DEVSESSION_INTEGERS(int_least64, DEVSESSION_INT64) \
    DEVSESSION_INTEGERS(intptr, DEVSESSION_INT64) DEVSESSION_INTEGERS(intmax, DEVSESSION_INT64)   \
    DEVSESSION_INTEGERS(int_fast8, char) DEVSESSION_INTEGERS(int_fast16, long)                    \
    DEVSESSION_INTEGERS(int_fast32, long) DEVSESSION_INTEGERS(int_fast64, DEVSESSION_INT64)
DEVSESSION_ALL_INTEGERS
namespace std { DEVSESSION_ALL_INTEGERS }
#undef DEVSESSION_ALL_INTEGERS
#undef DEVSESSION_INTEGERS

// The promotions of <math.h>, for calls such as `sqrt(2)` and `pow(x, 2.0)`.
#define DEVSESSION_UNARY(name) \
    template <class T, class = decltype(T() % 1)> __device__ auto name(T x) -> decltype(name(0.0)) { return name(double(x)); }
#define DEVSESSION_BINARY(name)                                    \
    template <class T, class U, class = decltype(T() * 1.0 * U())> \
    __device__ double name(T x, U y) { return name(double(x), double(y)); }
#define DEVSESSION_EACH(make, a, b, c, d, e) make(a) make(b) make(c) make(d) make(e)
DEVSESSION_EACH(DEVSESSION_UNARY, acos, acosh, asin, asinh, atan) DEVSESSION_EACH(DEVSESSION_UNARY, atanh, cbrt, ceil, cos, cosh)
DEVSESSION_EACH(DEVSESSION_UNARY, erf, erfc, exp, exp2, expm1) DEVSESSION_EACH(DEVSESSION_UNARY, fabs, floor, lgamma, log, log10)
DEVSESSION_EACH(DEVSESSION_UNARY, log1p, log2, logb, nearbyint, rint) DEVSESSION_EACH(DEVSESSION_UNARY, round, sin, sinh, sqrt, tan)
DEVSESSION_EACH(DEVSESSION_UNARY, tanh, tgamma, trunc, lround, llround) DEVSESSION_EACH(DEVSESSION_UNARY, lrint, llrint, isnan, isinf, isfinite)
DEVSESSION_EACH(DEVSESSION_BINARY, atan2, copysign, fdim, fmax, fmin) DEVSESSION_EACH(DEVSESSION_BINARY, fmod, hypot, nextafter, pow, remainder)
template <class T, class U, class V, class = decltype(T() * 1.0 * U() * V())>
__device__ double fma(T x, U y, V z) { return fma(double(x), double(y), double(z)); }
#undef DEVSESSION_EACH
#undef DEVSESSION_BINARY
#undef DEVSESSION_UNARY

// Host functions that a class may name in parts that no kernel uses. Nothing defines these.
__device__ int rand();
__device__ int puts(const char*);
__device__ void exit(int);
__device__ void abort();

// Handles, which a struct may hold beside what its kernels use.
typedef struct CUstream_st* CUstream;
typedef struct CUevent_st* CUevent;
typedef struct cublasContext* cublasHandle_t;
typedef struct cublasLtContext* cublasLtHandle_t;
typedef struct cudnnContext* cudnnHandle_t;
typedef struct cusparseContext* cusparseHandle_t;
typedef struct cusolverDnContext* cusolverDnHandle_t;
typedef struct curandGenerator_st* curandGenerator_t;
typedef struct ncclComm* ncclComm_t;
typedef int cufftHandle;
typedef float cufftReal;
typedef double cufftDoubleReal;
typedef float2 cufftComplex;
typedef double2 cufftDoubleComplex;
typedef unsigned long long CUdeviceptr;
typedef unsigned long long CUtexObject;
typedef unsigned long long CUsurfObject;
typedef struct CUtensorMap_st CUtensorMap;
struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; };

// The device's side of programmatic dependent launch, which does nothing in an ordinary one. Some NVRTCs have these names.
#define cudaGridDependencySynchronize devsession_wait_for_grids
#define cudaTriggerProgrammaticLaunchCompletion devsession_release_grids
#if __CUDA_ARCH__ >= 900 && !defined(DEVSESSION_CPU)
__device__ inline void devsession_wait_for_grids() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void devsession_release_grids() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
__device__ inline void devsession_wait_for_grids() {}
__device__ inline void devsession_release_grids() {}
#endif

#ifdef DEVSESSION_CPU
enum cudaError { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorUnknown = 999 };
typedef cudaError cudaError_t;
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
typedef struct cudaArray* cudaArray_t;
typedef unsigned long long cudaTextureObject_t;
typedef unsigned long long cudaSurfaceObject_t;
struct cudaExtent { size_t width, height, depth; };
struct cudaPos { size_t x, y, z; };
struct cudaPitchedPtr { void* ptr; size_t pitch, xsize, ysize; };
#else
typedef unsigned long long cudaGraphConditionalHandle;
extern "C" __device__ void cudaGraphSetConditional(cudaGraphConditionalHandle, unsigned);
#endif
