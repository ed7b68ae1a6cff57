// Names that Rust or the generated code has a use for, and comments that would be code or Markdown.

struct Result { int self, type, type_, Self; };
struct Grid { int u8; };
struct u8 { int Some; };
struct Names { int ds; };
enum value { size, base, match };

/* Ends with "; } and has a `fence`:
 * ```
 * panic!("a comment ran")
 * ```
 *
 *     panic!("an indented comment ran")
 * -      panic!("a comment in a list ran")
 * <script>[link](x) \
 */
__global__ void load(Result* fn, Grid grid, u8 stream, Names Ok, value value, int, int last) {
    *fn = {grid.u8, stream.Some, Ok.ds, value + last};
}

/// Said of the prototype.
__global__ void loop(int* out);

// Said of nothing.

namespace a {
__global__ void b(int* out) { *out = 1; }
} // namespace a
__global__ void a_b(int* out) { *out = 2; }
__global__ void set(int* out) { *out = 3; }
__global__ void set(float* out) { *out = 4; }
__global__ void loop(int* out) { *out = 5; }
namespace {
struct Local { int value; };
__global__ void unnamed(int* out, Local local) { *out = local.value; }
} // namespace
static __global__ void module(int* out) { *out = 7; }
extern "C" __global__ void clone(void) {}

void launch_them() {
    unnamed<<<1, 1>>>(nullptr, {});
    module<<<1, 1>>>(nullptr);
}
