//! Kernels give a GPU's answer on the CPU backend too, or an error there.

use crate::support::*;
use devsession::{Arg, Grid, Session};

const HELPERS: &str = "
    struct Pair { int x, y; __device__ Pair(int x, int y) : x(x), y(y) {} };
    __device__ Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
    struct Counter { int count = 0; __device__ int next() { return ++count; } __device__ int operator()() { return next(); } };
    __device__ int calls;
    __device__ int next(int& state) { return ++state; }
    __device__ int next_call() { return ++calls; }
    __device__ int twice_next(int* state) { return 2 * next(*state); }
    __device__ Pair next_pair(int& state) { return Pair(next(state), next(state)); }
    __device__ int digits(int a, int b, int c = 0) { return 100 * a + 10 * b + c; }
    __device__ int later(int& a, int b) { return 10 * a + b; }
    template <class T> struct Box { T value; };
    template <class T> __device__ long long cast(float x) { return static_cast<T>(x) + (T)::floorf(x); }
    template <class T> __device__ T unit = T(1);
    typedef int* State;
    using Shared = int&;
    __device__ int next_shared(Shared state) { return ++state; }
    struct Behind { State state; __device__ int next() const { return ++*state; } };
    __device__ int next_of(State state) { return *state += 1; }
    struct Drawn { int value; __device__ Drawn(int& state) : value(next(state)) {} };
    struct Members : Pair {
        Pair own; int& state; int nested, later = digits(next(state), next(state));
        __device__ Members(int& s) : Pair(next(s), next(s)), own(next(s), next(s)), state(s), nested(digits(next(s), next(s))) {}
    };
    struct Table { int2* cells; __device__ int2& operator()(int row, int column) { return cells[2 * row + column]; } };
    __device__ const int& smaller(const int& a, const int& b) { return a < b ? a : b; }
    __device__ int first(Pair a, int b) { return 10 * a.x + b; }
    __device__ void store(int* to, int a, int b) { *to = digits(a, b); }";

/// Each gets `s`, which is 0, and `f`, which is -1.5, at run time.
const ANSWERS: &[(&str, i64)] = &[
    (
        "int2 cells[4] = {}; Table t{cells}; t(s++, s++) = make_int2(7, 8); s = 0; t(s++, s++).x += 1; return cells[1].x;",
        8,
    ),
    ("int2 cells[4] = {}; Table t{cells}; int2& cell = t(s++, s++); return &cell - cells;", 1),
    ("return smaller(next(s), next(s));", 1),
    ("return unit<int> + next(s);", 2),
    ("int out; store(&out, next(s), next(s)); return out;", 120),
    (
        "Members m(s); return digits(m.x, m.own.x) + 1000 * m.nested + 1000000 * m.later;",
        780_560_130,
    ),
    (
        "Pair a(0, 0); decltype(a) b(next_shared(s), next_shared(s)); return digits(b.x, next_shared(s), next_shared(s));",
        134,
    ),
    ("State p = &s; return digits(next_of(p), next_of(p));", 120),
    ("const Behind b{&s}; return digits(b.next(), b.next());", 120),
    ("Counter c[1], *p = c; return digits((*p)(), c[0](), (*p)());", 123),
    ("return digits(Drawn(s).value, Drawn(s).value);", 120),
    ("return first({next(s), 0}, next(s));", 12),
    ("int (*draw)(int&) = next; return digits(draw(s), draw(s));", 120),
    ("return [](int a, int b) { return 10 * a + b; }(next(s), next(s));", 12),
    ("Pair const a(next(s), next(s)), b(next(s), next(s)); return digits(a.x, b.x);", 130),
    ("for (Pair p(next(s), next(s));;) return p.x;", 1),
    (
        "switch (s) { default: Box<int> b{digits(next(s), next(s))}; Pair p(next(s), next(s)); return b.value + p.x; }",
        123,
    ),
    ("typedef unsigned u32; return (u32)f + cast<unsigned>(f) + cast<float>(f);", -3),
    ("int* p = &s; return digits(++*p, (*p)++, ++(*p));", 113),
    ("return digits(next(s), next(s), next(s));", 123),
    ("int3 v = make_int3(next(s), next(s), next(s)); return digits(v.x, v.y, v.z);", 123),
    ("return digits(next_call(), next_call(), calls);", 122),
    ("return digits(twice_next(&s), digits(0, next(s), next(s)), 0);", 430),
    ("Pair p(next(s), next(s)); return digits(p.x, p.y);", 120),
    ("Pair* p = new Pair(next(s), next(s)); s = digits(p->x, p->y); delete p; return s;", 120),
    ("return (next_pair(s) - next_pair(s)).x;", -2),
    ("Counter c; return digits(c.next(), c(), c.next());", 123),
    ("auto step = [&] { return ++s; }; return digits(step(), step());", 120),
    ("return digits(s, next(s), s);", 11),
    ("return later(s, next(s));", 11),
    ("int a[] = {1, 2, 3}; return digits(a[s++], a[s++], a[s++]);", 123),
    ("return s ? digits(next(s), next(s)) : digits(s == 0 ? next(s) : 0, next(s));", 120),
    ("if (s && digits(next(s), next(s))) return 1; return s;", 0),
    ("int n = 0; while (digits(next(s), next(s)) < 500) n += s; return n;", 6),
    ("switch (s) { case 0: s = digits(next(s), next(s)); case 1: return s; } return 0;", 120),
    ("return (unsigned)f;", 0),
    ("return (int)(f * -1e10f);", i32::MAX as i64),
    ("return static_cast<int>(f * 1e10);", i32::MIN as i64),
    ("return (unsigned long long)f;", 0),
    ("return (long long)(f * 1e30f);", i64::MIN),
    ("return (int)sqrtf(f);", 0),
    ("return (int)f + (size_t)&s % 4 + (unsigned)sizeof(int);", 3),
    ("s += 32; return 1u << s;", 0),
    ("s += 33; return -8 >> s;", -1),
    ("unsigned x = 5 + s; return x << s | x >> (32 - s);", 5),
    ("s += 64; return 1ull << s >> s;", 0),
    (
        "Box<Box<int>> b{{s + 8}}; constexpr int n = 1; int a[2 << n]; return sizeof a + (b.value.value >> n);",
        20,
    ),
    ("struct { unsigned low : 3; } bits = {5}; s += 1; return bits.low << s;", 10),
    ("int n = s + 3; return s < n && n >> s > 2;", 1),
];

#[test]
fn what_cpp_leaves_open_gives_the_gpus_answer() -> Outcome {
    let (session, mut source) = (Session::new()?, String::from(HELPERS));
    for (index, (body, _)) in ANSWERS.iter().enumerate() {
        source += &format!(
            "\n__device__ long long f{index}(int s, float f) {{ {body} }}
             __global__ void k{index}(long long* out, int s, float f) {{ *out = f{index}(s, f); }}"
        );
    }
    let (module, out, mut wrong) = (session.compile(&source)?, session.zeros::<i64>(1)?, vec![]);
    for (index, (body, expected)) in ANSWERS.iter().copied().enumerate() {
        unsafe {
            session.launch(
                &module.kernel(&format!("k{index}"))?,
                Grid::new(1, 1),
                (&out, 0, -1.5f32),
            )
        }?;
        wrong.extend(Some((body, session.get(&out, 0)?)).filter(|(_, got)| *got != expected));
    }
    assert_eq!(wrong, []);
    Ok(())
}

#[test]
fn what_has_no_answer_or_would_end_the_process_is_a_fault_with_its_line() -> Outcome {
    let bodies = [
        ("*out = 7 / *out;", "division by zero"),
        ("*out = 7ul % (unsigned long)*out;", "division by zero"),
        ("*out = (INT_MIN + *out) / (*out - 1);", "least integer"),
        ("*out = [](int x) -> int { if (x) return 1; }(*out);", "no `return`"),
        ("*out = *out + 3e9f;", "a float that does not fit"),
        ("int x = 1; x <<= *out + 32; *out = x;", "a shift by"),
        ("*(int*)(size_t)*out = 1;", "null pointer"),
        ("out[1ll << 44] = 1;", "illegal address"),
        ("printf(\"%s\", (char*)(size_t)(*out + 8)); if (*out) __trap();", "illegal address"),
        ("*(int*)((char*)out + 1 + *out) = 1;", "misaligned"),
        ("float4 four = *(float4*)(out + 1 + *out); *(float4*)out = four;", "misaligned"),
        ("atomicAdd((int*)((char*)out + 2), 1);", "misaligned"),
        (
            "extern __shared__ int tile[]; tile[*out + 5000] = 1; __syncthreads(); *out = tile[0];",
            "`Grid::shared_bytes` gives 0",
        ),
        (
            "__shared__ int tile[4]; tile[*out - 9000] = 1; __syncthreads(); *out = tile[*out];",
            "shared memory",
        ),
        ("volatile char large[1 << 20]; large[*out] = 1;", "stack has overflowed"),
        ("void* memory = malloc(4); free(memory); free(memory);", "freed already"),
        ("if (!*out) __trap();", "trap"),
        ("*out = __ballot_sync(*out, 1);", "mask leaves out"),
        ("*out = __ldg((int*)((char*)out + 1 + *out));", "misaligned"),
    ];
    let kernels = bodies
        .iter()
        .enumerate()
        .map(|(index, (body, _))| format!("__global__ void k{index}(int* out) {{ {body} }}\n"));
    let source: String = kernels.collect();
    for (index, (body, phrase)) in bodies.into_iter().enumerate() {
        let session = Session::builder().cpu().check(devsession::Check::Off).open()?;
        let line = if body.starts_with("printf") {
            String::new()
        } else {
            format!("source.cu:{},", index + 1)
        };
        assert_error!(
            stored(&session, &session.compile(&source)?, &format!("k{index}")),
            Fault,
            phrase,
            line
        );
    }
    Ok(())
}

#[test]
fn a_pack_of_arguments_with_effects_is_refused_on_the_cpu_backend() -> Outcome {
    let source = format!("{HELPERS} template <class... T> __device__ int all(T&... s) {{ return digits(next(s)...); }}
        __global__ void k(int* v) {{ *v = all(*v, *v); }}");
    assert_error!(Session::cpu()?.compile(&source), Compile, "from the left");
    Ok(())
}

#[test]
fn a_launch_with_too_little_shared_memory_faults_on_the_cpu_backend() -> Outcome {
    let source = "__global__ void k(int* out) { extern __shared__ int tile[]; tile[threadIdx.x] = 1; __syncthreads(); if (!threadIdx.x) *out = tile[5]; }";
    for (bytes, is_enough) in [(0, false), (256, false), (4000, true)] {
        let session = Session::builder().cpu().check(devsession::Check::Off).open()?;
        let (k, out) = (kernel(&session, source, "k")?, session.zeros::<i32>(1)?);
        unsafe { session.launch(&k, Grid::new(2, 1000).shared_bytes(bytes), (&out,)) }?;
        match is_enough {
            true => assert_eq!(session.get(&out, 0)?, 1),
            false => assert_error!(session.get(&out, 0), Fault, "shared memory"),
        }
    }
    Ok(())
}

#[test]
fn what_a_gpu_refuses_is_refused() -> Outcome {
    let session = Session::new()?;
    for declaration in [
        "__shared__ int total = 0;",
        "__shared__ int other, total{1};",
        "__shared__ char total[49153];",
    ] {
        let source = format!(
            "__global__ void k(char* out) {{ {declaration} ((char*)&total)[*out] = 1; __syncthreads(); *out = ((char*)&total)[out[1]]; }}"
        );
        assert_error!(session.compile(&source), Compile, "shared");
    }
    let module = session.compile(
        "__global__ void __launch_bounds__(128) bounded(int*) {}
         __global__ void mixed(int* out) { __shared__ int tile[8192]; tile[*out] = 1; __syncthreads(); *out = tile[out[1]]; }",
    )?;
    let launch = |name, grid| unsafe { session.launch(&module.kernel(name)?, grid, (Arg::NULL,)) };
    assert_error!(launch("bounded", Grid::new(1, 256)), BadGrid, "limit of 128");
    assert_error!(
        launch("mixed", Grid::new(1, 1).shared_bytes(200 << 10)),
        BadGrid,
        "shared memory"
    );
    Ok(())
}

const WAITING: &str = "
    #define T threadIdx.x
    __device__ void last_warp(volatile int* v) { v[T] += v[T + 32]; v[T] += v[T + 16]; v[T] += v[T + 8]; v[T] += v[T + 4]; v[T] += v[T + 2]; v[T] += v[T + 1]; }
    __global__ void reduce(int* out) {
        __shared__ int room[128];
        room[T] = 1, __syncthreads();
        if (T < 64) room[T] += room[T + 64];
        __syncthreads();
        if (T < 32) last_warp(room);
        if (T == 0) atomicAdd(out, room[0]);
    }
    __global__ void scan(int* out) {
        __shared__ volatile int room[128];
        room[T] = 1;
        for (int by = 1; by < 32; by *= 2) if (T % 32 >= by) room[T] = room[T - by] + room[T];
        atomicAdd(out, room[T | 31]);
    }
    __global__ void flag_in_block(int* out) {
        __shared__ volatile int turn;
        if (T == 0) turn = blockDim.x - 1;
        __syncthreads();
        while (turn != T) {}
        atomicAdd(out, 1), turn = T - 1;
    }
    __global__ void barrier_of_blocks(int* out) {
        if (T == 0) { atomicAdd(out + 1, 1); while (atomicAdd(out + 1, 0) < gridDim.x) {} }
        __syncthreads();
        atomicAdd(out, 1);
    }
    __global__ void flag_of_the_last_block(int* out) {
        __shared__ int seen;
        if (blockIdx.x == gridDim.x - 1 && T == 0) atomicExch(out + 1, 1);
        for (int tries = 0;; ++tries) {
            if (T == 0) seen = __ldcv(out + 1), out[2 + blockIdx.x] = tries;
            __syncthreads();
            const int last = seen;
            __syncthreads();
            if (last) break;
        }
        atomicAdd(out, 1);
    }
    __global__ void forever(int* out) { while (*(volatile int*)out == 0) {} }";

#[test]
fn lanes_move_in_step_through_volatile_memory_and_threads_wait_for_flags() -> Outcome {
    wait_for_each_other(&Session::new()?)?;
    wait_for_each_other(&Session::builder().cpu().check(devsession::Check::Guards).open()?)
}

fn wait_for_each_other(session: &Session) -> Outcome {
    let module = session.compile(WAITING)?;
    let cases = [
        ("reduce", 1),
        ("scan", 32),
        ("flag_in_block", 1),
        ("barrier_of_blocks", 1),
        ("flag_of_the_last_block", 1),
    ];
    for (name, each) in cases {
        let out = session.zeros::<i32>(32)?;
        unsafe { session.launch(&module.kernel(name)?, Grid::new(20, 128), (&out,)) }?;
        assert_eq!(session.get(&out, 0)?, 20 * 128 * each, "{name}");
    }
    Ok(())
}

#[test]
fn a_loop_around_a_barrier_lets_a_later_block_run() -> Outcome {
    let source =
        "__global__ void k(int* v) { if (blockIdx.x) *v = 1; while (!*v) __syncthreads(); }";
    Ok(within_a_minute(|| {
        let session = Session::builder().cpu().check(devsession::Check::Off).open()?;
        let flag = session.zeros::<i32>(1)?;
        unsafe { session.launch(&kernel(&session, source, "k")?, Grid::new(2, 2), (&flag,)) }?;
        session.synchronize()
    })?)
}

#[test]
fn a_wait_that_can_never_end_is_a_fault() -> Outcome {
    let stuck = |name: &'static str, grid| {
        move || {
            let session = Session::cpu()?;
            let (k, out) = (kernel(&session, WAITING, name)?, session.zeros::<i32>(2)?);
            unsafe { session.launch(&k, grid, (&out,)) }.and(session.synchronize())
        }
    };
    // These blocks take all of the process's stacks.
    in_child(&[], || {
        for work in
            [stuck("forever", Grid::new(3, 64)), stuck("barrier_of_blocks", Grid::new(600, 64))]
        {
            assert_error!(within_a_minute(work), Fault, "waits for memory", "resident_grid");
        }
        Ok(())
    });
    Ok(())
}

#[test]
fn a_crash_outside_a_kernel_stays_a_crash() -> Outcome {
    use std::os::unix::process::ExitStatusExt;
    if std::env::var_os("DEVSESSION_TEST_CHILD").is_some() {
        let session = Session::cpu()?;
        stored(&session, &session.compile("__global__ void k(int* out) { *out = 1; }")?, "k")?;
        unsafe { std::ptr::without_provenance_mut::<i32>(8).write_volatile(1) };
    }
    let status = this_test(std::process::Command::new(std::env::current_exe()?)).output()?.status;
    assert_eq!(status.signal(), Some(libc::SIGSEGV));
    Ok(())
}
