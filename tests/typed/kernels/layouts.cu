// Structs and enums of every layout. Each kernel reads what the host wrote, or writes what it then reads.
#include <cuda_fp16.h>

/// How a particle moves.
enum class Motion : signed char { Still, Forward = 5, Backward = -3 };
enum Flags { None = 0, Hot = 1 << 0, Cold = 1 << 30, Also = Hot };
enum class Wide : unsigned long long { Top = ~0ull };
enum Mask : unsigned { Low = 1 };
enum Large { Highest = 0x80000000 };
typedef enum { Red, Green } Colour;

struct Empty {};

namespace geometry {
struct Point {
    float x, y;
};
} // namespace geometry

// A body in the simulation.
struct Particle {
    char tag;             // One letter.
    double mass;
    geometry::Point at[2];
    Empty nothing;
    Motion motion;
    bool alive;
    float4 velocity;
    size_t steps;
    __half charge;
    short grid[2][3];
    const int* neighbours;
};

__global__ void step(Particle* out, Particle in, Empty, Flags flags, Wide wide, Colour colour, Mask mask, Large large) {
    in.tag += 1;
    in.mass *= 2;
    in.at[1].y += in.velocity.w + __half2float(in.charge);
    in.motion = in.motion == Motion::Forward ? Motion::Backward : Motion::Still;
    in.alive = flags == Cold && wide == Wide::Top && colour == Green && mask == Low && large == Highest;
    in.steps += in.neighbours[1] + in.grid[1][2];
    *out = in;
}

struct Tree;
struct Node {
    int value;
    Node* next;
    Tree* owner;
    void* anything;
    struct Undefined* unknown;
    int (*callback)(int, int);
};
struct Tree {
    Node* first;
    int bias;
};

__global__ void walk(const Tree* tree, int* sum) {
    for (const Node* node = tree->first; node; node = node->next) *sum += node->value + node->owner->bias;
}

struct Base {
    int id;
};
class Derived : Empty, public Base {
    double hidden;

public:
    struct {
        short low, high;
    } range;
    __device__ double sum() const { return id + hidden + range.high; }
};
struct alignas(64) Line {
    int first;
};
#pragma pack(push, 1)
struct Packed {
    char kind;
    int count;
    Line line;
};
#pragma pack(pop)
struct __attribute__((packed, aligned(4))) Both {
    char kind;
    int count;
};
struct Holder {
    char first;
    Both both;
};

__global__ void add_up(double* out, Derived derived, const Line* lines, const Packed* packed, Holder holder, dim3 size) {
    *out = derived.sum() + lines[1].first + packed[1].count + holder.both.count + size.z;
}

union Number {
    int whole;
    double real;
    const int* elsewhere;
};
struct Tagged {
    char kind;
    char sign : 1, rest : 7;
    int count;
    union {
        float first;
        float both[2];
    };
    Number number;
};

__global__ void untag(Tagged* tagged, Number other) {
    tagged->both[1] = tagged->first + tagged->rest + *other.elsewhere;
    tagged->number.real = tagged->number.whole + 0.5;
}

struct Row {
    int* values;
    int len;
};

__global__ void make_row(Row* row) {
    *row = {(int*)malloc(2 * sizeof(int)), 2};
    row->values[0] = 3, row->values[1] = 4;
}

struct Referring {
    const int& first;
    int second;
};

__global__ void read_pitched(int* out, cudaPitchedPtr image, cudaExtent extent, cudaPos at, const Referring* referring) {
    *out = ((int*)image.ptr)[at.y * image.pitch + extent.depth] + referring->second;
}
