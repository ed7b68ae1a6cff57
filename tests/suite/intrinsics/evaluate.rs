//! Runs calls on one backend, each on all of the inputs.

use super::inputs::{EACH, LETTERS, THREADS, input};
use devsession::{Grid, Session};
use std::fmt::Write;

const MOST_COLUMNS: usize = 8;

/// One number of a call's results, from every thread.
pub struct Column {
    /// A letter, a size and an alignment, a byte each.
    pub kind: u32,
    pub bits: Vec<u64>,
}

pub fn source(calls: &[String]) -> String {
    let mut source = include_str!("harness.cu").to_owned();
    let types = ["double", "float", "__half", "__nv_bfloat16", "long long"];
    for (row, (letter, kind)) in LETTERS.iter().zip(types).enumerate() {
        for index in 0..EACH {
            let place = row * EACH + index;
            _ = writeln!(source, "#define {letter}{index} same_bits<{kind}>(in[{place}])");
        }
    }
    _ = write!(
        source,
        "__global__ void evaluate(int call, const Word* in, Word* cells, Word* words, unsigned* types) {{
            const unsigned t = blockIdx.x * blockDim.x + threadIdx.x;
            Record record{{words + t, types}};
            in += t * {};
            switch (call) {{\n",
        LETTERS.len() * EACH
    );
    for (index, call) in calls.iter().enumerate() {
        _ = writeln!(
            source,
            "case {index}: record, ({}); break;",
            call.replace(';', "); record, (")
        );
    }
    source + "}}"
}

pub fn evaluate(session: &Session, calls: &[String]) -> devsession::Result<Vec<Vec<Column>>> {
    let kernel = session.compile(&source(calls))?.kernel("evaluate")?;
    let of_thread = |thread| {
        let of_letter = move |letter| (0..EACH).map(move |index| input(thread, letter, index));
        LETTERS.into_iter().flat_map(of_letter)
    };
    let inputs = session.upload(&(0..THREADS).flat_map(of_thread).collect::<Vec<_>>())?;
    let cells = session.zeros::<u64>(16 * THREADS)?;
    let words = session.zeros::<u64>(MOST_COLUMNS * THREADS)?;
    let grid = Grid::new(THREADS as u32 / 256, 256);

    let run = |call: i32| {
        let kinds = session.zeros::<u32>(MOST_COLUMNS)?;
        unsafe { session.launch(&kernel, grid, (call, &inputs, &cells, &words, &kinds)) }?;
        let kinds = session.download(&kinds)?.into_iter().take_while(|&kind| kind != 0);
        let column = |(index, kind): (usize, u32)| {
            let bits = session.download(words.slice(index * THREADS..(index + 1) * THREADS)?)?;
            Ok(Column { kind, bits })
        };
        kinds.enumerate().map(column).collect()
    };
    (0..calls.len() as i32).map(run).collect()
}
