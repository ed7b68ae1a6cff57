//! A file of 1 GiB to the device and back. It is made in the temporary folder.

use crate::race::{Clock, Outcome, Race};
use crate::rig::*;
use cust::prelude::*;
use devsession::{Buffer, Session};
use rustix::fs::{Advice, fadvise};
use std::fs::File;
use std::io::Write;

pub fn run() -> Outcome {
    let Rig { session, .. } = &Rig::new(Session::cuda(0)?)?;
    let (values, mut named) = (random_ints(GIB), tempfile::NamedTempFile::new()?);
    let bytes = bytemuck::cast_slice::<i32, u8>(&values);
    named.write_all(bytes)?;
    named.as_file().sync_all()?;
    let path = named.path();

    for (note, target, rounds) in [("cached", Some(20.0), 3), ("not cached", None, 1)] {
        let open = || -> Outcome<File> {
            let file = File::open(path)?;
            if target.is_none() {
                fadvise(&file, 0, None, Advice::DontNeed)?;
            }
            Ok(file)
        };
        let ours = |clock: &mut Clock,
                    read: &dyn Fn(&Buffer<u8>, File) -> devsession::Result<()>| {
            let (file, stale) = (open()?, session.zeros::<u8>(GIB)?);
            drop(stale);
            session.synchronize()?;
            let buffer = clock.time(|| {
                let buffer = unsafe { session.alloc::<u8>(GIB) }?;
                read(&buffer, file).and_then(|()| session.synchronize())?;
                Ok(buffer)
            })?;
            check(session.download(&buffer)? == bytes)
        };
        let theirs = |clock: &mut Clock, read: &dyn Fn(File) -> Outcome<DeviceBuffer<u8>>| {
            let file = open()?;
            let buffer = clock.time(|| read(file))?;
            let adopted = unsafe { session.adopt(buffer.as_device_ptr().into(), GIB) }?;
            check(session.download::<u8>(&adopted)? == bytes)
        };
        let mut race = Race::new(format!("A file of 1 GiB to the device, {note}"), |clock| {
            ours(clock, &|buffer, file| session.read_file(buffer, &file, 0))
        })
        .beside("read, and copy with cust", target, |clock| {
            theirs(clock, &|_| Ok(DeviceBuffer::from_slice(&std::fs::read(path)?)?))
        })
        .beside("mmap, and copy with cust", None, |clock| {
            theirs(clock, &|file| {
                let map = unsafe { memmap2::MmapOptions::new().populate().map(&file) }?;
                Ok(DeviceBuffer::from_slice(&map)?)
            })
        });
        if target.is_some() {
            race = race.beside("devsession, as any reader", None, |clock| {
                ours(clock, &|buffer, file| session.read_from(buffer, file))
            });
        }
        race.bytes(GIB).run(rounds)?;
    }

    let (ours, theirs) = (session.upload(bytes)?, DeviceBuffer::from_slice(bytes)?);
    let write = |clock: &mut Clock, write: &dyn Fn(&File) -> Outcome| {
        let file = tempfile::tempfile()?;
        clock.time(|| write(&file))?;
        check(*unsafe { memmap2::Mmap::map(&file) }? == *bytes)
    };
    Race::new("1 GiB from the device to a new file", |clock| {
        write(clock, &|file| Ok(session.write_file(&ours, file, 0)?))
    })
    .beside("copy with cust, and write", 1.0, |clock| {
        write(clock, &|mut file| Ok(file.write_all(&theirs.as_host_vec()?)?))
    })
    .bytes(GIB)
    .run(1)
    .map(drop)
}
