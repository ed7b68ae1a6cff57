// A program of cases. Its first argument names the one to run.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#define EXPECT(condition) \
    if (!(condition)) fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), exit(1)
#define OK(call) EXPECT((call) == cudaSuccess)

static std::map<std::string, void (*)()> cases;
static char** arguments;

#define CASE(name)                                  \
    void name();                                    \
    static const auto listed_##name = cases[#name] = name; \
    void name()

int main(int, char** given) {
    arguments = given;
    setbuf(stdout, nullptr);
    cases.at(given[1])();
}

constexpr size_t MIB = 1 << 20;
constexpr auto UP = cudaMemcpyHostToDevice, DOWN = cudaMemcpyDeviceToHost;

// Allocates and frees, so that the next buffer of this size is in one of the layer's blocks.
inline void make_a_habit(size_t bytes) {
    for (int round = 0; round < 3; ++round) {
        void* data;
        OK(cudaMalloc(&data, bytes));
        OK(cudaFree(data));
    }
}
