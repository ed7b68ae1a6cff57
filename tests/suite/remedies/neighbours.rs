//! Remedies for memory that is shared with other libraries.

use crate::support::*;
use devsession::dlpack::{DLManagedTensorVersioned, Tensor};
use devsession::{Result, Session};

fn export(session: &Session, tensor: &Tensor) -> Result<*mut DLManagedTensorVersioned> {
    session.synchronize()?;
    unsafe { session.export_dlpack(tensor, -1) }.map(|managed| managed.as_ptr())
}

#[test]
fn another_librarys_address_is_adopted_once_and_exported_by_its_owner_or_as_a_copy() -> Outcome {
    let (session, owner) = (Session::new()?, Session::new()?);
    let theirs = owner.upload(&[1, 2])?;
    let address = owner.expose(&theirs)?;
    owner.synchronize()?;
    let ours = session.zeros::<i32>(2)?;
    let copy = || unsafe { session.copy_raw(session.device_ptr(&ours)?, address, 2) };
    assert_error!(copy(), UnknownAddress, "`adopt` it");
    let adopted = unsafe { session.adopt(address, 2) }?;
    copy()?;
    assert_eq!(session.download(&ours)?, [1, 2]);
    assert_error!(unsafe { session.adopt(address, 1) }, Invalid, "slice that buffer");
    assert_eq!(session.download(adopted.slice(..1)?)?, [1]);

    assert_error!(export(&session, &Tensor::new(&adopted, &[2])?), Invalid, "its owner", "a copy");
    let consumer = Session::new()?;
    for (producer, buffer) in [(&owner, &theirs), (&session, &ours)] {
        let seen =
            unsafe { consumer.import_dlpack(export(producer, &Tensor::new(buffer, &[2])?)?) }?;
        assert_eq!(consumer.download(seen.buffer::<i32>()?)?, [1, 2]);
    }
    Ok(())
}

#[test]
fn a_tensor_of_another_type_gives_its_bytes_and_a_read_only_one_is_copied() -> Outcome {
    let (session, producer) = (Session::new()?, Session::new()?);
    let data = producer.upload(&[7])?;
    let tensor = Tensor::new(&data, &[1])?.read_only();
    assert_error!(unsafe { producer.export_dlpack(&tensor, -2) }, Invalid, "pass -1");
    let legacy = |session: &Session, tensor| unsafe { session.export_legacy_dlpack(tensor, -1) };
    assert_error!(legacy(&producer, &tensor), Unsupported, "with a version", "a copy");

    let imported = unsafe { session.import_dlpack(export(&producer, &tensor)?) }?;
    assert_error!(imported.buffer::<f32>(), TensorType, "its `bytes`");
    assert_eq!(session.download(imported.bytes())?, 7i32.to_ne_bytes());
    assert_error!(session.fill(imported.buffer::<i32>()?, 8), ReadOnly, "write a copy");
    let writable = session.duplicate(imported.buffer::<i32>()?)?;
    let copy = Tensor::new(&writable, &[1])?;
    session.fill(copy.buffer::<i32>()?, 8)?;
    let managed = legacy(&session, &copy)?;
    session.synchronize()?;
    let back = unsafe { producer.import_legacy_dlpack(managed.as_ptr()) }?;
    assert_eq!(producer.download(back.buffer::<i32>()?)?, [8]);
    Ok(())
}

#[test]
fn a_tensor_is_imported_before_a_recording_and_exported_after_it() -> Outcome {
    let (session, other) = (Session::new()?, Session::new()?);
    let managed = export(&other, &Tensor::new(&other.upload(&[3])?, &[1])?)?;
    let refused = session.recording(|recorder| unsafe { recorder.import_dlpack(managed) });
    assert_error!(refused, Unsupported, "beforehand");
    let input = unsafe { session.import_dlpack(managed) }?;
    let (recording, output) = session.recording(|recorder| {
        let output = recorder.duplicate(input.buffer::<i32>()?)?;
        assert_error!(export(recorder, &Tensor::new(&output, &[1])?), Unsupported, "afterwards");
        Ok(output)
    })?;
    unsafe { session.replay(&recording) }?;
    let seen = unsafe { other.import_dlpack(export(&session, &Tensor::new(&output, &[1])?)?) }?;
    assert_eq!(other.download(seen.buffer::<i32>()?)?, [3]);
    Ok(())
}

gpu_tests! {
    fn a_tensor_on_another_device_is_imported_by_a_session_there() -> Outcome {
        let (gpu, cpu, producer) = (Session::cuda(0)?, Session::cpu()?, Session::cpu()?);
        let managed = export(&producer, &Tensor::new(&producer.upload(&[3])?, &[1])?)?;
        assert_error!(unsafe { gpu.import_dlpack(managed) }, TensorDevice, "a session on its device");
        let seen = unsafe { cpu.import_dlpack(managed) }?;
        assert_eq!(cpu.download(seen.buffer::<i32>()?)?, [3]);
        Ok(())
    }
}

cust_tests! {
    fn custs_memory_is_adopted_or_copied_for_a_recording_and_copied_for_another_session() -> Outcome {
        let _context = cust::quick_init()?;
        let (session, cpu) = (Session::cuda(0)?, Session::cpu()?);
        let theirs = cust::memory::DeviceBuffer::from_slice(&[1, 2])?;
        let out = session.zeros::<i32>(2)?;
        let refused = session.recording(|recorder| recorder.copy(&out, &theirs));
        assert_error!(refused, Unsupported, "`adopt` it", "`copy` it into a buffer");
        let copy = session.zeros::<i32>(2)?;
        session.copy(&copy, &theirs)?;
        let adopted = unsafe { session.adopt(theirs.as_device_ptr().into(), 2) }?;
        for from in [&copy, &adopted] {
            session.fill(&out, 0)?;
            let (recording, ()) = session.recording(|recorder| recorder.copy(&out, from))?;
            unsafe { session.replay(&recording) }?;
            assert_eq!(session.download(&out)?, [1, 2]);
        }
        drop(adopted);

        let on_host = cpu.zeros::<i32>(2)?;
        assert_error!(cpu.copy(&on_host, &theirs), WrongSession, "`copy_from_session`");
        cpu.copy_from_session(&on_host, &session, &theirs)?;
        assert_eq!(cpu.download(&on_host)?, [1, 2]);
        Ok(())
    }

    fn a_recorded_borrower_only_queues_work_and_on_the_stream_that_it_is_given() -> Outcome {
        use cust::prelude::*;
        let _context = cust::quick_init()?;
        let session = devsession::Session::cuda(0)?;
        let data = session.zeros::<u8>(4)?;
        let clear = |recorder: &devsession::Stream, queues: bool, then: &dyn Fn(&Stream)| {
            recorder.lend_to_cust(&data, |address, stream| {
                if queues {
                    let mut slice = unsafe { DeviceSlice::<u8>::from_raw_parts(address.into(), 4) };
                    unsafe { slice.set_8_async(9, stream) }.unwrap();
                }
                then(stream)
            })
        };
        let (recording, ()) = session.recording(|recorder| {
            assert_error!(recorder.expose(&data), Unsupported, "queue it under `lend`");
            assert_error!(clear(recorder, false, &|_| ()), Unsupported, "pass that stream");
            let waits = clear(recorder, true, &|stream| _ = stream.synchronize());
            assert_error!(waits, Unsupported, "let it only queue work");
            let inside = |_: &Stream| assert_error!(recorder.fill(&data, 1), Unsupported, "end the loan first");
            clear(recorder, true, &inside)?;
            recorder.fill(data.slice(..1)?, 1)
        })?;
        unsafe { session.replay(&recording) }?;
        assert_eq!(session.download(&data)?, [1, 9, 9, 9]);
        Ok(())
    }
}
