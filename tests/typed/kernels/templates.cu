// Multiplies each value.
template <class T> __global__ void scale(T* values, T by, int len) {
    if (threadIdx.x < len) values[threadIdx.x] *= by;
}
template <> __global__ void scale<unsigned>(unsigned* values, unsigned by, int) { values[threadIdx.x] <<= by; }

template <int By> __global__ void add(int* value) { *value += By; }

template <class From, class To, bool Negates> __global__ void convert(To* out, const From* in) { *out = Negates ? -*in : *in; }

template <class T> struct Wider { typedef double type; };
template <> struct Wider<short> { typedef int type; };
template <class T> __global__ void widen(typename Wider<T>::type* sum, T value) { *sum += value; }

template <class T> struct Pair {
    T first, second;
};
template <class T> struct Link {
    Pair<T> pairs[2];
    Link* next;
    float weight;
};
template <class T> __global__ void swap_pairs(Link<T>* link, Pair<T> with) { link->pairs[1] = {with.second, with.first}; }

template <class T, int N> struct Vector { T at[N]; };
template <class T> struct Spaced { char tag; T value; };
__global__ void concrete(float* out, Vector<float, 3> vector, Spaced<float4> spaced) { *out = vector.at[2] + spaced.value.z; }

struct Twice { __device__ int operator()(int x) const { return 2 * x; } };
namespace ops {
struct Negate { __device__ int operator()(int x) const { return -x; } };
}
template <class Op> __global__ void apply(int* value) { *value = Op()(*value); }

template <class... T> __global__ void count(int* out, T... values) { *out = sizeof...(values); }

template <class T> __global__ void unused(T*) {}

void from_host_code(double* values) { scale<<<1, 32>>>(values, 2.0, 32); }
