//! Where C++ leaves the answer open, the CPU backend names the line.

use crate::support::*;
use devsession::{Check, Grid, Session};

#[test]
fn what_would_end_the_process_is_a_fault_with_its_line() -> Outcome {
    let bodies = [
        ("*out = 7 / *out;", "division by zero"),
        ("*out = 7ul % (unsigned long)*out;", "division by zero"),
        ("*out = (INT_MIN + *out) / (*out - 1);", "least integer"),
        ("*out = [](int x) -> int { if (x) return 1; }(*out);", "no `return`"),
    ];
    for (body, phrase) in bodies {
        let session = Session::cpu()?;
        let module = session.compile(&format!("__global__ void k(int* out) {{\n{body}\n}}"))?;
        assert_error!(stored(&session, &module, "k"), Fault, phrase, "source.cu:2");
    }
    Ok(())
}

#[test]
fn the_checking_mode_names_each_line_whose_answer_may_differ() {
    let source = "__device__ int next(int& state) { return ++state; }
        __global__ void k(int* out, float big, int by) {
            __shared__ int room[64];
            volatile int* lanes = room;
            int state = 0, t = threadIdx.x;
            out[0] = make_int2(next(state), next(state)).x;
            lanes[t] += lanes[t + 16];
            out[1] = (int)big;
            out[2] = (unsigned)-big;
            out[3] = 1u << by;
            lanes[t] = lanes[t + 1]; __syncwarp();
            out[4] = max(next(state), t) + (int)(big / 4) + (1 << (by - 1)) + (INT_MAX + by);
        }";
    let printed = in_child(&[], || {
        let session = Session::builder().cpu().check(Check::Guards).open()?;
        let out = session.zeros::<i32>(5)?;
        unsafe {
            session.launch(&kernel(&session, source, "k")?, Grid::new(1, 32), (&out, 3e9f32, 32))
        }?;
        drop(out);
        Ok(session.close()?)
    });
    let Some(printed) = printed else { return };
    let warnings: Vec<_> = printed
        .lines()
        .filter_map(|line| Some(line.split_once("devsession: source.cu:")?.1))
        .collect();
    let expected = [
        "6: the arguments",
        "7: this counts on a warp",
        "8: this number",
        "9: this number",
        "10: this shift",
    ];
    assert!(
        warnings.len() == 5
            && warnings.iter().zip(expected).all(|(line, start)| line.starts_with(start)),
        "{printed}"
    );
}
