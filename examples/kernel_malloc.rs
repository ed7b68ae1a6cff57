//! Brings back memory that kernels allocated with `malloc`, which `cudaMemcpy` can't reach.

use devsession::{Grid, HeapPtr, Module, Result, RowLayout, Session, element};

const SOURCE: &str = "
    struct Pair { int* a; int b; };
    __device__ Pair* pairs;
    __global__ void make_pairs() {
        const int t = threadIdx.x;
        pairs[t] = {(int*)malloc(10 * sizeof(int)), t};
        if (pairs[t].a) for (int i = 0; i < 10; ++i) pairs[t].a[i] = t + i;
    }

    struct One { int* p; int num; };
    __global__ void make_one(One* one) {
        *one = {(int*)malloc(sizeof(int)), 1};
        if (one->p) *one->p = 5;
    }

    struct Matrix { int size; int* matrix; };
    __global__ void make_matrices(Matrix* matrices) {
        Matrix& mine = matrices[threadIdx.x];
        mine.size = (threadIdx.x + 1) * 2654435761u >> 25;
        mine.matrix = (int*)malloc(mine.size * sizeof(int));
        if (mine.matrix) for (int i = 0; i < mine.size; ++i) mine.matrix[i] = mine.size - i;
    }";

element! {
    struct Pair { a: HeapPtr<i32>, b: i32 }
    struct One { p: HeapPtr<i32>, num: i32 }
    struct Matrix { size: i32, matrix: HeapPtr<i32> }
}

/// Ten structs behind a `__device__` pointer, with rows of a constant length.
fn pairs(session: &Session, module: &Module) -> Result<()> {
    let pairs = session.zeros::<Pair>(10)?;
    session.store_address(module.symbol("pairs")?, &pairs)?;
    // SAFETY: each of ten threads fills its own struct with a `malloc` of ten ints.
    let rows = unsafe {
        session.launch(&module.kernel("make_pairs")?, Grid::new(1, 10), ())?;
        session.collect(&pairs, RowLayout::new(|pair: &Pair| &pair.a).constant_length(10))?
    };
    let b = session.get(&pairs, 8)?.b;
    println!("(a) row 8 has b = {b} and a[8] = {}", rows[8][8]);
    assert!(b == 8 && (0..10).all(|t| rows[t].iter().copied().eq(t as i32..t as i32 + 10)));
    Ok(())
}

/// One struct, with its length in a field.
fn one(session: &Session, module: &Module) -> Result<()> {
    let one = session.zeros::<One>(1)?;
    // SAFETY: the kernel fills the struct with a `malloc` of `num` ints.
    let rows = unsafe {
        session.launch(&module.kernel("make_one")?, Grid::new(1, 1), (&one,))?;
        session.collect(&one, RowLayout::new(|one: &One| &one.p).length_field(|one| &one.num))?
    };
    println!("(b) {:?}", (session.get(&one, 0)?.num, rows[0][0]));
    assert_eq!(rows[0], [5]);
    Ok(())
}

/// Rows whose sizes only the kernel knows.
fn matrices(session: &Session, module: &Module) -> Result<()> {
    let matrices = session.zeros::<Matrix>(64)?;
    // SAFETY: each of 64 threads fills its own struct with a `malloc` of `size` ints.
    let rows = unsafe {
        session.launch(&module.kernel("make_matrices")?, Grid::new(1, 64), (&matrices,))?;
        session.collect(
            &matrices,
            RowLayout::new(|one: &Matrix| &one.matrix).length_field(|one| &one.size),
        )?
    };
    println!("(c) {} rows with {} values in all", rows.len(), rows.values().len());
    for (row, Matrix { size, .. }) in rows.iter().zip(session.download(&matrices)?) {
        assert!(row.iter().copied().eq((1..=size).rev()));
    }
    Ok(())
}

fn main() -> Result<()> {
    let session = Session::builder().heap_size(16 << 20).open()?;
    let module = session.compile(SOURCE)?;
    pairs(&session, &module)?;
    one(&session, &module)?;
    matrices(&session, &module)
}
