//! Each misuse has its own error, and leaves the session and its data as they were.

use crate::support::*;
use devsession::{DevicePtr, Grid, Handle, HostPtr, Result, Session};

/// Every operation that takes a handle of four elements.
fn every_use(session: &Session, bad: Handle<i32>) -> Result<Vec<Result<()>>> {
    let (good, add5) = (session.upload(&[1, 2, 3, 4])?, kernel(session, WRAPPERS, "add5")?);
    let mut pinned = session.pinned::<i32>(4)?;
    let outcomes = vec![
        session.download(bad).map(drop),
        session.download_into(bad, &mut [0; 4]),
        session.download_into(bad, &mut pinned),
        session.write(bad, &[0; 4]),
        session.write(bad, &[0; 5]),
        session.write(bad, &pinned),
        session.write(bad.slice(..0)?, &[]),
        session.copy(bad, &good),
        session.copy(&good, bad),
        session.copy(&good, bad.slice(1..)?),
        session.copy_from_session(&good, session, bad),
        session.duplicate(bad).map(drop),
        session.fill(bad, 0),
        session.get(bad, 0).map(drop),
        session.get(bad, 9).map(drop),
        session.set(bad, 0, 0),
        session.resize(bad, 9).map(drop),
        session.label(bad, "name"),
        session.device_ptr(bad).map(drop),
        session.expose(bad).map(drop),
        session.lend((&good, bad), |_, _| ()),
        session.exclusive_scan(bad).map(drop),
        session.rows_from_counts::<u8, _>(bad).map(drop),
        unsafe { session.launch(&add5, Grid::new(1, 4), (bad, 4usize)) },
        unsafe { session.launch(&add5, Grid::new(0, 4), (bad, 4usize)) },
        session.free(bad),
    ];
    assert_eq!(session.download(&good)?, [1, 2, 3, 4]);
    Ok(outcomes)
}

#[test]
fn a_freed_handle_is_refused_everywhere_even_after_its_slot_is_reused() -> Outcome {
    let session = Session::new()?;
    let freed = session.zeros(4)?.into_handle();
    session.free(freed)?;
    every_use(&session, freed)?.into_iter().for_each(|outcome| assert_error!(outcome, Freed));
    assert_eq!(session.stats()?.live_buffers, 0);
    Ok(())
}

#[test]
fn another_sessions_handle_is_refused_everywhere_and_both_are_named() -> Outcome {
    let (session, other) = (Session::new()?, Session::cpu()?);
    let names = [&session, &other]
        .map(|session| format!("{session:?}").replace("Session(", "").replace("))", ")"));
    for outcome in every_use(&session, other.zeros(4)?.into_handle())? {
        assert_error!(
            outcome,
            WrongSession,
            format!("belongs to {}, but was given to {}", names[1], names[0])
        );
    }
    let theirs = kernel(&other, WRAPPERS, "add5")?;
    assert_error!(
        unsafe { session.launch(&theirs, Grid::new(1, 1), (&session.zeros::<i32>(1)?, 1usize)) },
        WrongSession
    );
    assert_error!(session.record()?.since(&other.record()?), WrongSession);
    Ok(())
}

#[test]
fn a_slice_can_be_neither_freed_nor_resized() -> Outcome {
    let session = Session::new()?;
    let whole = session.upload(&[1, 2])?.into_handle();
    assert_error!(session.free(whole.slice(..)?), NotOwner, "a slice");
    assert_error!(session.resize(whole.slice(1..)?, 5), NotOwner);
    assert_eq!(session.download(whole)?, [1, 2]);
    Ok(())
}

#[test]
fn ranges_and_lengths_are_checked() -> Outcome {
    let session = Session::new()?;
    let (data, mut pinned) = (session.upload(&[1u8; 10])?, session.pinned::<u8>(12)?);
    session.label(&data, "weights")?;
    let (five, four) = (5, 4);
    assert_error!(data.slice(5..11), OutOfBounds, "5..11", "10");
    assert_error!(data.slice(five..four), OutOfBounds);
    assert_error!(data.slice(..=usize::MAX), OutOfBounds);
    assert_error!(pinned.slice_mut(13..), OutOfBounds);
    assert_error!(session.get(&data, 10), OutOfBounds, "\"weights\"");
    assert_error!(session.set(&data, usize::MAX, 0), OutOfBounds);
    assert_error!(
        session.write(&data, &[0; 12]),
        LengthMismatch,
        "buffer \"weights\" holds 10 elements, but the host slice has 12"
    );
    assert_error!(session.download_into(&data, &mut [0; 9]), LengthMismatch);
    assert_error!(session.download_into(&data, &mut pinned), LengthMismatch, "12");
    assert_error!(session.copy(&data, data.slice(1..)?), LengthMismatch, "the source has 9");
    assert_eq!(session.download(&data)?, [1; 10]);
    Ok(())
}

#[test]
fn a_raw_copy_must_stay_inside_one_live_buffer() -> Outcome {
    let session = Session::new()?;
    let (data, freed) = (session.upload(&[1, 2, 3])?, session.upload(&[4])?);
    let (device, dangling, mut host) =
        (session.device_ptr(&data)?, session.device_ptr(&freed)?, [0; 4]);
    drop(freed);
    let to = HostPtr::new(host.as_mut_ptr());
    unsafe {
        assert_error!(session.copy_raw(to, device, 4), OutOfBounds, "0..4");
        assert_error!(session.copy_raw(device.wrapping_add(2), to, 2), OutOfBounds, "2..4");
        assert_error!(session.copy_raw(to, dangling, 1), UnknownAddress);
        assert_error!(session.copy_raw(to, DevicePtr::NULL, 1), UnknownAddress);
        assert_error!(session.copy_raw(device, HostPtr::new(std::ptr::null()), 1), Invalid, "null");
        assert_error!(session.copy_raw(to, device, usize::MAX), SizeOverflow);
        session.copy_raw(device, device.wrapping_add(1), 2)?;
    }
    assert_eq!((session.download(&data)?, host), (vec![2, 3, 3], [0; 4]));
    Ok(())
}

#[test]
fn a_device_address_is_refused_as_a_raw_copys_host_pointer() -> Outcome {
    let session = Session::new()?;
    let (data, other) = (session.zeros::<u8>(4 << 20)?, session.zeros::<u8>(4 << 20)?);
    let (device, wrong) = (session.device_ptr(&data)?, session.device_ptr(&other)?.address());
    let (host, phrase) = (HostPtr::new(wrong as *mut u8), format!("device address {wrong:#x}"));
    for len in [1, 100_000, 4 << 20] {
        assert_error!(unsafe { session.copy_raw(device, host, len) }, Invalid, "`from`", phrase);
        assert_error!(unsafe { session.copy_raw(host, device, len) }, Invalid, "`to`", phrase);
    }
    Ok(())
}

#[test]
fn a_variables_address_is_refused_as_a_host_pointer() -> Outcome {
    let session = Session::new()?;
    let module = session.compile("__device__ int total; __global__ void k() { ++total; }")?;
    let address = session.device_ptr(module.symbol::<i32>("total")?)?;
    let host = HostPtr::new(address.address() as *mut i32);
    assert_error!(unsafe { session.copy_raw(host, address, 1) }, Invalid, "device address");
    Ok(())
}

#[test]
fn an_address_from_a_kernels_malloc_is_refused_as_a_host_pointer() -> Outcome {
    let session = Session::new()?;
    let take = "__global__ void take(size_t* out) { *out = (size_t)malloc(64); }";
    let (out, to) = (session.zeros::<u64>(1)?, session.zeros::<u8>(8)?);
    unsafe { session.launch(&kernel(&session, take, "take")?, Grid::new(1, 1), (&out,)) }?;
    let (host, to) =
        (HostPtr::new((session.get(&out, 0)? + 9) as *mut u8), session.device_ptr(&to)?);
    assert_error!(unsafe { session.copy_raw(to, host, 8) }, Invalid, "`from`", "`malloc`");
    assert_error!(unsafe { session.copy_raw(host, to, 8) }, Invalid, "`to`", "`malloc`");
    Ok(())
}

#[test]
fn sizes_that_overflow_or_do_not_fit_are_refused() -> Outcome {
    let session = Session::new()?;
    let kept = session.upload(&[7])?;
    assert_error!(unsafe { session.alloc::<u64>(usize::MAX / 8 + 1) }, SizeOverflow);
    assert_error!(unsafe { session.alloc::<u8>(usize::MAX - 3) }, SizeOverflow);
    assert_error!(session.pinned::<u8>(usize::MAX - 3), SizeOverflow);
    assert_error!(session.alloc_rows::<u16>(&[usize::MAX, 2]), SizeOverflow);
    assert_error!(session.arena::<u8>(usize::MAX, 1), SizeOverflow);
    assert_error!(session.arena::<u32>(1, usize::MAX / 2), SizeOverflow);
    assert_error!(
        session.zeros::<u8>(1 << 50),
        OutOfMemory,
        "1125899906842624 bytes requested, with 4 live"
    );
    assert_error!(session.pinned::<u8>(1 << 50), OutOfHostMemory);
    assert_eq!(session.download(&kept)?, [7]);
    Ok(())
}

#[test]
fn unusable_settings_are_refused() {
    assert_error!(Session::builder().staging_threads(0).open(), Invalid, "threads");
    assert_error!(Session::builder().staging_chunk(1000).open(), Invalid, "4096");
    assert_error!(Session::builder().staging_chunk(1 << 62).open(), Limit);
}

#[test]
fn unknown_values_in_the_environment_are_refused() {
    in_child(&[("DEVSESSION_BACKEND", "opencl"), ("DEVSESSION_CHECK", "yes")], || {
        assert_error!(Session::new(), Invalid, "DEVSESSION_BACKEND", "opencl");
        assert_error!(Session::cpu(), Invalid, "DEVSESSION_CHECK", "yes");
        Ok(())
    });
}

#[test]
fn a_missing_gpu_is_an_error_and_never_a_fallback() {
    in_child(&[("DEVSESSION_BACKEND", "cuda"), ("CUDA_VISIBLE_DEVICES", "")], || {
        assert_error!(Session::new(), NoGpu);
        Ok(())
    });
}

#[test]
fn a_missing_compiler_is_named() {
    in_child(&[("CXX", "/no/such/c++"), ("DEVSESSION_NVRTC", "/no/such/libnvrtc.so")], || {
        let session = Session::new()?;
        if session.device().is_gpu() {
            assert_error!(session.compile(WRAPPERS), NoNvrtc, "/no/such/libnvrtc.so");
            assert_eq!(session.exclusive_scan(&session.upload(&[1, 2])?)?.1, 3);
        }
        assert_error!(Session::cpu()?.compile(WRAPPERS), NoCompiler, "/no/such/c++");
        assert_eq!(session.download(&session.upload(&[1])?)?, [1]);
        Ok(())
    });
}

#[test]
fn streams_are_limited_and_their_places_are_reused() -> Outcome {
    let session = Session::new()?;
    let mut streams = (1..1024).map(|_| session.stream()).collect::<Result<Vec<_>>>()?;
    assert_error!(session.stream(), Limit, "1024");
    streams.pop();
    assert_eq!(session.download(&session.stream()?.upload(&[1])?)?, [1]);
    Ok(())
}

gpu_tests! {
    fn the_gpus_are_listed_and_one_past_them_is_refused() -> Outcome {
        let devices = devsession::devices()?;
        assert_eq!(Session::cuda(0)?.device(), &devices[0]);
        assert!(devices[0].memory() > 1 << 30 && devices[0].processors() > 0);
        assert_error!(Session::cuda(devices.len()), NoGpu, format!("there are {}", devices.len()));
        Ok(())
    }
}
