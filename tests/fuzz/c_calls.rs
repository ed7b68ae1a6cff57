//! Sequences of C calls with any sizes, constants and layouts, on live, stale and damaged handles.
//! None may panic, and a buffer that no call is given must keep its contents.

#![no_main]

use arbitrary::{Arbitrary, Result, Unstructured};
use devsession::capi::*;
use std::os::fd::AsRawFd;
use std::ptr::null;

const HOST: usize = 1 << 16;
const SOURCE: &std::ffi::CStr = c"#include <devsession.cuh>
    __device__ int variable[4]; __constant__ const int fixed = 1;
    __global__ void none() {}
    __global__ void some(float4*, const int*, int, double, devsession::Arena<int>) {}";

#[derive(Arbitrary)]
enum Size {
    Tiny(u8),
    Small(u16),
    Huge(u32),
    Negative(u8),
}

fn size(input: &mut Unstructured) -> Result<usize> {
    Ok(match input.arbitrary()? {
        Size::Tiny(size) => size.into(),
        Size::Small(size) => size.into(),
        Size::Huge(size) => (size as usize).saturating_add(1 << 8) << 32,
        Size::Negative(size) => !usize::from(size),
    })
}

/// A size that the host's array has, or that is refused before anything is read.
fn host_size(input: &mut Unstructured) -> Result<usize> {
    size(input).map(|size| if size < HOST { size } else { size | 1 << 61 })
}

/// Mostly small enough to fit a buffer.
fn extent(input: &mut Unstructured) -> Result<ds_extent> {
    let mut side = || if input.ratio(1, 8)? { size(input) } else { input.int_in_range(0..=5) };
    Ok(ds_extent { width: side()?, height: side()?, depth: side()? })
}

fn view(input: &mut Unstructured) -> Result<ds_view> {
    Ok(ds_view { offset: size(input)?, pitch: size(input)?, plane_pitch: size(input)? })
}

/// A view that the host's array has, or that is refused before anything is read.
fn host_view(view: ds_view, extent: ds_extent) -> ds_view {
    let rows = view.pitch.saturating_mul(extent.height);
    let planes = view.plane_pitch.saturating_mul(extent.depth);
    let fits = view.offset.saturating_add(rows).saturating_add(planes) < HOST;
    ds_view { pitch: if fits { view.pitch } else { view.pitch | 1 << 61 }, ..view }
}

/// Every handle that was ever issued.
struct Known {
    ids: Vec<u64>,
    buffers: Vec<ds_buffer>,
}

impl Known {
    fn id(&self, input: &mut Unstructured) -> Result<u64> {
        Ok(input.choose(&self.ids)?
            ^ if input.ratio(1, 16)? { 1 << input.int_in_range(0..=63)? } else { 0 })
    }

    fn buffer(&self, input: &mut Unstructured) -> Result<ds_buffer> {
        let mut buffer = *input.choose(&self.buffers)?;
        if input.ratio(1, 16)? {
            buffer.bits[input.choose_index(6)?] ^= 1 << input.int_in_range(0..=63)?;
        }
        Ok(buffer)
    }

    fn layout(&self, input: &mut Unstructured) -> Result<ds_row_layout> {
        Ok(ds_row_layout {
            struct_size: size_of::<ds_row_layout>() - usize::from(input.ratio(1, 16)?),
            element_size: size(input)?,
            entry_size: size(input)?,
            pointer_offset: size(input)?,
            length_source: input.int_in_range(0..=4)?,
            length_type: input.int_in_range(0..=8)?,
            length_offset: size(input)?,
            constant_length: size(input)?,
            lengths: self.buffer(input)?,
        })
    }

    fn arg(&self, input: &mut Unstructured, host: *const u8) -> Result<ds_arg> {
        let (kind, mut value) =
            (input.int_in_range(0..=13)?, ds_arg_value { buffer: self.buffer(input)? });
        match kind {
            DS_ARG_ROWS | DS_ARG_ARENA => value.rows = ds_rows { id: self.id(input)? },
            DS_ARG_BYTES => value.bytes = ds_bytes { data: host.cast(), size: host_size(input)? },
            _ => {}
        }
        Ok(ds_arg { kind, value })
    }

    /// # Safety
    /// `host` has `HOST` bytes.
    unsafe fn call(&mut self, input: &mut Unstructured, host: *mut u8) -> Result<ds_status> {
        let (stream, buffer, id) =
            (ds_stream { id: self.id(input)? }, self.buffer(input)?, self.id(input)?);
        let (session, rows, arena, pinned) =
            (ds_session { stream }, ds_rows { id }, ds_arena { id }, ds_pinned { id });
        let (mut new_buffer, mut new_id) = (buffer, id);
        let (out, out_id, names) =
            (&raw mut new_buffer, &raw mut new_id, [c"none", c"some", c"variable", c"fixed"]);
        // SAFETY: every host pointer is valid for its size; the kernels touch nothing; collected tables are null.
        let status = unsafe {
            match input.int_in_range(0..=44)? {
                0 => ds_alloc(stream, size(input)?, out),
                1 => ds_upload(stream, host.cast(), host_size(input)?, out),
                2 => ds_free(stream, buffer),
                3 => ds_resize(stream, buffer, size(input)?, out),
                4 => ds_slice(buffer, size(input)?, size(input)?, out),
                5 => ds_fill(stream, buffer, input.arbitrary()?),
                6 => ds_write(stream, buffer, host.cast(), host_size(input)?),
                7 => ds_download(stream, buffer, host.cast(), host_size(input)?),
                8 => ds_copy(stream, buffer, self.buffer(input)?),
                9 => ds_copy_from_session(stream, buffer, ds_stream { id }, self.buffer(input)?),
                10 => ds_expose(stream, buffer, &mut ds_device_ptr { address: 0 }),
                11 => ds_store_address(stream, buffer, self.buffer(input)?),
                12 => ds_pinned_alloc(stream, host_size(input)?, out_id.cast()),
                13 => ds_pinned_data(
                    pinned,
                    size(input)?,
                    size(input)?,
                    &mut null::<u8>().cast_mut().cast(),
                ),
                14 => ds_write_pinned(stream, buffer, pinned, size(input)?),
                15 => ds_download_pinned(stream, buffer, pinned, size(input)?),
                16 => ds_stream_create(session, out_id.cast()),
                17 => ds_stream_destroy(stream),
                18 => ds_session_trim(session),
                19 => ds_module_kernel(
                    ds_module { id },
                    input.choose(&names)?.as_ptr(),
                    out_id.cast(),
                ),
                20 => ds_module_symbol(ds_module { id }, input.choose(&names)?.as_ptr(), out),
                21 => {
                    let args = (0..input.int_in_range(0..=6)?)
                        .map(|_| self.arg(input, host))
                        .collect::<Result<Vec<_>>>()?;
                    let grid = ds_grid {
                        blocks: [host_size(input)? & !0xfffc, 1, 1],
                        threads: [size(input)?, 1, 1],
                        shared_bytes: size(input)?,
                    };
                    ds_launch(stream, ds_kernel { id }, grid, args.as_ptr(), args.len())
                }
                22 => ds_rows_alloc(
                    stream,
                    &self.layout(input)?,
                    [size(input)?, size(input)?].as_ptr(),
                    2,
                    out_id.cast(),
                ),
                23 => {
                    let layout = ds_row_layout {
                        element_size: input.int_in_range(0..=8)?,
                        ..self.layout(input)?
                    };
                    let lengths = [host_size(input)? & !0xe000, 0];
                    ds_rows_upload(
                        stream,
                        &layout,
                        [host.cast_const().cast(), null()].as_ptr(),
                        lengths.as_ptr(),
                        2,
                        out_id.cast(),
                    )
                }
                24 => input.choose(&[ds_rows_table, ds_rows_offsets, ds_rows_values])?(rows, out),
                25 => ds_rows_row(stream, rows, size(input)?, out),
                26 => {
                    let mut host =
                        ds_host_rows { id: 0, count: 0, values: null(), offsets: null() };
                    (ds_rows_download(stream, rows, &mut host), ds_host_rows_free(host)).0
                }
                27 => {
                    let mut table = ds_buffer { bits: [0; 6] };
                    ds_zeros(stream, input.int_in_range(0..=64)?, &mut table);
                    ds_collect(stream, table, &self.layout(input)?, out_id.cast())
                }
                28 => {
                    ds_arena_alloc(stream, size(input)?, size(input)?, size(input)?, out_id.cast())
                }
                29 => ds_arena_rows(stream, arena, out_id.cast()),
                30 => ds_scope_begin(stream, out_id.cast()),
                31 => match input.int_in_range(0..=2)? {
                    0 => ds_scope_keep(stream, buffer),
                    1 => ds_scope_keep_rows(stream, rows),
                    _ => ds_scope_keep_arena(stream, arena),
                },
                32 => ds_scope_end(stream),
                34 => match input.int_in_range(0..=2)? {
                    0 => ds_prefetch(stream, buffer),
                    1 => ds_evict(stream, buffer),
                    _ => ds_keep_resident(stream, buffer, input.int_in_range(0..=1)?),
                },
                33 => {
                    // An address inside a known buffer, or a wild one: never in the bystander or an arena.
                    let (mut pointer, mut bytes) = (ds_device_ptr { address: 0 }, 0);
                    ds_address(stream, buffer, &mut pointer);
                    ds_size(buffer, &mut bytes);
                    pointer.address = match input.ratio(1, 8)? || bytes == 0 {
                        true => input.arbitrary::<u64>()? | 1 << 63,
                        false => pointer.address + input.choose_index(bytes)? as u64,
                    };
                    ds_buffer_at(stream, pointer, out)
                }
                35 => ds_alloc_pitched(stream, size(input)?, size(input)?, out, &mut 0),
                36 => {
                    let extent = extent(input)?;
                    let (ours, theirs) = (view(input)?, view(input)?);
                    let on_host = host_view(theirs, extent);
                    match input.int_in_range(0..=5)? {
                        0 => ds_write_view(stream, buffer, ours, host.cast(), on_host, extent),
                        1 => ds_download_view(stream, buffer, ours, host.cast(), on_host, extent),
                        2 => {
                            ds_copy_view(stream, buffer, ours, self.buffer(input)?, theirs, extent)
                        }
                        3 => ds_fill_view(stream, buffer, ours, input.arbitrary()?, extent),
                        4 => ds_write_view_pinned(stream, buffer, ours, pinned, theirs, extent),
                        _ => ds_download_view_pinned(stream, buffer, ours, pinned, theirs, extent),
                    }
                }
                37 => {
                    let file = tempfile::tempfile().unwrap();
                    file.set_len(host_size(input)? as u64 % HOST as u64).unwrap();
                    let descriptor = *input.choose(&[file.as_raw_fd(), -1, i32::MAX])?;
                    let offset = *input.choose(&[0, 9, DS_AT_POSITION, -2, i64::MAX])?;
                    let copy = *input.choose(&[ds_read_file, ds_write_file])?;
                    copy(stream, buffer, descriptor, offset, &mut 0)
                }
                38 => ds_recording_begin(stream, out_id.cast()),
                39 => ds_recording_end(stream, out_id.cast()),
                40 => {
                    let recording = ds_recording { id };
                    match input.int_in_range(0..=6)? {
                        0 => ds_replay(stream, recording),
                        1 => ds_replay_while(stream, recording, buffer, 2, &mut 0),
                        2 => ds_recording_swap(recording, buffer, self.buffer(input)?),
                        3 => {
                            let (launch, parameter) = (size(input)?, size(input)?);
                            ds_recording_set_argument(
                                recording,
                                launch,
                                parameter,
                                self.arg(input, host)?,
                            )
                        }
                        4 => {
                            ds_recording_graphviz(recording, host.cast(), host_size(input)?, &mut 0)
                        }
                        5 => ds_recording_cancel(stream),
                        _ => ds_recording_destroy(recording),
                    }
                }
                41 => match input.int_in_range(0..=4)? {
                    0 => ds_event_record(stream, out_id.cast()),
                    1 => ds_event_sleep(ds_event { id }),
                    2 => ds_event_destroy(ds_event { id }),
                    3 => ds_stream_sleep(stream),
                    _ => ds_pinned_sleep(pinned, size(input)?, size(input)?),
                },
                42 => match input.int_in_range(0..=3)? {
                    0 => ds_write_at(stream, buffer, size(input)?, host.cast(), host_size(input)?),
                    1 => {
                        ds_download_at(stream, buffer, size(input)?, host.cast(), host_size(input)?)
                    }
                    2 => ds_copy_at(
                        stream,
                        buffer,
                        size(input)?,
                        self.buffer(input)?,
                        size(input)?,
                        size(input)?,
                    ),
                    _ => ds_alloc_shareable(stream, size(input)?, out),
                },
                43 => {
                    let pointers = [size(input)?];
                    let mut array = || -> Result<_> {
                        Ok(ds_array {
                            data: host.add(input.int_in_range(0..=200)?).cast(),
                            count: input.int_in_range(0..=4)?,
                            element_size: input.int_in_range(0..=32)?,
                            pointers: pointers.as_ptr(),
                            pointer_count: input.int_in_range(0..=1)?,
                        })
                    };
                    let (arrays, count) =
                        ([array()?, array()?, array()?], input.int_in_range(0..=3)?);
                    match input.arbitrary()? {
                        true => ds_deep_upload(stream, arrays.as_ptr(), count, out),
                        false => ds_deep_download(stream, buffer, arrays.as_ptr(), count),
                    }
                }
                _ => match input.int_in_range(0..=4)? {
                    0 => ds_rows_free(stream, rows),
                    1 => ds_arena_free(stream, arena),
                    2 => ds_pinned_free(pinned),
                    3 => ds_module_unload(ds_module { id }),
                    _ => ds_session_close(session),
                },
            }
        };
        assert!(
            status == ds_status::DS_OK || (new_id, new_buffer.bits) == (id, buffer.bits),
            "a failure wrote its output"
        );
        self.ids.extend((new_id != id).then_some(new_id));
        self.buffers.extend((new_buffer.bits != buffer.bits).then_some(new_buffer));
        Ok(status)
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut input, mut host) = (Unstructured::new(bytes), vec![7u8; HOST]);
    let options = ds_options {
        struct_size: size_of::<ds_options>(),
        backend: DS_BACKEND_CPU,
        check: DS_CHECK_OFF,
        device: 0,
        budget: 1 << 17,
        heap_size: 0,
        staging_threads: 1,
        staging_chunk: 4096,
        compile_cache: std::ptr::null(),
        trace: std::ptr::null(),
    };
    // The input's length chooses how the first session manages its memory.
    let memory = ds_memory_options {
        struct_size: size_of::<ds_memory_options>(),
        spill: [0, 100_000, 1 << 20][bytes.len() % 3],
        max_idle: bytes.len() / 3 % 2,
        virtual_memory: (bytes.len() / 6 % 3) as u32,
        reserved: 0,
    };
    let (mut sessions, mut module) =
        ([ds_session { stream: ds_stream { id: 0 } }; 2], ds_module { id: 0 });
    let (mut bystander, mut read) = (ds_buffer { bits: [0; 6] }, [0u8; 4]);
    // SAFETY: every pointer is to a local of the right size.
    unsafe {
        assert_eq!(ds_session_open_with(&options, &memory, &mut sessions[0]), ds_status::DS_OK);
        assert_eq!(ds_session_open(&options, &mut sessions[1]), ds_status::DS_OK);
        assert_eq!(ds_compile(sessions[0], SOURCE.as_ptr(), null(), &mut module), ds_status::DS_OK);
        assert_eq!(
            ds_upload(sessions[0].stream, c"safe".as_ptr().cast(), 4, &mut bystander),
            ds_status::DS_OK
        );
        let ids = vec![sessions[0].stream.id, sessions[1].stream.id, module.id, 0];
        let mut known = Known { ids, buffers: vec![ds_buffer { bits: [0; 6] }] };
        while !input.is_empty() {
            assert_ne!(known.call(&mut input, host.as_mut_ptr()), Ok(ds_status::DS_ERROR_PANIC));
        }
        let status = ds_download(sessions[0].stream, bystander, read.as_mut_ptr().cast(), 4);
        assert!(status == ds_status::DS_ERROR_CLOSED || &read == b"safe");
        for id in known.ids {
            ds_pinned_free(ds_pinned { id });
            ds_session_close(ds_session { stream: ds_stream { id } });
        }
    }
});
