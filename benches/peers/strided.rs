//! Strided copies and fills, beside the driver's own and beside our flat copies of as many bytes.

use crate::race::{Clock, Outcome, Race};
use crate::rig::*;
use cudarc::driver::sys;
use cust::memory::LockedBuffer;
use cust::prelude::*;
use devsession::{Handle, Session, View};
use std::ptr::{null, null_mut};
use sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE as DEVICE, CU_MEMORYTYPE_HOST as HOST};

const ROUNDS: usize = 9;

/// A view that has the same pitches on both sides, in `i32`s.
#[derive(Clone, Copy)]
struct Case {
    size: [usize; 3],
    pitches: [usize; 2],
}

impl Case {
    /// As many bytes lie between the rows as in them, and 60 at least.
    fn rows(row_bytes: usize, bytes: usize) -> Self {
        let (width, height) = (row_bytes / 4, bytes / row_bytes);
        let pitch = (2 * width).max(16);
        Self { size: [width, height, 1], pitches: [pitch, pitch * height] }
    }

    fn bytes(self) -> usize {
        4 * self.size.iter().product::<usize>()
    }

    /// The elements of its memory.
    fn len(self) -> usize {
        self.pitches[1] * self.size[2]
    }

    fn repeats(self) -> usize {
        (256 * 1024 / self.bytes()).max(1)
    }

    fn view<V: devsession::Viewable>(self, memory: V) -> Outcome<View<V>> {
        Ok(View::new_3d(memory, self.size, self.pitches)?)
    }

    /// `memory` with `gap` between the rows.
    fn masked(self, memory: &[i32], gap: i32) -> Vec<i32> {
        let ([width, height, depth], mut masked) = (self.size, vec![gap; memory.len()]);
        for row in 0..height * depth {
            let start = row % height * self.pitches[0] + row / height * self.pitches[1];
            masked[start..start + width].copy_from_slice(&memory[start..start + width]);
        }
        masked
    }

    fn race<'a>(self, work: &str, ours: impl FnMut(&mut Clock) -> Outcome + 'a) -> Race<'a> {
        let ([width, _, depth], bytes) = (self.size, size_name(self.bytes()));
        let planes = if depth > 1 { format!(" and {depth} planes") } else { String::new() };
        let name = format!("Strided {work}, {bytes} in rows of {}{planes}", size_name(4 * width));
        Race::new(name, ours).bytes(self.bytes()).repeats(self.repeats())
    }

    fn time(self, clock: &mut Clock, mut work: impl FnMut() -> Outcome) -> Outcome {
        clock.time(|| (0..self.repeats()).try_for_each(|_| work()))
    }

    /// The driver's own copy, and a wait for it.
    fn bare(
        self,
        rig: &Rig,
        to: (sys::CUmemorytype, u64),
        from: (sys::CUmemorytype, u64),
    ) -> Outcome {
        let ([width, height, depth], pitch) = (self.size, 4 * self.pitches[0]);
        macro_rules! copy {
            ($type:ident { $($field:ident: $value:expr),* }) => {
                &sys::$type {
                    srcXInBytes: 0, srcY: 0, srcArray: null_mut(), srcPitch: pitch,
                    srcMemoryType: from.0, srcDevice: from.1,
                    srcHost: if from.0 == HOST { from.1 as _ } else { null() },
                    dstXInBytes: 0, dstY: 0, dstArray: null_mut(), dstPitch: pitch,
                    dstMemoryType: to.0, dstDevice: to.1,
                    dstHost: if to.0 == HOST { to.1 as _ } else { null_mut() },
                    WidthInBytes: 4 * width, Height: height, $($field: $value),*
                }
            };
        }
        let (rows, stream) = (self.pitches[1] / self.pitches[0], rig.raw_stream());
        match depth {
            1 => unsafe { sys::cuMemcpy2DAsync_v2(copy!(CUDA_MEMCPY2D {}), stream) },
            _ => {
                let copy = copy!(CUDA_MEMCPY3D {
                    srcZ: 0,
                    srcLOD: 0,
                    reserved0: null_mut(),
                    srcHeight: rows,
                    dstZ: 0,
                    dstLOD: 0,
                    reserved1: null_mut(),
                    dstHeight: rows,
                    Depth: depth
                });
                unsafe { sys::cuMemcpy3DAsync_v2(copy, stream) }
            }
        }
        .result()?;
        Ok(rig.cust.synchronize()?)
    }
}

/// One case's data, and a buffer for it in each library.
struct Field<'a> {
    rig: &'a Rig,
    case: Case,
    values: Vec<i32>,
    /// The values, with zeros between the rows.
    expected: Vec<i32>,
    ours: View<Handle<i32>>,
    theirs: DeviceBuffer<i32>,
}

pub fn run() -> Outcome {
    let rig = &Rig::new(Session::cuda(0)?)?;
    warm_up(&rig.session, &random_ints(256 * MIB))?;
    let halo = Case { size: [1, 1024, 1], pitches: [1088, 1088 * 1024] };
    let volume = Case { size: [256, 128, 256], pitches: [320, 320 * 136] };
    let rows = [(4, MIB), (64, 16 * MIB), (1024, 64 * MIB), (16 << 10, 64 * MIB)];
    for case in rows.map(|(row, bytes)| Case::rows(row, bytes)).into_iter().chain([halo, volume]) {
        let values = random_ints(4 * case.len());
        let buffer = rig.session.zeros::<i32>(case.len())?;
        let ours = case.view(buffer.handle())?;
        let (expected, theirs) = (case.masked(&values, 0), DeviceBuffer::zeroed(case.len())?);
        cudarc::driver::result::ctx::synchronize()?;
        let field = Field { rig, case, values, expected, ours, theirs };
        field.pageable()?;
        field.pinned()?;
        field.on_device()?;
    }
    transposed(rig)
}

impl Field<'_> {
    fn device(&self) -> (sys::CUmemorytype, u64) {
        (DEVICE, self.theirs.as_device_ptr().as_raw())
    }

    fn waited(&self, queued: devsession::Result<()>) -> Outcome {
        Ok(queued.and_then(|()| self.rig.session.synchronize())?)
    }

    /// Checks that both buffers hold `expected`, and clears them if `clear`.
    fn check_buffers(&self, expected: &[i32], clear: bool) -> Outcome {
        let session = &self.rig.session;
        check(session.download(self.ours.buffer())? == expected)?;
        check(self.theirs.as_host_vec()? == expected)?;
        if clear {
            unsafe {
                sys::cuMemsetD32Async(self.device().1, 0, expected.len(), self.rig.raw_stream())
            }
            .result()?;
            self.rig.cust.synchronize()?;
            self.waited(session.fill(self.ours.buffer(), 0))?;
        }
        Ok(())
    }

    fn pageable(&self) -> Outcome {
        let (&Self { rig, case, ours, .. }, session) = (self, &self.rig.session);
        let is_wide = 4 * case.size[0] >= 1024;
        let (of_flat, up) = if is_wide { (Some(0.8), 3.0) } else { (None, NO_SLOWER) };
        let flat = unsafe { session.alloc::<i32>(case.bytes() / 4) }?;
        let (source, packed) = (case.view(&self.values)?, &self.values[..flat.len()]);
        let host = (HOST, self.values.as_ptr() as u64);
        case.race("pageable upload", |clock| {
            case.time(clock, || self.waited(session.write(ours, source)))
        })
        .beside("driver", up, |clock| case.time(clock, || case.bare(rig, self.device(), host)))
        .beside("our flat copy", of_flat, |clock| {
            case.time(clock, || self.waited(session.write(&flat, packed)))
        })
        .run(ROUNDS)?;

        let [mut landed, mut theirs] = [(); 2].map(|()| vec![0; case.len()]);
        let (mut flat_landed, host) = (vec![0; flat.len()], (HOST, theirs.as_mut_ptr() as u64));
        case.race("pageable download", |clock| {
            case.time(clock, || Ok(session.download_into(ours, case.view(&mut landed)?)?))
        })
        .beside("driver", NO_SLOWER, |clock| {
            case.time(clock, || case.bare(rig, host, self.device()))
        })
        .beside("our flat copy", of_flat, |clock| {
            case.time(clock, || Ok(session.download_into(&flat, &mut flat_landed)?))
        })
        .run(ROUNDS)?;
        check(landed == self.expected && theirs == self.expected && flat_landed == packed)?;
        self.check_buffers(&self.expected, true)
    }

    fn pinned(&self) -> Outcome {
        let (&Self { rig, case, ours, .. }, session) = (self, &self.rig.session);
        let (mut pinned, mut locked) =
            (session.pinned::<i32>(case.len())?, LockedBuffer::from_slice(&self.values)?);
        pinned.as_mut_slice()?.copy_from_slice(&self.values);
        let host = (HOST, locked.as_mut_ptr() as u64);
        case.race("pinned upload", |clock| {
            case.time(clock, || self.waited(session.write(ours, case.view(&pinned)?)))
        })
        .beside("driver", NO_SLOWER, |clock| {
            case.time(clock, || case.bare(rig, self.device(), host))
        })
        .run(2 * ROUNDS)?;

        pinned.as_mut_slice()?.fill(0);
        locked.fill(0);
        case.race("pinned download", |clock| {
            case.time(clock, || self.waited(session.download_into(ours, case.view(&mut pinned)?)))
        })
        .beside("driver", NO_SLOWER, |clock| {
            case.time(clock, || case.bare(rig, host, self.device()))
        })
        .run(2 * ROUNDS)?;
        check(pinned.as_slice()? == self.expected && *locked == *self.expected)?;
        self.check_buffers(&self.expected, true)
    }

    fn on_device(&self) -> Outcome {
        let (&Self { rig, case, ours, .. }, session) = (self, &self.rig.session);
        let uploaded = session.upload(&self.values)?;
        let source = case.view(&uploaded)?;
        let theirs = DeviceBuffer::from_slice(&self.values)?;
        let from = (DEVICE, theirs.as_device_ptr().as_raw());
        cudarc::driver::result::ctx::synchronize()?;
        case.race("device copy", |clock| {
            case.time(clock, || self.waited(session.copy(ours, source)))
        })
        .beside("driver", NO_SLOWER, |clock| {
            case.time(clock, || case.bare(rig, self.device(), from))
        })
        .run(10 * ROUNDS)?;
        self.check_buffers(&self.expected, false)?;

        // The driver has no fill of planes.
        let ([width, height, depth], [pitch, plane_pitch]) = (case.size, case.pitches);
        let bare = || {
            for plane in (0..depth).map(|z| self.device().1 + (4 * z * plane_pitch) as u64) {
                unsafe {
                    sys::cuMemsetD2D32Async(plane, 4 * pitch, 7, width, height, rig.raw_stream())
                }
                .result()?;
            }
            Ok(rig.cust.synchronize()?)
        };
        case.race("fill", |clock| case.time(clock, || self.waited(session.fill(ours, 7))))
            .beside("driver", NO_SLOWER, |clock| case.time(clock, bare))
            .run(10 * ROUNDS)?;
        self.check_buffers(&case.masked(&vec![7; case.len()], 0), false)
    }
}

fn transposed(Rig { session, .. }: &Rig) -> Outcome {
    const SIDE: usize = 4096;
    let values = random_ints(4 * SIDE * SIDE);
    let matrix = ndarray::ArrayView2::from_shape((SIDE, SIDE), &values).map_err(|_| "no square")?;
    let (ours, mut theirs) = (session.zeros(values.len())?, DeviceBuffer::zeroed(values.len())?);
    Race::new("Upload of a transposed ndarray, 64 MiB", |clock| {
        clock.time(|| Ok(session.write(&ours, matrix.t()).and_then(|()| session.synchronize())?))
    })
    .beside("as_standard_layout, then cust", NO_SLOWER, |clock| {
        clock.time(|| {
            theirs.copy_from(matrix.t().as_standard_layout().as_slice().ok_or("it has gaps")?)?;
            Ok(cudarc::driver::result::ctx::synchronize()?)
        })
    })
    .bytes(4 * values.len())
    .run(3)?;
    let uploaded = session.download(&ours)?;
    check(uploaded.iter().eq(matrix.t()) && theirs.as_host_vec()? == uploaded)
}
