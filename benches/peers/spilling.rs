//! Passes over twice as much data as the budget holds.

use crate::race::{Outcome, Race};
use crate::rig::*;
use cust::memory::{AsyncCopyDestination, LockedBuffer};
use cust::prelude::*;
use devsession::{Grid, Session};
use std::cell::Cell;

const BUDGET: usize = 4 * GIB;
const BUFFERS: usize = 32;
const LEN: usize = 2 * BUDGET / BUFFERS / 4;
const BLOCKS: u32 = 4096;
const SOURCE: &str = "
    __global__ void change(int* values, size_t len, unsigned* sum) {
        for (size_t i = blockIdx.x * 256 + threadIdx.x; i < len; i += gridDim.x * 256)
            values[i] = unsigned(values[i]) + 1;
    }
    __global__ void look(const int* values, size_t len, unsigned* sum) {
        unsigned part = 0;
        for (size_t i = blockIdx.x * 256 + threadIdx.x; i < len; i += gridDim.x * 256) part += values[i];
        if (part) atomicAdd(sum, part);
    }";

pub fn run() -> Outcome {
    let rig = Rig::new(Session::builder().cuda(0).budget(BUDGET).spill(3 * BUDGET).open()?)?;
    let (session, values) = (&rig.session, random_ints(4 * LEN));
    let (our_module, module) = (session.compile(SOURCE)?, cust_module(SOURCE)?);
    let our_sum = session.zeros::<u32>(1)?;
    let ours = (0..BUFFERS).map(|_| session.upload(&values)).collect::<Result<Vec<_>, _>>()?;
    let mut pinned =
        (0..BUFFERS).map(|_| LockedBuffer::from_slice(&values)).collect::<Result<Vec<_>, _>>()?;
    let mut vectors = vec![values.clone(); BUFFERS];
    let mut by_hand = ByHand::new()?;
    let (mut slot, sum) = (DeviceBuffer::from_slice(&values)?, DeviceBuffer::from_slice(&[0u32])?);
    let changes = [(); 3].map(|()| Cell::new(0));

    for (name, work) in [("change", "that changes"), ("look", "that only reads")] {
        let (kernel, function, writes) =
            (our_module.kernel(name)?, module.get_function(name)?, name == "change");
        let queue = |stream: &Stream, data: &DeviceBuffer<i32>| unsafe {
            launch!(function<<<BLOCKS, 256, 0, stream>>>(data.as_device_ptr(), LEN, sum.as_device_ptr()))
        };
        let count =
            |contender: usize| changes[contender].set(changes[contender].get() + i32::from(writes));
        Race::new(format!("A pass {work} 8 GiB in 32 buffers, under a budget of 4 GiB"), |clock| {
            count(0);
            clock.time(|| {
                for buffer in &ours {
                    unsafe {
                        session.launch(
                            &kernel,
                            Grid::new(BLOCKS as usize, 256),
                            (buffer, LEN, &our_sum),
                        )
                    }?;
                }
                Ok(session.synchronize()?)
            })
        })
        .beside("by hand, pinned, on 3 streams", 0.8, |clock| {
            count(1);
            clock.time(|| by_hand.pass(&mut pinned, writes, &queue))
        })
        .beside("by hand, cust and Vecs", 3.0, |clock| {
            count(2);
            clock.time(|| {
                for vector in &mut vectors {
                    slot.copy_from(vector)?;
                    queue(&rig.cust, &slot).and(rig.cust.synchronize())?;
                    writes.then(|| slot.copy_to(vector)).transpose()?;
                }
                Ok(())
            })
        })
        .bytes(2 * BUDGET)
        .run(3)?;
    }

    let is_right = |found: &[i32], contender: usize| {
        check(
            found
                .iter()
                .zip(&values)
                .all(|(found, first)| *found == first.wrapping_add(changes[contender].get())),
        )
    };
    for index in [0, 13, BUFFERS - 1] {
        is_right(&session.download(&ours[index])?, 0)?;
        is_right(&pinned[index], 1).and(is_right(&vectors[index], 2))?;
    }
    // Both peers add to one sum.
    let our_sum = session.get(&our_sum, 0)?;
    check(our_sum != 0 && sum.as_host_vec()? == [our_sum.wrapping_mul(2)])
}

/// Uploads, kernels and downloads overlap, through a ring of device buffers.
struct ByHand {
    streams: [Stream; 3],
    /// Each with an event after each of its three stages.
    slots: Vec<(DeviceBuffer<i32>, [Event; 3])>,
}

impl ByHand {
    fn new() -> Outcome<Self> {
        let (stream, event) = (
            || Stream::new(StreamFlags::NON_BLOCKING, None),
            || Event::new(EventFlags::DISABLE_TIMING),
        );
        let slot =
            |_| Ok((unsafe { DeviceBuffer::uninitialized(LEN) }?, [event()?, event()?, event()?]));
        Ok(Self {
            streams: [stream()?, stream()?, stream()?],
            slots: (0..4).map(slot).collect::<Outcome<_>>()?,
        })
    }

    fn pass(
        &mut self,
        host: &mut [LockedBuffer<i32>],
        writes: bool,
        queue: &dyn Fn(&Stream, &DeviceBuffer<i32>) -> cust::error::CudaResult<()>,
    ) -> Outcome {
        let (slots, [up, run, down]) = (self.slots.len(), &self.streams);
        // cust's own wait consumes the event.
        let wait = |stream: &Stream, event: &Event| unsafe {
            let raw = *std::ptr::from_ref(event).cast::<cudarc::driver::sys::CUevent>();
            cudarc::driver::sys::cuStreamWaitEvent(stream.as_inner().cast(), raw, 0).result()
        };
        for (index, host) in host.iter_mut().enumerate() {
            let (data, [arrived, ran, left]) = &mut self.slots[index % slots];
            wait(up, left)?;
            unsafe { data.async_copy_from(host, up) }.and(arrived.record(up))?;
            wait(run, arrived)?;
            queue(run, data).and(ran.record(run))?;
            wait(down, ran)?;
            writes.then(|| unsafe { data.async_copy_to(host, down) }).transpose()?;
            left.record(down)?;
        }
        Ok(down.synchronize()?)
    }
}
