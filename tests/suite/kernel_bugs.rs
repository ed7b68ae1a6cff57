//! In a checking mode, the CPU backend names a kernel's bugs, and reports nothing of sound kernels.

use crate::support::*;
use devsession::*;

const BUGS: &str = include_str!("../files/bugs.cu");

struct Bug {
    name: &'static str,
    phrases: Vec<&'static str>,
    lines: Vec<usize>,
}

fn bugs() -> Vec<Bug> {
    let mut bugs = Vec::<Bug>::new();
    for (index, line) in BUGS.lines().enumerate() {
        if let Some((name, phrases)) =
            line.strip_prefix("//// ").and_then(|title| title.split_once(": "))
        {
            bugs.push(Bug { name, phrases: phrases.split('|').collect(), lines: vec![] });
        } else if line.ends_with("// here") {
            bugs.last_mut().unwrap().lines.push(index + 1);
        }
    }
    bugs
}

fn compile(session: &Session, form: &str) -> Result<Module> {
    session.compile(&format!("#define BUG(wrong, right) {form}\n#line 1\n{BUGS}"))
}

fn launch(session: &Session, module: &Module, name: &str) -> Result<()> {
    let (kernel, grid) = (module.kernel(name)?, Grid::new(4, 256).shared_bytes(1024));
    let input = session.upload(&Vec::from_iter((0..1000).map(|value| value as f32)))?;
    let (out, bins) = (unsafe { session.alloc::<f32>(1000) }?, session.zeros::<i32>(256)?);
    session
        .label(&input, "in")
        .and(session.label(&out, "out"))
        .and(session.label(&bins, "bins"))?;
    unsafe {
        match name {
            "slice_overrun" => {
                session.launch(&kernel, grid, (&input, out.slice(..500)?, &bins, 1000))
            }
            "read_only_bins" => {
                session.launch(&kernel, grid, (&input, &out, Arg::read_only(&bins), 1000))
            }
            "rows_overrun" => {
                session.launch(&kernel, grid, (&session.upload_rows(&[[0; 3]; 50])?, 50))
            }
            _ => session.launch(&kernel, grid, (&input, &out, &bins, 1000)),
        }
    }
}

fn checking() -> Result<Session> {
    Session::builder().cpu().check(Check::Guards).open()
}

#[test]
fn each_planted_bug_is_named_with_its_lines_and_its_mended_form_passes() -> Outcome {
    let (session, mut wrong) = (checking()?, vec![]);
    let [planted, mended] = [compile(&session, "wrong")?, compile(&session, "right")?];
    for Bug { name, phrases, lines } in bugs() {
        let report = match launch(&session, &planted, name) {
            Err(error @ (Error::Overrun { .. } | Error::KernelBug { .. })) => format!("{error},"),
            other => format!("{other:?}"),
        };
        let is_named =
            phrases.iter().chain(&[name, "thread ("]).all(|phrase| report.contains(phrase))
                && lines.iter().all(|line| report.contains(&format!(" at source.cu:{line},")));
        wrong.extend((!is_named).then(|| format!("{name}, lines {lines:?}: {report}")));
        wrong.extend(launch(&session, &mended, name).err().map(|error| format!("mended: {error}")));
    }
    assert!(wrong.is_empty() && bugs().len() == 30, "{}", wrong.join("\n"));
    Ok(session.close()?)
}

/// Each gets 8 blocks of 128 threads and 4,096 zeroed words, and leaves its number in the first.
const SOUND: [(&str, i32); 14] = [
    ("uncached_flag", 9),
    ("same_flag", 1),
    ("compare_and_swap_loop", 1024),
    ("test_then_atomic", 1023),
    ("last_block", 28),
    ("locked", 8),
    ("chained_blocks", 8),
    ("grid_barriers", 1024),
    ("neighbouring_bytes", 0x03020100),
    ("lanes_in_step", 128),
    ("wide_tile", 64),
    ("small_tiles", 7),
    ("padded_struct", 5),
    ("heap_across_a_barrier", 127),
];

const SOUND_SOURCE: &str = "
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    #define T threadIdx.x
    #define ALL (blockIdx.x * blockDim.x + T)
    __global__ void same_flag(int* v) { if (ALL % 3) *v = 1; }
    __global__ void compare_and_swap_loop(int* v) {
        int old = *v, assumed;
        do assumed = old, old = atomicCAS(v, assumed, assumed + 1); while (old != assumed);
    }
    __global__ void uncached_flag(int* v) {
        if (ALL == 1000) { v[2] = 9; __threadfence(); __stcg(v + 1, 1); }
        if (ALL == 0) { while (!__ldcg(v + 1)) __threadfence(); __threadfence(); *v = v[2]; }
    }
    __global__ void test_then_atomic(int* v) { if (ALL > *v) atomicMax(v, ALL); }
    __global__ void last_block(int* v) {
        __shared__ bool is_last;
        if (T == 0) { v[2 + blockIdx.x] = blockIdx.x; __threadfence(); is_last = atomicAdd(v + 1, 1) == gridDim.x - 1; }
        __syncthreads();
        if (is_last && T < gridDim.x) atomicAdd(v, v[2 + T]);
        if (is_last && T == 0) v[1] = 0;
    }
    __global__ void locked(int* v) {
        if (T == 0) { while (atomicCAS(v + 1, 0, 1)) {} ++*v; __threadfence(); atomicExch(v + 1, 0); }
    }
    __global__ void chained_blocks(int* v) {
        volatile int* turn = v + 1;
        if (T == 0) { while (*turn != gridDim.x - 1 - blockIdx.x) {} ++*v; __threadfence(); *turn = *turn + 1; }
    }
    __global__ void grid_barriers(int* v) {
        int mine = 1;
        for (int by = 1; by < 1024; by *= 2) {
            v[1024 + ALL] = mine, cg::this_grid().sync();
            mine += v[1024 + (ALL ^ by)], cg::this_grid().sync();
        }
        v[ALL] = mine;
    }
    __global__ void neighbouring_bytes(int* v) {
        ((char*)v)[ALL] = ALL;
        __syncthreads();
        if (T < 32) v[2048 + ALL] = v[32 * blockIdx.x + T];
    }
    __global__ void lanes_in_step(int* v) {
        __shared__ int room[128];
        room[T] = 1, __syncthreads();
        if (T < 64) room[T] += room[T + 64];
        __syncthreads();
        volatile int* lanes = room;
        for (int by = 32; by && T < 32; by /= 2) lanes[T] += lanes[T + by];
        if (ALL == 0) *v = room[0];
    }
    __global__ void wide_tile(int* v) {
        __shared__ cg::block_tile_memory<128> memory;
        __shared__ int room[128];
        auto tile = cg::tiled_partition<64>(cg::this_thread_block(memory));
        room[T] = 1, tile.sync();
        const int sum = cg::reduce(tile, room[T ^ 32], cg::plus<int>());
        if (ALL == 0) *v = sum;
    }
    __global__ void small_tiles(int* v) {
        __shared__ int room[128];
        room[T] = T, cg::tiled_partition<8>(cg::this_thread_block()).sync();
        v[ALL] = room[T ^ 7];
    }
    struct Padded { char small; double large; };
    __global__ void padded_struct(int* v) {
        __shared__ Padded room[128];
        room[T].small = 5, room[T].large = 0, __syncthreads();
        ((Padded*)v)[ALL] = room[T ^ 1];
    }
    __global__ void heap_across_a_barrier(int* v) {
        __shared__ int* room;
        if (T == 0) room = new int[128];
        __syncthreads(), room[T] = T, __syncthreads();
        v[ALL] = room[127 - T], __syncthreads();
        if (T == 0) delete[] room;
    }";

#[test]
fn sound_ways_to_share_memory_give_their_results_and_no_report() -> Outcome {
    for session in [checking()?, Session::new()?] {
        let module = session.compile(SOUND_SOURCE)?;
        for (name, expected) in SOUND {
            let words = session.zeros::<i32>(4096)?;
            unsafe { session.launch(&module.kernel(name)?, Grid::new(8, 128), (&words,)) }?;
            let mask = if name == "padded_struct" { 0xff } else { -1 };
            assert_eq!(session.get(&words, 0)? & mask, expected, "{name}");
        }
    }
    Ok(())
}

#[test]
fn memory_counts_as_written_whoever_wrote_it_even_with_the_bytes_of_new_memory() -> Outcome {
    let session = checking()?;
    let module = session.compile(
        "__global__ void put(int* v) { v[threadIdx.x] = -1; }
         __global__ void get(const int* v, int* out) { out[threadIdx.x] = v[threadIdx.x]; }",
    )?;
    let (put, get, out) = (module.kernel("put")?, module.kernel("get")?, session.zeros::<i32>(4)?);
    let read = |from: Handle<i32>| unsafe { session.launch(&get, Grid::new(1, 4), (from, &out)) };
    let new = unsafe { session.alloc::<i32>(20) }?;
    unsafe { session.launch(&put, Grid::new(1, 4), (new.slice(..4)?,)) }?;
    session.write(new.slice(4..8)?, &[-1; 4]).and(session.fill(new.slice(8..12)?, -1))?;
    session
        .copy(new.slice(12..16)?, new.slice(..4)?)
        .and(session.write(new.slice(16..19)?, &[7; 3]))?;
    (0..4).try_for_each(|part| read(new.slice(4 * part..4 * part + 4)?))?;
    assert_error!(read(new.slice(16..)?), KernelBug, "nothing has written", "thread (3, 0, 0)");
    let (recording, ()) = session.recording(|session| unsafe {
        session.launch(&get, Grid::new(1, 4), (new.slice(16..)?, &out))
    })?;
    assert_error!(unsafe { session.replay(&recording) }, KernelBug, "nothing has written");
    session.lend(&new, |_, _| ())?;
    Ok(read(new.slice(16..)?)?)
}

#[test]
fn a_race_between_distant_blocks_and_a_host_address_are_found() -> Outcome {
    let session = checking()?;
    let module = session.compile(
        "__global__ void ends(int* v) { if (threadIdx.x == 0 && blockIdx.x % 4095 == 0) *v = 1 + blockIdx.x; }
         __global__ void follow(size_t address, int* out) { *out = *(int*)address; }",
    )?;
    let (word, host) = (session.zeros::<i32>(1)?, Box::new(7));
    let raced = unsafe { session.launch(&module.kernel("ends")?, Grid::new(4096, 256), (&word,)) };
    assert_error!(raced, KernelBug, "block (4095, 0, 0)", "block (0, 0, 0)");
    let followed = unsafe {
        session.launch(
            &module.kernel("follow")?,
            Grid::new(1, 1),
            (&raw const *host as usize, &word),
        )
    };
    assert_error!(followed, Overrun, "source.cu:2");
    Ok(())
}

#[test]
fn a_plain_access_races_with_other_threads_atomics() -> Outcome {
    let bodies = [
        "__shared__ int n; if (!threadIdx.x) n = 0; atomicAdd(&n, 1); __syncthreads(); v[blockIdx.x] = n;",
        "if (!threadIdx.x && !blockIdx.x) *v = 0; __syncthreads(); atomicAdd(v, 1);",
        "atomicAdd(v, 1); v[1 + 64 * blockIdx.x + threadIdx.x] = *v;",
    ];
    let session = checking()?;
    for body in bodies {
        let (k, words) = (
            kernel(&session, &format!("__global__ void k(int* v) {{ {body} }}"), "k")?,
            session.zeros::<i32>(256)?,
        );
        assert_error!(
            unsafe { session.launch(&k, Grid::new(2, 64), (&words,)) },
            KernelBug,
            "race"
        );
    }
    Ok(())
}

/// Prints, for each planted bug, which of compute-sanitizer's tools report it.
#[test]
#[ignore = "needs a GPU and compute-sanitizer, and takes a minute"]
fn endurance_of_the_planted_bugs_under_compute_sanitizer() -> Outcome {
    if let Ok(name) = std::env::var("DEVSESSION_TEST_BUG") {
        let session = Session::builder().cuda(0).check(Check::Separate).open()?;
        _ = launch(&session, &compile(&session, "wrong")?, &name);
        return Ok(());
    }
    let finds = |tool: &str, name: &str| {
        let mut command = std::process::Command::new("compute-sanitizer");
        command
            .args(["--tool", tool, "--report-api-errors", "no"])
            .arg(std::env::current_exe().unwrap());
        command.env("DEVSESSION_TEST_BUG", name);
        command
    };
    let mut found = 0;
    for chunk in bugs().chunks(4) {
        let runs = chunk
            .iter()
            .flat_map(|bug| ["memcheck", "initcheck", "racecheck"].map(|tool| (bug.name, tool)));
        let start = |(name, tool)| {
            Ok((
                name,
                tool,
                this_test(finds(tool, name)).stdout(std::process::Stdio::piped()).spawn()?,
            ))
        };
        for (name, tool, child) in runs.map(start).collect::<std::io::Result<Vec<_>>>()? {
            let report = printed(&child.wait_with_output()?);
            let signs = ["========= Invalid", "========= Uninitialized", "Race reported"];
            let has_found = signs.iter().any(|sign| report.contains(sign));
            assert!(report.contains("SUMMARY"), "{report}");
            println!("{name} {tool} {has_found}");
            found += usize::from(has_found);
        }
    }
    assert!(found > 0);
    Ok(())
}
