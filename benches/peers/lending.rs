//! cuBLAS on lent buffers, from several threads that share one matrix of weights.

use crate::race::{Clock, Outcome, Race};
use crate::rig::check;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, result as cublas, sys};
use cudarc::driver::CudaContext;
use devsession::{ReadOnly, Session};
use std::sync::{Arc, Mutex};

const THREADS: usize = 4;
/// The weights are a square with this side.
const SIDE: usize = 1024;
/// The columns of an input. So few leave the GPU room for the other threads' products.
const BATCH: usize = 16;
const REPEATS: usize = 500;
const ROUNDS: usize = 15;

/// Adds the product of the weights and the input to the output, so that the check sees every call.
const PRODUCT: GemmConfig<f32> = GemmConfig {
    transa: CUBLAS_OP_N,
    transb: CUBLAS_OP_N,
    m: SIDE as i32,
    n: BATCH as i32,
    k: SIDE as i32,
    alpha: 1.0,
    lda: SIDE as i32,
    ldb: SIDE as i32,
    beta: 1.0,
    ldc: SIDE as i32,
};

// The matrices hold zeros and ones, so an `f32` holds each sum exactly, in any order of addition.
const _: () = assert!(SIDE * REPEATS * (ROUNDS + 1) < 1 << f32::MANTISSA_DIGITS);

/// Matrices in column-major order.
struct Matrices {
    weights: Vec<f32>,
    inputs: [Vec<f32>; THREADS],
}

impl Matrices {
    fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bits = |len| (0..len).map(|_| f32::from(random.bool())).collect();
        Self { weights: bits(SIDE * SIDE), inputs: [SIDE * BATCH; THREADS].map(bits) }
    }

    /// Checks a thread's output after `samples` samples.
    fn check(&self, thread: usize, samples: usize, output: &[f32]) -> Outcome {
        let mut expected = vec![0.0; SIDE * BATCH];
        for (sums, input) in expected.chunks_mut(SIDE).zip(self.inputs[thread].chunks(SIDE)) {
            for (column, value) in self.weights.chunks(SIDE).zip(input) {
                let factor = value * (samples * REPEATS) as f32;
                sums.iter_mut().zip(column).for_each(|(sum, weight)| *sum += weight * factor);
            }
        }
        check(output == expected)
    }
}

pub fn run() -> Outcome {
    if !unsafe { sys::is_culib_present() } {
        return Err(
            "cudarc finds no cuBLAS. It never tries libcublas.so.13, so add a folder that \
                    has libcublas.so or libcublas.so.12 to LD_LIBRARY_PATH"
                .into(),
        );
    }
    let (session, matrices) = (&Session::cuda(0)?, &Matrices::new());
    Race::new(
        "A cuBLAS product from each of 4 threads, on shared weights",
        ours(session, matrices)?,
    )
    .beside("cudarc", 0.85, cudarc(matrices, true)?)
    .beside("cudarc, with no event tracking", None, cudarc(matrices, false)?)
    .repeats(THREADS * REPEATS)
    .run(ROUNDS)
    .map(drop)
}

/// A cuBLAS handle on one of the session's streams.
struct Blas(sys::cublasHandle_t);

// Each handle is used by one thread at a time.
unsafe impl Sync for Blas {}

impl Blas {
    /// The stream's context must be current, as it is during a loan.
    fn new(stream: sys::cudaStream_t) -> Outcome<Self> {
        let blas = Self(cublas::create_handle()?);
        unsafe { cublas::set_stream(blas.0, stream) }?;
        Ok(blas)
    }

    /// Queues `PRODUCT` on these addresses.
    unsafe fn multiply(&self, [a, b, c]: [u64; 3]) -> Result<(), cublas::CublasError> {
        let GemmConfig { transa, transb, m, n, k, alpha, lda, ldb, beta, ldc } = PRODUCT;
        let (a, b, c) = (a as *const f32, b as *const f32, c as *mut f32);
        unsafe {
            cublas::sgemm(self.0, transa, transb, m, n, k, &alpha, a, lda, b, ldb, &beta, c, ldc)
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        _ = unsafe { cublas::destroy_handle(self.0) };
    }
}

fn ours(session: &Session, matrices: &Matrices) -> Outcome<impl FnMut(&mut Clock) -> Outcome> {
    let weights = session.upload(&matrices.weights)?;
    let lane = |input| {
        let stream = session.stream()?;
        let (input, output) = (stream.upload(input)?, stream.zeros::<f32>(SIDE * BATCH)?);
        let blas = stream.lend(&output, |_, raw| Blas::new(raw.cast()))??;
        Ok((blas, stream, input, output))
    };
    let lanes = matrices.inputs.iter().map(lane).collect::<Outcome<Vec<_>>>()?;
    let mut samples = 0;
    Ok(move |clock: &mut Clock| {
        session.synchronize()?;
        clock.time_threads(THREADS, &|thread| {
            let (blas, stream, input, output) = &lanes[thread];
            for _ in 0..REPEATS {
                let lent = (ReadOnly(&weights), ReadOnly(input), output);
                let queued = stream.lend(lent, |(weights, input, output), _| unsafe {
                    blas.multiply([weights.address(), input.address(), output.address()])
                });
                queued.unwrap().unwrap();
            }
            stream.synchronize().unwrap();
        })?;
        samples += 1;
        lanes.iter().enumerate().try_for_each(|(thread, (_, stream, _, output))| {
            matrices.check(thread, samples, &stream.download(output)?)
        })
    })
}

/// With `tracks`, cudarc orders the uses of each buffer between streams, as a loan does. Without it,
/// that order is the caller's duty.
fn cudarc(matrices: &Matrices, tracks: bool) -> Outcome<impl FnMut(&mut Clock) -> Outcome> {
    let context = CudaContext::new(0)?;
    if !tracks {
        unsafe { context.disable_event_tracking() };
    }
    let weights = Arc::new(context.new_stream()?.clone_htod(&matrices.weights)?);
    let lane = |input: &Vec<f32>| {
        let stream = context.new_stream()?;
        let (input, output) = (stream.clone_htod(input)?, stream.alloc_zeros::<f32>(SIDE * BATCH)?);
        Ok((CudaBlas::new(stream.clone())?, stream, weights.clone(), input, Mutex::new(output)))
    };
    let lanes = matrices.inputs.iter().map(lane).collect::<Outcome<Vec<_>>>()?;
    let mut samples = 0;
    Ok(move |clock: &mut Clock| {
        context.synchronize()?;
        clock.time_threads(THREADS, &|thread| {
            let (blas, stream, weights, input, output) = &lanes[thread];
            let output = &mut *output.lock().unwrap();
            context.bind_to_thread().unwrap();
            for _ in 0..REPEATS {
                unsafe { blas.gemm(PRODUCT, &**weights, input, output) }.unwrap();
            }
            stream.synchronize().unwrap();
        })?;
        samples += 1;
        lanes.iter().enumerate().try_for_each(|(thread, (_, stream, .., output))| {
            matrices.check(thread, samples, &stream.clone_dtoh(&*output.lock().unwrap())?)
        })
    })
}
