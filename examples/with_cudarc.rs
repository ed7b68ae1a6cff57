//! cuBLAS works on a session's buffers through cudarc's own wrappers. Needs a GPU and cuBLAS.
//!
//! `cargo run --release --example with_cudarc`

use cudarc::cublas::{CudaBlas, Gemv, GemvConfig, sys::cublasOperation_t};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use devsession::{Buffer, Session};
use std::sync::Arc;

/// Gives `work` the buffers as cudarc's slices. They are exposed on the default stream, so the session's calls
/// are in order with what cudarc queues on its own default stream, before and after.
fn with_slices<const N: usize, R>(
    session: &Session,
    stream: &Arc<CudaStream>,
    buffers: [&Buffer<f32>; N],
    work: impl FnOnce([&mut CudaSlice<f32>; N]) -> R,
) -> devsession::Result<R> {
    /// cudarc would free a slice that is dropped.
    struct Borrowed(Option<CudaSlice<f32>>);
    impl Drop for Borrowed {
        fn drop(&mut self) {
            self.0.take().map(CudaSlice::leak);
        }
    }
    let mut slices = vec![];
    for buffer in buffers {
        let address = session.expose(buffer)?.address();
        // SAFETY: the buffer has that many elements, and outlives the slice.
        slices.push(Borrowed(Some(unsafe { stream.upgrade_device_ptr(address, buffer.len()) })));
    }
    let mut slices = slices.iter_mut().flat_map(|slice| &mut slice.0);
    Ok(work(std::array::from_fn(|_| slices.next().expect("there is one for each buffer"))))
}

fn main() -> anyhow::Result<()> {
    let (session, stream) = (Session::cuda(0)?, CudaContext::new(0)?.default_stream());
    let blas = CudaBlas::new(stream.clone())?;
    // Two rows and three columns, by columns.
    let matrix = session.upload(&[1.0, 4.0, 2.0, 5.0, 3.0, 6.0])?;
    let (vector, product) = (session.upload(&[1.0, 10.0, 100.0])?, session.zeros(2)?);

    let trans = cublasOperation_t::CUBLAS_OP_N;
    let config = GemvConfig { trans, m: 2, n: 3, alpha: 1.0, lda: 2, incx: 1, beta: 0.0, incy: 1 };
    with_slices(&session, &stream, [&matrix, &vector, &product], |[matrix, vector, product]| {
        // SAFETY: the sizes are those of the buffers.
        unsafe { blas.gemv(config, matrix, vector, product) }
    })??;

    let product = session.download(&product)?;
    println!("The product is {product:?}.");
    assert_eq!(product, [321.0, 654.0]);
    Ok(())
}
